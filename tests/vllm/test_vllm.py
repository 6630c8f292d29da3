"""The gateway before stock vLLM on CPU, pull and push. Run it with `scripts/test --vllm`."""

import json
import os
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import (
    DECODE,
    FILLER,
    GREEDY,
    PREFILL,
    PROMPTS,
    QUESTION,
    begin,
    blocks_held,
    chat,
    client_of,
    complete,
    metric,
    real_vllm,
    report_speed,
    seconds_until,
    transferred,
)

LEASE_SECONDS = 12
MODES = {
    "nixl": {"CONNECTOR": "NixlConnector"},
    "nixl-push": {"CONNECTOR": "NixlPushConnector"},
}


@pytest.fixture(scope="module", params=MODES)
def serve(request, right, kvgate):
    """Starts both engines. serve(flags) starts a gateway before them."""
    extra = json.dumps({"kv_lease_duration": LEASE_SECONDS})
    # Without a prefix cache on decode, every request needs its transfer.
    real_vllm("up", EXTRA=extra, ARGS_DECODE="--no-enable-prefix-caching", **MODES[request.param])
    started = []

    def start(flags="", decode=DECODE):
        started.append(
            kvgate(
                f"serve --port 0 --prometheus-port 0 --kv-connector {request.param} "
                f"--kv-lease {LEASE_SECONDS} --prefill {PREFILL} --decode {decode} {flags}"
            )
        )
        return started[-1]

    yield start
    for gateway in started:
        gateway.process.kill()
    real_vllm("down", "prefill", "decode")


@pytest.fixture
def gateway(serve):
    """Whatever a test does, no lease may run out, and no read may be late."""
    counters = ["vllm:nixl_num_kv_expired_reqs_total", "vllm:nixl_num_failed_transfers_total"]
    before, gateway = [metric(PREFILL, name) for name in counters], serve()
    yield gateway
    seconds_until(lambda: blocks_held() == 0)
    assert [metric(PREFILL, name) for name in counters] == before
    assert metric(gateway.metrics_url, "kvgate_late_reads_total") == 0
    gateway.process.kill()


def test_text_equals_a_single_instances(gateway, right):
    before = transferred()
    for name in ("short", "long"):
        assert complete(gateway.url, PROMPTS[name]) == [right[name]]
    assert chat(gateway.url) == right["chat"]
    stream = client_of(gateway.url).chat.completions.create(
        messages=QUESTION, stream=True, **GREEDY
    )
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == right["chat"]
    seconds_until(lambda: transferred() - before > 250)
    print(f"[{transferred() - before:.0f} prompt tokens transferred]", end=" ")


def test_report_speed(gateway):
    """Whichever side makes the transfer counts it."""
    name = "vllm:nixl_xfer_time_seconds_sum"
    report_speed(gateway.url, lambda: metric(DECODE, name) + metric(PREFILL, name))


def test_responses_and_messages_are_split(gateway, right):
    before, client = transferred(), client_of(gateway.url)
    asked = {"model": "smol", "temperature": 0, "input": QUESTION, "max_output_tokens": 8}
    assert client.responses.create(**asked).output_text == right["chat"]
    events = client.responses.create(stream=True, **asked)
    deltas = [event.delta for event in events if event.type == "response.output_text.delta"]
    assert "".join(deltas) == right["chat"]
    message = client.post("/messages", body={**GREEDY, "messages": QUESTION}, cast_to=object)
    assert message["content"][0]["text"] == right["chat"]
    body = json.dumps({**GREEDY, "messages": QUESTION, "stream": True}).encode()
    events = urllib.request.urlopen(f"{gateway.url}/v1/messages", body).read().decode()
    assert "event: message_stop" in events and "event: error" not in events
    seconds_until(lambda: transferred() - before >= 4 * 36)


def test_behind_a_shim(gateway, serve, kvgate, right):
    before = transferred()
    shim = kvgate(f"shim --port 0 --transport quic --engine {DECODE} --pid {os.getpid()}")
    assert complete(serve(decode=shim.url).url, PROMPTS["shim"]) == [right["shim"]]
    seconds_until(lambda: transferred() > before)


def test_batches_and_samples_get_their_own_kv(gateway, right):
    assert complete(gateway.url, [PROMPTS["name"], PROMPTS["code"]]) == [
        right["name"],
        right["code"],
    ]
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
    holder = begin(narrow.url, FILLER, max_tokens=1900, ignore_eos=True, stream=True)
    holder.getresponse().read(1)
    with ThreadPoolExecutor() as pool:
        queued, start = pool.submit(complete, narrow.url, PROMPTS["name"]), time.monotonic()
        # Meanwhile other prompts use prefill's blocks.
        while time.monotonic() - start < LEASE_SECONDS + 2:
            complete(PREFILL, PROMPTS["code"], max_tokens=1)
        assert not queued.done()
        holder.close()
        assert queued.result() == [right["name"]]


def test_blocks_are_free_soon_after_a_client_leaves_a_stream(gateway):
    connection = begin(gateway.url, FILLER * 12, max_tokens=1500, ignore_eos=True, stream=True)
    connection.getresponse().read(1)
    seconds_until(lambda: blocks_held() > 0)
    connection.close()
    print(f"[free after {seconds_until(lambda: blocks_held() == 0, 2):.2f} s]", end=" ")


def test_blocks_are_free_soon_after_a_client_leaves_between_the_legs(gateway, serve, stalling):
    connection = begin(serve(decode=stalling.url).url, FILLER * 12, stream=True)
    seconds_until(lambda: stalling.held and blocks_held() > 0)
    connection.close()
    print(f"[free after {seconds_until(lambda: blocks_held() == 0, 2):.2f} s]", end=" ")


def test_clients_that_leave_just_after_prefill_raise_no_alarm(gateway, serve):
    watched = serve("--health-check-interval-secs 250ms")
    ended = lambda name: metric(watched.metrics_url, name)  # noqa: E731
    for count, pause in enumerate([0.02, 0.1, 0.2, 0.3], 1):
        prefills = metric(PREFILL, "vllm:request_success_total")
        connection = begin(watched.url, f"{count} {FILLER}", max_tokens=500, ignore_eos=True)
        seconds_until(lambda old=prefills: metric(PREFILL, "vllm:request_success_total") > old)
        time.sleep(pause)
        connection.close()
        seconds_until(lambda count=count: ended("kvgate_releases_total") == count)
    # Prefill updates its counters only when it computes.
    for _ in range(4):
        complete(watched.url, PROMPTS["code"], max_tokens=2)
    counted = metric(PREFILL, "vllm:nixl_num_notifications_after_expiry_total")
    assert ended("kvgate_late_reads_total") == 0
    print(f"[vLLM counted {counted:.0f} reads of blocks that it no longer held]", end=" ")


def test_a_decode_that_misses_the_lease_gets_a_new_prefill(serve, stalling, right):
    """The lease does run out here, so this test comes last."""
    gateway = serve("--health-check-interval-secs 1", decode=stalling.url)
    stream = client_of(gateway.url).completions.create(
        prompt=PROMPTS["name"], stream=True, **GREEDY
    )
    assert "".join(chunk.choices[0].text for chunk in stream) == right["name"]
    assert metric(gateway.metrics_url, "kvgate_retries_total", "lease_missed") == 1

    def after_using_prefill(condition):
        return lambda: complete(PREFILL, PROMPTS["code"], max_tokens=1) and condition()

    seconds_until(after_using_prefill(lambda: metric(PREFILL, "vllm:kv_cache_usage_perc") == 0))
    if b'"transfer_mode":"pull"' in stalling.held:
        # The request that the gateway gave up reaches decode after all, as if decode had sat on it.
        late = {**json.loads(stalling.held), "stream": False}
        text = client_of(DECODE).post("/completions", body=late, cast_to=object)["choices"][0][
            "text"
        ]
        seconds_until(
            after_using_prefill(lambda: metric(gateway.metrics_url, "kvgate_late_reads_total"))
        )
        print(f"[the alarm rose on a late read, which gave {text!r}]", end=" ")
