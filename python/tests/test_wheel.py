"""The one wheel, as pip has installed it."""

import os
import subprocess
import sysconfig
from importlib import metadata
from pathlib import Path

import tomllib

SCRIPTS = sysconfig.get_path("scripts")


def kvgate(*arguments):
    """Runs the wheel's binary, with no other program on the PATH."""
    options = {"env": {**os.environ, "PATH": SCRIPTS}, "text": True, "timeout": 120}
    return subprocess.check_output(["kvgate", *arguments], **options)


def test_its_binary_has_its_version_and_the_demo_answers():
    assert kvgate("--version").split() == ["kvgate", metadata.version("kvgate")]
    assert "confirmed and checksummed" in kvgate("demo", "--sim", "--prompt", "Why?")


def test_it_declares_what_the_package_from_source_does():
    source = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    wheel = metadata.distribution("kvgate")
    plugins = {it.group: {it.name: it.value} for it in wheel.entry_points}
    assert plugins == source["entry-points"]
    assert wheel.metadata["Requires-Python"] == source["requires-python"]
