"""The shim's accounts of real vLLM's decode. Run it with `scripts/test --vllm`."""

import json
import os
import random
import re
import subprocess
import time
import urllib.request
from pathlib import Path

import pytest

REAL_VLLM = Path(__file__).parents[2] / "scripts" / "real-vllm"
PREFILL = "http://127.0.0.1:8100"
DECODE = "http://127.0.0.1:8200"
WORDS = "the river runs past old mill and under stone bridge to sea".split()
WARM_UP_REQUESTS = 10
WATCH_SECONDS = 60


def complete(url):
    prompt = " ".join(random.choices(WORDS, k=48))
    body = json.dumps({"model": "smol", "prompt": prompt, "max_tokens": 4}).encode()
    request = urllib.request.Request(
        f"{url}/v1/completions", body, {"content-type": "application/json"}
    )
    assert json.load(urllib.request.urlopen(request, timeout=180))["choices"]


def series(url):
    lines = urllib.request.urlopen(f"{url}/metrics").read().decode().splitlines()
    pairs = (line.rsplit(" ", 1) for line in lines if line and not line.startswith("#"))
    return {name: float(value) for name, value in pairs}


def tree(pid):
    lists = (path.read_text() for path in Path(f"/proc/{pid}/task").glob("*/children"))
    return [pid, *(member for child in "".join(lists).split() for member in tree(int(child)))]


def pss(pid):
    rollup = Path(f"/proc/{pid}/smaps_rollup").read_text()
    return 1024 * int(re.search(r"^Pss: +(\d+)", rollup, re.MULTILINE)[1])


def cpu_seconds(pid, thread_name):
    threads = Path(f"/proc/{pid}/task").iterdir()
    (thread,) = (task for task in threads if (task / "comm").read_text().strip() == thread_name)
    return int((thread / "schedstat").read_text().split()[0]) / 1e9


@pytest.fixture(scope="module")
def decode_pid():
    started = subprocess.run([REAL_VLLM, "up"], check=True, stdout=subprocess.PIPE, text=True)
    yield int(re.search(r"decode is ready .*\(pid (\d+)\)", started.stdout)[1])
    subprocess.run([REAL_VLLM, "down", "prefill", "decode"], check=True)


def test_the_accounts_add_up_and_a_warm_engine_raises_no_alarm(decode_pid, kvgate, tmp_path):
    serve = f"serve --port 0 --prometheus-port 0 --prefill {PREFILL} --decode"
    direct = kvgate(f"{serve} {DECODE}")
    for _ in range(WARM_UP_REQUESTS):
        complete(direct.url)

    # The limit is so near that any steady growth would make the shim ask for a drain.
    limit = int(1.1 * sum(map(pss, tree(decode_pid))))
    shim = kvgate(
        f"shim --port 0 --transport quic --engine {DECODE} --pid {decode_pid} "
        f"--memory-limit {limit} --report-dir {tmp_path}"
    )
    gateway = kvgate(f"{serve} {shim.url}")
    start = time.monotonic()
    requests = 0
    cpu_before = cpu_seconds(shim.process.pid, "kvgate-audit")
    while (elapsed := time.monotonic() - start) < WATCH_SECONDS:
        complete(gateway.url)
        requests += 1
        now = series(shim.url)
        assert now['kvgate_decode_verdict{verdict="growing"}'] == 0
        assert now['kvgate_shim_phase{phase="serving"}'] == 1
    share = (cpu_seconds(shim.process.pid, "kvgate-audit") - cpu_before) / elapsed

    kinds = {
        name: size for name, size in now.items() if name.startswith("kvgate_decode_memory_bytes")
    }
    accounted = sum(kinds.values())
    expected = sum(map(pss, tree(decode_pid)))
    report = json.load(urllib.request.urlopen(f"{shim.url}/audit"))
    print(
        f"[{accounted / 1e6:.1f} MB accounted of {expected / 1e6:.1f} MB PSS in "
        f"{len(report['processes'])} processes; {report['verdict']} after {requests} requests; "
        f"the auditor took {share:.2%} of a core]",
        end=" ",
    )
    assert accounted == pytest.approx(expected, rel=0.02)
    assert sorted(process["pid"] for process in report["processes"]) == sorted(tree(decode_pid))
    assert report["verdict"] in ("flat", "plateau") and report["advice"] == []
    assert os.listdir(tmp_path) == []

    # NIXL's wheel brings its own UCX, and vLLM sets the variable only after it has started.
    print(f"[{report['ucx']}]", end=" ")
    assert report["ucx"]
    for ucx in report["ucx"]:
        assert "nixl" in ucx["path"] and re.fullmatch(r"1\.\d+\.\d+", ucx["version"])
        assert ucx["mitigation"] == "UCX_RCACHE_MAX_UNRELEASED=1024"
