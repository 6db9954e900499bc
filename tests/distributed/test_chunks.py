"""Chunks on one rank, beside whatever the other rank's memory and loss make it do."""

import pytest
import torch

from tests.distributed.engines import (
    assert_one_process_gradients,
    one_process,
    own,
    pair,
    ragged,
    train,
)
from tests.reference import group, plain_output, request
from trainer_rank import TrainerRank


def rank_for_chunks(model, items, fractions):
    """Each rank gets its fraction of what its items take whole, or no budget."""
    rank = TrainerRank(model, data="local", recompute="model")
    for _ in range(2):  # a library may make its workspace in the first
        stats = train(rank, items)
    model.zero_grad()
    if fraction := own(fractions):
        rank.memory_budget = int(fraction * max(one.estimated_required_bytes for _, one in stats))
    return rank


def chunks_on_some_ranks(engine, fractions, **options):
    model, twin = pair(engine, **options)
    everyone = [[request(500, 1)], [group(300, [90, 1, 70], 2)] if fractions[1] else ragged(1)]
    rank = rank_for_chunks(model, own(everyone), fractions)
    expected = own([one_process(twin, items) for items in everyone])
    [(_, stats)] = train(rank, own(everyone), expected)
    assert_one_process_gradients(model, twin)
    return stats.chunk_count


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_one_rank_may_run_chunks_while_another_runs_a_whole_child(two, engine):
    first, second = two.run(chunks_on_some_ranks, engine, (0.5, None))
    assert first > second == 0


@pytest.mark.parametrize("options", [{"lora": {}}, {"checkpointing": "plain"}], ids=str)
def test_ranks_may_run_different_numbers_of_chunks_under_fsdp2(two, options):
    assert min(two.run(chunks_on_some_ranks, "fsdp", (0.55, 0.7), **options)) > 1


def a_loss_on_one_token():
    """The first rank's loss ignores its later chunks, and the second's its earlier ones."""
    model, twin = pair("fsdp")
    everyone, positions = [request(500, 1), request(500, 2)], [3, -1]
    rank = rank_for_chunks(model, [own(everyone)], (0.5, 0.5))
    for one, position in zip(everyone, positions, strict=True):
        plain_output(twin, one).target_logprobs[position].backward()
    for batch in rank.forward_micro_batches([own(everyone)]):
        batch.outputs[0].target_logprobs[own(positions)].backward()
    assert_one_process_gradients(model, twin)
    return batch.stats.chunk_count


def ignored_completions():
    """The prompt has no outputs, so its chunks get gradients only through their keys."""
    model, twin = pair("fsdp")
    everyone = [group(400, [40, 50], seed) for seed in (1, 2)]
    rank = rank_for_chunks(model, [own(everyone)], (0.5, 0.5))
    for item, used in zip(everyone, (0, 1), strict=True):
        plain_output(twin, item[used]).target_logprobs.sum().backward()
    for batch in rank.forward_micro_batches([own(everyone)]):
        torch.sum(batch.outputs[0][own((0, 1))].target_logprobs).backward()
    assert_one_process_gradients(model, twin)
    return batch.stats.chunk_count


@pytest.mark.parametrize("case", [a_loss_on_one_token, ignored_completions])
def test_the_ranks_losses_may_reach_different_chunks_under_fsdp2(two, case):
    assert min(two.run(case)) > 1
