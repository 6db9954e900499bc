"""The CUDA kernels' statistics, and logprobs within a support, against the plain expression."""

import pytest
import torch

from tests.head.test_details import assert_details, detailed, expected_details, read, support
from tests.head.test_values import ROWS, operands, targets
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.protocol import Transform
from trainer_rank.head.tiles import Tiling
from trainer_rank.outputs import DetailedOutput
from trainer_rank.requests import STATISTICS

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("frozen", [False, True], ids=["trained", "frozen"])
def test_statistics_and_supports_among_many_ties(frozen, dtype):
    """The operands are small integers, so that every type has the same logits."""
    hidden, weight, _ = (tensor.detach().round() for tensor in operands())
    logits = hidden.double() @ weight.double().T
    last_best = logits.shape[1] - 1 - logits.flip(1).argmax(1)
    labels = torch.stack([logits.argmax(1), last_best, targets(ROWS)], 1)
    labels = labels[torch.arange(ROWS), torch.arange(ROWS) % 3]
    request = detailed(labels, statistics=STATISTICS, support_tokens=support(ROWS), temperature=2)
    hidden, weight = (tensor.to(dtype).cuda() for tensor in (hidden, weight))
    head = LinearHead(weight.requires_grad_(not frozen), None, Transform(), Tiling(16, 304, dtype))
    [output] = read(head, hidden.requires_grad_(), [request, request])[1:]
    found = {name: tensor.cpu() for name, tensor in vars(output).items() if tensor is not None}
    assert_details(DetailedOutput(**found), expected_details(logits, request), STATISTICS)
