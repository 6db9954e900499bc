"""`rank.generate` on several ranks gives each what one process would get."""

import pytest
import torch
from torch.distributed.fsdp import register_fsdp_forward_method

from tests.distributed.engines import (
    assert_usable,
    is_last,
    own,
    pair,
)
from tests.sampling.prompts import GREEDY, SAMPLING, prompts, seeded
from trainer_rank import TrainerRank


def each_rank_samples_its_own(engine, options):
    """One has several waves, one a single short one, and one no rows."""
    model, twin = pair(engine, **options)
    if engine == "fsdp":
        register_fsdp_forward_method(model, "generate")  # as the Trainer does
    rank = TrainerRank(model, data="local", memory_budget=own(["1MiB", None, None]))
    ids, mask = own([prompts(), prompts((20, 9), rows=3), prompts((5,), rows=0)])
    settings = own([GREEDY | dict(max_new_tokens=4), SAMPLING, SAMPLING])
    expected = seeded(twin, ids, mask, **settings)[0] if len(ids) else ids
    found, peak_bytes = seeded(rank, ids, mask, **settings)
    assert torch.equal(found, expected) and peak_bytes <= (rank.memory_budget or peak_bytes)
    assert_usable(model, twin, rank)


@pytest.mark.parametrize(
    ("engine", "options"),
    [("fsdp", dict(lora={})), ("fsdp", dict(name="qwen2", head="tail")), ("ddp", {})],
)
def test_ranks_with_any_number_of_waves_or_none_get_their_own_tokens(three, engine, options):
    three.run(each_rank_samples_its_own, engine, options)


def one_rank_fails():
    model, twin = pair("fsdp")
    rank, (ids, mask) = TrainerRank(model), prompts((9,), rows=2)

    def process(_ids, scores):
        if is_last():
            raise ValueError("a broken processor")
        return scores

    with pytest.raises(ValueError, match="a broken processor"):
        rank.generate(ids, mask, **GREEDY, logits_processor=[process])
    assert torch.equal(seeded(rank, ids, mask, **GREEDY)[0], seeded(twin, ids, mask, **GREEDY)[0])


def test_an_error_on_one_rank_is_raised_on_all_and_the_next_call_works(two):
    two.run(one_rank_fails)
