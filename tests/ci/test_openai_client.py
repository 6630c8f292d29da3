"""OpenAI's own client, through the gateway and a shim, before simulated engines."""

import openai
import pytest
from servers import client_of

MESSAGES = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "sim", "temperature": 0, "max_tokens": 12}


def start_cluster(kvgate):
    engine = "engine --sim --port 0 --transport quic --on-transfer-failure fail --role"
    prefill, decode = kvgate(f"{engine} prefill"), kvgate(f"{engine} decode")
    shim = kvgate.shim(decode.url, f"--pid {decode.process.pid}")
    flags = f"--kv-connector kvtransfer --prefill {prefill.url} --decode {shim.url}"
    return client_of(kvgate.gateway(flags).url), decode


@pytest.fixture(scope="module")
def client(kvgate):
    return start_cluster(kvgate)[0]


def test_models(client):
    assert [model.id for model in client.models.list()] == ["sim"]


def test_chat_whole_and_streamed(client):
    raw = client.chat.completions.with_raw_response.create(messages=MESSAGES, **GREEDY)
    assert raw.headers["x-kv-transfer"].startswith("outcome=ok")
    whole = raw.parse()
    assert len(whole.choices[0].message.content.split()) == whole.usage.completion_tokens == 12

    options = {"include_usage": True}
    with client.chat.completions.stream(messages=MESSAGES, stream_options=options, **GREEDY) as s:
        chunks = [event.chunk for event in s if event.type == "chunk"]
    text = "".join(chunk.choices[0].delta.content for chunk in chunks if chunk.choices)
    assert (text, chunks[-1].usage) == (whole.choices[0].message.content, whole.usage)


def test_completions_whole_and_streamed(client):
    whole = client.completions.create(prompt="Hello", **GREEDY).choices[0]
    chunks = list(client.completions.create(prompt="Hello", stream=True, **GREEDY))
    assert "".join(chunk.choices[0].text for chunk in chunks) == whole.text != ""
    assert chunks[-1].choices[0].finish_reason == whole.finish_reason == "length"


def test_errors_become_the_clients_own_exceptions(client):
    with pytest.raises(openai.NotFoundError):
        client.completions.create(model="other", prompt="Hello")
    with pytest.raises(openai.BadRequestError, match="temperature"):
        client.completions.create(model="sim", prompt="Hello", temperature=9)


def test_a_stream_that_dies_raises(kvgate):
    client, decode = start_cluster(kvgate)
    stream = client.completions.create(model="sim", prompt="Hello", max_tokens=60_000, stream=True)
    next(stream)
    decode.process.kill()
    with pytest.raises(openai.APIError, match="broke off"):
        list(stream)
