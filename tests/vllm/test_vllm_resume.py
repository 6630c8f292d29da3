"""Streams that outlive their decode, on real vLLM with NIXL. Run it with `scripts/test --vllm`."""

from resuming import (
    PROMPTS,
    check_streams_outlive_their_decode,
    completion,
    gateway_flags,
    openai_stream,
)
from servers import client_of, pid_of, real_vllm

STORY = [{"role": "user", "content": "Tell me a long story about a river."}]


def start(*roles):
    real_vllm("down", *roles)
    real_vllm("up", *roles, CONNECTOR_SINGLE="NixlConnector")


def test_a_killed_decode_changes_no_greedy_text(kvgate):
    try:
        start("prefill", "decode", "single")
        gateway = kvgate(gateway_flags("nixl"))
        streams = [
            lambda: completion(gateway.url, PROMPTS[0]),
            lambda: completion(
                gateway.url, PROMPTS[1], stop="never said", extra_body={"min_tokens": 50}
            ),
            lambda: openai_stream(client_of(gateway.url).chat.completions.create, messages=STORY),
        ]
        check_streams_outlive_their_decode(gateway, streams, start, pid_of)
    finally:
        real_vllm("down")
