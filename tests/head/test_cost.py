"""The head's counted memory against its real allocations."""

import numpy as np
import pytest
import torch

from tests.head.test_release import HEADS, MODES, ROWS, VOCABULARY
from trainer_rank import PeakTracker
from trainer_rank.head.readout import read_outputs
from trainer_rank.memory.head_probe import measure_chunk
from trainer_rank.outputs import floating_tensors
from trainer_rank.requests import Wanted

SHARED = 40
ROWS_OF = [np.arange(ROWS), np.append(np.arange(SHARED), np.arange(ROWS, 2 * ROWS - SHARED))]
FIELDS = {
    **MODES,
    "masked": {**MODES["mixed"], "output_mask": np.arange(ROWS) % 3 == 0},
    "few targets": {"targets": np.where(np.arange(ROWS) < 70, -100, 5)},
}


@pytest.mark.parametrize("trained", ["nothing", "rows", "rows and head"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fields", FIELDS.values(), ids=FIELDS)
@pytest.mark.parametrize("head", HEADS)
def test_the_counted_cost_is_near_the_measured_one(head, fields, dtype, trained):
    grad = trained != "nothing"
    hidden, weight = (
        torch.randn(n, 40, dtype=dtype, requires_grad=grad) for n in (2 * ROWS - SHARED, VOCABULARY)
    )
    weight.requires_grad_("head" in trained)
    wanted, built = [Wanted(ROWS, **fields)] * 2, HEADS[head](weight)
    with torch.set_grad_enabled(grad):
        measured = measure_chunk(built, hidden) if head == "module" else {}
    weight.grad = None
    cost = built.cost(hidden, measured).of(wanted, [0, SHARED], len(hidden), grad)
    with PeakTracker("cpu") as forward:
        outputs = read_outputs(built, hidden, wanted, ROWS_OF)
    pairs = [(forward.current_bytes, cost.outputs + cost.saved), (forward.peak_bytes, cost.forward)]
    if grad:
        tensors = [tensor for one in outputs for tensor in floating_tensors(one)]
        gradients = [torch.ones_like(tensor) for tensor in tensors]
        assert sum(gradient.nbytes for gradient in gradients) == cost.output_gradients
        with PeakTracker("cpu") as backward:
            loss = sum((t * g).sum() for t, g in zip(tensors, gradients, strict=True))
            backward.reset_child()
            loss.backward()
        pairs.append((backward.child_peak_bytes, cost.output_gradients + cost.backward))
    for measured, counted in pairs:
        assert measured <= 1.02 * counted
        if head != "pytorch":  # whose count is for a GPU's types
            assert counted <= 1.1 * measured + 4000
