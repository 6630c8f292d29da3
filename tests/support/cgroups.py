"""A memory cgroup for a test's own processes. It needs root."""

import os
import time
from pathlib import Path

MOUNT = Path("/sys/fs/cgroup")


class Cgroup:
    def __init__(self):
        lines = Path("/proc/self/cgroup").read_text().splitlines()
        paths = dict(line.split(":", 2)[1:] for line in lines)
        self.is_v1 = "memory" in paths
        # In version 2, a cgroup that has processes cannot limit its children.
        parent = MOUNT / "memory" / paths["memory"].lstrip("/") if self.is_v1 else MOUNT
        self.folder = parent / f"kvgate-test-{os.getpid()}"
        self.folder.mkdir()

    def wrap(self, *command):
        """The command, changed to run in this cgroup."""
        return ["sh", "-c", 'echo $$ >"$0" && exec "$@"', self.folder / "cgroup.procs", *command]

    def set_limit(self, size):
        name = "memory.limit_in_bytes" if self.is_v1 else "memory.max"
        (self.folder / name).write_text(str(size))

    def oom_kills(self):
        name = "memory.oom_control" if self.is_v1 else "memory.events"
        counts = dict(line.split() for line in (self.folder / name).read_text().splitlines())
        return int(counts["oom_kill"])

    def remove(self):
        """Waits for its processes to end, which the caller must have asked for."""
        deadline = time.monotonic() + 30
        while (self.folder / "cgroup.procs").read_text() and time.monotonic() < deadline:
            time.sleep(0.1)
        self.folder.rmdir()
