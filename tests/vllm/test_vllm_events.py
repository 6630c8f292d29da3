"""`kv_aware` on the events of two real vLLM servers. Run it with `scripts/test --vllm`."""

import uuid

import pytest
from cluster import send
from servers import (
    DECODE,
    FILLER,
    GREEDY,
    PREFILL,
    client_of,
    metric,
    real_vllm,
    seconds_until,
    served,
)

PORTS = {PREFILL: 5601, DECODE: 5701}


@pytest.fixture(scope="module")
def serve(kvgate, tmp_path_factory):
    """Both servers are decode workers, which answer alone. serve() starts a gateway."""
    workers = tmp_path_factory.mktemp("events") / "workers.toml"
    entries = (
        f"[[workers]]\nurl = '{url}'\nworker_type = 'decode'\n"
        f"kv_events_port = {port}\nkv_replay_port = {port + 1}\n"
        for url, port in PORTS.items()
    )
    workers.write_text("version = 1\n" + "".join(entries))
    flags = f"--workers-file {workers} --decode-policy kv_aware --decode-without-prefill"
    with real_vllm.running(CONNECTOR="none", VLLM_SERVER_DEV_MODE="1"):
        yield lambda: kvgate.gateway(flags)


def ask(url, text, is_chat):
    client, options = client_of(url), {**GREEDY, "max_tokens": 1}
    if is_chat:
        client.chat.completions.create(messages=[{"role": "user", "content": text}], **options)
    else:
        client.completions.create(prompt=text, **options)


def blocks(gateway, worker):
    return metric(gateway.metrics_url, "kvgate_worker_kv_blocks", worker)


def test_prompts_that_no_gateway_has_seen_go_where_they_are_cached(serve):
    early = serve()
    prompts = [
        (worker, f"{uuid.uuid4()} {FILLER * 10}", is_chat)
        for worker in PORTS
        for is_chat in (False, True, False, True)
    ]
    for worker, text, is_chat in prompts:
        before = blocks(early, worker)
        ask(worker, text, is_chat)
        seconds_until(lambda it=worker, before=before: blocks(early, it) > before)

    # This one learns of them from the replay alone.
    late = serve()
    seconds_until(lambda: all(blocks(late, it) == blocks(early, it) for it in PORTS))
    for gateway in (early, late):
        for worker, text, is_chat in prompts:
            before = served(worker)
            ask(gateway.url, text, is_chat)
            seconds_until(lambda it=worker, before=before: served(it) == before + 1, limit=10)
        lookups = metric(gateway.metrics_url, "kvgate_kv_lookups_total", "events")
        assert lookups == len(prompts)
        assert metric(gateway.metrics_url, "kvgate_kv_event_errors_total") == 0


def test_a_cache_that_is_reset_is_forgotten(serve):
    gateway = serve()
    ask(DECODE, f"{uuid.uuid4()} {FILLER * 10}", is_chat=False)
    seconds_until(lambda: blocks(gateway, DECODE) > 0)
    assert send(f"{DECODE}/reset_prefix_cache", {}).status == 200
    # vLLM publishes events at the end of a step.
    ask(DECODE, "short", is_chat=False)
    seconds_until(lambda: blocks(gateway, DECODE) == 0)
