"""Streams that outlive their decode, on real SGLang. Run it with `scripts/test --sglang`."""

import json

from cluster import begin
from resuming import FLAGS, PROMPTS, SESSION, TOKENS, check_streams_outlive_their_decode, completion
from servers import real_sglang

AS_DECODE = "--disaggregation-mode decode --disaggregation-decode-retraction-backup cpu_tensor"
KNOBS = {"ARGS_SINGLE": AS_DECODE}


def generate(url, text):
    """Each event of `/generate` repeats the whole answer. This yields only what is new in it."""
    sampling = {"temperature": 0, "max_new_tokens": TOKENS}
    body, answer = {"text": text, "sampling_params": sampling, "stream": True}, ""
    for line in begin(f"{url}/generate", body, SESSION).getresponse():
        if line.startswith(b"data: {"):
            event = json.loads(line[6:])
            meta, before, answer = event["meta_info"], answer, event["text"]
            counts = meta["prompt_tokens"], meta["completion_tokens"]
            assert answer.startswith(before) and len(event["output_ids"]) >= counts[1]
            yield meta["id"], answer[len(before) :], counts


def test_a_killed_decode_changes_no_greedy_text(kvgate):
    with real_sglang.running("prefill", "decode", "single", **KNOBS):
        gateway = kvgate.gateway(f"--kv-connector sglang {FLAGS}")
        streams = [
            lambda: completion(gateway.url, PROMPTS[0]),
            lambda: completion(gateway.url, PROMPTS[1]),
            lambda: generate(gateway.url, PROMPTS[1]),
        ]
        check_streams_outlive_their_decode(gateway, streams, real_sglang, KNOBS)
