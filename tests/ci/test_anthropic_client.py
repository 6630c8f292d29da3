"""Anthropic's own client, through the gateway, before a worker that replays SGLang's replies."""

import json
from pathlib import Path

import anthropic
import pytest
from cluster import Handler, serving

RECORDED = Path(__file__).parents[2] / "benches" / "captures" / "sglang" / "exchanges.json"
WHOLE, STREAMED = (
    case for case in json.loads(RECORDED.read_text()) if case["path"] == "/v1/messages"
)
ASKED = {"model": "smol", "max_tokens": 4, "messages": WHOLE["request"]["messages"]}
TEXT = json.loads(WHOLE["single"])["content"][0]["text"]


class Replay(Handler):
    def do_GET(self):
        self.answer(b'{"data": [{"id": "smol"}]}')

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not request.get("stream"):
            return self.answer(WHOLE["decode"].encode())
        events = STREAMED["decode"].encode()
        is_cut = request.get("system") == "break off"
        after_a_token = events.index(b"\n\n", events.index(b"content_block_delta")) + 10
        self.answer(events[:after_a_token] if is_cut else events, kind="text/event-stream")


@pytest.fixture(scope="module")
def url(kvgate):
    with serving(Replay) as worker:
        workers = f"--prefill {worker.url} --decode {worker.url}"
        yield kvgate.gateway(f"--kv-connector sglang --client-key sesame {workers}").url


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
