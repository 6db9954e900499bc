"""`project_head` with a weight that is sharded by vocabulary, against the plain expression."""

import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

from tests.reference import assert_same_outputs, from_logits, weighted_sum
from trainer_rank import ForwardOutput, PeakTracker, TrainerRankRuntimeSupportError, project_head

ROWS, WIDTH, VOCABULARY = 23, 8, 2051  # the last shard is the shortest
OUTPUTS = [
    dict(target_tokens=torch.tensor([0, VOCABULARY - 1, -100, *range(5, 2000, 100)])),
    dict(target_tokens=torch.arange(2 * ROWS).view(ROWS, 2) * 44, top_k=3, temperature=0.7),
    dict(top_k=7),
    dict(entropy=True, temperature=1.3),
    dict(logits=True),
    dict(target_tokens=torch.arange(ROWS) * 89, top_k=5, entropy=True, logits=True),
    dict(target_tokens=torch.full((ROWS,), -100)),
]


def operands(rows=ROWS, vocabulary=VOCABULARY, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    shapes = (rows, WIDTH), (vocabulary, WIDTH), (vocabulary,)
    return [torch.randn(shape, generator=generator).to(device) for shape in shapes]


def sharded(tensor, placements=None, shape=None):
    mesh = init_device_mesh(tensor.device.type, shape or (dist.get_world_size(),))
    return distribute_tensor(tensor, mesh, placements or [Shard(0)])


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def compare(given, outputs, softcap=None):
    plain = [
        whole(tensor).detach().double().requires_grad_(tensor.requires_grad) for tensor in given
    ]
    logits = 0.8 * (plain[0] @ plain[1].T + plain[2])
    logits = logits if softcap is None else softcap * (logits / softcap).tanh()
    options = {name: value for name, value in outputs.items() if name != "logits"}
    expected = ForwardOutput(
        **from_logits(logits, **options), logits=logits if "logits" in outputs else None
    )
    found = project_head(*given[:2], bias=given[2], scale=0.8, softcap=softcap, **outputs)
    assert_same_outputs(found, expected)
    pairs = [(a, b) for a, b in zip(given, plain, strict=True) if a.requires_grad]
    ours, theirs = (
        torch.autograd.grad(weighted_sum(output), leaves)
        for output, leaves in zip((found, expected), zip(*pairs, strict=True), strict=True)
    )
    for (leaf, _), gradient, reference in zip(pairs, ours, theirs, strict=True):
        assert getattr(gradient, "placements", None) == getattr(leaf, "placements", None)
        assert (whole(gradient) - reference).norm() <= 1e-4 * reference.norm()


def every_output(device="cpu"):
    hidden, weight, bias = operands(device=device)
    for outputs, trained, softcap in itertools.product(OUTPUTS, (False, True), (None, 5.0)):
        parameters = [sharded(tensor).requires_grad_(trained) for tensor in (weight, bias)]
        compare([hidden.requires_grad_(), *parameters], outputs, softcap)
    compare([hidden, sharded(weight[:11]), bias[:11]], dict(top_k=10))  # more than a shard has


@pytest.mark.parametrize("size", [2, 3])
def test_outputs_and_gradients_are_those_of_the_whole_head(worlds, size):
    worlds[size].run(every_output)


def other_layouts():
    hidden, weight, bias = operands()
    by_rows = [sharded(hidden), sharded(weight), bias.clone()]
    compare([tensor.requires_grad_() for tensor in by_rows], OUTPUTS[5])
    hybrid = sharded(weight, [Replicate(), Shard(0)], (1, 2)).requires_grad_()
    compare([hidden, hybrid, bias], OUTPUTS[5])
    masked = bias.clone()
    masked[:1026] = -torch.inf  # all of the first shard
    targets = dict(target_tokens=torch.arange(ROWS) + 2000, top_k=2)
    compare([hidden.requires_grad_(), sharded(weight), masked], targets)
    assert project_head(hidden[:0], sharded(weight), logits=True).logits.shape == (0, VOCABULARY)


def test_sharded_rows_a_whole_bias_a_hybrid_mesh_and_a_masked_shard(two):
    two.run(other_layouts)


def one_tile_at_a_time():
    extra = []
    for rows in (80, 320):
        hidden, weight, _ = operands(rows, 30_001)
        weight, targets = sharded(weight), torch.arange(rows) * 30
        with PeakTracker("cpu") as tracker:
            found = project_head(hidden, weight, target_tokens=targets, top_k=4, logits=True)
        extra.append(tracker.peak_bytes - found.logits.nbytes)
        logits = hidden @ weight.full_tensor().T
        expected = from_logits(logits, target_tokens=targets, top_k=4)
        assert_same_outputs(found, ForwardOutput(**expected, logits=logits))
        del found
    # A tile gathers 8 MiB. Beside it are the rank's own half, its padding and Gloo's copy.
    assert extra[1] < 1.01 * extra[0] and extra[1] < 3.1 * 2**23


def test_each_tiles_gathered_logits_are_released_before_the_next(two):
    two.run(one_tile_at_a_time)


def refusals():
    hidden, weight, _ = operands()
    rank, cut = dist.get_rank(), sharded(weight)
    for arguments in (
        dict(hidden=hidden.roll(rank, 0)),
        dict(hidden=F.layer_norm(hidden, [WIDTH], eps=0).roll(rank, 0)),  # one sum, one norm
        dict(hidden=hidden[rank:]),
        dict(hidden=hidden, target_tokens=[rank] * ROWS),
        dict(hidden=hidden, top_k=1 + rank),
    ):
        with pytest.raises(ValueError, match="the ranks passed different ones"):
            project_head(weight=cut, entropy=True, **arguments)
    with pytest.raises(ValueError, match="top_k must" if rank else r"on mesh ranks \[1\]"):
        project_head(hidden, cut, top_k=1 - rank)
    with pytest.raises(TrainerRankRuntimeSupportError, match=r"sharded by vocabulary.*dim=1"):
        project_head(hidden, sharded(weight, [Shard(1)]), entropy=True)
    with pytest.raises(ValueError, match="leaves some of 2 ranks none"):
        project_head(hidden, sharded(weight[:1]), entropy=True)
    with pytest.raises(TypeError, match="weight must be a DTensor too"):
        project_head(sharded(hidden), weight, entropy=True)


def test_ranks_that_disagree_all_raise(two):
    two.run(refusals)
