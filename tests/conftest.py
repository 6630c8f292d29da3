"""Starts kvgate's services for the tests that need Python. KVGATE names the binary."""

import os
import subprocess
from dataclasses import dataclass

import pytest
from servers import right, stalling  # noqa: F401 (fixtures)


@dataclass
class Service:
    process: subprocess.Popen
    url: str
    metrics_url: str


@pytest.fixture(scope="module")
def kvgate():
    """kvgate("engine --sim") starts a service, which runs until the module's tests are over."""
    binary, processes = os.environ["KVGATE"], []

    def start(arguments):
        command = [binary, "tethered", str(os.getpid()), "--", binary, *arguments.split()]
        process = subprocess.Popen([*command, "--log-level", "warn"], stdout=subprocess.PIPE)
        processes.append(process)
        words = process.stdout.readline().decode().split()
        urls = [word.rstrip(",") for word in words if word.startswith("http://")]
        assert urls, f"kvgate {arguments} did not start"
        return Service(process, urls[-1], urls[0])

    yield start
    for process in reversed(processes):
        process.kill()
        process.communicate()
