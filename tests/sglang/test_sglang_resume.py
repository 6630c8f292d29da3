"""Streams that outlive their decode, on real SGLang. Run it with `scripts/test --sglang`."""

import json
import urllib.request

from resuming import (
    PROMPTS,
    SESSION,
    TOKENS,
    check_streams_outlive_their_decode,
    completion,
    gateway_flags,
)
from servers import STATE
from test_sglang import real_sglang

AS_DECODE = "--disaggregation-mode decode --disaggregation-decode-retraction-backup cpu_tensor"


def start(*roles):
    real_sglang("down", *roles)
    real_sglang("up", *roles, ARGS_SINGLE=AS_DECODE)


def pid_of(role):
    return int((STATE.with_name("real-sglang") / f"{role}.pid").read_text())


def generate(url, text):
    """Each event of `/generate` repeats the whole answer. This yields only what is new in it."""
    sampling = {"temperature": 0, "max_new_tokens": TOKENS}
    body = json.dumps({"text": text, "sampling_params": sampling, "stream": True})
    answer = ""
    for line in urllib.request.urlopen(
        urllib.request.Request(f"{url}/generate", body.encode(), SESSION)
    ):
        if line.startswith(b"data: {"):
            event = json.loads(line[6:])
            meta, before, answer = event["meta_info"], answer, event["text"]
            assert (
                answer.startswith(before) and len(event["output_ids"]) >= meta["completion_tokens"]
            )
            yield (
                meta["id"],
                answer[len(before) :],
                (meta["prompt_tokens"], meta["completion_tokens"]),
            )


def test_a_killed_decode_changes_no_greedy_text(kvgate):
    try:
        start("prefill", "decode", "single")
        gateway = kvgate(gateway_flags("sglang"))
        streams = [
            lambda: completion(gateway.url, PROMPTS[0]),
            lambda: completion(gateway.url, PROMPTS[1]),
            lambda: generate(gateway.url, PROMPTS[1]),
        ]
        check_streams_outlive_their_decode(gateway, streams, start, pid_of)
    finally:
        real_sglang("down")
