"""A regular vLLM beside a pair, behind two gateways. Run it with `scripts/test --vllm`."""

import json
import urllib.request

import openai
import pytest
from servers import (
    DECODE,
    PREFILL,
    PROMPTS,
    QUESTION,
    SINGLE,
    client_of,
    complete,
    metric,
    real_vllm,
    seconds_until,
    transferred,
    unseen,
)


@pytest.fixture(scope="module")
def gateways(right, kvgate):
    real_vllm(
        "up",
        "prefill",
        "decode",
        "single",
        VLLM_ENABLE_RESPONSES_API_STORE="1",
        VLLM_SERVER_DEV_MODE="1",
    )
    serve = (
        f"serve --port 0 --prometheus-port 0 --prefill {PREFILL} --decode {DECODE} "
        f"--worker-urls {SINGLE} --prefill-min-tokens 100 --admin-key sesame "
        "--wait-for-full-engines"
    )
    yield kvgate(serve), kvgate(serve)
    real_vllm("down")


def test_the_pair_and_the_regular_worker_give_the_same_text(gateways, right):
    url = gateways[0].url
    served = metric(SINGLE, "vllm:request_success_total")
    before = transferred()
    assert complete(url, PROMPTS["long"], **unseen()) == [right["long"]]
    seconds_until(lambda: transferred() > before)
    assert complete(url, [PROMPTS["long"], PROMPTS["short"]]) == [right["long"], right["short"]]
    assert complete(url, PROMPTS["short"]) == [right["short"]]
    seconds_until(lambda: metric(SINGLE, "vllm:request_success_total") == served + 3)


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
        seconds_until(lambda engine=engine: metric(engine, "vllm:kv_cache_usage_perc") == 0)
        assert metric(engine, "vllm:num_requests_waiting") == 0
    key = {"authorization": "Bearer sesame"}
    call = urllib.request.Request(f"{gateways[0].url}/reset_prefix_cache", b"", key)
    results = json.load(urllib.request.urlopen(call))["results"]
    assert [result["reply"] for result in results] == [{"success": True}] * 3
