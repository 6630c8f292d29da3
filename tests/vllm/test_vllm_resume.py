"""Streams that outlive their decode, on real vLLM with NIXL. Run it with `scripts/test --vllm`."""

from resuming import FLAGS, PROMPTS, check_streams_outlive_their_decode, completion, openai_stream
from servers import client_of, real_vllm

KNOBS = {"CONNECTOR_SINGLE": "NixlConnector"}
STORY = [{"role": "user", "content": "Tell me a long story about a river."}]


def test_a_killed_decode_changes_no_greedy_text(kvgate):
    with real_vllm.running("prefill", "decode", "single", **KNOBS):
        gateway = kvgate.gateway(f"--kv-connector nixl {FLAGS}")
        streams = [
            lambda: completion(gateway.url, PROMPTS[0]),
            lambda: completion(
                gateway.url, PROMPTS[1], stop="never said", extra_body={"min_tokens": 50}
            ),
            lambda: openai_stream(client_of(gateway.url).chat.completions.create, messages=STORY),
        ]
        check_streams_outlive_their_decode(gateway, streams, real_vllm, KNOBS)
