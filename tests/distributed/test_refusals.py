"""A refusal on any rank comes before any rank's first gradient, and lists the items to drop."""

import pytest
import torch.distributed as dist

from tests.distributed.engines import assert_one_process_gradients, one_process, pair, train
from tests.distributed.test_failures import engines
from tests.reference import request
from trainer_rank import TrainerRank, TrainerRankMemoryError

SMALL, LARGE = 9, 900


def refuse_then_drop(engine, data, calls):
    model, twin = pair(engine, chunks=False)
    options = dict(memory_budget="2MB", max_child_tokens=SMALL, recompute="model")
    rank, found = TrainerRank(model, data=data, **options), []
    for lengths in calls:
        everyone = [[request(n, seed) for seed, n in enumerate(theirs)] for theirs in lengths]
        items = everyone[dist.get_rank() % len(everyone)]
        with pytest.raises(TrainerRankMemoryError) as caught:
            next(rank.forward_micro_batches(items))  # so no rank's loop body has run
        assert caught.value.completed_indices == ()
        assert all(parameter.grad is None for parameter in model.parameters())
        refused = caught.value.refused_indices
        train(rank, [item for index, item in enumerate(items) if index not in refused])
        one_process(twin, [i for theirs in everyone for i in theirs if len(i.input_tokens) < LARGE])
        assert_one_process_gradients(model, twin)
        found.append(refused)
    return found


@engines
def test_with_replicated_inputs_every_rank_gets_all_the_refused_indices(two, engine):
    calls = [[[SMALL, LARGE, SMALL, LARGE, SMALL]], [[SMALL, SMALL, LARGE]]]
    assert two.run(refuse_then_drop, engine, "replicated", calls) == [[(1, 3), (2,)]] * 2


@engines
def test_with_local_inputs_each_rank_gets_its_own_refused_indices(two, engine):
    calls = [
        [[SMALL, SMALL], [SMALL, SMALL, LARGE]],
        [[LARGE, SMALL], [SMALL, LARGE]],
        [[], [SMALL, LARGE]],
    ]
    first, second = two.run(refuse_then_drop, engine, "local", calls)
    assert first == [(), (0,), ()]
    assert second == [(2,), (1,), (1,)]
