"""The contract of an attention spec, which every kind in trainer/model/layers/ must meet."""

import importlib.util

import msgspec
import pytest

from offbeat.trainer.model.architecture import Architecture
from offbeat.trainer.model.layers.spec import AttentionSpec
from tests.support.published import CONFIGS, architecture


@pytest.mark.parametrize("spec", AttentionSpec.__subclasses__())
def test_a_kind_is_found_by_name_and_maps_each_of_its_tensors(tmp_path, spec):
    models = (architecture(name, tmp_path) for name in CONFIGS)
    model = next(model for model in models if type(model.attention) is spec)
    attention = model.attention
    assert spec.__module__ == f"offbeat.trainer.model.layers.{attention.kind}"
    assert importlib.util.find_spec(f"offbeat.trainer.megatron.layers.{attention.kind}")
    assert msgspec.json.decode(msgspec.json.encode(model), type=Architecture) == model
    modules = {name.partition(".")[0] for name in attention.shapes(model)}
    assert all(map(attention.split_of, modules))
    assert {*attention.sglang_fusions()} <= modules
