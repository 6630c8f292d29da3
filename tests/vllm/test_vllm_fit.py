"""The replay, with fitted figures, beside real vLLM. Run it with `scripts/test --vllm`."""

import json
import os
import random
import subprocess

import pytest
from servers import SINGLE, real_vllm

REQUESTS = 40


def bench(arguments):
    command = [os.environ["KVGATE"], "bench", *arguments.split(), "--json"]
    return json.loads(subprocess.check_output(command))


@pytest.fixture(scope="module")
def fitted():
    with real_vllm.running("single"):
        yield bench(f"fit --url {SINGLE} --prompt-tokens 512")["flags"]


@pytest.mark.parametrize("busy", [0.3, 0.6])
def test_the_median_time_to_first_token_is_predicted(fitted, tmp_path, busy):
    """`busy` is the share of the time that the prompts would take if they came one at a time."""
    rng = random.Random(str(busy))
    trace = tmp_path / "trace.jsonl"
    timestamp = 0
    with trace.open("w") as file:
        for _ in range(REQUESTS):
            timestamp += rng.expovariate(1 / 1000)
            lengths = {"input_length": rng.randint(100, 400), "output_length": 4}
            request = {"timestamp": timestamp, **lengths, "hash_ids": [rng.getrandbits(40)]}
            print(json.dumps(request), file=file)
    model = f"replay --trace {trace} --regular-workers 1 {fitted}"
    load = busy * 1000 / bench(model)["ttft_computing_ms"]
    predicted = bench(f"{model} --load {load}")["ttft_p50_ms"]
    seen = bench(f"replay --trace {trace} --load {load} --url {SINGLE}")["ttft_p50_ms"]
    print(f"[{fitted}: predicted {predicted:.0f} ms, saw {seen:.0f} ms]", end=" ")
    assert predicted == pytest.approx(seen, rel=0.25)
