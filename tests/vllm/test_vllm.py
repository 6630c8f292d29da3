"""The gateway before stock vLLM on CPU, pull and push. Run it with `scripts/test --vllm`."""

import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from cluster import fetch, send
from servers import (
    DECODE,
    FILLER,
    GREEDY,
    PREFILL,
    PROMPTS,
    QUESTION,
    begin_greedy,
    blocks_held,
    check_leaving_frees_blocks,
    check_text,
    client_of,
    complete,
    metric,
    real_vllm,
    seconds_until,
    served,
    stock_knobs,
    streamed,
    transferred,
)

LEASE_SECONDS = 12


@pytest.fixture(scope="module", params=["nixl", "nixl-push"])
def dialect(request, right):
    knobs = stock_knobs(request.param, None, LEASE_SECONDS)
    # Without a prefix cache on decode, every request needs its transfer.
    with real_vllm.running(ARGS_DECODE="--no-enable-prefix-caching", **knobs):
        yield request.param


@pytest.fixture
def serve(dialect, launch):
    """serve(flags) starts a gateway before the engines."""
    usual = f"--kv-connector {dialect} --kv-lease {LEASE_SECONDS} --prefill {PREFILL}"
    return lambda flags="", decode=DECODE: launch.gateway(f"{usual} --decode {decode} {flags}")


@pytest.fixture
def gateway(serve):
    """Whatever a test does, no lease may run out, and no read may be late."""
    counters = ["vllm:nixl_num_kv_expired_reqs_total", "vllm:nixl_num_failed_transfers_total"]
    before, gateway = [metric(PREFILL, name) for name in counters], serve()
    yield gateway
    seconds_until(lambda: blocks_held() == 0)
    assert [metric(PREFILL, name) for name in counters] == before
    assert metric(gateway.metrics_url, "kvgate_late_reads_total") == 0


def test_text_equals_a_single_instances(gateway, right):
    before = transferred()
    check_text(gateway.url, right)
    seconds_until(lambda: transferred() - before > 250)


def test_responses_and_messages_are_split(gateway, right):
    before, client = transferred(), client_of(gateway.url)
    asked = {"model": "smol", "temperature": 0, "input": QUESTION, "max_output_tokens": 8}
    assert client.responses.create(**asked).output_text == right["chat"]
    events = client.responses.create(stream=True, **asked)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == right["chat"]
    message = client.post("/messages", body={**GREEDY, "messages": QUESTION}, cast_to=object)
    assert message["content"][0]["text"] == right["chat"]
    events = fetch(f"{gateway.url}/v1/messages", {**GREEDY, "messages": QUESTION, "stream": True})
    assert "event: message_stop" in events and "event: error" not in events
    seconds_until(lambda: transferred() - before >= 4 * 36)


def test_behind_a_shim(gateway, serve, launch, right):
    before = transferred()
    shim = launch.shim(DECODE, f"--pid {os.getpid()}")
    assert complete(serve(decode=shim.url).url, PROMPTS["shim"]) == [right["shim"]]
    seconds_until(lambda: transferred() > before)


def test_batches_and_samples_get_their_own_kv(gateway, right):
    batch = [PROMPTS["name"], PROMPTS["code"]]
    assert complete(gateway.url, batch) == [right["name"], right["code"]]
    samples = complete(gateway.url, PROMPTS["name"], n=2, temperature=1, extra_body={"top_k": 1})
    assert samples == [right["name"]] * 2


def test_a_clients_own_params_do_not_kill_decode(gateway, right):
    params = {"kv_transfer_params": {"do_remote_prefill": True}}
    assert complete(gateway.url, PROMPTS["short"], extra_body=params) == [right["short"]]
    batch = [PROMPTS["short"]] * 2
    assert complete(gateway.url, batch, extra_body=params) == [right["short"]] * 2
    assert complete(gateway.url, batch, extra_body={"vllm_xargs": params}) == [right["short"]] * 2


def test_a_request_that_queues_past_the_lease_gets_its_own_kv(gateway, serve, right):
    narrow = serve("--decode-slots 1")
    holder = begin_greedy(narrow.url, FILLER, max_tokens=1900, ignore_eos=True, stream=True)
    holder.getresponse().read(1)
    with ThreadPoolExecutor() as pool:
        queued, start = pool.submit(complete, narrow.url, PROMPTS["name"]), time.monotonic()
        # Meanwhile other prompts use prefill's blocks.
        while time.monotonic() - start < LEASE_SECONDS + 2:
            complete(PREFILL, PROMPTS["code"], max_tokens=1)
        assert not queued.done()
        holder.close()
        assert queued.result() == [right["name"]]


def test_blocks_are_free_soon_after_a_client_leaves(gateway, serve, stalling):
    check_leaving_frees_blocks(gateway.url, 2)
    check_leaving_frees_blocks(serve(decode=stalling.url).url, 2, stalling)


def test_clients_that_leave_just_after_prefill_raise_no_alarm(gateway, serve):
    watched = serve("--health-check-interval-secs 250ms")
    ended = lambda name: metric(watched.metrics_url, name)  # noqa: E731
    for count, pause in enumerate([0.02, 0.1, 0.2, 0.3], 1):
        prefills = served(PREFILL)
        connection = begin_greedy(watched.url, f"{count} {FILLER}", max_tokens=500, ignore_eos=True)
        seconds_until(lambda old=prefills: served(PREFILL) > old)
        time.sleep(pause)
        connection.close()
        seconds_until(lambda count=count: ended("kvgate_releases_total") == count)
    # Prefill updates its counters only when it computes.
    for _ in range(4):
        complete(watched.url, PROMPTS["code"], max_tokens=2)
    assert ended("kvgate_late_reads_total") == 0


def test_a_decode_that_misses_the_lease_gets_a_new_prefill(serve, stalling, right):
    """The lease does run out here, so this test comes last."""
    gateway = serve("--health-check-interval-secs 1", decode=stalling.url)
    assert streamed(gateway.url, PROMPTS["name"]) == right["name"]
    assert metric(gateway.metrics_url, "kvgate_retries_total", "lease_missed") == 1

    def after_using_prefill(condition):
        return lambda: complete(PREFILL, PROMPTS["code"], max_tokens=1) and condition()

    seconds_until(after_using_prefill(lambda: blocks_held(PREFILL) == 0))
    if b'"transfer_mode":"pull"' in stalling.held:
        # The request that the gateway gave up reaches decode after all, as if decode had sat on it.
        assert send(DECODE, {**json.loads(stalling.held), "stream": False}).status == 200
        seconds_until(
            after_using_prefill(lambda: metric(gateway.metrics_url, "kvgate_late_reads_total"))
        )
