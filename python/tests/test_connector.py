"""The connector's logic, driven as vLLM's scheduler and workers drive it, with two ranks."""

import json
import time
from collections import Counter

import pytest

import kvtransfer
from kvtransfer import _native

BLOCK_TOKENS, BLOCKS, LAYERS, PAGE = 4, 8, 2, 16
PROMPT = list(range(10))
TRAITS = {"weights": "a", "cache packing": "vec"}


class Engine:
    """Each page is first filled with `first` + 16 * rank + 8 * layer + block."""

    def __init__(self, first, ranks=2, model="m", traits=TRAITS, **settings):
        self.traits = traits
        self.nodes = [kvtransfer.Node("quic", **settings) for _ in range(ranks)]
        pages = range(LAYERS * BLOCKS * PAGE)
        self.caches = [bytearray(first + 16 * r + i // PAGE for i in pages) for r in range(ranks)]
        planes = [layer * BLOCKS * PAGE for layer in range(LAYERS)]
        self.workers = [
            _native.Worker(node.register(cache, PAGE, planes=planes)._native, rank)
            for rank, (node, cache) in enumerate(zip(self.nodes, self.caches, strict=True))
        ]
        handshakes = [(worker.issuer(), "layout") for worker in self.workers]
        self.scheduler = _native.Scheduler(model, BLOCK_TOKENS, handshakes, traits)
        self.results = {kind: Counter() for kind in ("lent", "loaded", "failed", "failed_blocks")}
        self.records = []

    def step(self):
        commands = self.scheduler.take_commands()
        for worker in self.workers:
            worker.execute(commands)
            results = json.loads(worker.take_results())
            self.records += results.pop("records")
            for kind, items in results.items():
                self.results[kind].update(items)

    def until(self, condition):
        deadline = time.monotonic() + 20
        while self.step() or not condition():
            assert time.monotonic() < deadline, (self.results, self.records)
            time.sleep(0.002)

    def until_each_rank(self, kind, request="r"):
        self.until(lambda: self.results[kind][request] == len(self.workers))

    def prefill(self, blocks=(5, 2, 3, 7)):
        tickets = json.loads(self.scheduler.lend("r", PROMPT, "", blocks))
        return json.dumps({"tickets": tickets} | ({"traits": self.traits} if self.traits else {}))

    def load(self, handoff, cached=0, prompt=PROMPT, context=""):
        self.scheduler.claim("r", prompt, context, handoff)
        self.scheduler.allocated("r", [0, 1, 6], self.scheduler.loadable("r", cached))

    def block(self, number):
        return [
            cache[(layer * BLOCKS + number) * PAGE] for cache in self.caches for layer in (0, 1)
        ]

    def outcomes(self):
        return sorted(record["outcome"] for record in self.records)


@pytest.fixture
def start():
    """Afterwards, nothing may be held, and no rank may have reported anything twice."""
    engines = []
    yield lambda *given, **named: engines.append(Engine(*given, **named)) or engines[-1]
    for engine in engines:
        engine.until(lambda: kvtransfer.ledger()["blocks_in_use"] == 0)
    for engine in engines:
        for node in engine.nodes:
            node.close()
        engine.step()
        for kind in ("lent", "loaded"):
            assert set(engine.results[kind].values()) <= {len(engine.workers)}


def test_only_the_missing_blocks_are_read_from_the_same_rank(start):
    prefill, decode = start(0), start(100)
    decode.load(prefill.prefill(), cached=4)
    prefill.step()
    decode.until_each_rank("loaded")
    assert decode.block(0) == [100, 108, 116, 124]
    assert [decode.block(1), decode.block(6)] == [[2, 10, 18, 26], [3, 11, 19, 27]]
    assert [record["bytes"] for record in decode.records] == [2 * LAYERS * PAGE] * 2
    assert not decode.results["failed"] and decode.scheduler.loadable("r", 0) == 0
    prefill.until_each_rank("lent")


@pytest.mark.parametrize("traits", [({}, TRAITS), (TRAITS, {})], ids=["prefill", "decode"])
def test_a_side_that_gives_no_traits_as_the_first_release_does_still_transfers(start, traits):
    prefill, decode = start(0, traits=traits[0]), start(100, traits=traits[1])
    decode.load(prefill.prefill())
    prefill.step()
    decode.until_each_rank("loaded")
    assert decode.outcomes() == ["ok", "ok"]


def test_an_early_claim_waits_for_prefills_next_step(start):
    prefill, decode = start(0), start(100)
    decode.load(prefill.prefill())
    decode.until(lambda: len(kvtransfer.ledger()["peers"]) >= 4)
    assert prefill.scheduler.has_commands() and not decode.records
    prefill.step()
    decode.until_each_rank("loaded")
    assert decode.outcomes() == ["ok", "ok"]


def test_a_queued_request_keeps_its_lease_alive(start):
    prefill, decode = start(0, lease_seconds=2), start(100)
    decode.scheduler.claim("r", PROMPT, "", prefill.prefill())
    prefill.step()
    decode.step()
    # A later lease that nobody claims runs out first, and is reported with no other work.
    prefill.scheduler.lend("unclaimed", PROMPT, "", [0, 1, 4])
    prefill.until_each_rank("lent", "unclaimed")
    decode.scheduler.allocated("r", [0, 1, 6], len(PROMPT))
    decode.until_each_rank("loaded")
    assert decode.outcomes() == ["ok", "ok"]


def test_one_ranks_failure_spoils_the_blocks(start):
    prefill, decode = start(0), start(100)
    decode.nodes[1].set_faults("version = 1\nfault = [{kind = 'flip_bit'}]")
    decode.load(prefill.prefill(), cached=4)
    prefill.step()
    decode.until_each_rank("loaded")
    assert decode.outcomes() == ["checksum", "ok"]
    assert (decode.results["failed"], set(decode.results["failed_blocks"])) == ({"r": 1}, {1, 6})


def test_an_abort_in_mid_read_is_reported_after_the_late_write(start):
    prefill, decode = start(0), start(100)
    for node in decode.nodes:
        node.set_faults("version = 1\nfault = [{kind = 'late_write', time = '200ms'}]")
    decode.load(prefill.prefill())
    prefill.step()
    regions = lambda: kvtransfer.ledger()["regions"]  # noqa: E731
    decode.until(lambda: sum(region["holders"]["operation"] for region in regions()) == 2)
    decode.scheduler.finished("r")
    decode.until_each_rank("loaded")
    assert decode.block(6) == [0xA5] * 4
    prefill.until_each_rank("lent")


def test_a_load_and_its_abort_in_one_step_are_still_reported(start):
    prefill, decode = start(0), start(100)
    decode.load(prefill.prefill())
    decode.scheduler.finished("r")
    decode.until_each_rank("loaded")
    prefill.until_each_rank("lent")


@pytest.mark.parametrize("end", ["aborted", "needs nothing"])
def test_a_request_that_never_loads_releases_and_is_not_reported(start, end):
    prefill, decode = start(0), start(100)
    decode.scheduler.claim("r", PROMPT, "", prefill.prefill())
    if end == "aborted":
        decode.scheduler.finished("r")
    else:
        decode.scheduler.allocated("r", [0, 1, 6], 0)
    decode.until(lambda: len(decode.records) == 2)
    prefill.until_each_rank("lent")
    assert not decode.results["loaded"]


@pytest.mark.parametrize(
    ("engine", "load", "words"),
    [
        ({"ranks": 1}, {}, "tensor-parallel size of 2, and decode of 1"),
        ({"ranks": 3}, {}, "tensor-parallel size of 2, and decode of 3"),
        ({"traits": {**TRAITS, "weights": "b"}}, {}, "differ in their weights"),
        ({"traits": {**TRAITS, "cache packing": "amx"}}, {}, "differ in their cache packing"),
        ({"model": "other"}, {}, "another prompt, model or layout"),
        ({}, {"prompt": PROMPT[::-1]}, "another prompt, model or layout"),
        ({}, {"context": "an adapter"}, "another prompt, model or layout"),
    ],
)
def test_what_does_not_match_is_released_unread(start, engine, load, words):
    prefill, decode = start(0), start(100, **engine)
    decode.load(prefill.prefill(), **load)
    decode.until_each_rank("failed")
    assert all(words in record["error"] for record in decode.records)
    assert decode.block(0)[0] == 100
    prefill.until_each_rank("lent")


@pytest.mark.parametrize("handoff", ["{}", '{"tickets": []}', '{"tickets": [1]}', "null"])
def test_a_handoff_without_tickets_fails_once_its_request_waits(start, handoff):
    decode = start(100)
    decode.scheduler.claim("r", PROMPT, "", handoff)
    decode.step()
    decode.step()
    assert not decode.results["loaded"]
    decode.scheduler.allocated("r", [0, 1, 6], len(PROMPT))
    decode.until_each_rank("failed")
    assert set(decode.results["failed_blocks"]) == {0, 1, 6}


def test_a_prompt_that_lacks_blocks_is_not_lent(start):
    scheduler = start(0).scheduler
    assert scheduler.lend("r", PROMPT, "", [1, 2]) is None and not scheduler.has_commands()
