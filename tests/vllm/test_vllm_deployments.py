"""Real vLLM as large deployments run it. Run it with `scripts/test --vllm`."""

import json
import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy
import openai
import pytest
from cluster import workers_of
from servers import (
    DECODE,
    FILLER,
    PAIR,
    PREFILL,
    PROGRAMS,
    PROMPTS,
    blocks_held,
    check_text,
    complete,
    install_plugin,
    kvtransfer_config,
    metric,
    real_vllm,
    seconds_until,
    served,
    transferred,
    unseen,
)

KV_BLOCKS = "kvgate_worker_kv_blocks"
OURS = kvtransfer_config("kv_both", "fail", {"transport": "tcp", "host": "auto"})


def compact(value):
    return json.dumps(value, separators=(",", ":"))


def transfers(outcome):
    return metric(DECODE, "vllm:kvtransfer_transfers_total", outcome)


def test_ranks_on_ports_of_their_own_all_get_requests_and_give_events(launch):
    """vLLM gives each rank a port only for a mixture of experts, and on CPU its ranks cannot share
    experts. So the dense model is declared to have one."""
    events = {"enable_kv_cache_events": True, "publisher": "zmq"}
    events |= {"endpoint": "tcp://*:5557", "replay_endpoint": "tcp://*:5657"}
    flags = f"--kv-events-config {compact(events)} --data-parallel-size 2"
    flags += " --data-parallel-size-local 2 --data-parallel-multi-port-external-lb"
    flags += f" --hf-overrides {compact({'num_experts': 1})}"
    ranks = [PREFILL, "http://127.0.0.1:8101"]
    with real_vllm.running("prefill", ARGS=flags, CONNECTOR="none"):
        gateway = launch.gateway(
            f"--worker-urls {' '.join(ranks)} --policy kv_aware --kv-replay-port 5657"
        )
        seconds_until(lambda: all(it["is_healthy"] for it in workers_of(gateway)), 120)
        # Of one block and of two, so that one rank's events cannot pass for the other's.
        prompts = [f"{uuid.uuid4()} {FILLER * count}" for count in (10, 18)]
        for number, (rank, prompt) in enumerate(zip(ranks, prompts, strict=True)):
            complete(rank, prompt, max_tokens=1)
            seconds_until(lambda it=rank: served(it) == 1)
            assert metric(rank, "vllm:request_success_total", str(number)) == 1
        url = gateway.metrics_url
        seconds_until(lambda: [metric(url, KV_BLOCKS, rank) for rank in ranks] == [1, 2], 20)
        # Only a rank's own events can tell the gateway where these prompts are.
        for rank, prompt in zip(ranks, prompts, strict=True):
            for count in (2, 3, 4):
                complete(gateway.url, prompt, max_tokens=1)
                seconds_until(lambda it=rank, count=count: served(it) == count, 10)


def test_inside_multiconnector_beside_an_offload_tier(launch, right, tmp_path):
    """vLLM's other offload tiers need a GPU. This one keeps KV in files, and like LMCache it knows
    only one cache group."""

    def multi(folder):
        offload = {"kv_connector": "ExampleConnector", "kv_role": "kv_both"}
        offload["kv_connector_extra_config"] = {"shared_storage_path": str(tmp_path / folder)}
        children = {"connectors": [json.loads(OURS), offload]}
        config = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
        return json.dumps({**config, "kv_connector_extra_config": children})

    with real_vllm.running(KV_JSON_PREFILL=multi("prefill"), KV_JSON_DECODE=multi("decode")):
        gateway = launch.gateway(f"--kv-connector kvtransfer --disable-retries {PAIR}")
        check_text(gateway.url, right)
        seconds_until(lambda: transfers("ok") == transfers("") == 4, 20)
        assert transferred() > 128 and any((tmp_path / "prefill").rglob("*.safetensors"))
        seconds_until(lambda: blocks_held() == 0, 10)


@pytest.mark.parametrize("runner", ["V1", "V2", "V2-drafting"])
def test_with_asynchronous_scheduling_as_on_a_gpu(launch, right, tmp_path, runner):
    knobs = install_plugin("async_scheduling_plugin", tmp_path)
    knobs["ARGS"] = "--async-scheduling"
    if runner != "V1":
        shutil.copy(PROGRAMS / "interpreted_triton.py", tmp_path / "sitecustomize.py")
        knobs["PYTHONPATH"] += f":{real_vllm.state / 'triton'}"
        knobs |= {"TRITON_INTERPRET": "1", "VLLM_USE_V2_MODEL_RUNNER": "1"}
    if runner == "V2-drafting":
        draft = {"method": "draft_model", "model": str(real_vllm.state / "model")}
        knobs["ARGS"] += f" --speculative-config {compact(draft | {'num_speculative_tokens': 2})}"
    with real_vllm.running(KV_JSON=OURS, **knobs):
        log = (real_vllm.state / "decode.log").read_text()
        assert "Using AsyncScheduler" in log
        assert ("Using V2 Model Runner" in log) == (runner != "V1")
        gateway = launch.gateway(f"--kv-connector kvtransfer --disable-retries {PAIR}")
        names = [*PROMPTS] * 3
        with ThreadPoolExecutor(6) as pool:
            texts = pool.map(lambda it: complete(gateway.url, PROMPTS[it], **unseen())[0], names)
            assert list(texts) == [right[name] for name in names]
        seconds_until(lambda: transfers("ok") == transfers("") == len(names), 20)
        seconds_until(lambda: blocks_held() == 0, 10)


def save_adapter(folder, seed):
    """A LoRA adapter of random weights, for the values of every layer."""
    header, data, random = {}, b"", numpy.random.default_rng(seed)
    for layer in range(30):
        for half, shape in ("A", (8, 576)), ("B", (192, 8)):
            values = random.normal(0, 0.05, shape).astype("float32").tobytes()
            name = f"base_model.model.model.layers.{layer}.self_attn.v_proj.lora_{half}.weight"
            offsets = [len(data), len(data) + len(values)]
            header[name] = {"dtype": "F32", "shape": shape, "data_offsets": offsets}
            data += values
    folder.mkdir()
    text = json.dumps(header).encode()
    (folder / "adapter_model.safetensors").write_bytes(
        len(text).to_bytes(8, "little") + text + data
    )
    config = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def test_adapters_of_one_name_transfer_only_if_their_files_are_equal(launch, tmp_path):
    names = ("a", "a2", "b", "c")
    first, copy, other, old = (save_adapter(tmp_path / it, ord(it[0])) for it in names)
    with real_vllm.running(
        KV_JSON=OURS,
        DTYPE="bfloat16",
        ARGS_PREFILL=f"--enable-lora --lora-modules same={first} differs={first} stale={old}",
        ARGS_DECODE=f"--enable-lora --lora-modules same={copy} differs={other} stale={copy}",
    ):
        gateway = launch.gateway(f"--kv-connector kvtransfer --disable-retries {PAIR}")
        assert complete(gateway.url, PROMPTS["name"], model="same")
        # The files of `stale` are now equal on both sides, but prefill has loaded the old ones.
        shutil.copytree(copy, old, dirs_exist_ok=True)
        for model in ("differs", "stale"):
            # A gateway that has seen a transfer fail may avoid the pair.
            gateway = launch.gateway(f"--kv-connector kvtransfer --disable-retries {PAIR}")
            with pytest.raises(openai.InternalServerError):
                complete(gateway.url, PROMPTS["name"], model=model)
        seconds_until(lambda: (transfers("ok"), transfers("mismatch")) == (1, 2), 20)
        assert "has changed since it was loaded" in (real_vllm.state / "prefill.log").read_text()
        assert "differ in their LoRA adapter" in (real_vllm.state / "decode.log").read_text()
