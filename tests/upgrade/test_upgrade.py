"""Clusters in the middle of a rolling upgrade. Run it with `scripts/test --upgrade`.

KVGATE is this build, and KVGATE_LAST_RELEASE the last release's binary. TRANSPORTS lists the
transports to try.
"""

import itertools
import json
import os
import subprocess
import time
import urllib.error
import urllib.request

import pytest

BINARIES = {"old": os.getenv("KVGATE_LAST_RELEASE"), "new": os.getenv("KVGATE")}
ROLES = ("prefill", "decode", "shim", "gateway")
MIXES = [mix for mix in itertools.product(BINARIES, repeat=len(ROLES)) if len(set(mix)) > 1]
# The long prompt's KV is hashed in the background, and the short one's at once.
PROMPTS = ["a short prompt", "a long prompt " * 150]


@pytest.fixture(params=os.getenv("TRANSPORTS", "quic tcp ucx").split())
def transport(request):
    return request.param


@pytest.fixture
def start():
    """start(version, arguments) starts a service, and returns its URL."""
    processes = []

    def start_service(version, arguments):
        command = [BINARIES[version], *arguments.split(), "--port", "0", "--log-level", "warn"]
        tethered = [BINARIES["new"], "tethered", str(os.getpid()), "--", *command]
        processes.append(subprocess.Popen(tethered, stdout=subprocess.PIPE, text=True))
        return processes[-1].stdout.readline().split()[-1]

    yield start_service
    for process in processes:
        process.kill()
        process.communicate()


def get(url):
    return json.load(urllib.request.urlopen(url, timeout=60))


def complete(url, prompt, **more):
    """Returns the reply, and the record of its transfer."""
    body = json.dumps({"prompt": prompt, "max_tokens": 4, "temperature": 0, **more})
    reply = urllib.request.urlopen(f"{url}/v1/completions", body.encode(), timeout=60)
    return json.load(reply), reply.headers.get("x-kv-transfer", "")


def until(condition):
    deadline = time.monotonic() + 20
    while True:
        try:
            if condition():
                return
        except urllib.error.HTTPError:
            pass
        assert time.monotonic() < deadline
        time.sleep(0.02)


def engine(role, transport, flags=""):
    return f"engine --sim --role {role} --transport {transport} --kv-lease 1h {flags}"


def gateway_before(prefill, decode):
    workers = f"--prefill {prefill} --decode {decode}"
    return f"serve --prometheus-port 0 --kv-connector kvtransfer {workers}"


@pytest.mark.parametrize("mix", MIXES, ids=["-".join(mix) for mix in MIXES])
def test_every_mix_of_prefill_decode_shim_and_gateway_answers_right(start, transport, mix):
    version = dict(zip(ROLES, mix, strict=True))
    prefill = start(version["prefill"], engine("prefill", transport))
    decode = start(version["decode"], engine("decode", transport))
    shim = start(version["shim"], f"shim --transport {transport} --engine {decode} --find-engine")
    gateway = start(version["gateway"], gateway_before(prefill, shim))
    until(lambda: urllib.request.urlopen(f"{gateway}/readiness", timeout=60))
    for prompt in PROMPTS:
        reply, record = complete(gateway, prompt)
        assert record.startswith(f"outcome=ok transport={transport}")
        assert reply["choices"] == complete(prefill, prompt)[0]["choices"]
    until(lambda: get(f"{prefill}/ledger")["blocks_in_use"] == 0)


@pytest.mark.parametrize(("lender", "reader"), [("old", "new"), ("new", "old")])
def test_checksums_still_catch_a_flipped_bit(start, transport, lender, reader, tmp_path):
    plan = tmp_path / "plan.toml"
    plan.write_text("version = 1\nfault = [{kind = 'flip_bit', every = 2}]")
    prefill = start(lender, engine("prefill", transport))
    decode = start(reader, engine("decode", transport, f"--faults {plan}"))
    for prompt, outcome in itertools.product(PROMPTS, ["ok", "checksum"]):
        lent, _ = complete(prefill, prompt, kv_transfer_params={"do_remote_decode": True})
        reply, record = complete(decode, prompt, kv_transfer_params=lent["kv_transfer_params"])
        assert record.startswith(f"outcome={outcome} ")
        assert reply["choices"] == lent["choices"]


@pytest.mark.parametrize(("lender", "releaser"), [("old", "new"), ("new", "old")])
def test_a_gateway_releases_the_other_versions_lease(start, transport, lender, releaser):
    prefill = start(lender, engine("prefill", transport))
    # An engine in the wrong role refuses the decode leg, which leaves the lease to the gateway.
    refusing = start(releaser, engine("prefill", transport))
    gateway = start(releaser, gateway_before(prefill, refusing))
    until(lambda: urllib.request.urlopen(f"{gateway}/readiness", timeout=60))
    with pytest.raises(urllib.error.HTTPError):
        complete(gateway, PROMPTS[0])
    assert get(f"{prefill}/ledger")["prompt_tokens_computed"] > 0
    until(lambda: get(f"{prefill}/ledger")["leases_open"] == 0)
