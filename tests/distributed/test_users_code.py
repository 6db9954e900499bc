"""The self-check of a model that runs code of the user's, on ranks that have different work."""

import warnings

import pytest
import torch
from torch import nn

from tests.distributed.engines import (
    assert_one_process_gradients,
    inner,
    one_process,
    own,
    pair,
    train,
)
from tests.model.test_users_code import BY_ROW, inject_a_loss, on_a_layer
from tests.reference import group
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError

ITEMS = [[group(60, [10, 30], 1)], [group(12, [3, 9], 2)]]


def with_a_steering_vector(engine):
    model, twin = pair(engine)
    vector, twins_vector = (nn.Parameter(torch.linspace(-1, 1, 32)) for _ in range(2))
    on_a_layer(inner(model), lambda out: out + vector)
    on_a_layer(twin, lambda out: out + twins_vector)
    gradients = []
    for items in ITEMS:
        one_process(twin, items)
        gradients.append(twins_vector.grad)
        twins_vector.grad = None
    [(_, stats)] = train(TrainerRank(model, data="local"), own(ITEMS))
    assert_one_process_gradients(model, twin)
    torch.testing.assert_close(vector.grad, own(gradients), atol=1e-5, rtol=1e-4)
    return stats.packed_tokens < stats.logical_tokens


@pytest.mark.parametrize("engine", ["fsdp", "ddp"])
def test_a_steering_vector_gets_its_own_ranks_gradient(two, engine):
    assert two.run(with_a_steering_vector, engine) == [True, True]


def with_a_hook_that_only_one_ranks_rows_reach():
    model, twin = pair("fsdp")
    for one in model, twin:
        on_a_layer(one, BY_ROW["past 100 rows"])
    expected = own([one_process(twin, items) for items in ITEMS])
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        train(TrainerRank(model, data="local"), own(ITEMS), expected)
    assert_one_process_gradients(model, twin)
    return any("padded rows" in str(one.message) for one in caught)


def test_one_rank_may_pad_while_the_other_shares(two):
    assert two.run(with_a_hook_that_only_one_ranks_rows_reach) == [True, False]


def count_tokens(model):
    embeddings = model.get_input_embeddings()
    embeddings.register_buffer("load", torch.zeros(()))
    embeddings.register_forward_pre_hook(lambda m, x: setattr(m, "load", m.load + x[0].numel()))


def refusal_of(attach):
    model, _ = pair("fsdp")
    attach(model)
    with pytest.raises(TrainerRankRuntimeSupportError) as caught:
        train(TrainerRank(model, data="local"), own(ITEMS))
    assert all(parameter.grad is None for parameter in model.parameters())
    return str(caught.value)


@pytest.mark.parametrize(
    ("attach", "cause"), [(inject_a_loss, "not linear"), (count_tokens, "keeps count in")]
)
def test_under_fsdp2_every_rank_refuses(two, attach, cause):
    assert all(cause in message for message in two.run(refusal_of, attach))
