"""What the adapters of one process share."""

import ctypes
import json
import os
import sys
import threading
import urllib.request
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from types import FrameType
from typing import Any, TypeVar

from .. import _native
from ._hooks import log, warn_once

# Where an engine's bootstrap server names the tap that keeps the records of all its ranks.
COLLECTOR_PATH = "/kvtransfer/tap"
_COLLECTOR_TIMEOUT_SECONDS = 5
# Lists of descriptors reach millions of entries, so only this many show which regions one uses.
_SAMPLES_MAX = 256
_FRAMES_MAX = 3
_FOLDER = os.path.dirname(__file__)

_T = TypeVar("_T")
_taps: dict[int, _native.Tap] = {}
_starting = threading.Lock()


def tap() -> _native.Tap:
    """A child of `fork` has none of its parent's threads, so it gets its own."""
    pid = os.getpid()
    if pid not in _taps:
        with _starting:
            _taps[pid] = _taps.get(pid) or _native.Tap()
    return _taps[pid]


@dataclass(frozen=True)
class Request:
    """The request that an engine's thread is moving blocks for, by its lender's name for it."""

    name: str
    # Whether its reads count only once their lender confirms them.
    needs_confirmation: bool = False
    # Keeps its blocks held for as long as a handle refers to this request.
    write_guard: _native.WriteGuard | None = None


current_request: ContextVar[Request | None] = ContextVar("current_request", default=None)


@contextmanager
def setting(variable: ContextVar[_T], value: _T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


def caller() -> str:
    """The line that called the library, and its callers, since it may be only a wrapper."""
    lines: list[str] = []
    frame: FrameType | None = sys._getframe(1)
    while frame and len(lines) < _FRAMES_MAX:
        path = frame.f_code.co_filename
        if not path.startswith(_FOLDER):
            lines.append(f"{'/'.join(path.rsplit('/', 2)[-2:])}:{frame.f_lineno}")
        frame = frame.f_back
    return " < ".join(lines)


def text(name: str | bytes) -> str:
    """NIXL gives names as bytes, and takes either."""
    return name.decode("latin-1") if isinstance(name, bytes) else name


def sample(count: int) -> range:
    """Evenly spread indices of a list."""
    return range(0, count, -(-count // _SAMPLES_MAX) or 1)


def are_on_device(addresses: Sequence[int]) -> list[bool]:
    """Mooncake is not told the kind of memory, so probe: the kernel cannot copy from a GPU."""
    with open(os.memfd_create("kvtransfer-probe"), "wb", buffering=0) as probe:

        def is_on_device(address: int) -> bool:
            try:
                probe.write((ctypes.c_char * 1).from_address(address))
            except OSError:
                return True
            return False

        return list(map(is_on_device, addresses))


def on_deregistered(agent: _native.Agent, spans: Sequence[tuple[int, int | None]]) -> None:
    for region in agent.on_deregistered(caller(), spans):
        log.error("kvtransfer's tap saw a transfer still use the region of %s", region)


def collector_page(host: str) -> dict[str, Any]:
    """Makes this process the collector. Returns the page for COLLECTOR_PATH."""
    return {"address": tap().listen(host)}


def find_collector(bootstrap_url: str) -> None:
    """Has this process's records sent to the collector that the bootstrap server names."""
    # Ignore http_proxy: a proxy could not reach the bootstrap server.
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(bootstrap_url + COLLECTOR_PATH, None, _COLLECTOR_TIMEOUT_SECONDS) as page:
            tap().report_to(json.load(page)["address"])
    except Exception as error:
        warn_once("found none at the bootstrap server, so the gateway gets no records", error)
