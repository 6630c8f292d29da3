"""Lets a drill find an engine's taps through its HTTP port. It exists only with a fault key."""

import os
import re
import secrets
import socket
from pathlib import Path
from typing import Any

from ._hooks import Hooks, Observation

PATH = "/kvtransfer/taps"
# The variable with the engine's random name. Its first process sets it, and the others inherit it.
_ENGINE = "KVTRANSFER_TAP_ENGINE"
_announcements: dict[str, socket.socket] = {}


def name_engine() -> None:
    os.environ.setdefault(_ENGINE, secrets.token_hex(8))


def _prefix() -> str:
    return f"kvtransfer-tap|{os.environ[_ENGINE]}|"


def announce(address: str) -> None:
    """Publishes the address as an abstract socket's name, which vanishes with this process."""
    if address not in _announcements:
        _announcements[address] = socket.socket(socket.AF_UNIX)
        _announcements[address].bind(f"\0{_prefix()}{address}")


def _page() -> dict[str, list[str]]:
    names = Path("/proc/net/unix").read_text(errors="replace")
    return {"addresses": re.findall(rf"@{re.escape(_prefix())}(\S+)", names)}


def adapt(module: Any, hooks: Hooks) -> None:
    """Both engines serve with FastAPI, which builds this stack before an app's first request."""

    def add_route(self: Any) -> Observation:
        self.get(PATH, include_in_schema=False)(_page)
        yield

    hooks.observe(module.FastAPI, "build_middleware_stack", add_route)
