"""DDP's replicas get the first rank's buffers wherever DDP itself would give them."""

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from tests.architectures import build
from tests.distributed.engines import loss_of, ragged, train
from trainer_rank import TrainerRank


def buffers_after(call, **options):
    model, number = build("llama"), dist.get_rank()
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["ignored"])
    starts = dict(
        count=torch.zeros(()), flags=torch.zeros(3, 2, dtype=bool).T, ignored=torch.zeros(2)
    )
    for name, start in starts.items():
        model.register_buffer(name, start)
    rank = TrainerRank(DistributedDataParallel(model, **options))
    model.register_buffer("ragged", torch.zeros(1 + number))
    names = *starts, "ragged"
    for name in names:
        model.get_buffer(name).fill_(number)
    earlier_graph = torch.ones((), requires_grad=True) * model.count

    if call == "forward":
        loss_of(rank.forward(ragged(2))).backward()
    elif call == "loop":
        train(rank, ragged(2))
    else:
        list(rank.forward_micro_batches(ragged(2), no_grad=True))
    earlier_graph.backward()
    return {name for name in names if not model.get_buffer(name).any()}


@pytest.mark.parametrize(
    ("call", "options", "broadcast"),
    [
        ("loop", {}, {"count", "flags"}),
        ("forward", {}, {"count", "flags"}),
        ("without gradients", {}, set()),
        ("loop", {"broadcast_buffers": False}, set()),
    ],
)
def test_a_call_with_gradients_broadcasts_the_buffers(two, call, options, broadcast):
    assert two.run(buffers_after, call, **options) == [
        {"count", "flags", "ignored", "ragged"},
        broadcast,
    ]
