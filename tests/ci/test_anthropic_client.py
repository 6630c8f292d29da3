"""Anthropic's own client, through the gateway, before a worker that replays SGLang's replies."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import anthropic
import pytest

RECORDED = Path(__file__).parents[2] / "cli" / "tests" / "captures" / "sglang" / "exchanges.json"
WHOLE, STREAMED = (
    case for case in json.loads(RECORDED.read_text()) if case["path"] == "/v1/messages"
)
ASKED = {"model": "smol", "max_tokens": 4, "messages": WHOLE["request"]["messages"]}
TEXT = json.loads(WHOLE["single"])["content"][0]["text"]


class Replay(BaseHTTPRequestHandler):
    def reply(self, text, kind="application/json"):
        self.send_response(200)
        self.send_header("content-type", kind)
        self.end_headers()
        self.wfile.write(text.encode())

    def do_GET(self):
        self.reply('{"data": [{"id": "smol"}]}')

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not request.get("stream"):
            return self.reply(WHOLE["decode"])
        events = STREAMED["decode"]
        is_cut = request.get("system") == "break off"
        after_a_token = events.index("\n\n", events.index("content_block_delta")) + 10
        self.reply(events[:after_a_token] if is_cut else events, "text/event-stream")

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def url(kvgate):
    with ThreadingHTTPServer(("127.0.0.1", 0), Replay) as server:
        threading.Thread(target=server.serve_forever).start()
        worker = f"127.0.0.1:{server.server_port}"
        flags = f"--kv-connector sglang --client-key sesame --prefill {worker} --decode {worker}"
        try:
            yield kvgate(f"serve --port 0 --prometheus-port 0 {flags}").url
        finally:
            server.shutdown()


def client_of(url, key="sesame"):
    return anthropic.Anthropic(base_url=url, api_key=key, max_retries=0)


def test_messages_whole_and_streamed(url):
    assert client_of(url).messages.create(**ASKED).content[0].text == TEXT != ""
    with client_of(url).messages.stream(**ASKED) as stream:
        assert stream.get_final_text() == TEXT


def test_errors_become_the_clients_own_exceptions(url):
    with pytest.raises(anthropic.AuthenticationError):
        client_of(url, "guess").messages.create(**ASKED)
    with pytest.raises(anthropic.APIStatusError, match="broke off"):
        list(client_of(url).messages.create(system="break off", stream=True, **ASKED))
