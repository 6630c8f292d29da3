"""Our connector between real vLLMs of different shapes. Run it with `scripts/test --vllm`.

Every engine takes both roles. So "prefill", "decode" and "single" here name only ports.
"""

import json
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import openai
import pytest
from processes import Launcher
from servers import (
    DECODE,
    GREEDY,
    PREFILL,
    PROGRAMS,
    PROMPTS,
    SINGLE,
    blocks_held,
    client_of,
    complete,
    inject,
    kvtransfer_config,
    metric,
    real_vllm,
    seconds_until,
    transferred,
    unseen,
)

MODEL = real_vllm.state / "model"
BLOCK_TOKENS = 128
PAGE_BYTES = 3 * BLOCK_TOKENS * 64 * 2 * 4
"""Of one layer: heads, tokens, head size, K and V, and float32."""

TINY = {"hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": 49152}
TINY |= {"max_position_embeddings": 4096, "num_attention_heads": 4, "initializer_range": 0.1}
DUMMY_MODELS = {
    "mla": {
        "architectures": ["DeepseekV2ForCausalLM"],
        "model_type": "deepseek_v2",
        "num_key_value_heads": 4,
        "kv_lora_rank": 512,
        "q_lora_rank": None,
        "qk_rope_head_dim": 64,
        "qk_nope_head_dim": 128,
        "v_head_dim": 128,
        "first_k_dense_replace": 2,
    },
    "mamba": {
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "model_type": "granitemoehybrid",
        "num_key_value_heads": 2,
        "layer_types": ["mamba", "attention"],
        "num_local_experts": 0,
        "shared_intermediate_size": 256,
        "mamba_n_heads": 8,
        "mamba_d_head": 64,
        "mamba_d_state": 64,
    },
}


def connector(plan=None, **more):
    extra = {"transport": "tcp", "lease_seconds": 120, "faults": plan and str(plan)}
    return kvtransfer_config("kv_both", "recompute", extra, **more)


def flag(name, value):
    return f"--{name}={json.dumps(value, separators=(',', ':'))}"


def engines(*roles, **knobs):
    knobs = {"KV_JSON": connector(), "KV_BYTES": str(256 << 20), **knobs}
    return real_vllm.running(*roles, **knobs)


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    path = tmp_path_factory.mktemp("faults") / "plan.toml"
    path.write_text("version = 1")
    return path


@pytest.fixture(scope="module")
def one_rank(plan):
    with engines("single", KV_JSON=connector(plan)):
        yield SINGLE


@contextmanager
def gateway(prefill, decode):
    with closing(Launcher()) as launch:
        yield launch.gateway(f"--kv-connector kvtransfer --prefill {prefill} --decode {decode}")


def check_transfers(prefill, decode, alone, prompts=None, left_to_decode=0):
    """`alone` gives the right text with no transfer. Returns the bytes moved for each prompt."""
    sizes = []
    with gateway(prefill, decode) as front:
        for prompt in prompts or [PROMPTS["name"], PROMPTS["long"]]:
            right = complete(alone, prompt, **unseen())
            before = transferred(decode)
            bytes_before = metric(decode, "vllm:kvtransfer_bytes_total")
            reply = client_of(front.url).completions.create(prompt=prompt, **GREEDY, **unseen())
            assert [reply.choices[0].text] == right
            wanted = before + reply.usage.prompt_tokens - left_to_decode
            seconds_until(lambda wanted=wanted: transferred(decode) == wanted, 10)
            seconds_until(lambda: blocks_held(prefill, decode) == 0, 10)
            sizes.append(metric(decode, "vllm:kvtransfer_bytes_total") - bytes_before)
        seconds_until(lambda: metric(front.metrics_url, "kvgate_transfers_total") >= len(sizes))
        ok = metric(front.metrics_url, "kvgate_transfers_total", "ok")
        assert ok == metric(front.metrics_url, "kvgate_transfers_total")
    assert all(sizes)
    return sizes


def kill_a_rank_in_mid_transfer(plan, prefill, decode):
    """Kills the second rank of the engine on decode's port."""
    right = complete(SINGLE, PROMPTS["long"], **unseen())
    inject(plan, "{kind = 'delay', time = '2s'}")
    with gateway(prefill, decode) as front, ThreadPoolExecutor() as pool:
        answer = pool.submit(complete, front.url, PROMPTS["long"], **unseen())
        seconds_until(lambda: blocks_held(decode) and blocks_held(prefill))
        os.kill(real_vllm.pid_of("decode", "Worker_TP1"), signal.SIGKILL)
        plan.write_text("version = 1")
        error = answer.exception()
        assert isinstance(error, openai.APIStatusError) if error else answer.result() == right
        seconds_until(lambda: blocks_held(SINGLE) == 0, 30)
    assert complete(SINGLE, PROMPTS["long"], **unseen()) == right


def test_one_rank_to_three_and_then_one_of_the_three_is_killed(one_rank, plan):
    with engines("decode", ARGS="--tensor-parallel-size 3", KV_JSON=connector(plan)):
        sizes = check_transfers(one_rank, DECODE, one_rank)
        assert sizes == [30 * PAGE_BYTES, 60 * PAGE_BYTES]
        kill_a_rank_in_mid_transfer(plan, one_rank, DECODE)


def test_three_ranks_to_one_and_then_one_of_the_three_is_killed(one_rank, plan):
    with engines("decode", ARGS="--tensor-parallel-size 3"):
        sizes = check_transfers(DECODE, one_rank, one_rank)
        assert sizes == [30 * PAGE_BYTES, 60 * PAGE_BYTES]
        kill_a_rank_in_mid_transfer(plan, DECODE, one_rank)


def test_two_pipeline_stages_on_either_side(one_rank):
    with engines("prefill", ARGS="--pipeline-parallel-size 2", EAGER="--no-enforce-eager"):
        check_transfers(PREFILL, one_rank, one_rank)
        check_transfers(one_rank, PREFILL, one_rank)


def test_ngram_speculation_on_either_side(one_rank):
    ngram = {"method": "ngram", "num_speculative_tokens": 3, "prompt_lookup_min": 1}
    with engines("decode", ARGS=flag("speculative-config", {**ngram, "prompt_lookup_max": 3})):
        check_transfers(one_rank, DECODE, one_rank)
        assert metric(DECODE, "vllm:spec_decode_num_draft_tokens_total") > 0
        check_transfers(DECODE, one_rank, one_rank)


def test_a_draft_model_gets_its_kv_too(one_rank):
    draft = {"method": "draft_model", "model": str(MODEL), "num_speculative_tokens": 3}
    with engines("prefill", "decode", ARGS=flag("speculative-config", draft)):
        sizes = check_transfers(PREFILL, DECODE, one_rank)
        assert sizes == [60 * PAGE_BYTES, 120 * PAGE_BYTES]
        # The model drafts for itself, so with the right KV every draft is accepted. vLLM also
        # counts the three placeholders that pad each request's first step after a transfer.
        drafted = metric(DECODE, "vllm:spec_decode_num_draft_tokens_total") - 3 * len(sizes)
        assert metric(DECODE, "vllm:spec_decode_num_accepted_tokens_total") == drafted > 0


def test_a_sliding_window_moves_only_its_last_blocks():
    window = 64
    layers = ["sliding_attention", "sliding_attention", "full_attention"] * 10
    overrides = flag("hf-overrides", {"layer_types": layers, "sliding_window": window})
    # The first token in the window of this prompt's last token is the last one of its block.
    at_the_edge = [500 + index % 97 for index in range(3 * BLOCK_TOKENS + window - 1)]
    prompts = [PROMPTS["name"], at_the_edge, [*at_the_edge, 500]]
    with engines("prefill", "decode", ARGS=overrides):
        sizes = check_transfers(PREFILL, DECODE, PREFILL, prompts, left_to_decode=1)
    assert [size // PAGE_BYTES for size in sizes] == [30, 10 * 4 + 20 * 2, 10 * 4 + 20 * 1]


@pytest.mark.parametrize(("name", "decode_ranks", "left"), [("mla", 2, 0), ("mamba", 1, 1)])
def test_with_dummy_weights_the_caches_are_equal(tmp_path, name, decode_ranks, left):
    for file in MODEL.glob("*token*"):
        shutil.copy(file, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({**TINY, **DUMMY_MODELS[name]}))
    hashes = tmp_path / "hashes"
    knobs = {
        "MODEL": str(tmp_path),
        "ARGS": "--load-format dummy",
        "ARGS_DECODE": f"--load-format dummy --tensor-parallel-size {decode_ranks}",
        "KV_JSON": connector(
            kv_connector="HashingConnector", kv_connector_module_path="hashing_connector"
        ),
        "PYTHONPATH": str(PROGRAMS),
        "PAGE_HASHES": str(hashes),
    }
    with engines("prefill", "decode", **knobs):
        check_transfers(PREFILL, DECODE, DECODE, [PROMPTS["long"]], left)
    (side, lent), *loaded = map(json.loads, hashes.read_text().splitlines())
    assert side == "lent" and loaded == [["loaded", lent]] * decode_ranks
    assert len(lent) == 2 and all(pages and "zeros" not in pages for pages in lent.values())
