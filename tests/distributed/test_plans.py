"""One rank recomputes layers or runs chunks, whatever the other's memory and loss make it do."""

import pytest
import torch
from torch.distributed.fsdp import fully_shard

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    engines,
    inner,
    mesh,
    one_process,
    own,
    pair,
    ragged,
    recompute_for,
    recorded_collectives,
    train,
    under,
)
from tests.reference import group, plain_output, request, unchunkable
from trainer_rank import PeakTracker, TrainerRank
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.testing import cpu_memory_limit

LONG, SHORT = [request(300, 1)], [request(20, 2)]


def only_one_rank_recomputes(engine, **options):
    model, twin = pair(engine, config={"num_hidden_layers": 4}, **options)
    unchunkable(inner(model))
    expected = own([one_process(twin, items) for items in (LONG, SHORT)])
    rank, items = TrainerRank(model, data="local", oom_retries=0), own([LONG, SHORT])
    [(_, loose)] = train(rank, items)
    model.zero_grad()
    limit_bytes = int(loose.estimated_required_bytes * own([0.75, 1.5]))
    with cpu_memory_limit(limit_bytes), recorded_collectives() as calls:
        [(_, stats)] = train(rank, items, expected)
    assert_one_process_gradients(model, twin)
    with cpu_memory_limit(limit_bytes), PeakTracker("cpu") as tracker:
        [(_, again)] = train(rank, items)
    assert loose.recomputed_layers == 0
    ratio = again.estimated_required_bytes / 1.1 / tracker.peak_bytes
    return stats.recomputed_layers, calls, ratio


@pytest.mark.parametrize(
    ("engine", "options"), [("ddp", {}), ("fsdp", {"checkpointing": "reentrant", "lora": {}})]
)
def test_one_rank_recomputes_some_layers_and_the_other_none(two, engine, options):
    (layers, calls, ratio), (other_layers, other_calls, _) = two.run(
        only_one_rank_recomputes, engine, **options
    )
    assert 0 == other_layers < layers < 4
    assert calls == other_calls
    assert ratio == pytest.approx(1, abs=0.05)


def with_a_unit_inside_a_layer():
    model = build("llama")
    fully_shard(model.model.layers[1].mlp, mesh=mesh(2))
    return len(CausalLM(under("fsdp", model)).layers.now())


def test_layers_whose_recomputation_would_gather_weights_are_not_ours_to_choose(two):
    assert two.run(with_a_unit_inside_a_layer) == [0, 0]


def rank_for_chunks(model, items, fractions, recompute="auto"):
    """Each rank gets its fraction of what its items take whole, or no budget."""
    rank = TrainerRank(model, data="local", recompute=recompute)
    for _ in range(2):  # a library may make its workspace in the first
        stats = train(rank, items)
    model.zero_grad()
    if fraction := own(fractions):
        rank.memory_budget = int(
            fraction * max(batch.estimated_required_bytes for _, batch in stats)
        )
    return rank


def chunks_on_some_ranks(engine, fractions, **options):
    model, twin = pair(engine, **options)
    everyone = [[request(500, 1)], [group(300, [90, 1, 70], 2)] if fractions[1] else ragged(1)]
    rank = rank_for_chunks(model, own(everyone), fractions, recompute_for(options))
    expected = own([one_process(twin, items) for items in everyone])
    [(_, stats)] = train(rank, own(everyone), expected)
    assert_one_process_gradients(model, twin)
    return stats.chunk_count


@engines
def test_one_rank_may_run_chunks_while_another_runs_a_whole_child(two, engine):
    first, second = two.run(chunks_on_some_ranks, engine, (0.3, None))
    assert first > second == 0


@pytest.mark.parametrize(
    ("fractions", "options"),
    [((0.3, 0.45), {"lora": {}}), ((0.55, 0.7), {"checkpointing": "plain"})],
    ids=str,
)
def test_ranks_may_run_different_numbers_of_chunks_under_fsdp2(two, fractions, options):
    assert min(two.run(chunks_on_some_ranks, "fsdp", fractions, **options)) > 1


def a_loss_on_one_token():
    """The first rank's loss ignores its later chunks, and the second's its earlier ones."""
    model, twin = pair("fsdp")
    everyone, positions = [request(500, 1), request(500, 2)], [3, -1]
    rank = rank_for_chunks(model, [own(everyone)], (0.3, 0.3))
    for asked, position in zip(everyone, positions, strict=True):
        plain_output(twin, asked).target_logprobs[position].backward()
    for batch in rank.forward_micro_batches([own(everyone)]):
        batch.outputs[0].target_logprobs[own(positions)].backward()
    assert_one_process_gradients(model, twin)
    return batch.stats.chunk_count


def ignored_completions():
    """The prompt has no outputs, so its chunks get gradients only through their keys."""
    model, twin = pair("fsdp")
    everyone = [group(400, [40, 50], seed) for seed in (1, 2)]
    rank = rank_for_chunks(model, [own(everyone)], (0.3, 0.3))
    for item, used in zip(everyone, (0, 1), strict=True):
        plain_output(twin, item[used]).target_logprobs.sum().backward()
    for batch in rank.forward_micro_batches([own(everyone)]):
        torch.sum(batch.outputs[0][own((0, 1))].target_logprobs).backward()
    assert_one_process_gradients(model, twin)
    return batch.stats.chunk_count


@pytest.mark.parametrize("case", [a_loss_on_one_token, ignored_completions])
def test_the_ranks_losses_may_reach_different_chunks_under_fsdp2(two, case):
    assert min(two.run(case)) > 1
