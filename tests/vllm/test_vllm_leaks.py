"""Leaks in torch, in real vLLM and in a real cgroup. Run it with `scripts/test --vllm`."""

import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cgroups import Cgroup
from cluster import send
from python_leaks import assert_lines_are_named, audit, marked_line
from servers import (
    DECODE,
    PREFILL,
    PROGRAMS,
    SINGLE,
    ask_at_random,
    install_plugin,
    metric,
    real_vllm,
)

PLUGIN = PROGRAMS / "leaky_plugin.py"
VLLM_PYTHON = real_vllm.state / "env" / "bin" / "python"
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
        command = cgroup.wrap(real_vllm.script, "up", "decode")
        subprocess.run(command, check=True, env={**os.environ, **leaky})
        return real_vllm.pid_of("decode")

    real_vllm("up", "prefill", "single", CONNECTOR_SINGLE="NixlConnector")
    yield start
    real_vllm("down")


def test_a_leak_in_the_worker_is_named_and_drained_with_no_failed_request(
    start_leaky_decode, cgroup, kvgate, tmp_path
):
    reports = tmp_path / "reports"
    server_pid = start_leaky_decode()
    shim_flags = f"--find-engine --report-dir {reports}"
    serve = f"--disable-retries --prefill {PREFILL}"
    for decode in (DECODE, SINGLE):
        direct = kvgate.gateway(f"{serve} --decode {decode}")
        for _ in range(5):
            ask_at_random(direct.url)
    limit = audit(server_pid, "--duration", "1s")["held_bytes"] + ROOM_BYTES
    cgroup.set_limit(limit)
    leaky = kvgate.shim(DECODE, f"{shim_flags} --drain-before 75s")
    # The spare shares its cgroup with the whole test run, whose growth is no reason to drain.
    spare = kvgate.shim(SINGLE, f"{shim_flags} --drain-before 0")
    gateways = [
        kvgate.gateway(f"{serve} --decode {leaky.url} --decode {spare.url}") for _ in range(2)
    ]

    is_over = threading.Event()

    def send_requests(gateway):
        count = 0
        while not is_over.is_set():
            ask_at_random(gateway.url)
            assert metric(spare.url, "kvgate_decode_verdict", "growing") == 0
            count += 1
        return count

    with ThreadPoolExecutor() as pool:
        users = [pool.submit(send_requests, gateway) for gateway in 2 * gateways]
        try:
            (tmp_path / "switch").touch()
            wait_until(lambda: send(f"{leaky.url}/health", None).status != 200, 600, users)
            # A kubelet restarts the engine when the shim's health check fails.
            (tmp_path / "switch").unlink()
            real_vllm("down", "decode")
            start_leaky_decode()
            wait_until(lambda: metric(leaky.url, "kvgate_shim_slots_in_use") > 0, 120, users)
        finally:
            is_over.set()
        answered = [user.result() for user in users]

    (saved,) = reports.glob("*.json")
    report = json.loads(saved.read_text())
    owner = report["owners"][0]
    names = {process["pid"]: process["name"] for process in report["processes"]}
    assert owner["python"][0]["file"] == str(tmp_path / PLUGIN.name), owner
    assert owner["python"][0]["line"] == marked_line(PLUGIN, "leak")
    assert "Worker" in names[owner["pid"]] and not owner["uncertain"]
    assert report["ceiling"]["is_cgroup"] and report["ceiling"]["used_bytes"] < limit
    assert cgroup.oom_kills() == 0 and min(answered) > 0
    assert metric(leaky.url, "kvgate_shim_restarts_total") == 1
