"""HTTP clients and servers for every tier."""

import http.client
import json
import socket
import threading
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlsplit

DEPLOY = Path(__file__).parents[2] / "deploy"
ENGINE = "engine --sim --port 0 --transport quic --pool 16MiB"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def fetch(url, body=None):
    data = body and json.dumps(body).encode()
    return urllib.request.urlopen(url, data, timeout=60).read().decode()


def begin(url, body, headers=None, path=None):
    """Sends a request, by default for a completion. Closing the connection abandons it."""
    connection = http.client.HTTPConnection(urlsplit(url).netloc, timeout=600)
    path = path or urlsplit(url).path or "/v1/completions"
    data = body if isinstance(body, bytes | None) else json.dumps(body)
    headers = {"content-type": "application/json", **(headers or {})}
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def send(url, body, headers=None, path=None):
    reply = begin(url, body, {"connection": "close", **(headers or {})}, path).getresponse()
    reply.body = reply.read()
    return reply


def workers_of(gateway):
    return json.loads(fetch(f"{gateway.url}/workers"))["workers"]


class Handler(BaseHTTPRequestHandler):
    def answer(self, content, status=200, kind="application/json"):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass


@contextmanager
def serving(handler, **state):
    """Serves on loopback. `state` becomes attributes of the server."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        vars(server).update(state, address=f"127.0.0.1:{server.server_port}")
        server.url = f"http://{server.address}"
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()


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
