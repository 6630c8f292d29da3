"""What the tests of deploy/ share."""

import json
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

DEPLOY = Path(__file__).parents[2] / "deploy"
ENGINE = "engine --sim --port 0 --transport quic --pool 16MiB"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch(url, body=None):
    data = body and json.dumps(body).encode()
    return urllib.request.urlopen(url, data, timeout=60).read().decode()


def answers(probe):
    try:
        return probe() is not None
    except OSError:
        return False


@contextmanager
def under_load(url, users=4):
    """Streams without a pause. Any request that fails or breaks off fails the test."""
    is_over, answered = threading.Event(), []

    def user():
        while not is_over.is_set():
            request = {"prompt": "a river " * 20, "max_tokens": 30, "stream": True}
            stream = fetch(f"{url}/v1/completions", request)
            assert stream.endswith("data: [DONE]\n\n"), stream
            answered.append(True)

    with ThreadPoolExecutor(users) as pool:
        running = [pool.submit(user) for _ in range(users)]
        try:
            yield answered
        finally:
            is_over.set()
            for future in running:
                future.result()
