"""Two tenants on real vLLM. Run it with `scripts/test --vllm`."""

import pytest
from servers import DECODE, PREFILL, metric, real_vllm, seconds_until
from tenancy import KEYS, OPENAI_AND_ANTHROPIC, call, check_responses_are_private, new_request

SERVE = f"serve --port 0 --prometheus-port 0 --prefill {PREFILL} --decode {DECODE} {KEYS}"


@pytest.fixture(scope="module", autouse=True)
def engines():
    real_vllm("up", ARGS="--enable-scale-out", VLLM_ENABLE_RESPONSES_API_STORE="1")
    yield
    real_vllm("down")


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
def test_only_its_sender_finds_a_prompt_cached(kvgate, path):
    url, body = kvgate(SERVE).url + path, new_request(path)
    assert hits(url, "ann", body) == [False, False]
    assert hits(url, "ann2", body) == [True, True]
    assert hits(url, "bob", body) == [False, False]


def test_a_stored_response_is_its_tenants_alone(kvgate):
    check_responses_are_private(kvgate(SERVE).url, kvgate(SERVE).url)


def test_kv_events_tell_whose_blocks_prefill_has(kvgate):
    gateway = kvgate(
        f"{SERVE} --prefill-policy kv_aware --kv-events-port 5601 --kv-replay-port 5602"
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
