"""The gateway before real SGLang on CPU. Run it with `scripts/test --sglang`.

With RECORD=1, it also saves the engines' replies in benches/captures/sglang, for CI to replay.
"""

import json
import os
import random
import urllib.error
from concurrent.futures import ThreadPoolExecutor

import anthropic
import pytest
from cluster import begin, fetch, send
from servers import (
    DECODE,
    FILLER,
    GREEDY,
    PAIR,
    PREFILL,
    PROMPTS,
    QUESTION,
    ROOT,
    SINGLE,
    answers_of,
    check_text,
    client_of,
    complete,
    metric,
    real_sglang,
    seconds_until,
)

SAMPLING = {"temperature": 0, "max_new_tokens": 4}
LOGPROBS = {
    "return_logprob": True,
    "logprob_start_len": 0,
    "top_logprobs_num": 2,
    "token_ids_logprob": [5, 6],
    "sampling_params": SAMPLING,
}
BRIEF = {**GREEDY, "max_tokens": 4}
ECHO = {**BRIEF, "prompt": PROMPTS["short"], "echo": True, "logprobs": 1}
RESPONSE = {"model": "smol", "temperature": 0, "input": QUESTION, "max_output_tokens": 8}
CASES = [
    ("/v1/chat/completions", {**BRIEF, "messages": QUESTION}),
    ("/v1/chat/completions", {**BRIEF, "messages": QUESTION, "stream": True}),
    ("/v1/messages", {**BRIEF, "messages": QUESTION}),
    ("/v1/messages", {**BRIEF, "messages": QUESTION, "stream": True}),
    ("/v1/completions", ECHO),
    ("/v1/completions", {**ECHO, "stream": True}),
    ("/generate", {"text": PROMPTS["code"], **LOGPROBS}),
    ("/generate", {"text": [PROMPTS["name"], PROMPTS["shim"]], **LOGPROBS}),
]


def reply_to(url, body):
    reply = send(url, body)
    assert reply.status == 200, reply.body
    return reply.body.decode()


@pytest.fixture(scope="module")
def single():
    with real_sglang.running("single"):
        return {**answers_of(SINGLE), "cases": [reply_to(SINGLE + path, it) for path, it in CASES]}


@pytest.fixture(scope="module", params=[1, 2], ids=["one rank", "two prefill ranks"])
def gateway(request, single, kvgate):
    ranks = {"SGLANG_CPU_OMP_THREADS_BIND": "0|1", "ARGS_PREFILL": "--dp-size 2"}
    with real_sglang.running(**(ranks if request.param > 1 else {})):
        gateway = kvgate.gateway(
            f"--kv-connector sglang --policy round_robin --disable-retries {PAIR} "
            f"--intra-node-data-parallel-size {request.param}"
        )
        gateway.ranks = request.param
        yield gateway
        gateway.process.kill()


def test_text_equals_a_single_servers(gateway, single):
    # Twice, so that a stream goes through each rank.
    check_text(gateway.url, single, ("short", "long", "name"))
    check_text(gateway.url, single, ("code",))
    assert client_of(gateway.url).responses.create(**RESPONSE).output_text == single["chat"]


def test_anthropics_client(gateway, single):
    client = anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0)
    asked = {"model": "smol", "max_tokens": 8, "messages": QUESTION}
    greedy = {"extra_body": {"temperature": 0}}
    assert client.messages.create(**asked, **greedy).content[0].text == single["chat"]
    with client.messages.stream(**asked, **greedy) as stream:
        assert stream.get_final_text() == single["chat"]


def test_samples_are_merged(gateway, single):
    prompts = [PROMPTS["name"], PROMPTS["code"]]
    assert complete(gateway.url, prompts, n=2) == [single["name"]] * 2 + [single["code"]] * 2
    texts, usage = ["", ""], None
    for chunk in client_of(gateway.url).chat.completions.create(
        messages=QUESTION, n=2, stream=True, stream_options={"include_usage": True}, **GREEDY
    ):
        usage = chunk.usage
        for choice in chunk.choices:
            texts[choice.index] += choice.delta.content or ""
    assert (texts, usage.completion_tokens) == ([single["chat"]] * 2, 16)


def logprobs_in(value, path=""):
    """Each number among the log probabilities, with the names that lead to it."""
    if isinstance(value, dict):
        members = value.items()
        return [found for name, item in members for found in logprobs_in(item, f"{path}/{name}")]
    if isinstance(value, list):
        return [found for item in value for found in logprobs_in(item, path)]
    return [(path, value)] if "logprob" in path and isinstance(value, int | float) else []


def test_the_prompts_log_probabilities_equal_a_single_servers(gateway, single):
    for (path, body), right in list(zip(CASES, single["cases"], strict=True))[4:]:
        found = []
        for text in (reply_to(gateway.url + path, body), right):
            events = [line[6:] for line in text.splitlines() if line.startswith("data: {")]
            numbers = logprobs_in([json.loads(event) for event in events or [text]])
            # Streams differ in how many tokens an event holds.
            found.append([number for _, number in sorted(numbers, key=lambda entry: entry[0])])
        assert len(found[1]) > 10 and found[0] == pytest.approx(found[1], abs=1e-3), body


def test_pages_and_refusals(gateway):
    assert json.loads(fetch(f"{gateway.url}/get_model_info"))["is_generation"]
    flags = fetch(f"{gateway.url}/server_info")
    assert "max_total_tokens" in flags and "127.0.0.1" not in flags and "8998" not in flags
    with pytest.raises(urllib.error.HTTPError, match="400"):
        fetch(f"{gateway.url}/v1/score", {"query": "a", "items": ["b"]})


def held():
    """The requests and tokens in both engines, by their schedulers' own count."""
    pages = [json.loads(fetch(f"{url}/v1/loads")) for url in (PREFILL, DECODE)]
    counts = ("num_running_reqs", "num_waiting_reqs", "num_used_tokens")
    return sum(load[count] for page in pages for load in page["loads"] for count in counts)


ENDLESS = {"model": "smol", "temperature": 0, "max_tokens": 1500, "ignore_eos": True}
COUNTING = [{"role": "user", "content": "Go on without end: " + FILLER * 6}]


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/v1/completions", {**ENDLESS, "prompt": FILLER}),
        ("/v1/chat/completions", {**ENDLESS, "messages": COUNTING}),
        ("/v1/messages", {**ENDLESS, "messages": COUNTING}),
        ("/v1/responses", {**RESPONSE, "input": COUNTING, "max_output_tokens": 1500}),
        (
            "/generate",
            {"text": FILLER, "sampling_params": {"max_new_tokens": 1500, "ignore_eos": True}},
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_client_that_leaves_frees_both_legs(gateway, path, body, stream):
    if gateway.ranks > 1 and not stream:
        pytest.skip("the streams show it for several ranks")
    left = lambda: metric(gateway.metrics_url, "kvgate_requests_total", "client_left")  # noqa: E731
    before = left()
    connection = begin(gateway.url + path, {**body, "stream": stream})
    seconds_until(lambda: held() > 0)
    connection.close()
    seconds_until(lambda: held() == 0, 15)
    seconds_until(lambda: left() == before + 1)


def test_record(gateway, single):
    if not os.getenv("RECORD") or gateway.ranks > 1:
        pytest.skip("RECORD=1 saves the replies of one rank")
    exchanges = []
    for (path, body), right in zip(CASES, single["cases"], strict=True):
        room = {"bootstrap_host": "127.0.0.1", "bootstrap_port": 8998}
        leg = {**body, **room, "bootstrap_room": random.getrandbits(60)}
        with ThreadPoolExecutor() as pool:
            prefill = pool.submit(reply_to, PREFILL + path, {**leg, "stream": False})
            legs = {"decode": reply_to(DECODE + path, leg), "prefill": prefill.result()}
        exchanges.append({"path": path, "request": body, **legs, "single": right})
    folder = ROOT / "benches" / "captures" / "sglang"
    (folder / "exchanges.json").write_text(json.dumps(exchanges, indent=1) + "\n")
    page = json.loads(fetch(f"{DECODE}/model_info"))
    page |= {name: "smol" for name in page if name.endswith("_path")}
    (folder / "model_info.json").write_text(json.dumps(page) + "\n")
