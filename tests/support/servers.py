"""What the tests on real vLLM share: its servers, their right answers, and a decode that stalls."""

import http.client
import json
import os
import re
import shutil
import statistics
import subprocess
import threading
import time
import urllib.request
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

MANUAL = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text()
REAL_VLLM = Path(__file__).parents[2] / "scripts" / "real-vllm"
PREFILL, DECODE, SINGLE = (f"http://127.0.0.1:{port}" for port in (8100, 8200, 8300))
GREEDY = {"model": "smol", "temperature": 0, "max_tokens": 8}
FILLER = "The river runs past the old mill and under the stone bridge to the sea. "
QUESTION = [{"role": "user", "content": "Explain why the sky is blue."}]
PROMPTS = {
    "short": "The capital of France is",
    "long": FILLER * 12 + "In summary, the history of Rome",
    "name": "My name is Alice and I live in Lisbon. My name is",
    "code": "def add(a, b):\n    return",
    "shim": "Three colours of the rainbow are",
}
STATE = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "kvgate-tools" / "real-vllm"


def real_vllm(*arguments, **environment):
    subprocess.run([REAL_VLLM, *arguments], check=True, env={**os.environ, **environment})


def install_plugin(name, folder):
    """Puts `programs/NAME.py` in `folder`. Returns the variables with which vLLM loads it."""
    shutil.copy(Path(__file__).parent / "programs" / f"{name}.py", folder)
    metadata = folder / f"{name}-1.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    entry_point = f"[vllm.general_plugins]\n{name} = {name}:register\n"
    (metadata / "entry_points.txt").write_text(entry_point)
    return {"PYTHONPATH": str(folder)}


def client_of(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="unused", max_retries=0, timeout=180)


def complete(url, prompt, **more):
    reply = client_of(url).completions.create(prompt=prompt, **{**GREEDY, **more})
    return [choice.text for choice in sorted(reply.choices, key=lambda choice: choice.index)]


def chat(url):
    reply = client_of(url).chat.completions.create(messages=QUESTION, **GREEDY)
    return reply.choices[0].message.content


def metric(url, name, label=""):
    """The sum of a metric's series, or of those in which a label has the value `label`.

    kvgate's counters appear with their first event, so one that the manual names may be missing.
    Any other name that the page does not declare is a mistake in the test.
    """
    page = urllib.request.urlopen(url if url.endswith("/metrics") else f"{url}/metrics").read()
    families = list(text_string_to_metric_families(page.decode()))
    known = {family.name + end for family in families for end in ("", "_total", "_sum", "_count")}
    is_counter_in_manual = name.endswith("_total") and re.search(f"`{name}[`{{]", MANUAL)
    assert name in known or is_counter_in_manual, f"no metric {name}"
    samples = (sample for family in families for sample in family.samples if sample.name == name)
    return sum(sample.value for sample in samples if not label or label in sample.labels.values())


def transferred():
    return metric(DECODE, "vllm:prompt_tokens_by_source_total", "external_kv_transfer")


def blocks_held():
    return metric(PREFILL, "vllm:kv_cache_usage_perc") + metric(DECODE, "vllm:kv_cache_usage_perc")


def seconds_until(condition, limit=60):
    start = time.monotonic()
    while not condition():
        assert time.monotonic() - start < limit, "the condition never came true"
        time.sleep(0.05)
    return time.monotonic() - start


def begin(url, prompt, **more):
    """Sends a request. Closing the connection abandons it."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc)
    connection.request("POST", "/v1/completions", json.dumps({**GREEDY, "prompt": prompt, **more}))
    return connection


def unseen():
    """Makes a prompt new to every prefix cache, and leaves its answer the same."""
    return {"extra_body": {"cache_salt": uuid.uuid4().hex}}


def pid_of(role):
    return int((STATE / f"{role}.pid").read_text())


def cpu_seconds(role):
    """Of the server's whole process group."""
    ticks = 0
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            fields = path.read_text().rpartition(") ")[2].split()
        except OSError:
            continue
        if int(fields[2]) == pid_of(role):
            ticks += int(fields[11]) + int(fields[12])
    return ticks / os.sysconf("SC_CLK_TCK")


def report_speed(url, seconds_so_far):
    """Prints the median of 21 transfers of one prompt, and then what the idle servers use."""
    times = []
    for _ in range(22):
        before = seconds_so_far()
        complete(url, PROMPTS["long"], max_tokens=1, **unseen())
        seconds_until(lambda before=before: seconds_so_far() > before)
        times.append(seconds_so_far() - before)
    seconds_until(lambda: blocks_held() == 0)
    before = [cpu_seconds("prefill"), cpu_seconds("decode")]
    time.sleep(10)
    idle = [
        (cpu_seconds(role) - it) * 10
        for role, it in zip(("prefill", "decode"), before, strict=True)
    ]
    print(f"[transfer {statistics.median(times[1:]) * 1e3:.1f} ms;", end=" ")
    print(f"idle: prefill {idle[0]:.1f}%, decode {idle[1]:.1f}% of a core]", end=" ")


@pytest.fixture(scope="session")
def right():
    """A single instance's answers. It is stopped again, to leave its core and memory free."""
    real_vllm("up", "single")
    try:
        answers = {name: complete(SINGLE, prompt)[0] for name, prompt in PROMPTS.items()}
        return {**answers, "chat": chat(SINGLE)}
    finally:
        real_vllm("down", "single")


class StallOnce(BaseHTTPRequestHandler):
    """Stands before decode, and keeps the first POST to itself until its sender leaves."""

    def do_GET(self, body=None):
        upstream = http.client.HTTPConnection(urlsplit(DECODE).netloc)
        upstream.request(self.command, self.path, body, dict(self.headers))
        reply = upstream.getresponse()
        content = reply.read()
        self.send_response(reply.status)
        self.send_header("content-type", reply.getheader("content-type", "text/plain"))
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        if self.server.held:
            return self.do_GET(body)
        self.server.held = body
        self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def stalling():
    with ThreadingHTTPServer(("127.0.0.1", 0), StallOnce) as server:
        server.url, server.held = f"http://127.0.0.1:{server.server_port}", None
        threading.Thread(target=server.serve_forever).start()
        yield server
        server.shutdown()
