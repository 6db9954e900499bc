"""Ranks that run different units of FSDP2 all get an error, and the next call works."""

import time
from contextlib import contextmanager
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    mesh,
    one_process,
    own,
    pair,
    ragged,
    train,
    under,
)
from tests.distributed.test_failures import assert_usable, is_last
from tests.distributed.test_fsdp2_passes import prefetch
from tests.reference import request
from trainer_rank import TrainerRank

THREE_LAYERS = {"num_hidden_layers": 3}


def raises_on_every_rank():
    return pytest.raises(RuntimeError, match="different numbers of FSDP2's units")


def running(model, indices):
    layers = [model.model.layers[index] for index in indices]
    return mock.patch.dict(vars(model.model), layers=layers)


def skipping(engine, head, odd_layers, usual_layers, *, warm=True, ahead=0):
    model, twin = pair(engine, head=head, config=THREE_LAYERS)
    if ahead:  # the others then run on without waiting, as under NCCL
        prefetch(model, ahead)
        model._set_unshard_async_op(True)
    rank = TrainerRank(model, data="local")
    if warm:
        with running(model, usual_layers):
            train(rank, ragged(1))
    with running(model, odd_layers if is_last() else usual_layers), raises_on_every_rank():
        train(rank, ragged(1))
    assert_usable(model, twin, rank)


@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("head", ["root", "tail"])  # the tail is of another size than a layer
@pytest.mark.parametrize(
    ("odd", "usual"), [([0, 1], [0, 1, 2]), ([0, 2], [0, 1, 2]), ([0, 1, 2], [0, 1])], ids=str
)
def test_a_rank_runs_fewer_or_more_layers(two, head, odd, usual, warm):
    two.run(skipping, "fsdp", head, odd, usual, warm=warm)


@pytest.mark.parametrize(("engine", "size", "ahead"), [("fsdp", 3, 1), ("hybrid", 4, 0)])
def test_a_rank_runs_fewer_layers_among_prefetches_or_replicas(worlds, engine, size, ahead):
    worlds[size].run(skipping, engine, "tail", [0], [0, 1, 2], ahead=ahead)


def detaching():
    """The forwards are alike, but one rank's backward does not go through one unit."""
    model, twin = (build("llama") for _ in range(2))
    mlp = fully_shard(model.model.layers[1].mlp, mesh=mesh(2))
    rank = TrainerRank(under("fsdp", model), data="local")
    assert_usable(model, twin, rank)
    with (
        mlp.register_forward_hook(lambda _, args, out: out.detach() if is_last() else None),
        raises_on_every_rank(),
    ):
        train(rank, ragged(1))
    assert_usable(model, twin, rank)


def test_a_ranks_backward_skips_a_unit(two):
    two.run(detaching)


@contextmanager
def slow_on_the_last_rank(module):
    """For long enough that it is taken for stalled."""
    with module.register_forward_pre_hook(lambda *_: time.sleep(0.6) if is_last() else None):
        yield


def changing_together():
    model, twin = pair("fsdp", head="tail", config=THREE_LAYERS)
    rank = TrainerRank(model, data="local")
    assert_usable(model, twin, rank)
    everyone = [[request(9, seed)] for seed in range(dist.get_world_size())]
    for indices in ([0, 2], [0, 1, 2], [0], [2, 1]):
        with running(twin, indices):
            expected = own([one_process(twin, items) for items in everyone])
        with running(model, indices):
            train(rank, own(everyone), expected)
        assert_one_process_gradients(model, twin)
    with slow_on_the_last_rank(model.model.embed_tokens), torch.no_grad():
        rank.forward(own(everyone))
    assert_usable(model, twin, rank)


def test_all_ranks_may_change_their_layers_together(two):
    two.run(changing_together)
