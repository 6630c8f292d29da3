"""Runs the `console` blocks of the README and the manual, and compares their output.

Each line that a page shows must appear in the real output, in order. Numbers, sizes and folders may
differ. `...` stands for any lines, or for the rest of a line.
"""

import os
import re
import subprocess
from pathlib import Path

import pytest
from cluster import free_port

ROOT = Path(__file__).parents[2]
PAGES = [
    page
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    if "```console" in page.read_text()
]
# This command serves until it is stopped. The test uses the binary that is already built.
README_DEMO = "cargo run --no-default-features -- demo"
QUICK_DEMO = "kvgate demo --transport quic --prompt 'Why is the sky blue?'"


def commands_of(page):
    for block in re.findall(r"```console\n(.*?)```", page.read_text(), re.S):
        for entry in re.split(r"^\$ ", block.replace("\\\n", ""), flags=re.M)[1:]:
            command, *shown = entry.splitlines()
            yield command.replace(README_DEMO, QUICK_DEMO), shown


def outline(line):
    line = re.sub(r"[^\s(]*/examples/", "examples/", line)
    line = re.sub(r"\d+(\.\d+)?( ?[KMG]?i?B)?", "0", line)
    return "".join(line.split())


def assert_shows(command, shown, output):
    lines = iter(map(outline, output.splitlines()))
    for line in shown:
        start, is_cut, _ = outline(line).partition("...")
        if start:
            is_found = any(it.startswith(start) if is_cut else it == start for it in lines)
            assert is_found, f"$ {command}\ndid not print: {line}\n\n{output}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_a_pages_commands_print_what_it_shows(page, spawn, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    ports = {port: str(free_port()) for port in ("8000", "8100", "8200", "29000", "30000")}
    environment = {
        **os.environ,
        "PATH": f"{Path(os.environ['KVGATE']).parent}:{os.environ['PATH']}",
        "KVGATE_PORT": ports["30000"],
        "KVGATE_PROMETHEUS_PORT": ports["29000"],
    }
    options = {"cwd": tmp_path, "env": environment, "text": True, "stdout": subprocess.PIPE}
    for command, shown in commands_of(page):
        line = re.sub(r"(?<=:|\s)\d{4,5}\b", lambda it: ports.get(it[0], it[0]), command)
        if line.endswith("&"):
            output = spawn(["sh", "-c", f"exec {line[:-1]}"], **options).stdout.readline()
        else:
            done = subprocess.run(
                line, shell=True, stderr=subprocess.STDOUT, timeout=300, **options
            )
            output = done.stdout
        assert_shows(command, shown, output)


def test_output_that_differs_is_noticed():
    assert_shows("it", ["took 5 ms", "...", "b ..."], "took 12.5 ms\na\nb c")
    for shown in (["took 5 s"], ["b c", "a"], ["b"]):
        with pytest.raises(AssertionError):
            assert_shows("it", shown, "took 12.5 ms\na\nb c")
