"""Settings under which a transfer would give wrong text."""

from types import SimpleNamespace

import pytest

from kvtransfer._model import check_cache_stays_in_place, rotation_of


def model(max_model_len, **rope):
    config = SimpleNamespace(rope_parameters=rope or None)
    return SimpleNamespace(max_model_len=max_model_len, hf_text_config=config)


def test_longrope_engines_differ_only_across_the_original_length():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 4096}
    rotations = [rotation_of(model(length, **rope)) for length in (2048, 4096, 4097, 8192)]
    assert rotations == ["short", "short", "long", "long"]
    assert rotation_of(model(8192, rope_type="default")) is None
    assert rotation_of(model(8192)) is None


def test_sleep_mode_is_refused():
    check_cache_stays_in_place(SimpleNamespace(enable_sleep_mode=False))
    with pytest.raises(ValueError, match="--enable-sleep-mode"):
        check_cache_stays_in_place(SimpleNamespace(enable_sleep_mode=True))
