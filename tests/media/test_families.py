"""Every family against each request alone in the plain model, the encoders' gradients included."""

import pytest

from tests.media.families import SHARING, build, group, mixed, prompt
from tests.media.test_encoders import within_budget
from tests.reference import assert_matches, plain_results
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError


@pytest.mark.parametrize("name", SHARING)
def test_a_family_shares_and_is_exact_under_a_loose_budget_and_a_tight_one(name):
    model, items = build(name), [mixed(name, lengths=(20, 45))]
    expected, rank = plain_results(model, items), TrainerRank(model)
    [loose] = assert_matches(model, rank, items, *expected)
    assert loose.subforward_count == 1
    prompts = sum(len(request.media["input_ids"][0]) for request in items[0][:-1:2])
    assert loose.packed_tokens < loose.logical_tokens - prompts

    rank.memory_budget = loose.estimated_required_bytes // 2
    [tight], _ = within_budget(model, rank, items, expected)
    assert tight.replayed_count or tight.recomputed_layers


@pytest.mark.parametrize(
    ("name", "reason"),
    [("paligemma", "is not causal"), ("mllama", "attends to cross_attention_states")],
)
def test_a_family_that_cannot_be_exact_is_refused_by_name(name, reason):
    model = build(name)
    with pytest.raises(TrainerRankRuntimeSupportError, match=f"{type(model).__name__}.*{reason}"):
        TrainerRank(model).forward(group(prompt(name, 0)))
