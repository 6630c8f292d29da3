"""Leaks in torch, in real vLLM and in a real cgroup. Run it with `scripts/test --vllm`."""

import json
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from cgroups import Cgroup
from python_leaks import assert_lines_are_named, audit, marked_line
from servers import install_plugin
from test_vllm_audit import DECODE, PREFILL, REAL_VLLM, complete, series

SPARE_DECODE = "http://127.0.0.1:8300"
PLUGIN = Path(__file__).parents[1] / "support" / "programs" / "leaky_plugin.py"
CACHE = Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"))
VLLM_PYTHON = CACHE / "kvgate-tools" / "real-vllm" / "env" / "bin" / "python"
# The plug-in fills this in under three minutes.
ROOM_BYTES = 1200 << 20


@pytest.fixture
def cgroup():
    created = Cgroup()
    yield created
    created.remove()


def wait_until(condition, seconds, users=()):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        for user in users:
            assert not user.done(), user.result()
        time.sleep(0.5)


def is_healthy(url):
    try:
        return urllib.request.urlopen(f"{url}/health").status == 200
    except urllib.error.HTTPError:
        return False


def test_a_leak_of_tensors_is_named(spawn):
    pythons = [VLLM_PYTHON, *filter(None, [os.environ.get("KVGATE_TEST_TORCH_PYTHON")])]
    assert_lines_are_named(spawn, [(python, "torch") for python in pythons])


def test_the_forecast_follows_files_that_another_process_of_the_cgroup_leaves(spawn, cgroup):
    cgroup.set_limit(1 << 30)
    writer = (
        "import sys, time\n"
        "for number in range(600):\n"
        "    open(f'{sys.argv[1]}/{number}', 'wb').write(bytes(1 << 20))\n"
        "    time.sleep(0.1)"
    )
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        idle = spawn(cgroup.wrap("sleep", "60"))
        other = spawn(cgroup.wrap(sys.executable, "-c", writer, folder))
        wait_until(lambda: str(idle.pid) in (cgroup.folder / "cgroup.procs").read_text(), 10)
        # The chart gives the shim its engine's limit in this way.
        report = audit(idle.pid, "--duration", "10s", "--memory-limit", "1GiB")
        for process in (idle, other):
            process.kill()
            process.wait()
    limit = report["ceiling"]
    assert report["verdict"] == "flat" and limit["is_cgroup"], report
    assert limit["growth_bytes_per_min"] == pytest.approx(600 << 20, rel=0.25)
    assert limit["seconds_left"] == pytest.approx(92, rel=0.3)


@pytest.fixture
def start_leaky_decode(cgroup, tmp_path):
    """Starts prefill and a spare decode. Gives a function that starts a decode with the plug-in."""
    leaky = install_plugin(PLUGIN.stem, tmp_path)
    leaky["KVGATE_TEST_LEAK_SWITCH"] = str(tmp_path / "switch")

    def start():
        command = cgroup.wrap(REAL_VLLM, "up", "decode")
        output = subprocess.check_output(command, env={**os.environ, **leaky}, text=True)
        return int(re.search(r"\(pid (\d+)\)", output)[1])

    spare = {**os.environ, "CONNECTOR_SINGLE": "NixlConnector"}
    subprocess.run([REAL_VLLM, "up", "prefill", "single"], check=True, env=spare)
    yield start
    subprocess.run([REAL_VLLM, "down"], check=True)


def test_a_leak_in_the_worker_is_named_and_drained_with_no_failed_request(
    start_leaky_decode, cgroup, kvgate, tmp_path
):
    reports = tmp_path / "reports"
    server_pid = start_leaky_decode()
    shim_flags = f"shim --port 0 --transport quic --find-engine --report-dir {reports}"
    serve = f"serve --port 0 --prometheus-port 0 --disable-retries --prefill {PREFILL}"
    for decode in (DECODE, SPARE_DECODE):
        direct = kvgate(f"{serve} --decode {decode}")
        for _ in range(5):
            complete(direct.url)
    limit = audit(server_pid, "--duration", "1s")["held_bytes"] + ROOM_BYTES
    cgroup.set_limit(limit)
    leaky = kvgate(f"{shim_flags} --engine {DECODE} --drain-before 75s")
    # The spare shares its cgroup with the whole test run, whose growth is no reason to drain.
    spare = kvgate(f"{shim_flags} --engine {SPARE_DECODE} --drain-before 0")
    gateways = [kvgate(f"{serve} --decode {leaky.url} --decode {spare.url}") for _ in range(2)]

    is_over = threading.Event()

    def send_requests(gateway):
        count = 0
        while not is_over.is_set():
            complete(gateway.url)
            assert series(spare.url)['kvgate_decode_verdict{verdict="growing"}'] == 0
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(send_requests, gateway) for gateway in 2 * gateways]
        try:
            (tmp_path / "switch").touch()
            wait_until(lambda: not is_healthy(leaky.url), 600, users)
            # A kubelet restarts the engine when the shim's health check fails.
            (tmp_path / "switch").unlink()
            subprocess.run([REAL_VLLM, "down", "decode"], check=True)
            start_leaky_decode()
            wait_until(lambda: series(leaky.url)["kvgate_shim_slots_in_use"] > 0, 120, users)
        finally:
            is_over.set()
        answered = [user.result() for user in users]

    (saved,) = reports.glob("*.json")
    report = json.loads(saved.read_text())
    owner = report["owners"][0]
    names = {process["pid"]: process["name"] for process in report["processes"]}
    print(
        f"[{answered} answered; {owner['python'][0]} in {names[owner['pid']]} adds "
        f"{owner['bytes_per_min'] / 2**20:.0f} of {report['growth_bytes_per_min'] / 2**20:.0f} "
        f"MiB/min; drained at {report['ceiling']['used_bytes'] >> 20} of {limit >> 20} MiB]",
        end=" ",
    )
    assert owner["python"][0]["file"] == str(tmp_path / PLUGIN.name), owner
    assert owner["python"][0]["line"] == marked_line(PLUGIN, "leak")
    assert "Worker" in names[owner["pid"]] and not owner["uncertain"]
    assert report["ceiling"]["is_cgroup"] and report["ceiling"]["used_bytes"] < limit
    assert cgroup.oom_kills() == 0 and min(answered) > 0
    assert series(leaky.url)["kvgate_shim_restarts_total"] == 1
