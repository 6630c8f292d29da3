"""Taps NIXL's Python class `nixl_agent`, for whatever uses it."""

import copy
import os
import re
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from .. import _native
from ._hooks import Function, Hooks, Observation, log, warn_once
from ._process import Request, caller, current_request, on_deregistered, sample, tap, text

# The control address to put in the name of a new agent. Peers get the name with its metadata.
advertised: ContextVar[str | None] = ContextVar("advertised", default=None)
_CONTROL = re.compile(r";tap=(tcp://[][0-9a-f.:]+);")
_LOCAL = "local"


@dataclass
class _Handle:
    transfer: _native.Transfer
    peer: str
    request: Request | None
    # The control address of the lender that must confirm this read.
    lender: str | None
    # The notification frees the lender's blocks, so it is sent only after the lender's answer.
    withheld: bytes
    # `idle`, `moving`, `confirming`, or what the engine has been told: `DONE` or `ERR`.
    stage: str = "idle"


_agents: WeakKeyDictionary[Any, _native.Agent] = WeakKeyDictionary()
# By the `id` of NIXL's handles, which take neither attributes nor weak references.
_lists: dict[int, tuple[str, _native.DescriptorList]] = {}
_handles: dict[int, _Handle] = {}


def control_address(name: str | bytes) -> str | None:
    """The control address of an agent's tap, from the agent's name or metadata."""
    found = _CONTROL.search(text(name))
    return found[1] if found else None


def adapt(api: Any, hooks: Hooks) -> None:
    agent = api.nixl_agent

    def create(
        original: Function,
        self: Any,
        agent_name: str,
        nixl_conf: Any = None,
        *more: Any,
        **options: Any,
    ) -> None:
        try:
            native = tap().agent("nixl", _lane())
        except Exception as error:
            warn_once("could not start", error)
            original(self, agent_name, nixl_conf, *more, **options)
            return
        # Only NIXL's telemetry has a transfer's bytes. With a config, `instantiate_all` is ignored.
        if nixl_conf or not any([*more, *options.values()]):
            nixl_conf = copy.copy(nixl_conf or api.nixl_agent_config())
            nixl_conf.capture_telemetry = True
        if address := advertised.get():
            agent_name = f"{agent_name};tap={address};"
        original(self, agent_name, nixl_conf, *more, **options)
        _agents[self] = native

    hooks.replace(agent, "__init__", create)
    hooks.observe(agent, "register_memory", _register_memory)
    hooks.observe(agent, "deregister_memory", _deregister_memory)
    hooks.observe(agent, "add_remote_agent", _add_remote_agent)
    hooks.observe(agent, "remove_remote_agent", _remove_remote_agent)
    hooks.observe(agent, "prep_xfer_dlist", _prep_xfer_dlist)
    hooks.observe(agent, "send_notif", _send_notif)
    hooks.replace(agent, "make_prepped_xfer", _make_prepped_xfer)
    hooks.replace(agent, "initialize_xfer", _initialize_xfer)
    hooks.replace(agent, "transfer", _transfer)
    hooks.replace(agent, "check_xfer_state", _check_xfer_state)
    # A handle also frees itself, in both of these.
    for name in ("release", "__del__"):
        hooks.replace(api.nixl_prepped_dlist_handle, name, _forgetting(_lists))
        hooks.replace(api.nixl_xfer_handle, name, _forgetting(_handles))


def _lane() -> str:
    """NIXL does not report its lane, so the lane is known only if UCX_TLS allows just TCP."""
    allowed = set(os.getenv("UCX_TLS", "all").split(","))
    return "tcp" if allowed - {"self", "cuda_copy"} == {"tcp"} else "unknown"


def _forgetting(entries: dict[int, Any]) -> Function:
    def release(original: Function, self: Any) -> None:
        original(self)
        entries.pop(id(self), None)

    return release


def _spans(descriptors: Any) -> list[tuple[int, int, bool]]:
    """The spans of host or GPU memory. NIXL also registers files and objects, which have none."""
    kind = descriptors.getType().name
    count = descriptors.descCount() if kind in ("DRAM_SEG", "VRAM_SEG") else 0
    return [(*descriptors[index][:2], kind == "VRAM_SEG") for index in range(count)]


def _some_addresses(descriptors: Any) -> list[int]:
    if hasattr(descriptors, "data_ptr"):
        return [descriptors.data_ptr()]
    count = descriptors.descCount() if hasattr(descriptors, "descCount") else len(descriptors)
    some = (descriptors[index] for index in sample(count))
    return [it.data_ptr() if hasattr(it, "data_ptr") else int(it[0]) for it in some]


def _register_memory(self: Any, *_: Any, **__: Any) -> Observation:
    before = _native.Registration()
    descriptors = yield
    _agents[self].on_registered(before, caller(), _spans(descriptors))


def _deregister_memory(self: Any, dereg_list: Any, *_: Any, **__: Any) -> Observation:
    yield
    on_deregistered(_agents[self], [span[:2] for span in _spans(dereg_list)])


def _add_remote_agent(self: Any, *_: Any, **__: Any) -> Observation:
    name = yield
    _agents[self].add_peer(text(name), caller(), control_address(name))


def _remove_remote_agent(self: Any, agent: str) -> Observation:
    yield
    _agents[self].remove_peer(text(agent))


def _prep_xfer_dlist(self: Any, agent_name: str, xfer_list: Any, *_: Any, **__: Any) -> Observation:
    handle = yield
    is_local = agent_name in ("NIXL_INIT_AGENT", "")
    peer = _LOCAL if is_local else text(agent_name)
    addresses = _some_addresses(xfer_list) if is_local else []
    _lists[id(handle)] = peer, _agents[self].descriptor_list(peer, caller(), addresses)


def _send_notif(self: Any, remote_agent_name: str, *_: Any, **__: Any) -> Observation:
    """A reader that has all of a request's blocks in its cache only notifies the lender."""
    request = current_request.get()
    yield
    if request and (lender := _lender(remote_agent_name)):
        transfer = _agents[self].transfer(text(remote_agent_name), caller(), None, [])
        transfer.begin(request.name, lender)
        transfer.end(True, [(request.name, 0, 0)])


def _lender(peer: str | bytes | None) -> str | None:
    """The tap that must confirm a read from this peer, if any must."""
    request = current_request.get()
    if not request or not request.needs_confirmation:
        return None
    if peer is None:
        raise RuntimeError(
            "kvtransfer's tap cannot confirm a read from a list that it has not seen"
        )
    return control_address(peer)


def _make_prepped_xfer(
    original: Function,
    self: Any,
    operation: str,
    local_xfer_side: Any,
    local_indices: Any,
    remote_xfer_side: Any,
    remote_indices: Any,
    notif_msg: bytes = b"",
    *more: Any,
    **options: Any,
) -> Any:
    peer, _ = _lists.get(id(remote_xfer_side), (None, None))
    _, local = _lists.get(id(local_xfer_side), (None, None))
    lender = _lender(peer)
    sides = local_xfer_side, local_indices, remote_xfer_side, remote_indices
    handle = original(self, operation, *sides, b"" if lender else notif_msg, *more, **options)
    _follow(self, handle, peer or "unknown", lender, notif_msg, local, [])
    return handle


def _initialize_xfer(
    original: Function,
    self: Any,
    operation: str,
    local_descs: Any,
    remote_descs: Any,
    remote_agent: str,
    notif_msg: bytes = b"",
    *more: Any,
    **options: Any,
) -> Any:
    lender = _lender(remote_agent)
    sides = local_descs, remote_descs, remote_agent
    handle = original(self, operation, *sides, b"" if lender else notif_msg, *more, **options)
    _follow(self, handle, text(remote_agent), lender, notif_msg, None, local_descs)
    return handle


def _follow(
    agent: Any,
    handle: Any,
    peer: str,
    lender: str | None,
    notification: bytes,
    prepared: _native.DescriptorList | None,
    descriptors: Any,
) -> None:
    try:
        transfer = _agents[agent].transfer(peer, caller(), prepared, _some_addresses(descriptors))
        withheld = notification if lender else b""
        _handles[id(handle)] = _Handle(transfer, peer, current_request.get(), lender, withheld)
    except Exception as error:
        if lender:
            raise
        warn_once("could not observe a transfer of NIXL", repr(error))


def _transfer(original: Function, self: Any, handle: Any, notif_msg: bytes = b"") -> Any:
    if not (followed := _handles.get(id(handle))):
        return original(self, handle, notif_msg)
    if followed.lender and notif_msg:
        followed.withheld, notif_msg = notif_msg, b""
    followed.transfer.begin(followed.request.name if followed.request else None, followed.lender)
    followed.stage = "moving"
    state = _call(original, followed, self, handle, notif_msg)
    followed.transfer.on_posted()
    return _advance(self, handle, followed, state)


def _check_xfer_state(original: Function, self: Any, handle: Any) -> Any:
    if not (followed := _handles.get(id(handle))):
        return original(self, handle)
    if followed.stage == "confirming":
        return _await_verdict(self, followed, may_wait=False)
    if followed.stage == "moving":
        return _advance(self, handle, followed, _call(original, followed, self, handle))
    # NIXL says `DONE` of a read that the lender has refused.
    is_settled = followed.lender and followed.stage != "idle"
    return followed.stage if is_settled else original(self, handle)


def _call(original: Function, followed: _Handle, *arguments: Any) -> Any:
    """NIXL reports most failures as exceptions."""
    try:
        return original(*arguments)
    except Exception:
        _end(followed, "ERR", 0, 0)
        raise


def _end(followed: _Handle, state: str, size: int, pieces: int) -> str:
    request = followed.request.name if followed.request else None
    followed.transfer.end(state == "DONE", [(request, size, pieces)])
    followed.stage = state
    return state


def _advance(agent: Any, handle: Any, followed: _Handle, state: str) -> str:
    """Takes NIXL's state of a transfer, and returns the one for the engine."""
    if state == "PROC":
        return state
    size, pieces = _size(agent, handle) if state == "DONE" and followed.request else (0, 0)
    if state != "DONE" or not followed.lender:
        return _end(followed, state, size, pieces)
    followed.transfer.end_read(size, pieces)
    followed.stage = "confirming"
    return _await_verdict(agent, followed, may_wait=True)


def _size(agent: Any, handle: Any) -> tuple[int, int]:
    try:
        telemetry = agent.get_xfer_telemetry(handle)
        return int(telemetry.totalBytes), int(telemetry.descCount)
    except Exception as error:
        warn_once("has no telemetry from NIXL, so its records have no bytes", error)
        return 0, 0


def _await_verdict(agent: Any, followed: _Handle, may_wait: bool) -> str:
    refusal = followed.transfer.verdict(may_wait)
    if refusal is None:
        return "PROC"
    followed.stage = "ERR" if refusal else "DONE"
    if refusal:
        log.error(
            "kvtransfer's tap fails a read that %s did not confirm: %s", followed.peer, refusal
        )
    if followed.withheld:
        try:
            agent.send_notif(followed.peer, followed.withheld)
        except Exception as error:
            log.warning(
                "kvtransfer's tap could not tell %s to free blocks: %s", followed.peer, error
            )
    return followed.stage
