"""Stock vLLM whose decode is stopped, busy or shut down. Run it with `scripts/test --vllm`."""

import json
import os
import signal
import statistics
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
from servers import (
    DECODE,
    FILLER,
    PREFILL,
    PROMPTS,
    begin,
    complete,
    install_plugin,
    metric,
    pid_of,
    real_vllm,
    seconds_until,
)
from stalls import CASES, ask, ask_all, ask_during, new_prompts, pid_in, prompt_for, stopped

# Each has the engines' lease in seconds, and the gateway's `--kv-connector`.
CLUSTERS = {
    "pull-30s": (30, "nixl"),
    "pull-6s": (6, "nixl"),
    "push-6s": (6, "nixl-push"),
    "mooncake-6s": (6, "mooncake"),
}
CONNECTORS = {
    "nixl": "NixlConnector",
    "nixl-push": "NixlPushConnector",
    "mooncake": "MooncakeConnector",
}


@pytest.fixture(scope="module", params=CLUSTERS)
def cluster(request, tmp_path_factory):
    lease, connector = CLUSTERS[request.param]
    settings = {"EXTRA": json.dumps({"kv_lease_duration": lease})}
    if connector == "mooncake":
        settings = {
            "EXTRA": json.dumps({"mooncake_protocol": "tcp"}),
            "MC_FORCE_TCP": "1",
            "VLLM_MOONCAKE_ABORT_REQUEST_TIMEOUT": str(lease),
            **install_plugin("cpu_device_plugin", tmp_path_factory.mktemp("plugin")),
        }
    # Prefill has 18 blocks, so it soon reuses those that it frees.
    real_vllm("up", CONNECTOR=CONNECTORS[connector], KV_BYTES_PREFILL=str(110 << 20), **settings)
    yield request.param
    real_vllm("down", "prefill", "decode")


@pytest.fixture
def serve(cluster, kvgate):
    """serve(flags) starts a gateway, which is not told the engines' lease."""
    started = []

    def start(flags="", **environment):
        workers = f"--kv-connector {CLUSTERS[cluster][1]} --prefill {PREFILL} --decode {DECODE}"
        started.append(
            kvgate(f"serve --port 0 --prometheus-port 0 {workers} {flags}", **environment)
        )
        # The engines meet at their first request.
        complete(started[-1].url, PROMPTS["short"])
        return started[-1]

    yield start
    for gateway in started:
        gateway.process.kill()


def only_on(cluster, name):
    if cluster != name:
        pytest.skip(f"it runs on {name}")


def prefills():
    return metric(PREFILL, "vllm:request_success_total")


def check_stalled_decode(cluster, gateway, replica):
    prompts = new_prompts()
    right = ask_all(DECODE, prompts, cache_salt=uuid.uuid4().hex)
    before = prefills()

    def reuse_the_blocks():
        seconds_until(lambda: prefills() >= before + len(CASES), 120)
        # Each of these needs more blocks than are free until leases have run out.
        for count in range(5):
            complete(PREFILL, f"{count} {uuid.uuid4()} {prompt_for('tiger', 70)}", max_tokens=1)

    stall = stopped(pid_of("decode"), "VLLM::Worker")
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
        begin(gateway.url, f"{count} {FILLER}", max_tokens=1000, ignore_eos=True, stream=True)
        for count in range(8)
    ]
    seconds_until(lambda: metric(DECODE, "vllm:num_requests_running") == len(holders))
    before = prefills()
    with ThreadPoolExecutor(len(CASES)) as pool:
        pairs = zip(CASES, prompts, strict=True)
        queued = [pool.submit(ask, gateway.url, case, prompt) for case, prompt in pairs]
        seconds_until(lambda: metric(DECODE, "vllm:num_requests_waiting") == len(CASES))
        # Longer than the gateway's own `--kv-lease` too.
        time.sleep(35)
        assert not any(answer.done() for answer in queued)
        assert metric(PREFILL, "vllm:kv_cache_usage_perc") > 0.5
        for holder in holders:
            holder.close()
        assert [answer.result() for answer in queued] == right
    assert prefills() - before == len(CASES)
    assert metric(gateway.metrics_url, "kvgate_retries_total") == 0


def test_report_latency_beside_the_last_release(cluster, serve):
    only_on(cluster, "pull-30s")
    if "KVGATE_LAST_RELEASE" not in os.environ:
        pytest.skip("KVGATE_LAST_RELEASE names no binary")
    urls = [serve(KVGATE=os.environ["KVGATE_LAST_RELEASE"]).url, serve().url]
    for _ in range(3):
        times = {url: [] for url in urls}
        for turn in range(40):
            for url in urls[:: 1 if turn % 2 else -1]:
                start = time.perf_counter()
                assert ask(url, CASES[turn // 2 % 2], PROMPTS["name"], tokens=8)
                times[url].append(time.perf_counter() - start)
        old, new = (statistics.median(times[url]) * 1e3 for url in urls)
        print(f"[median {new:.1f} ms, against {old:.1f} ms: {new / old - 1:+.1%}]", end=" ")


def test_no_answer_is_cut_short_when_decode_is_shut_down(cluster, serve):
    """This ends decode, so it comes last.

    A core that gets the signal first aborts its requests. An API server leaves them open.
    """
    gateway, server = serve(), pid_of("decode")
    victim = pid_in(server, "VLLM::EngineCor") if cluster in ("pull-6s", "push-6s") else server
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
