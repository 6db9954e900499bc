"""What fits is admitted, though a plan's memory does not always fall with its chunks' size."""

import numpy as np
import pytest

from tests.architectures import build
from tests.children import OneChild
from tests.reference import assert_same_outputs, group, plain_output
from trainer_rank import PeakTracker, TrainerRank
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.item import plan_item
from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PackingOptions, PrefixIndex

HALVINGS = [1024, 512, 256, 128, 64, 32]


@pytest.fixture(scope="module")
def model():
    sizes = {"hidden_size": 128, "intermediate_size": 384, "max_position_embeddings": 1024}
    return build("llama", num_hidden_layers=4, **sizes)


def pair(no_grad):
    return group(600, [400, 300], 1, no_grad=no_grad)


def required_at_each_halving(child, memory_model):
    def required_bytes(rows):
        grad = child.tree.grad
        fields = {"replayed": grad, "head_replayed": grad, "recomputed_layers": 4 * grad}
        chunks = cut_into_chunks(child.tree, rows)
        children = [Child(chunk.pieces, chunk=chunk, **fields) for chunk in chunks]
        return memory_model.estimate(children).required_bytes

    return list(map(required_bytes, HALVINGS))


@pytest.mark.parametrize("no_grad", [True, False])
def test_every_limit_from_the_smallest_chunks_up_is_admitted(model, no_grad):
    child = OneChild(model, pair(no_grad))
    memory_model = child.memory_model()
    required = required_at_each_halving(child, memory_model)
    prefixes = PrefixIndex(child.requests, PackingOptions(packed=True))
    for limit in map(int, np.linspace(min(required), max(required), 12)):
        plan = plan_item(0, child.requests, prefixes, memory_model, limit, first_fit_wins=True)
        assert plan.required_bytes <= limit
    assert plan_item(0, child.requests, prefixes, memory_model, 0).required_bytes <= 1.02 * min(
        required
    )


def test_a_pass_runs_where_its_first_halving_gains_nothing(model):
    child = OneChild(model, item := pair(no_grad=True))
    first, second, *_ = required_at_each_halving(child, child.memory_model())
    assert first <= second
    with PeakTracker("cpu") as tracker:
        outputs = TrainerRank(model, memory_budget=0.8 * first).forward(item)
    assert tracker.peak_bytes <= 0.8 * first
    assert_same_outputs(outputs[1], plain_output(model, item[1]), 1e-3)
