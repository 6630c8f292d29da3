"""Real vLLM on kvtransfer, through the shim and the gateway. Run it with `scripts/test --vllm`."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import openai
import pytest
from servers import (
    DECODE,
    FILLER,
    GREEDY,
    PREFILL,
    PROMPTS,
    begin,
    blocks_held,
    chat,
    client_of,
    complete,
    metric,
    pid_of,
    real_vllm,
    report_speed,
    seconds_until,
    transferred,
    unseen,
)

LEASE_SECONDS = 4
# Each transport, with what decode does about a failed load.
POLICIES = {"ucx": "recompute", "quic": "fail"}
BLOCK_BYTES = 30 * 3 * 128 * 64 * 2 * 4
"""Layers, heads, tokens, head size, K and V, and float32."""


@dataclass
class Cluster:
    kvgate: object
    transport: str
    plan: Path

    def front(self, engine=DECODE):
        """A shim and a gateway."""
        flags = f"--port 0 --transport {self.transport} --engine {engine} --pid {pid_of('decode')}"
        shim = self.kvgate(f"shim {flags}")
        return shim, self.kvgate(
            f"serve --port 0 --prometheus-port 0 --kv-connector kvtransfer "
            f"--kv-lease {LEASE_SECONDS} --prefill {PREFILL} --decode {shim.url}"
        )

    def inject(self, rule):
        self.plan.write_text(f"version = 1\nfault = [{rule}]")
        # Decode reads the file ten times a second, and has no way to say that it has.
        time.sleep(0.5)


@pytest.fixture(scope="module", params=POLICIES)
def cluster(request, right, kvgate, tmp_path_factory):
    cluster = Cluster(kvgate, request.param, tmp_path_factory.mktemp("faults") / "plan.toml")
    cluster.inject("")

    def config(role, **extra):
        extra |= {"transport": request.param, "lease_seconds": LEASE_SECONDS}
        return json.dumps(
            {
                "kv_connector": "KvTransferConnector",
                "kv_connector_module_path": "kvtransfer.vllm",
                "kv_role": role,
                "kv_load_failure_policy": POLICIES[request.param],
                "kv_connector_extra_config": extra,
            }
        )

    decode = config("kv_consumer", faults=str(cluster.plan), read_timeout_seconds=2)
    real_vllm("up", KV_JSON_PREFILL=config("kv_producer"), KV_JSON_DECODE=decode)
    yield cluster
    real_vllm("down", "prefill", "decode")


@pytest.fixture
def gateway(cluster):
    shim, gateway = cluster.front()
    gateway.shim = shim
    yield gateway
    cluster.inject("")
    seconds_until(lambda: metric(DECODE, "vllm:kv_cache_usage_perc") == 0)
    gateway.process.kill()
    shim.process.kill()


def ended(outcome):
    return metric(DECODE, "vllm:kvtransfer_transfers_total", outcome)


def text_or_error(url, prompt, **more):
    try:
        return complete(url, prompt, **more)[0]
    except openai.InternalServerError:
        return "an error"


def test_blocks_are_free_soon_though_decode_has_never_met_prefill(cluster, stalling):
    """This test must run first, before any transfer has connected the two engines."""
    shim, gateway = cluster.front(stalling.url)
    connection = begin(gateway.url, FILLER * 12, stream=True)
    seconds_until(lambda: stalling.held and blocks_held() > 0)
    connection.close()
    print(f"[free after {seconds_until(lambda: blocks_held() == 0, 1):.2f} s]", end=" ")
    assert ended("ok") == 0
    gateway.process.kill()
    shim.process.kill()


def test_text_equals_a_single_instances(gateway, right):
    before, tokens = transferred(), 0
    for name in ("short", "long"):
        reply = client_of(gateway.url).completions.create(
            prompt=PROMPTS[name], **GREEDY, **unseen()
        )
        assert reply.choices[0].text == right[name]
        tokens += reply.usage.prompt_tokens
    seconds_until(lambda: transferred() - before == tokens)
    assert chat(gateway.url) == right["chat"]
    stream = client_of(gateway.url).completions.create(
        prompt=PROMPTS["name"], stream=True, **GREEDY
    )
    assert "".join(chunk.choices[0].text for chunk in stream) == right["name"]
    seconds_until(lambda: metric(gateway.metrics_url, "kvgate_transfers_total", "ok") == 4)
    assert metric(gateway.metrics_url, "kvgate_transfer_bytes_total") == 5 * BLOCK_BYTES
    print(f"[{tokens} of {tokens} prompt tokens transferred]", end=" ")


def test_a_prefix_hit_reads_only_the_missing_block(gateway, right):
    salt, before = unseen(), metric(DECODE, "vllm:kvtransfer_bytes_total")
    for blocks in (2, 3):
        assert complete(gateway.url, PROMPTS["long"], **salt) == [right["long"]]
        wanted = before + blocks * BLOCK_BYTES
        seconds_until(lambda wanted=wanted: metric(DECODE, "vllm:kvtransfer_bytes_total") == wanted)


def test_the_shim_shows_the_pool_from_the_ledger(gateway):
    seconds_until(lambda: metric(gateway.shim.url, "kvtransfer_registered_bytes") > 0)
    registered = metric(gateway.shim.url, "kvtransfer_registered_bytes")
    assert registered == (512 << 20) // BLOCK_BYTES * BLOCK_BYTES
    print(f"[{registered:.0f} bytes registered]", end=" ")


def test_report_speed(gateway):
    def seconds_so_far():
        name = "vllm:kvtransfer_duration_seconds_sum"
        return metric(DECODE, name) - metric(DECODE, name, "wait")

    report_speed(gateway.url, seconds_so_far)


def test_blocks_are_free_soon_after_a_client_leaves_a_stream(gateway):
    connection = begin(gateway.url, FILLER * 12, max_tokens=1500, ignore_eos=True, stream=True)
    connection.getresponse().read(1)
    seconds_until(lambda: blocks_held() > 0)
    connection.close()
    print(f"[free after {seconds_until(lambda: blocks_held() == 0, 1):.2f} s]", end=" ")


def test_a_read_after_the_lease_never_answers_from_other_blocks(cluster, gateway, right):
    before = ended("expired")
    cluster.inject(f"{{kind = 'delay', time = '{LEASE_SECONDS}s 700ms', limit = 1}}")
    with ThreadPoolExecutor() as pool:
        late = pool.submit(complete, gateway.url, PROMPTS["name"], **unseen())
        while not late.done():
            complete(PREFILL, PROMPTS["code"], max_tokens=1, **unseen())
        assert late.result() == [right["name"]]
    seconds_until(lambda: ended("expired") == before + 1)

    # And as it was recorded on stock NIXL, with no gateway to try again.
    body = {**GREEDY, "prompt": PROMPTS["name"], **unseen()["extra_body"]}
    first_leg = {**body, "max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
    params = client_of(PREFILL).post("/completions", body=first_leg, cast_to=object)
    seconds_until(lambda: blocks_held() == 0)
    complete(PREFILL, PROMPTS["code"], max_tokens=1, **unseen())
    more = {"cache_salt": body["cache_salt"], "kv_transfer_params": params["kv_transfer_params"]}
    answer = text_or_error(DECODE, PROMPTS["name"], extra_body=more)
    assert answer == (right["name"] if POLICIES[cluster.transport] == "recompute" else "an error")
    seconds_until(lambda: ended("expired") == before + 2)
    print(f"[the late decode gave {answer!r}]", end=" ")


@pytest.mark.parametrize(
    ("rule", "outcome"),
    [("kind = 'flip_bit'", "checksum"), ("kind = 'late_write', time = '500ms'", "timeout")],
    ids=["flip_bit", "late_write"],
)
def test_a_fault_spoils_no_answer_then_or_later(cluster, gateway, right, rule, outcome):
    salt, before = unseen(), ended(outcome)
    cluster.inject(f"{{{rule}, limit = 1}}")
    with ThreadPoolExecutor() as pool:
        hit = pool.submit(complete, gateway.url, PROMPTS["long"], **salt)
        while not hit.done():
            assert complete(DECODE, PROMPTS["code"], **unseen()) == [right["code"]]
        assert hit.result() == [right["long"]]
    seconds_until(lambda: ended(outcome) == before + 1)
    assert complete(DECODE, PROMPTS["long"], **salt) == [right["long"]]
    assert complete(gateway.url, PROMPTS["long"], **salt) == [right["long"]]


def test_params_that_kill_stock_decode_do_not(gateway, right):
    params = {"kv_transfer_params": {"do_remote_prefill": True}}
    assert text_or_error(DECODE, PROMPTS["short"], extra_body=params) in (
        right["short"],
        "an error",
    )
    assert complete(gateway.url, PROMPTS["short"]) == [right["short"]]


def test_decode_outlives_a_prefill_that_is_killed_in_mid_transfer(cluster, gateway, right):
    """This test must run last, since it kills prefill."""
    # The gateway may close the request first, once it sees that prefill has gone.
    salt, failed = unseen(), lambda: ended("transport") + ended("timeout") + ended("cancelled")
    before = failed()
    cluster.inject("{kind = 'delay', time = '1500ms'}")
    with ThreadPoolExecutor() as pool:
        orphan = pool.submit(text_or_error, gateway.url, PROMPTS["long"], **salt)
        seconds_until(lambda: metric(DECODE, "vllm:kv_cache_usage_perc") > 0)
        os.killpg(pid_of("prefill"), signal.SIGKILL)
        assert orphan.result() in (right["long"], "an error")
    seconds_until(lambda: failed() > before)
    assert complete(DECODE, PROMPTS["long"], **salt) == [right["long"]]
    print(f"[the orphan gave {orphan.result()!r}]", end=" ")
