"""The gateway before vLLM's MooncakeConnector, over TCP. Run it with `scripts/test --vllm`."""

import pytest
from servers import (
    DECODE,
    FILLER,
    PAIR,
    PREFILL,
    PROMPTS,
    begin_greedy,
    blocks_held,
    check_text,
    complete,
    metric,
    real_vllm,
    seconds_until,
    served,
    stock_knobs,
    transferred,
)


@pytest.fixture(scope="module")
def engines(right, tmp_path_factory):
    knobs = stock_knobs("mooncake", tmp_path_factory.mktemp("plugin"))
    with real_vllm.running(ARGS_DECODE="--no-enable-prefix-caching", **knobs):
        yield


@pytest.fixture
def gateway(engines, launch):
    yield launch.gateway(f"--kv-connector mooncake {PAIR}")
    seconds_until(lambda: blocks_held() == 0)


def test_text_equals_a_single_instances(gateway, right):
    before = transferred()
    check_text(gateway.url, right)
    seconds_until(lambda: transferred() - before > 200)


def test_blocks_are_free_soon_after_a_client_leaves_while_prefill_runs(gateway):
    connection = begin_greedy(gateway.url, f"early {FILLER * 30}")
    seconds_until(lambda: metric(gateway.metrics_url, "kvgate_requests_open") == 1)
    connection.close()
    seconds_until(lambda: metric(gateway.metrics_url, "kvgate_requests_open") == 0)
    complete(gateway.url, PROMPTS["code"])
    seconds_until(lambda: blocks_held() == 0, 10)


def test_clients_that_leave_after_prefill_do_not_stall_it(gateway, right):
    """Decode asks again for the blocks of a cancelled request that is not streamed.

    By itself, that holds one of prefill's 20 senders for 8 minutes.
    """
    url = gateway.url
    for count in range(24):
        before = transferred()
        connection = begin_greedy(
            url, f"{count} {PROMPTS['name']}", max_tokens=500, ignore_eos=True
        )
        seconds_until(lambda: metric(DECODE, "vllm:num_requests_running") == 1)
        connection.close()
        seconds_until(lambda: metric(DECODE, "vllm:num_requests_running") == 0)
        seconds_until(lambda before=before: transferred() > before)
    assert complete(url, PROMPTS["name"]) == [right["name"]]


def test_nor_do_many_that_leave_at_once_while_most_of_them_queue(gateway, right):
    before = served(PREFILL)
    prompts = [f"{count} {PROMPTS['name']}" for count in range(30)]
    connections = [
        begin_greedy(gateway.url, it, max_tokens=1500, ignore_eos=True) for it in prompts
    ]
    seconds_until(lambda: served(PREFILL) == before + len(prompts))
    seconds_until(lambda: metric(DECODE, "vllm:num_requests_waiting") > 10)
    for connection in connections:
        connection.close()
    seconds_until(lambda: metric(gateway.metrics_url, "kvgate_releases_total", "ok") == 30)
    assert complete(gateway.url, PROMPTS["name"]) == [right["name"]]
