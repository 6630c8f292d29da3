"""Starts processes for the tests that need Python. KVGATE names the binary."""

import os
import subprocess
from dataclasses import dataclass

import pytest


@dataclass
class Service:
    process: subprocess.Popen
    url: str
    metrics_url: str


@pytest.fixture(scope="module")
def spawn():
    """spawn(command) starts a process, which runs until the module's tests are over."""
    processes = []

    def start(command, **options):
        tethered = [os.environ["KVGATE"], "tethered", str(os.getpid()), "--", *command]
        processes.append(subprocess.Popen(tethered, **options))
        return processes[-1]

    yield start
    for process in reversed(processes):
        process.kill()
        process.communicate()


@pytest.fixture(scope="module")
def kvgate(spawn):
    """kvgate("engine --sim") starts a service, and waits until it is ready."""

    def start(arguments, **environment):
        environment = {**os.environ, **environment}
        command = [environment["KVGATE"], *arguments.split(), "--log-level", "warn"]
        process = spawn(command, stdout=subprocess.PIPE, env=environment)
        words = process.stdout.readline().decode().split()
        urls = [word.rstrip(",") for word in words if word.startswith("http://")]
        assert urls, f"kvgate {arguments} did not start"
        return Service(process, urls[-1], urls[0])

    return start
