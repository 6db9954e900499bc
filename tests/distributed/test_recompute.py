"""Ranks that checkpoint different numbers of layers."""

import pytest
from torch.distributed.fsdp import fully_shard

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    inner,
    mesh,
    one_process,
    own,
    pair,
    recorded_collectives,
    train,
    under,
)
from tests.reference import request, unchunkable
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
