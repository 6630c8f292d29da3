"""Tenants and replicas, on a pair and a regular vLLM. Run it with `scripts/test --vllm`."""

import json

import openai
import pytest
from servers import (
    DECODE,
    PAIR,
    PREFILL,
    PROMPTS,
    QUESTION,
    SINGLE,
    blocks_held,
    client_of,
    complete,
    metric,
    real_vllm,
    seconds_until,
    served,
    transferred,
    unseen,
)
from tenancy import KEYS, OPENAI_AND_ANTHROPIC, call, check_responses_are_private, new_request

TENANTS = f"{PAIR} {KEYS}"


@pytest.fixture(scope="module", autouse=True)
def engines(right):
    knobs = {"VLLM_ENABLE_RESPONSES_API_STORE": "1", "VLLM_SERVER_DEV_MODE": "1"}
    with real_vllm.running("prefill", "decode", "single", ARGS="--enable-scale-out", **knobs):
        yield


@pytest.fixture(scope="module")
def gateways(engines, kvgate):
    flags = "--prefill-min-tokens 100 --admin-key sesame --wait-for-full-engines"
    return [kvgate.gateway(f"{PAIR} --worker-urls {SINGLE} {flags}") for _ in range(2)]


def hits(url, key, body):
    """Whether prefill and decode each found the prompt, by their own counters."""

    def counts(name):
        return [metric(engine, f"vllm:prefix_cache_{name}_total") for engine in (PREFILL, DECODE)]

    queries, before = counts("queries"), counts("hits")
    status, reply = call(url, key, body)
    assert status == 200, reply
    seconds_until(lambda: all(a > b for a, b in zip(counts("queries"), queries, strict=True)))
    return [now > then for now, then in zip(counts("hits"), before, strict=True)]


@pytest.mark.parametrize("path", [*OPENAI_AND_ANTHROPIC, "/inference/v1/generate"])
def test_only_its_sender_finds_a_prompt_cached(launch, path):
    url, body = launch.gateway(TENANTS).url + path, new_request(path)
    assert hits(url, "ann", body) == [False, False]
    assert hits(url, "ann2", body) == [True, True]
    assert hits(url, "bob", body) == [False, False]


def test_a_stored_response_is_its_tenants_alone(launch):
    check_responses_are_private(launch.gateway(TENANTS).url, launch.gateway(TENANTS).url)


def test_kv_events_tell_whose_blocks_prefill_has(launch):
    gateway = launch.gateway(
        f"{TENANTS} --prefill-policy kv_aware --kv-events-port 5601 --kv-replay-port 5602"
    )
    url, body = f"{gateway.url}/v1/completions", new_request("/v1/completions")

    def placed_by_cache(key):
        before = metric(gateway.metrics_url, "kvgate_placements_total", "cached")
        assert call(url, key, body)[0] == 200
        return metric(gateway.metrics_url, "kvgate_placements_total", "cached") > before

    assert not placed_by_cache("ann")
    seconds_until(lambda: placed_by_cache("ann"))
    assert not placed_by_cache("bob")
    assert metric(gateway.metrics_url, "kvgate_kv_event_errors_total") == 0


def test_the_pair_and_the_regular_worker_give_the_same_text(gateways, right):
    url = gateways[0].url
    before, alone = transferred(), served(SINGLE)
    assert complete(url, PROMPTS["long"], **unseen()) == [right["long"]]
    seconds_until(lambda: transferred() > before)
    assert complete(url, [PROMPTS["long"], PROMPTS["short"]]) == [right["long"], right["short"]]
    assert complete(url, PROMPTS["short"]) == [right["short"]]
    seconds_until(lambda: served(SINGLE) == alone + 3)


@pytest.mark.parametrize("owner", [SINGLE, DECODE])
def test_a_stored_response_is_found_through_another_replica(gateways, owner):
    first, second = (client_of(gateway.url).responses for gateway in gateways)
    asked = {"model": "smol", "temperature": 0, "max_output_tokens": 8}
    question = QUESTION if owner == SINGLE else PROMPTS["long"]
    stored = first.create(input=question, **asked)
    assert client_of(owner).responses.retrieve(stored.id).id == stored.id
    assert second.retrieve(stored.id).output_text == stored.output_text
    follow_up = second.create(input="Go on.", previous_response_id=stored.id, **asked)
    assert follow_up.usage.input_tokens > stored.usage.total_tokens

    # vLLM has no route that deletes a response. Its own answer is passed on.
    for responses in (second, client_of(owner).responses):
        with pytest.raises(openai.APIStatusError) as refusal:
            responses.delete(stored.id)
        assert refusal.value.status_code == 405


def test_a_background_response_is_fetched_and_cancelled_through_another_replica(gateways, right):
    first, second = (client_of(gateway.url).responses for gateway in gateways)
    asked = {"model": "smol", "temperature": 0, "input": QUESTION, "background": True}
    short = first.create(max_output_tokens=8, **asked)
    seconds_until(lambda: second.retrieve(short.id).status not in ("queued", "in_progress"))
    assert second.retrieve(short.id).output_text == right["chat"]
    assert second.cancel(first.create(max_output_tokens=1000, **asked).id).status == "cancelled"


def test_the_engines_report_their_load_and_all_take_an_admin_call(gateways):
    for engine in (PREFILL, DECODE, SINGLE):
        seconds_until(lambda engine=engine: blocks_held(engine) == 0)
        assert metric(engine, "vllm:num_requests_waiting") == 0
    status, reply = call(f"{gateways[0].url}/reset_prefix_cache", "sesame", {})
    assert status == 200, reply
    results = json.loads(reply)["results"]
    assert [result["reply"] for result in results] == [{"success": True}] * 3
