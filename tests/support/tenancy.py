"""What two tenants try on a real engine, whichever it is."""

import json
import re
import uuid
from typing import Any

from cluster import send
from servers import FILLER

KEYS = "--client-key ann name=ann --client-key ann2 name=ann --client-key bob name=bob"
OPENAI_AND_ANTHROPIC = ["/v1/completions", "/v1/chat/completions", "/v1/messages", "/v1/responses"]
# An engine may count a chat template's first few tokens. A hit on these prompts is hundreds.
HIT_TOKENS = 100


def call(url: str, key: str, body: dict[str, Any] | None = None) -> tuple[int, str]:
    reply = send(url, body, {"authorization": f"Bearer {key}"})
    return reply.status, reply.body.decode()


def new_request(path: str) -> dict[str, Any]:
    """A request whose prompt fills several blocks, and that no engine has seen."""
    text = f"{uuid.uuid4().hex} {FILLER * 20}"
    messages = [{"role": "user", "content": text}]
    tokens = [100 + byte for byte in text.encode()[:300]]
    bodies: dict[str, dict[str, Any]] = {
        "/v1/completions": {"prompt": text, "max_tokens": 2},
        "/v1/chat/completions": {"messages": messages, "max_tokens": 2},
        "/v1/messages": {"messages": messages, "max_tokens": 2},
        "/v1/responses": {"input": text, "max_output_tokens": 8},
        "/inference/v1/generate": {"token_ids": tokens, "sampling_params": {"max_tokens": 2}},
        "/generate": {"text": text, "sampling_params": {"max_new_tokens": 2}},
    }
    return {"model": "smol", **bodies[path]}


def reports_a_hit(url: str, key: str, body: dict[str, Any]) -> bool:
    status, reply = call(url, key, body)
    assert status == 200, reply
    counts = re.findall(r'"(?:cached_tokens|cache_read_input_tokens)": ?(\d+)', reply)
    return any(int(count) >= HIT_TOKENS for count in counts)


def check_responses_are_private(first: str, second: str) -> None:
    """`first` and `second` are replicas. SGLang takes only ids that begin with `resp_`."""
    asked = {"model": "smol", "input": "Say hello.", "max_output_tokens": 8}
    chosen = f"resp_{uuid.uuid4().hex}"
    for more in ({}, {"request_id": chosen}):
        status, reply = call(f"{first}/v1/responses", "ann", {**asked, **more})
        assert status == 200, reply
        for name in (json.loads(reply)["id"], *more.values()):
            path, follow_up = f"{second}/v1/responses", {**asked, "previous_response_id": name}
            assert call(f"{path}/{name}", "bob")[0] == 404
            assert call(f"{path}/{name}/cancel", "bob", {})[0] == 404
            assert call(path, "bob", follow_up)[0] == 404
            assert call(path, "ann2", follow_up)[0] == 200
            before = call(f"{path}/{name}", "ann2")
            assert call(path, "bob", {**asked, "input": "Count.", "request_id": name})[0] == 200
            assert before[0] == 200 and call(f"{path}/{name}", "ann2") == before
