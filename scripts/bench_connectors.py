"""The median time of a transfer inside real vLLM, and the idle servers' CPU, for each connector.

It runs under `scripts/real-vllm exec`, with tests/support on PYTHONPATH. KVGATE names the binary.
"""

import os
import statistics
import time
from contextlib import closing, suppress
from pathlib import Path

import servers
from processes import Launcher
from servers import DECODE, PAIR, PREFILL, metric, real_vllm, seconds_until

IDLE_SECONDS = 10


def transfer_seconds(dialect: str) -> float:
    """Whichever side makes a transfer counts it."""
    if dialect == "kvtransfer":
        name = "vllm:kvtransfer_duration_seconds_sum"
        return float(metric(DECODE, name) - metric(DECODE, name, "wait"))
    return float(sum(metric(it, "vllm:nixl_xfer_time_seconds_sum") for it in (PREFILL, DECODE)))


def time_one_transfer(url: str, dialect: str) -> float:
    before = transfer_seconds(dialect)
    servers.complete(url, servers.PROMPTS["long"], max_tokens=1, **servers.unseen())
    seconds_until(lambda: transfer_seconds(dialect) > before)
    return transfer_seconds(dialect) - before


def cpu_seconds(role: str) -> float:
    """Of the server's whole process group."""
    ticks, group = 0, real_vllm.pid_of(role)
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            fields = path.read_text().rpartition(") ")[2].split()
            ticks += int(fields[11]) + int(fields[12]) if int(fields[2]) == group else 0
    return ticks / os.sysconf("SC_CLK_TCK")


CONNECTORS = {dialect: servers.stock_knobs(dialect, None) for dialect in ("nixl", "nixl-push")}
CONNECTORS["kvtransfer"] = {
    "KV_JSON": servers.kvtransfer_config("kv_both", "recompute", {"transport": "ucx"})
}
for dialect, knobs in CONNECTORS.items():
    with real_vllm.running(**knobs), closing(Launcher()) as launch:
        url = launch.gateway(f"--kv-connector {dialect} {PAIR}").url
        # The first transfer also connects the engines.
        _, *times = (time_one_transfer(url, dialect) for _ in range(22))
        seconds_until(lambda: servers.blocks_held() == 0)
        before = {role: cpu_seconds(role) for role in ("prefill", "decode")}
        time.sleep(IDLE_SECONDS)
        idle = (f"{it} {(cpu_seconds(it) - old) / IDLE_SECONDS:.0%}" for it, old in before.items())
        print(f"{dialect}: {statistics.median(times) * 1e3:.1f} ms; idle {', '.join(idle)}")
