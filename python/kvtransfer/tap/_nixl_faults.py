"""Makes NIXL fail by plan. It lies below the tap's other hooks, which see a faulty library."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from . import _faults
from ._faults import Fault
from ._hooks import Function, Hooks, Observation
from ._process import text

_LATE_WRITE_SECONDS_MAX = 5


@dataclass
class _Faulty:
    """A handle's first transfer, which has drawn a fault."""

    fault: Fault
    is_read: bool
    peer: str
    # The byte of this process's memory that `flip_bit` changes.
    byte: int | None = None
    is_flipped: bool = False
    # Two functions: whether a delayed transfer may be posted yet, and the call that posts it.
    held_back: tuple[Callable[[], bool], Callable[[], Any]] | None = None
    has_failed: bool = False
    on_notified: Callable[[], None] | None = None


# By the `id` of NIXL's handles. Each list has its peer, and its descriptors if it is local.
_lists: dict[int, tuple[str, Any]] = {}
_handles: dict[int, _Faulty] = {}
# Deferred actions and their times. They run in hooks, as only the engine's threads may call NIXL.
_due: list[tuple[float, Callable[[], Any]]] = []


def adapt(api: Any, hooks: Hooks) -> None:
    agent = api.nixl_agent
    hooks.replace(agent, "register_memory", _register_memory)
    hooks.observe(agent, "prep_xfer_dlist", _prep_xfer_dlist)
    hooks.replace(agent, "make_prepped_xfer", _make_prepped_xfer)
    hooks.replace(agent, "initialize_xfer", _initialize_xfer)
    hooks.replace(agent, "transfer", _transfer)
    hooks.replace(agent, "check_xfer_state", _check_xfer_state)
    hooks.replace(agent, "send_notif", _send_notif)
    hooks.observe(agent, "get_new_notifs", _get_new_notifs)
    for name in ("release", "__del__"):
        hooks.observe(api.nixl_prepped_dlist_handle, name, _forget_list)
        hooks.replace(api.nixl_xfer_handle, name, _release)


def _later(fault: Fault, action: Callable[[], Any]) -> None:
    _due.append((time.monotonic() + fault.seconds, action))


def _do_what_is_due() -> None:
    for entry in [entry for entry in _due if entry[0] <= time.monotonic()]:
        # Another thread may have taken it, or its peer may be gone by now.
        with suppress(Exception):
            _due.remove(entry)
            entry[1]()


def _get_new_notifs(self: Any, *_: Any, **__: Any) -> Observation:
    _do_what_is_due()
    yield


def _register_memory(original: Function, self: Any, *arguments: Any, **options: Any) -> Any:
    _faults.note_versions()
    if _faults.draw("register").kind:
        raise RuntimeError("an injected fault: failed_registration")
    return original(self, *arguments, **options)


def _prep_xfer_dlist(self: Any, agent_name: str, xfer_list: Any, *_: Any, **__: Any) -> Observation:
    handle = yield
    is_local = agent_name in ("NIXL_INIT_AGENT", "")
    _lists[id(handle)] = text(agent_name), xfer_list if is_local else None


def _forget_list(self: Any) -> Observation:
    yield
    _lists.pop(id(self), None)


def _piece(descriptors: Any, index: int) -> tuple[int, int]:
    """The address and length of one descriptor. A row of five stands for a run of them."""
    if getattr(descriptors, "shape", ())[1:] == (5,):
        for address, length, _, stride, count in descriptors.tolist():
            if index < count:
                return address + index * stride, length
            index -= count
    address, length, *_ = descriptors[index]
    return int(address), int(length)


def _notification(agent: Any, peer: str, message: bytes) -> tuple[bytes, Callable[[], None] | None]:
    """Draws a fault. Returns the message (empty if dropped), and a call for after it is sent."""
    fault = _faults.draw("notification") if message else _faults.NO_FAULT
    if fault.kind == "repeat_message":
        return message, lambda: _later(fault, lambda: agent.agent.genNotif(peer, message))
    return b"" if fault.kind == "drop_message" else message, None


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
    faulty = _Faulty(_faults.draw("transfer"), operation == "READ", _lists[id(remote_xfer_side)][0])
    if faulty.fault.kind == "short_read":
        count = _faults.shortened(len(local_indices))
        local_indices, remote_indices = local_indices[:count], remote_indices[:count]
    elif faulty.fault.kind == "flip_bit":
        index = int(local_indices[faulty.fault.place % len(local_indices)])
        piece = _piece(_lists[id(local_xfer_side)][1], index)
        faulty.byte = _faults.byte_to_flip(faulty.fault, *piece)
    sides = local_xfer_side, local_indices, remote_xfer_side, remote_indices
    notif_msg, faulty.on_notified = _notification(self, faulty.peer, notif_msg)
    handle = original(self, operation, *sides, notif_msg, *more, **options)
    _handles[id(handle)] = faulty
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
    faulty = _Faulty(_faults.draw("transfer"), operation == "READ", text(remote_agent))
    if faulty.fault.kind == "short_read":
        kept = range(_faults.shortened(local_descs.descCount()))
        local_descs, remote_descs = (
            type(side)(side.getType(), [side[index] for index in kept])
            for side in (local_descs, remote_descs)
        )
    elif faulty.fault.kind == "flip_bit":
        piece = _piece(local_descs, faulty.fault.place % local_descs.descCount())
        faulty.byte = _faults.byte_to_flip(faulty.fault, *piece)
    sides = local_descs, remote_descs, remote_agent
    notif_msg, faulty.on_notified = _notification(self, faulty.peer, notif_msg)
    handle = original(self, operation, *sides, notif_msg, *more, **options)
    _handles[id(handle)] = faulty
    return handle


def _transfer(original: Function, self: Any, handle: Any, notif_msg: bytes = b"") -> Any:
    if not (faulty := _handles.get(id(handle))):
        return original(self, handle, notif_msg)
    fault, began, plan = faulty.fault, time.monotonic(), _faults.plan_changes()

    def post() -> Any:
        return original(self, handle, notif_msg)

    if fault.kind == "late_write":
        _later(fault, lambda: _write_late(self, handle, post))
    if _faults.is_lost(faulty.peer, fault) or fault.kind in ("queue_pair_error", "late_write"):
        faulty.has_failed = True
        return "ERR"
    if fault.kind == "delay":
        faulty.held_back = lambda: time.monotonic() >= began + fault.seconds, post
    elif fault.kind == "stall":
        faulty.held_back = lambda: _faults.plan_changes() != plan, post
    elif fault.kind == "freeze":
        _faults.freeze(fault)
    elif fault.kind == "leak_region":
        self.register_memory([(_faults.memory_to_leak(fault), fault.size, 0, "")], "DRAM")
    elif fault.kind == "flip_bit" and not faulty.is_read:
        _faults.flip(faulty.byte)
        faulty.is_flipped = True
    return "PROC" if faulty.held_back else _on_state(handle, faulty, post())


def _write_late(agent: Any, handle: Any, post: Callable[[], Any]) -> None:
    _handles.pop(id(handle), None)
    deadline, state = time.monotonic() + _LATE_WRITE_SECONDS_MAX, post()
    while state == "PROC" and time.monotonic() < deadline:
        state = agent.check_xfer_state(handle)
    handle.release()


def _check_xfer_state(original: Function, self: Any, handle: Any) -> Any:
    _do_what_is_due()
    if not (faulty := _handles.get(id(handle))):
        return original(self, handle)
    if faulty.has_failed:
        return "ERR"
    if not faulty.held_back:
        return _on_state(handle, faulty, original(self, handle))
    is_due, post = faulty.held_back
    if not is_due():
        return "PROC"
    faulty.held_back = None
    return _on_state(handle, faulty, post())


def _on_state(handle: Any, faulty: _Faulty, state: str) -> str:
    """When a transfer ends, corrupts a read's destination, or restores a write's source."""
    if state != "PROC":
        del _handles[id(handle)]
        if faulty.is_flipped or (faulty.is_read and state == "DONE"):
            _faults.flip(faulty.byte)
        if faulty.on_notified and state == "DONE":
            faulty.on_notified()
    return state


def _release(original: Function, self: Any) -> None:
    faulty = _handles.get(id(self))
    # The engine thinks that this transfer has failed, but the late write still needs the handle.
    if faulty and faulty.has_failed and faulty.fault.kind == "late_write":
        return
    original(self)
    if _handles.pop(id(self), None) and faulty and faulty.is_flipped:
        _faults.flip(faulty.byte)


def _send_notif(
    original: Function,
    self: Any,
    remote_agent_name: str,
    notif_msg: bytes,
    *more: Any,
    **options: Any,
) -> None:
    if _faults.is_lost(text(remote_agent_name)):
        raise RuntimeError("an injected fault: lost_peer")
    message, on_notified = _notification(self, text(remote_agent_name), notif_msg)
    if message == notif_msg:
        original(self, remote_agent_name, notif_msg, *more, **options)
    if on_notified:
        on_notified()
