"""Real vLLM on kvtransfer, through the shim and the gateway. Run it with `scripts/test --vllm`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from servers import (
    DECODE,
    GREEDY,
    PREFILL,
    PROMPTS,
    blocks_held,
    chat,
    check_leaving_frees_blocks,
    client_of,
    complete,
    inject,
    kvtransfer_config,
    metric,
    real_vllm,
    seconds_until,
    streamed,
    transferred,
    unseen,
)

LEASE_SECONDS = 4
# Each transport, with what decode does about a failed load.
POLICIES = {"ucx": "recompute", "quic": "fail"}
BLOCK_BYTES = 30 * 3 * 128 * 64 * 2 * 4
"""Layers, heads, tokens, head size, K and V, and float32."""


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    return tmp_path_factory.mktemp("faults") / "plan.toml"


@pytest.fixture(scope="module", params=POLICIES)
def transport(request, right, plan):
    inject(plan)
    policy = POLICIES[request.param]
    extra = {"transport": request.param, "lease_seconds": LEASE_SECONDS}
    reading = {**extra, "faults": str(plan), "read_timeout_seconds": 2}
    with real_vllm.running(
        KV_JSON_PREFILL=kvtransfer_config("kv_producer", policy, extra),
        KV_JSON_DECODE=kvtransfer_config("kv_consumer", policy, reading),
    ):
        yield request.param


def front(launch, transport, engine):
    """A gateway, and the shim behind it."""
    pid = real_vllm.pid_of("decode")
    shim = launch(f"shim --port 0 --transport {transport} --engine {engine} --pid {pid}")
    workers = f"--prefill {PREFILL} --decode {shim.url}"
    gateway = launch.gateway(f"--kv-connector kvtransfer --kv-lease {LEASE_SECONDS} {workers}")
    gateway.shim = shim
    return gateway


@pytest.fixture
def gateway(transport, launch, plan):
    yield front(launch, transport, DECODE)
    inject(plan)
    seconds_until(lambda: blocks_held(DECODE) == 0)


def ended(outcome):
    return metric(DECODE, "vllm:kvtransfer_transfers_total", outcome)


def text_or_error(url, prompt, **more):
    try:
        return complete(url, prompt, **more)[0]
    except openai.InternalServerError:
        return "an error"


def test_blocks_are_free_soon_though_decode_has_never_met_prefill(transport, launch, stalling):
    """This test must run first, before any transfer has connected the two engines."""
    check_leaving_frees_blocks(front(launch, transport, stalling.url).url, 1, stalling)
    assert ended("ok") == 0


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
    assert streamed(gateway.url, PROMPTS["name"]) == right["name"]
    seconds_until(lambda: metric(gateway.metrics_url, "kvgate_transfers_total", "ok") == 4)
    assert metric(gateway.metrics_url, "kvgate_transfer_bytes_total") == 5 * BLOCK_BYTES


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


def test_blocks_are_free_soon_after_a_client_leaves_a_stream(gateway):
    check_leaving_frees_blocks(gateway.url, 1)


def test_a_read_after_the_lease_never_answers_from_other_blocks(transport, plan, gateway, right):
    before = ended("expired")
    inject(plan, f"{{kind = 'delay', time = '{LEASE_SECONDS}s 700ms', limit = 1}}")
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
    assert answer == (right["name"] if POLICIES[transport] == "recompute" else "an error")
    seconds_until(lambda: ended("expired") == before + 2)


@pytest.mark.parametrize(
    ("rule", "outcome"),
    [("kind = 'flip_bit'", "checksum"), ("kind = 'late_write', time = '500ms'", "timeout")],
    ids=["flip_bit", "late_write"],
)
def test_a_fault_spoils_no_answer_then_or_later(plan, gateway, right, rule, outcome):
    salt, before = unseen(), ended(outcome)
    inject(plan, f"{{{rule}, limit = 1}}")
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
    answer = text_or_error(DECODE, PROMPTS["short"], extra_body=params)
    assert answer in (right["short"], "an error")
    assert complete(gateway.url, PROMPTS["short"]) == [right["short"]]


def test_decode_outlives_a_prefill_that_is_killed_in_mid_transfer(plan, gateway, right):
    """This test must run last, since it kills prefill."""
    # The gateway may close the request first, once it sees that prefill has gone.
    salt, failed = unseen(), lambda: ended("transport") + ended("timeout") + ended("cancelled")
    before = failed()
    inject(plan, "{kind = 'delay', time = '1500ms'}")
    with ThreadPoolExecutor() as pool:
        orphan = pool.submit(text_or_error, gateway.url, PROMPTS["long"], **salt)
        seconds_until(lambda: blocks_held(DECODE) > 0)
        os.killpg(real_vllm.pid_of("prefill"), signal.SIGKILL)
        assert orphan.result() in (right["long"], "an error")
    seconds_until(lambda: failed() > before)
    assert complete(DECODE, PROMPTS["long"], **salt) == [right["long"]]
