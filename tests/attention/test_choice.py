"""Which kernel a layer reaches, whatever the model's `attn_implementation` is."""

import types
from unittest import mock

import pytest
import torch
from torch.nn import attention

from tests.architectures import build
from tests.reference import assert_matches_plain_model, group
from trainer_rank import TrainerRank, TrainerRankWarning
from trainer_rank.attention import tiled as tiled
from trainer_rank.attention.choice import Case, backend_for
from trainer_rank.attention.function import LayerAttention
from trainer_rank.model.fused_kernels import chosen_flash


@pytest.mark.parametrize("name", ["sdpa", "flex_attention"])
def test_each_implementation_gives_the_eager_models_results(name):
    model = build("mistral", attention=name)
    items = [group(11, [3, 6], 1)]
    [stats] = assert_matches_plain_model(model, TrainerRank(model), items, twin=build("mistral"))
    assert stats.packed_tokens < stats.logical_tokens
    assert model.config._attn_implementation == name


@pytest.mark.parametrize(
    ("name", "release"),
    [
        (None, None),
        ("flash_attention_2", None),
        ("flash_attention_3", "FA3"),
        ("kernels-community/vllm-flash-attn3", "FA3"),
        ("flash_attention_4", "FA4"),
    ],
)
def test_the_release_of_flash_attention_that_a_name_asks_for(name, release):
    assert chosen_flash(types.SimpleNamespace(_attn_implementation=name)) == release


def test_a_later_flash_attention_may_read_rows_that_it_masks(monkeypatch):
    exact, items = LayerAttention.forward, [group(6, [2, 3], 1)]

    def reading_every_value(layer, qkv, sinks):
        result = exact(layer, qkv, sinks)
        return result._replace(out=result.out + 0 * qkv[2].sum())

    monkeypatch.setattr(LayerAttention, "forward", reading_every_value)
    model = build("llama")
    with pytest.warns(TrainerRankWarning, match="padded rows"):
        TrainerRank(model).forward(items[0])

    handle = types.SimpleNamespace(remove=lambda: None)
    attention.register_flash_attention_impl("stand-in", register_fn=lambda: handle)
    attention.activate_flash_attention_impl("stand-in")
    try:
        [stats] = assert_matches_plain_model(model, TrainerRank(model), items)
    finally:
        attention.restore_flash_attention_impl()
    assert stats.packed_tokens < stats.logical_tokens


def test_an_operator_that_has_gone_is_passed_over_by_name():
    case = Case(torch.device("cpu"), torch.float32, heads=3, key_heads=1, width=7, value_width=7)
    with (
        mock.patch.object(tiled, "aten", types.SimpleNamespace()),
        pytest.warns(TrainerRankWarning, match="plain tiles.*flash_attention_for_cpu"),
    ):
        assert backend_for(case).name == "plain"
