"""Models that are built otherwise than the usual families. The survey has more of them."""

import pytest
import torch
from transformers.modeling_outputs import BaseModelOutputWithPooling

from tests.media.families import build, group, prompt
from tests.reference import assert_matches, plain_results
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError


class PlainTower(torch.nn.Module):
    """It has nothing of transformers' classes, and wide activations."""

    def __init__(self):
        super().__init__()
        self.patches = torch.nn.Linear(768, 17 * 32)
        self.blocks = torch.nn.Sequential(*(self.block() for _ in range(4)))
        self.images_in_calls = []

    def block(self):
        wide = [torch.nn.Upsample(scale_factor=512), torch.nn.Tanh(), torch.nn.AvgPool1d(512)]
        return torch.nn.Sequential(torch.nn.Linear(32, 32), *wide)

    def forward(self, pixel_values, **_options):
        self.images_in_calls.append(len(pixel_values))
        hidden = self.blocks(self.patches(pixel_values.flatten(1)).view(-1, 17, 32))
        return BaseModelOutputWithPooling(hidden, hidden_states=(hidden, hidden))


def test_a_tower_that_is_a_plain_module_is_divided_and_replayed():
    model, items = build("llava"), [group(prompt("llava", 0, size=4))]
    tower = model.model.vision_tower = PlainTower()
    expected, rank = plain_results(model, items), TrainerRank(model)
    [loose] = assert_matches(model, rank, items, *expected)
    rank.memory_budget = loose.estimated_required_bytes * 2 // 3
    assert_matches(model, rank, items, *expected)
    tower.images_in_calls.clear()
    assert_matches(model, rank, items, *expected)
    assert tower.images_in_calls == [1] * 8


def test_a_completion_that_would_see_its_own_targets_is_refused():
    media = prompt("paligemma", 0)
    media["token_type_ids"] = torch.zeros_like(media["input_ids"])  # as its processor gives them
    with pytest.raises(TrainerRankRuntimeSupportError, match="not causal"):
        TrainerRank(build("paligemma", "eager")).forward(group(media))


def test_mllama_is_refused_by_name_with_its_processors_mask():
    media = prompt("mllama", 0)
    media["cross_attention_mask"] = torch.ones(*media["input_ids"].shape, 1, 4, dtype=torch.long)
    with pytest.raises(TrainerRankRuntimeSupportError, match="attends to cross_attention"):
        TrainerRank(build("mllama")).forward(group(media))
