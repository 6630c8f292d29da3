"""The gateway before vLLM's MooncakeConnector, over TCP. Run it with `scripts/test --vllm`."""

import json

import pytest
from servers import (
    DECODE,
    FILLER,
    PREFILL,
    PROMPTS,
    begin,
    blocks_held,
    chat,
    complete,
    install_plugin,
    metric,
    real_vllm,
    seconds_until,
    transferred,
)


@pytest.fixture(scope="module")
def serve(right, kvgate, tmp_path_factory):
    """Starts both engines. serve() starts a gateway before them."""
    real_vllm(
        "up",
        CONNECTOR="MooncakeConnector",
        EXTRA=json.dumps({"mooncake_protocol": "tcp"}),
        MC_FORCE_TCP="1",
        ARGS_DECODE="--no-enable-prefix-caching",
        **install_plugin("cpu_device_plugin", tmp_path_factory.mktemp("plugin")),
    )
    flags = f"--port 0 --prometheus-port 0 --kv-connector mooncake --prefill {PREFILL}"
    yield lambda: kvgate(f"serve {flags} --decode {DECODE}")
    real_vllm("down", "prefill", "decode")


def test_text_equals_a_single_instances(serve, right):
    url = serve().url
    before = transferred()
    for name in ("short", "long"):
        assert complete(url, PROMPTS[name]) == [right[name]]
    assert chat(url) == right["chat"]
    seconds_until(lambda: transferred() - before > 200)
    seconds_until(lambda: blocks_held() == 0)
    print(f"[{transferred() - before:.0f} prompt tokens transferred]", end=" ")


def test_blocks_are_free_soon_after_a_client_leaves_while_prefill_runs(serve):
    gateway = serve()
    connection = begin(gateway.url, f"early {FILLER * 30}")
    seconds_until(lambda: metric(gateway.metrics_url, "kvgate_requests_open") == 1)
    connection.close()
    seconds_until(lambda: metric(gateway.metrics_url, "kvgate_requests_open") == 0)
    complete(gateway.url, PROMPTS["code"])
    print(f"[free after {seconds_until(lambda: blocks_held() == 0, 10):.2f} s]", end=" ")


def test_clients_that_leave_after_prefill_do_not_stall_it(serve, right):
    """Decode asks again for the blocks of a cancelled request that is not streamed.

    By itself, that holds one of prefill's 20 senders for 8 minutes.
    """
    url = serve().url
    for count in range(24):
        before = transferred()
        connection = begin(url, f"{count} {PROMPTS['name']}", max_tokens=500, ignore_eos=True)
        seconds_until(lambda: metric(DECODE, "vllm:num_requests_running") == 1)
        connection.close()
        seconds_until(lambda: metric(DECODE, "vllm:num_requests_running") == 0)
        seconds_until(lambda before=before: transferred() > before)
    assert complete(url, PROMPTS["name"]) == [right["name"]]
    seconds_until(lambda: blocks_held() == 0)


def test_nor_do_many_that_leave_at_once_while_most_of_them_queue(serve, right):
    gateway, before = serve(), metric(PREFILL, "vllm:request_success_total")
    prompts = [f"{count} {PROMPTS['name']}" for count in range(30)]
    connections = [begin(gateway.url, it, max_tokens=1500, ignore_eos=True) for it in prompts]
    seconds_until(lambda: metric(PREFILL, "vllm:request_success_total") == before + len(prompts))
    seconds_until(lambda: metric(DECODE, "vllm:num_requests_waiting") > 10)
    for connection in connections:
        connection.close()
    released = lambda: metric(gateway.metrics_url, "kvgate_releases_total", "ok")  # noqa: E731
    print(f"[closed after {seconds_until(lambda: released() == len(prompts)):.1f} s]", end=" ")
    assert complete(gateway.url, PROMPTS["name"]) == [right["name"]]
    seconds_until(lambda: blocks_held() == 0)
