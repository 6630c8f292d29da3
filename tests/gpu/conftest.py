import os
import sys

exit_statuses = []


def pytest_sessionfinish(exitstatus):
    exit_statuses.append(int(exitstatus))


def pytest_unconfigure():
    """The libnl in NIXL's wheel crashes in a destructor, so the process skips its normal exit."""
    if exit_statuses:
        sys.stdout.flush()
        os._exit(exit_statuses[0])
