"""Two tenants send the same image to real vLLM, which caches it whatever the salt."""

import base64
import json
import os

import pytest
from servers import GREEDY, SINGLE, metric, real_vllm, seconds_until
from tenancy import KEYS, call

ONE_TILE = '--limit-mm-per-prompt {"image":1} --mm-processor-kwargs {"size":{"longest_edge":512}}'


@pytest.fixture(scope="module", autouse=True)
def engine():
    with real_vllm.running("single", MODEL=str(real_vllm.state / "vision-model"), ARGS=ONE_TILE):
        yield


def ask(url, key, body):
    """Whether the engine found the image in its cache, by its own counters, and the answer."""
    queries, hits = (metric(SINGLE, f"vllm:mm_cache_{name}_total") for name in ("queries", "hits"))
    status, reply = call(url, key, body)
    assert status == 200, reply
    seconds_until(lambda: metric(SINGLE, "vllm:mm_cache_queries_total") > queries)
    reply = json.loads(reply)
    answer = reply["output"][0]["content"] if "output" in reply else reply["choices"][0]["message"]
    return metric(SINGLE, "vllm:mm_cache_hits_total") > hits, answer


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/responses"])
def test_only_its_sender_finds_an_image_cached(launch, path):
    pixmap = b"P6 32 32 255\n" + os.urandom(32 * 32 * 3)
    image = f"data:image/x-portable-pixmap;base64,{base64.b64encode(pixmap).decode()}"
    if path == "/v1/responses":
        content = [{"type": "input_image", "image_url": image, "detail": "auto"}]
        body = {**GREEDY, "input": [{"role": "user", "content": content}], "max_output_tokens": 8}
    else:
        content = [{"type": "image_url", "image_url": {"url": image}}]
        body = {**GREEDY, "messages": [{"role": "user", "content": content}]}
    url = launch.gateway(f"--worker-urls {SINGLE} {KEYS}").url + path
    _, right = ask(SINGLE + path, "", body)
    answers = [ask(url, key, body) for key in ("ann", "ann2", "bob")]
    assert answers == [(False, right), (True, right), (False, right)]
