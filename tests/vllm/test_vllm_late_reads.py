"""Stock vLLM whose decode is stopped, busy or shut down. Run it with `scripts/test --vllm`."""

import os
import signal
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import (
    DECODE,
    FILLER,
    PAIR,
    PREFILL,
    PROMPTS,
    begin_greedy,
    blocks_held,
    complete,
    metric,
    real_vllm,
    seconds_until,
    served,
    stock_knobs,
)
from stalls import CASES, ask, ask_all, ask_during, new_prompts, prompt_for, stopped

# Each has the engines' lease in seconds, and the gateway's `--kv-connector`.
CLUSTERS = {
    "pull-30s": (30, "nixl"),
    "pull-6s": (6, "nixl"),
    "push-6s": (6, "nixl-push"),
    "mooncake-6s": (6, "mooncake"),
}


@pytest.fixture(scope="module", params=CLUSTERS)
def cluster(request, tmp_path_factory):
    lease, dialect = CLUSTERS[request.param]
    knobs = stock_knobs(dialect, tmp_path_factory.mktemp("plugin"), lease)
    # Prefill has 18 blocks, so it soon reuses those that it frees.
    with real_vllm.running(KV_BYTES_PREFILL=str(110 << 20), **knobs):
        yield request.param


@pytest.fixture
def serve(cluster, launch):
    """serve(flags) starts a gateway, which is not told the engines' lease."""

    def start(flags=""):
        gateway = launch.gateway(f"--kv-connector {CLUSTERS[cluster][1]} {PAIR} {flags}")
        # The engines meet at their first request.
        complete(gateway.url, PROMPTS["short"])
        return gateway

    return start


def only_on(cluster, name):
    if cluster != name:
        pytest.skip(f"it runs on {name}")


def check_stalled_decode(cluster, gateway, replica):
    prompts = new_prompts()
    right = ask_all(DECODE, prompts, cache_salt=uuid.uuid4().hex)
    before = served(PREFILL)

    def reuse_the_blocks():
        seconds_until(lambda: served(PREFILL) >= before + len(CASES), 120)
        # Each of these needs more blocks than are free until leases have run out.
        for count in range(5):
            complete(PREFILL, f"{count} {uuid.uuid4()} {prompt_for('tiger', 70)}", max_tokens=1)

    stall = stopped(real_vllm.pid_of("decode", "VLLM::Worker"))
    answers = ask_during(stall, gateway.url, prompts, reuse_the_blocks)
    retries = metric(gateway.metrics_url, "kvgate_retries_total")
    print(f"[{answers.count(None)} errors, {retries:.0f} retries]", end=" ")
    assert [got or text for got, text in zip(answers, right, strict=True)] == right
    assert ask_all(replica.url, prompts) == right
    assert ask_all(gateway.url, prompts) == right
    assert retries > 0
    if cluster != "mooncake-6s":
        assert answers == right


def test_no_answer_is_wrong_when_decode_stalls_past_the_lease(cluster, serve):
    check_stalled_decode(cluster, serve(), serve())


def test_nor_when_decode_has_read_late_before_any_gateway_notices(cluster, serve):
    """Without health checks nothing is closed early, so decode answers and caches the wrong KV."""
    only_on(cluster, "pull-6s")
    flags = "--health-check-interval-secs 1h"
    before = metric(PREFILL, "vllm:nixl_num_notifications_after_expiry_total")
    check_stalled_decode(cluster, serve(flags), serve(flags))
    assert metric(PREFILL, "vllm:nixl_num_notifications_after_expiry_total") > before


def test_requests_that_queue_at_decode_past_the_lease_are_prefilled_once(cluster, serve):
    only_on(cluster, "pull-6s")
    gateway, prompts = serve(), new_prompts()
    right = ask_all(DECODE, prompts, cache_salt=uuid.uuid4().hex)
    holders = [
        begin_greedy(
            gateway.url, f"{count} {FILLER}", max_tokens=1000, ignore_eos=True, stream=True
        )
        for count in range(8)
    ]
    seconds_until(lambda: metric(DECODE, "vllm:num_requests_running") == len(holders))
    before = served(PREFILL)
    with ThreadPoolExecutor(len(CASES)) as pool:
        pairs = zip(CASES, prompts, strict=True)
        queued = [pool.submit(ask, gateway.url, case, prompt) for case, prompt in pairs]
        seconds_until(lambda: metric(DECODE, "vllm:num_requests_waiting") == len(CASES))
        # Longer than the gateway's own `--kv-lease` too.
        time.sleep(35)
        assert not any(answer.done() for answer in queued)
        assert blocks_held(PREFILL) > 0.5
        for holder in holders:
            holder.close()
        assert [answer.result() for answer in queued] == right
    assert served(PREFILL) - before == len(CASES)
    assert metric(gateway.metrics_url, "kvgate_retries_total") == 0


def test_no_answer_is_cut_short_when_decode_is_shut_down(cluster, serve):
    """This ends decode, so it comes last.

    A core that gets the signal first aborts its requests. An API server leaves them open.
    """
    title = "VLLM::EngineCore" if cluster in ("pull-6s", "push-6s") else None
    gateway, victim = serve(), real_vllm.pid_of("decode", title)
    generated = lambda: metric(DECODE, "vllm:generation_tokens_total")  # noqa: E731
    with ThreadPoolExecutor(len(CASES)) as pool:
        long = {"tokens": 1500, "ignore_eos": True}
        asked = [pool.submit(ask, gateway.url, case, prompt_for("mango"), **long) for case in CASES]
        seconds_until(lambda: metric(DECODE, "vllm:num_requests_running") == len(CASES))
        before = generated()
        seconds_until(lambda: generated() > before + 2 * len(CASES))
        os.kill(victim, signal.SIGTERM)
        assert [answer.result() for answer in asked] == [None] * len(CASES)
    assert metric(gateway.metrics_url, "kvgate_requests_total", "ok") == 1
