"""These tests need only torch, NIXL and pytest, so they do without the conftest.py above."""

import os
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from processes import spawn  # noqa: E402, F401 (a fixture)

exit_statuses = []


def pytest_sessionfinish(exitstatus):
    exit_statuses.append(int(exitstatus))


def pytest_unconfigure():
    """The libnl in NIXL's wheel crashes in a destructor, so the process skips its normal exit."""
    if exit_statuses:
        sys.stdout.flush()
        os._exit(exit_statuses[0])
