"""SGLang with a decode that stalls past its timeouts. Run it with `scripts/test --sglang`."""

import json
from contextlib import ExitStack

import pytest
from cluster import fetch
from servers import DECODE, PAIR, metric, real_sglang, seconds_until
from stalls import CASES, ask, ask_all, ask_during, new_prompts, stopped

TIMEOUTS = {
    "SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT": "20",
    "SGLANG_DISAGGREGATION_WAITING_TIMEOUT": "30",
    "MC_TRANSFER_TIMEOUT": "6",
}


@pytest.fixture(scope="module")
def gateway(kvgate):
    with real_sglang.running(**TIMEOUTS):
        yield kvgate.gateway(f"--kv-connector sglang {PAIR}")


def scheduler_stopped(role):
    return stopped(real_sglang.pid_of(role, "sglang::sched"))


def has_made_room():
    loads = json.loads(fetch(f"{DECODE}/v1/loads"))["loads"]
    return sum(load["num_used_tokens"] for load in loads) > 0


@pytest.mark.parametrize("moment", ["before it joins", "while prefill writes"])
def test_no_answer_is_wrong_when_decode_stalls(gateway, moment):
    prompts = new_prompts()
    right = ask_all(gateway.url, prompts)
    assert all(right)
    failures = lambda: metric(gateway.metrics_url, "kvgate_retries_total")  # noqa: E731
    before, stall = failures(), ExitStack()
    stall.enter_context(scheduler_stopped("decode" if moment == "before it joins" else "prefill"))

    def until_a_leg_fails():
        if moment == "while prefill writes":
            seconds_until(has_made_room)
            with scheduler_stopped("decode"):
                stall.close()
                seconds_until(lambda: failures() > before, 120)
        seconds_until(lambda: failures() > before, 120)

    answers = ask_during(stall, gateway.url, prompts, until_a_leg_fails)
    print(f"[{answers.count(None)} errors, {failures() - before:.0f} retries]", end=" ")
    assert [got or text for got, text in zip(answers, right, strict=True)] == right
    # Prefill refuses a decode whose transfer has failed, until it has probed that decode again.
    seconds_until(lambda: ask(gateway.url, CASES[0], prompts[0]) is not None, 180)
    assert ask_all(gateway.url, prompts) == right
