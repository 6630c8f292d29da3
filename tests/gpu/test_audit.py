"""The auditor on a real GPU, with torch. Run it with `scripts/test --gpu`."""

import subprocess
import sys

import pytest
from python_leaks import assert_lines_are_named, audit

# It holds 1 GiB on the GPU, and adds as many MiB ten times a second as its argument says.
PROGRAM = """
import sys, time, torch
kept = [torch.ones(1 << 28, device="cuda")]
print("ready", flush=True)
for _ in range(600):
    kept.append(torch.ones(int(sys.argv[1]) << 18, device="cuda"))
    torch.cuda.synchronize()
    time.sleep(0.1)
"""


def bytes_by_nvidia_smi(pid):
    query = ["--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]
    rows = subprocess.check_output(["nvidia-smi", *query], text=True).splitlines()
    return int(dict(row.split(", ") for row in rows)[str(pid)]) << 20


def test_gpu_memory_is_counted_by_process_and_only_a_leak_grows(spawn):
    steady, leaky = (
        spawn([sys.executable, "-c", PROGRAM, step], stdout=subprocess.PIPE) for step in ("0", "20")
    )
    assert steady.stdout.readline() == leaky.stdout.readline() == b"ready\n"

    report = audit(leaky.pid, "--duration", "8s")
    print(report["growing"], report["gpus"], report["blind_spots"])
    assert report["verdict"] == "growing" and "gpu_memory" in report["growing"], report
    (gpu,) = report["gpus"]
    assert gpu["growth_bytes_per_min"] == pytest.approx(600 * 20 << 20, rel=0.15)
    assert gpu["seconds_left"] == pytest.approx(gpu["free_bytes"] / (200 << 20), rel=0.2)

    report = audit(steady.pid, "--duration", "5s")
    print(report["verdict"], report["gpus"], "nvidia-smi:", bytes_by_nvidia_smi(steady.pid))
    assert report["verdict"] == "flat", report
    assert report["processes"][0]["gpu_bytes"] == pytest.approx(
        bytes_by_nvidia_smi(steady.pid), abs=1 << 20
    )
    for process in (steady, leaky):
        process.kill()


def test_a_leak_of_tensors_on_the_host_is_named(spawn):
    (owner,) = assert_lines_are_named(spawn, [(sys.executable, "torch")])
    print(sys.version, owner["library"], owner["python"][0])
