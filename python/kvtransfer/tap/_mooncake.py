"""Taps Mooncake's class `TransferEngine`, for whatever uses it."""

import os
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

from .. import _native
from ._hooks import Hooks, Observation
from ._process import are_on_device, caller, current_request, on_deregistered, sample, tap

# A request, its bytes and its pieces.
Share = tuple[str | None, int, int]


class SharedLengths(list[int]):
    """The lengths of a batch that serves several requests."""

    shares: list[Share]


class _Engine:
    def __init__(self) -> None:
        # Without MC_FORCE_TCP, Mooncake chooses a lane for each peer, whatever its `protocol`.
        self.agent = tap().agent("mooncake", "tcp" if "MC_FORCE_TCP" in os.environ else "unknown")
        # Transfers that run in the background, by Mooncake's ids.
        self.batches: dict[int, tuple[_native.Transfer, list[Share]]] = {}


_engines: WeakKeyDictionary[Any, _Engine] = WeakKeyDictionary()


def _of(engine: Any) -> _Engine:
    return _engines.get(engine) or _engines.setdefault(engine, _Engine())


def adapt(module: Any, hooks: Hooks) -> None:
    observers: dict[Callable[..., Observation], list[str]] = {
        _register: ["register_memory", "batch_register_memory"],
        _unregister: ["unregister_memory", "batch_unregister_memory"],
        _transfer: [
            f"{batch}transfer_sync{way}"
            for batch in ("", "batch_")
            for way in ("", "_read", "_write")
        ],
        _submit: [
            "transfer_submit_write",
            *(f"batch_transfer_async{way}" for way in ("", "_read", "_write")),
        ],
        _await_batches: ["get_batch_transfer_status"],
        _poll_batch: ["transfer_check_status"],
    }
    for observer, names in observers.items():
        for name in names:
            hooks.observe(module.TransferEngine, name, observer)


def _listed(value: int | Sequence[int]) -> Sequence[int]:
    """Most methods come in two forms: for one buffer, and for a batch."""
    return value if hasattr(value, "__len__") else [value]  # type: ignore[return-value]


def _register(self: Any, *arguments: Any, **options: Any) -> Observation:
    before = _native.Registration()
    status = yield
    named = ("buffer_addr", "buffer_addresses", "capacity", "capacities")
    addresses, lengths = map(
        _listed, [*arguments, *(options[it] for it in named if it in options)][:2]
    )
    if status == 0:
        spans = zip(addresses, lengths, are_on_device(addresses), strict=True)
        _of(self).agent.on_registered(before, caller(), list(spans))


def _unregister(self: Any, addresses: int | Sequence[int]) -> Observation:
    if (yield) == 0:
        on_deregistered(_of(self).agent, [(address, None) for address in _listed(addresses)])


def _begin(
    engine: Any, target_hostname: str, buffers: Any, _: Any, lengths: Any, *__: Any, **___: Any
) -> tuple[_native.Transfer, list[Share]]:
    agent, owner, request = _of(engine).agent, caller(), current_request.get()
    name = request.name if request else None
    buffers, lengths = _listed(buffers), _listed(lengths)
    # Mooncake meets a peer at its first transfer, and has no call that forgets one.
    agent.add_peer(target_hostname, owner, None)
    addresses = [buffers[index] for index in sample(len(buffers))]
    transfer = agent.transfer(target_hostname, owner, None, addresses)
    transfer.begin(name, None)
    if isinstance(lengths, SharedLengths):
        return transfer, lengths.shares
    return transfer, [(name, sum(lengths) if name else 0, len(lengths))]


def _transfer(self: Any, *arguments: Any, **options: Any) -> Observation:
    transfer, shares = _begin(self, *arguments, **options)
    transfer.end((yield) == 0, shares)


def _submit(self: Any, *arguments: Any, **options: Any) -> Observation:
    transfer, shares = _begin(self, *arguments, **options)
    if batch := (yield):
        transfer.on_posted()
        _of(self).batches[batch] = transfer, shares
    else:
        transfer.end(False, shares)


def _end_batch(engine: Any, batch: int, has_succeeded: bool) -> None:
    if found := _of(engine).batches.pop(batch, None):
        found[0].end(has_succeeded, found[1])


def _await_batches(self: Any, batches: Sequence[int]) -> Observation:
    status = yield
    for batch in batches:
        _end_batch(self, batch, status == 0)


def _poll_batch(self: Any, batch: int) -> Observation:
    # The status is 0 while the transfer runs, 1 after success, and negative after a failure.
    if status := (yield):
        _end_batch(self, batch, status == 1)


def record_nothing_sent(engine: Any, peer: str, request: str) -> None:
    """The peer has all of the request's blocks in its cache."""
    transfer = _of(engine).agent.transfer(peer, caller(), None, [])
    transfer.begin(request, None)
    transfer.end(True, [(request, 0, 0)])
