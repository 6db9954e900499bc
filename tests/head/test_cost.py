"""The head's counted memory against its real allocations."""

import itertools

import numpy as np
import pytest
import torch

from tests.head.as_cuda import KERNELS, AsCuda
from tests.head.test_release import HEADS, MODES, ROWS, VOCABULARY
from trainer_rank import PeakTracker
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import Transform
from trainer_rank.head.readout import read_outputs
from trainer_rank.head.tiles import Tiling
from trainer_rank.outputs import floating_tensors
from trainer_rank.profiling.probe import measure_tile
from trainer_rank.requests import STATISTICS, OutputSpec

SHARED = 40
ROWS_OF = [np.arange(ROWS), np.append(np.arange(SHARED), np.arange(ROWS, 2 * ROWS - SHARED))]
FIELDS = {
    **MODES,
    "masked": {**MODES["mixed"], "output_mask": np.arange(ROWS) % 3 == 0},
    "few targets": {"targets": np.where(np.arange(ROWS) < 70, -100, 5)},
    "statistics": {**MODES["targets"], "entropy": True, "statistics": STATISTICS},
    "support": {**MODES["targets"], "support": np.tile(np.arange(20), (ROWS, 1))},
}


@pytest.mark.parametrize("trained", ["nothing", "rows", "rows and head"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fields", FIELDS.values(), ids=FIELDS)
@pytest.mark.parametrize("head", HEADS)
def test_the_counted_cost_is_near_the_measured_one(head, fields, dtype, trained):
    compare(HEADS[head], fields, dtype, trained, plain=head == "pytorch")


@pytest.mark.parametrize(
    ("fields", "trained"),  # under a mode, autograd would sum two projections' gradients in a third
    [*itertools.product(["targets", "top-k"], ["rows", "rows and head"]), ("masked", "rows")],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=["16 bits", "autocast"])
@pytest.mark.parametrize("tile_rows", [32, 256])
@pytest.mark.parametrize("kernels", KERNELS)
def test_so_is_that_of_a_gpus_path(kernels, tile_rows, fields, dtype, trained):
    def head(weight):
        bias = torch.zeros(VOCABULARY, dtype=dtype, requires_grad=weight.requires_grad)
        tiling = Tiling(tile_rows, 1001, torch.bfloat16, KERNELS[kernels])
        return LinearHead(weight, bias, Transform(0.5, 30.0), tiling)

    with AsCuda(), torch.autocast("cpu", torch.bfloat16, cache_enabled=False):
        compare(head, FIELDS[fields], dtype, trained, plain=kernels == "plain")


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("kernels", KERNELS)
def test_the_count_of_a_gpus_path_never_falls_when_work_is_added(kernels, trained):
    hidden = torch.empty(0, 64, dtype=torch.bfloat16)
    weight = torch.empty(200, 64, dtype=torch.bfloat16, requires_grad=trained)
    tiling = Tiling(48, 64, torch.bfloat16, KERNELS[kernels])
    cost = LinearHead(weight, None, Transform(), tiling).cost(hidden, {})

    def peaks(rows, targets, top_k, entropy, logits):
        ids = np.zeros((rows, targets), np.int64)
        head = cost.of([OutputSpec(rows, ids, top_k, logits, entropy=entropy)], [0], rows, True)
        return head.forward, head.outputs + head.saved + head.output_gradients + head.backward

    axes = [1, 2, 12, 13, 32, 33, 48, 49, 200], [1, 30], [0, 1, 50], [False, True], [False, True]
    grid = np.reshape([peaks(*point) for point in itertools.product(*axes)], [*map(len, axes), 2])
    assert [axis for axis in range(5) if (np.diff(grid, axis=axis) < 0).any()] == []


def compare(make_head, fields, dtype, trained, plain):
    """The `plain` kernels' temporaries are counted even at moments that do not have them."""
    grad = trained != "nothing"
    hidden, weight = (
        torch.randn(n, 40, dtype=dtype, requires_grad=grad) for n in (2 * ROWS - SHARED, VOCABULARY)
    )
    weight.requires_grad_("head" in trained)
    wanted, built = [OutputSpec(ROWS, **fields)] * 2, make_head(weight)
    with torch.set_grad_enabled(grad):
        measured = measure_tile(built, hidden) if isinstance(built, ModuleHead) else {}
    weight.grad = None
    cost = built.cost(hidden, measured).of(wanted, [0, SHARED], len(hidden), grad)
    with PeakTracker("cpu") as forward:
        outputs = read_outputs(built, hidden, wanted, ROWS_OF)
    pairs = [(forward.current_bytes, cost.outputs + cost.saved), (forward.peak_bytes, cost.forward)]
    if grad:
        tensors = [tensor for output in outputs for tensor in floating_tensors(output)]
        gradients = [torch.ones_like(tensor) for tensor in tensors]
        assert sum(gradient.nbytes for gradient in gradients) == cost.output_gradients
        with PeakTracker("cpu") as backward:
            loss = sum((t * g).sum() for t, g in zip(tensors, gradients, strict=True))
            backward.reset_child()
            loss.backward()
        pairs.append((backward.child_peak_bytes, cost.output_gradients + cost.backward))
    # A logprob is counted from the start of its projection, and a support has many.
    early_bytes = 4 * sum(spec.support_count for spec in wanted)
    for measured, counted in pairs:
        assert measured <= 1.02 * counted, pairs
        assert counted <= (1.5 if plain else 1.1) * measured + 4000 + early_bytes, pairs
