"""The CPU for a request of 256 KiB: of the picker, of its Envoy, and of `serve` in place of both.

It needs `envoy` on PATH, and tests/support on PYTHONPATH. KVGATE names the binary.
"""

import os
import statistics
from contextlib import ExitStack, closing
from pathlib import Path

from cluster import send
from envoy import echo_worker, start_envoy
from processes import Launcher

REQUESTS = 1000
# Envoy's launcher is a Python package that has the name of the tests' helper.
os.environ.pop("PYTHONPATH", None)


def cpu_seconds(pid: int) -> float:
    stats = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(it.read_text().split()[0]) for it in stats) / 1e9


def microseconds(url: str, *pids: int) -> list[float]:
    before = [cpu_seconds(pid) for pid in pids]
    for _ in range(REQUESTS):
        assert send(url, {"prompt": os.urandom(128 << 10).hex(), "reply": {}}).status == 200
    return [(cpu_seconds(it) - old) * 1e6 / REQUESTS for it, old in zip(pids, before, strict=True)]


with ExitStack() as workers, closing(Launcher()) as launch:
    urls = " ".join(workers.enter_context(echo_worker()).url for _ in range(4))
    picker = launch(f"picker --port 0 --prometheus-port 0 --worker-urls {urls}")
    gateway = launch.gateway(f"--worker-urls {urls}")
    url, envoy = start_envoy(launch.spawn, picker)
    runs = [
        microseconds(url, picker.process.pid, envoy.pid)
        + microseconds(gateway.url, gateway.process.pid)
        for _ in range(3)
    ]
for name, times in zip(("picker", "Envoy", "serve"), zip(*runs, strict=True), strict=True):
    print(f"{name}: {statistics.median(times):.0f} µs")
