"""The public names of release 0.1.0. Add each release's new names, and never edit older ones."""

import ast
import dataclasses
import inspect
from pathlib import Path

import pytest

import kvtransfer

EXCEPTIONS = ["PlanError", "RegisterError", "TransferError", "TransportError"]
NAMES = ["Error", "Lease", "Node", "Pool", "Read", "Record", "ledger", *EXCEPTIONS]
REQUIRED = inspect.Parameter.empty
# For each callable: its parameters that can be positional, in order, and its keyword-only ones.
SIGNATURES = {
    "ledger": ({}, {}),
    "Lease.done": ({}, {}),
    "Lease.wait": ({"timeout": None}, {}),
    "Read.cancel": ({}, {}),
    "Read.done": ({}, {}),
    "Read.wait": ({"timeout": None}, {}),
    "Pool.lend": ({"blocks": REQUIRED}, {"holds": REQUIRED, "tokens": 0}),
    "Pool.read": ({"ticket": REQUIRED, "into": REQUIRED}, {"holds": REQUIRED, "request_id": ""}),
    "Node.__enter__": ({}, {}),
    "Node.close": ({}, {}),
    "Node.release": ({"ticket": REQUIRED}, {}),
    "Node.set_faults": ({"plan": REQUIRED}, {}),
    "Node.register": (
        {"memory": REQUIRED, "page_size": REQUIRED},
        {"planes": (0,), "stride": None, "blocks": None, "owner": "python"},
    ),
    "Node": (
        {"transport": "auto"},
        {
            "host": "127.0.0.1",
            "port": 0,
            "lease_seconds": 30,
            "read_timeout_seconds": 60,
            "checksums": True,
            "insecure": False,
            "cluster_cert": None,
            "cluster_key": None,
            "cluster_ca": None,
            "rdma_device": None,
            "faults": None,
            "role": "both",
        },
    ),
}
RECORD_FIELDS = """request_id outcome lane blocks bytes
    claim_seconds wait_seconds read_seconds commit_seconds""".split()
LEDGER_KEYS = """version regions peers registered_bytes quarantined_bytes registered_bytes_total
    deregistered_bytes_total budget_bytes leases_open blocks blocks_in_use blocks_quarantined
    kv_bytes_read journal""".split()


def test_names_and_exceptions_stay():
    assert set(NAMES) <= set(kvtransfer.__all__) <= set(dir(kvtransfer))
    assert all(issubclass(getattr(kvtransfer, name), kvtransfer.Error) for name in EXCEPTIONS)


@pytest.mark.parametrize("path", SIGNATURES)
def test_released_calls_still_bind(path):
    function = kvtransfer
    for name in path.split("."):
        function = getattr(function, name)
    parameters = dict(inspect.signature(function).parameters)
    parameters.pop("self", None)
    positional, keywords = SIGNATURES[path]
    now_positional = [
        name for name, parameter in parameters.items() if parameter.kind != parameter.KEYWORD_ONLY
    ]
    assert now_positional[: len(positional)] == list(positional)
    for name, default in {**positional, **keywords}.items():
        assert parameters.pop(name).default == default
    assert all(added.default is not REQUIRED for added in parameters.values())


def test_attributes_and_keys_stay():
    fields = [field.name for field in dataclasses.fields(kvtransfer.Record)]
    assert fields[: len(RECORD_FIELDS)] == RECORD_FIELDS
    assert set(LEDGER_KEYS) <= set(kvtransfer.ledger())
    with kvtransfer.Node("quic") as node:
        assert node.transport == "quic"
        assert isinstance(node.register(bytearray(8), 8).lend([0], holds=b"").ticket, str)


def test_vllm_finds_the_connector_under_its_released_name():
    """Importing the module needs vLLM, so this reads its source."""
    source = Path(kvtransfer.__file__).with_name("vllm") / "__init__.py"
    imports = [node for node in ast.parse(source.read_text()).body if type(node) is ast.ImportFrom]
    names = [alias.asname or alias.name for node in imports for alias in node.names]
    assert "KvTransferConnector" in names
