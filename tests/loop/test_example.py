import runpy

import torch

from tests.architectures import build
from tests.isolated import ROOT
from tests.reference import assert_same_gradients, group, take_gradients
from trainer_rank import TrainerRank

grpo = runpy.run_path(str(ROOT / "examples/grpo.py"))


def test_grpo_gives_one_gradient_under_three_budgets():
    model = build("llama")
    groups = [group(10, [3, 100, 3 + 30 * seed], seed) for seed in range(4)]
    rewards = torch.rand(4, 3, generator=torch.Generator().manual_seed(0))
    [loose] = grpo["accumulate_gradients"](TrainerRank(model), groups, rewards)
    expected, counts = take_gradients(model), []
    for share in (0.7, 0.3):
        rank = TrainerRank(model, memory_budget=share * loose.estimated_required_bytes)
        counts.append(len(grpo["accumulate_gradients"](rank, groups, rewards)))
        assert_same_gradients(take_gradients(model), expected)
    assert 1 < counts[0] < counts[1]


def test_the_reward_prefers_right_to_brief_and_both_to_either():
    rewards = [grpo["reward"](text, 12) for text in ("12", "7 + 5 is 12", "13", "12 or maybe 120")]
    assert rewards == sorted(set(rewards), reverse=True)
