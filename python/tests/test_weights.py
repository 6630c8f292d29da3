"""The fingerprint that tells two checkpoints under one name apart."""

import json
import random
import shutil
from types import SimpleNamespace

import pytest

from kvtransfer._adapters import fingerprint_of, watch_loads
from kvtransfer._weights import adapter_fingerprint, fingerprint

TENSORS = {name: random.Random(name).randbytes(50_000) for name in ("q", "k", "v")}


def save(folder, **shards):
    folder.mkdir(exist_ok=True)
    for shard, tensors in shards.items():
        header, data = {"__metadata__": {"shard": shard}}, b""
        for name, values in tensors.items():
            offsets = [len(data), len(data) + len(values)]
            header[name] = {"dtype": "U8", "shape": [len(values)], "data_offsets": offsets}
            data += values
        text = json.dumps(header).encode()
        (folder / f"{shard}.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    return folder


def save_adapter(folder, tensors=TENSORS, **config):
    save(folder, adapter_model=tensors)
    (folder / "adapter_config.json").write_text(json.dumps({"r": 8, "lora_alpha": 8, **config}))
    return adapter_fingerprint(folder)


def test_only_the_weights_count_and_not_their_files(tmp_path):
    whole = fingerprint(save(tmp_path / "whole", model=TENSORS))
    parts = {name: {name: values} for name, values in TENSORS.items()}
    sharded = save(tmp_path / "sharded", **parts, consolidated=TENSORS)
    index = {"weight_map": {name: f"{name}.safetensors" for name in TENSORS}}
    (sharded / "model.safetensors.index.json").write_text(json.dumps(index))
    assert fingerprint(sharded) == whole

    tuned = {**TENSORS, "v": bytes(byte ^ 1 for byte in TENSORS["v"])}
    assert fingerprint(save(tmp_path / "tuned", model=tuned)) != whole


def test_other_formats_are_sampled_and_no_weights_give_none(tmp_path):
    assert fingerprint(tmp_path) is None
    found = set()
    for values in TENSORS.values():
        (tmp_path / "pytorch_model.bin").write_bytes(values)
        found.add(fingerprint(tmp_path))
    assert len(found - {None}) == len(TENSORS)


def test_an_adapter_is_its_weights_and_their_scale(tmp_path):
    def adapter(name, tensors=TENSORS, **config):
        return save_adapter(tmp_path / name, tensors, **config)

    first = adapter("first")
    assert first == adapter("copy", lora_alpha=8.0, use_rslora=False, revision="b")
    others = [adapter("tuned", {**TENSORS, "q": TENSORS["k"]}), adapter("scaled", lora_alpha=16)]
    assert len({first, *others} - {None}) == 3
    (tmp_path / "first" / "adapter_model.safetensors").write_bytes(b"half written")
    assert adapter_fingerprint(tmp_path / "first") is adapter_fingerprint(tmp_path / "no") is None


def load(folder, number=1, in_place=False, meanwhile=lambda: None):
    """Loads an adapter as vLLM's engine does, and returns its `LoRARequest`."""

    class Executor:
        def add_lora(self, lora_request):
            meanwhile()
            return True

    watch_loads(Executor)
    lora = SimpleNamespace(lora_int_id=number, lora_path=str(folder), load_inplace=in_place)
    assert Executor().add_lora(lora)
    return lora


@pytest.mark.parametrize("moment", ["during its load", "before its first request", "later"])
def test_an_overwritten_adapter_matches_no_peer_until_it_is_loaded_again(tmp_path, moment):
    def overwrite():
        return save_adapter(tmp_path, {"q": TENSORS["k"]})

    old = save_adapter(tmp_path)
    lora = load(tmp_path, meanwhile=overwrite) if moment == "during its load" else load(tmp_path)
    if moment == "later":
        assert fingerprint_of(lora) == old
    new = overwrite()
    assert len({old, new, fingerprint_of(lora), fingerprint_of(lora)} - {None}) == 4
    assert fingerprint_of(load(tmp_path, number=2)) == new
    assert fingerprint_of(load(tmp_path, in_place=True)) == new
    # The engine may have read the new files meanwhile.
    assert save_adapter(tmp_path) == old != fingerprint_of(lora)


def test_an_adapter_keeps_its_fingerprint_while_its_files_are_copied_again_or_gone(tmp_path):
    folder = tmp_path / "adapter"
    loaded, weights = save_adapter(folder), folder / "adapter_model.safetensors"
    lora, whole = load(folder), weights.read_bytes()
    for length in (0, len(whole) // 2, len(whole)):
        weights.write_bytes(whole[:length])
        assert fingerprint_of(lora) == loaded
    shutil.rmtree(folder)
    assert fingerprint_of(lora) == loaded
