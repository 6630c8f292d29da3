"""The libnl in NIXL's wheel crashes in a destructor, so the test process skips its normal exit."""

import os
import sys

exit_statuses = []


def pytest_sessionfinish(exitstatus):
    exit_statuses.append(int(exitstatus))


def pytest_unconfigure():
    if exit_statuses:
        sys.stdout.flush()
        os._exit(exit_statuses[0])
