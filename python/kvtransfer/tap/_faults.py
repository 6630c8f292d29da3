"""Turns fault injection on, for an engine that has KVTRANSFER_FAULTS or KVTRANSFER_FAULT_KEY."""

import ctypes
import functools
import json
import os
import re
import threading
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from .. import _native
from ._directory import announce
from ._hooks import log, warn_once
from ._process import are_on_device, tap

_FOLLOW_SECONDS = 0.1
_KINDS = (
    "delay stall queue_pair_error lost_peer failed_registration leak_region short_read late_write "
    "flip_bit freeze"
).split()
_NOTIFICATION_KINDS = ["drop_message", "repeat_message"]
_DISTRIBUTIONS = re.compile(r"vllm|sglang|nixl|mooncake-transfer-engine.*")

_injector: _native.Injector | None = None
# Until when each peer cannot be reached.
_lost_until: dict[str, float] = {}
# The memory of `leak_region`, which must outlive its registration.
_leaked: list[ctypes.Array[ctypes.c_char]] = []


class Fault(NamedTuple):
    kind: str
    seconds: float
    size: int
    place: int


NO_FAULT = Fault("", 0, 0, 0)


def are_allowed() -> bool:
    return bool(os.getenv("KVTRANSFER_FAULTS") or os.getenv("KVTRANSFER_FAULT_KEY"))


def start(
    library: str, sites: list[str], host: str, moves_blocks: bool, has_notifications: bool = False
) -> None:
    """An engine's adapter calls it once it knows its role, and before memory is registered."""
    global _injector
    if not are_allowed():
        return
    kinds = _KINDS + _NOTIFICATION_KINDS if has_notifications else _KINDS
    abilities = {"transport": library, "sites": sites, "kinds": kinds, "moves_blocks": moves_blocks}
    key = os.getenv("KVTRANSFER_FAULT_KEY") or None
    is_first = _injector is None
    _injector = tap().allow_faults(json.dumps(abilities), key)
    log.warning("kvtransfer's tap will inject faults into %s", library)
    if key:
        announce(tap().listen(host))
    if path := os.getenv("KVTRANSFER_FAULTS"):
        refusal = _read_plan(path, None)
        if is_first:
            threading.Thread(target=_follow, args=(path, refusal), daemon=True).start()


def _read_plan(path: str, last_refusal: str | None) -> str | None:
    try:
        if _injector:
            _injector.read_plan(path)
    except _native.PlanError as error:
        if str(error) != last_refusal:
            log.error("kvtransfer's tap refuses %s, and keeps its last plan: %s", path, error)
        return str(error)
    return None


def _follow(path: str, refusal: str | None) -> None:
    while True:
        time.sleep(_FOLLOW_SECONDS)
        refusal = _read_plan(path, refusal)


def draw(operation: str) -> Fault:
    fault = _injector.draw(operation) if _injector else None
    return Fault(*fault) if fault else NO_FAULT


def plan_changes() -> int:
    return _injector.changes() if _injector else 0


def freeze(fault: Fault) -> None:
    if _injector:
        _injector.freeze(fault.seconds)


def is_lost(peer: str, fault: Fault = NO_FAULT) -> bool:
    if fault.kind == "lost_peer":
        _lost_until[peer] = time.monotonic() + fault.seconds
        return True
    return time.monotonic() < _lost_until.get(peer, 0)


def memory_to_leak(fault: Fault) -> int:
    _leaked.append(ctypes.create_string_buffer(fault.size))
    return ctypes.addressof(_leaked[-1])


def shortened(count: int) -> int:
    """How many of a transfer's pieces a short one moves."""
    return max(count * 3 // 4, 1)


def byte_to_flip(fault: Fault, address: int, length: int) -> int | None:
    """The last byte of a random 32-bit word. It holds the exponent of a 16- or 32-bit float."""
    if length < 4:
        return None
    byte = address + 4 * ((fault.place >> 32) % (length // 4)) + 3
    if are_on_device([byte])[0]:
        warn_once("cannot inject flip_bit", "the KV cache is on a GPU")
        return None
    return byte


def flip(byte: int | None) -> None:
    """Flips the exponent's highest bit, since a low bit would hardly change an answer."""
    if byte is not None:
        ctypes.c_uint8.from_address(byte).value ^= 0x40


@functools.cache
def note_versions() -> None:
    """Call it after the library has started, so that its UCX, if any, is loaded."""
    # An interrupted install leaves a distribution that has no name.
    installed = (it for it in metadata.distributions() if it.name)
    named = ((it.name.lower().replace("_", "-"), it.version) for it in installed)
    versions = {name: version for name, version in named if _DISTRIBUTIONS.fullmatch(name)}
    with suppress(OSError, AttributeError):
        if found := re.search(r"/\S*/libucp[^/\s]*", Path("/proc/self/maps").read_text()):
            version = ctypes.CDLL(found[0]).ucp_get_version_string
            version.restype = ctypes.c_char_p
            versions["ucx"] = version().decode()
    tap().set_versions(versions)
