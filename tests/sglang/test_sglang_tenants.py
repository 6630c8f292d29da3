"""Two tenants on real SGLang. Run it with `scripts/test --sglang`."""

import pytest
from servers import PAIR, SINGLE, real_sglang
from tenancy import (
    KEYS,
    OPENAI_AND_ANTHROPIC,
    call,
    check_responses_are_private,
    new_request,
    reports_a_hit,
)

FLAGS = f"--kv-connector sglang {KEYS}"


@pytest.fixture(scope="class")
def pair(kvgate):
    with real_sglang.running():
        yield kvgate.gateway(f"{FLAGS} {PAIR}").url


class TestOnAPair:
    @pytest.mark.parametrize("path", [*OPENAI_AND_ANTHROPIC, "/generate"])
    def test_only_its_sender_finds_a_prompt_cached(self, pair, path):
        body = new_request(path)
        found = [reports_a_hit(pair + path, key, body) for key in ("ann", "ann2", "bob")]
        assert found == [False, True, False]

    def test_a_batch_takes_the_clients_own_salts_and_ids(self, pair):
        body = new_request("/generate")
        body |= {"text": [body["text"]] * 2, "cache_salt": ["x", "y"], "rid": ["one", "two"]}
        found = [reports_a_hit(f"{pair}/generate", key, body) for key in ("ann", "ann2", "bob")]
        assert found == [False, True, False]


def test_a_regular_workers_responses_are_private_and_its_scores_are_refused(kvgate):
    with real_sglang.running("single", ARGS_SINGLE="--enable-response-store"):
        first, second = (kvgate.gateway(f"{FLAGS} --worker-urls {SINGLE}").url for _ in range(2))
        check_responses_are_private(first, second)
        status, reply = call(f"{first}/v1/score", "ann", {"query": "a", "items": ["b"]})
        assert status == 400 and "unsalted_route" in reply
