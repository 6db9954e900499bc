"""A head that is somebody else's module, and is called again in backward."""

import numpy as np
import torch
import torch.nn.functional as F

from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import HeadRequest, Transform


def test_every_backward_draws_the_forwards_dropout_and_leaves_the_random_state():
    hidden, weight = torch.randn(10, 8, requires_grad=True), torch.randn(13, 8)
    targets = np.arange(10)

    def layer(rows):
        return F.dropout(rows, 0.5) @ weight.T

    torch.manual_seed(0)
    logprobs = torch.cat([layer(part) for part in hidden.split(4)]).log_softmax(1)
    [expected] = torch.autograd.grad(logprobs[targets, targets].sum(), hidden)

    torch.manual_seed(0)
    head = ModuleHead(layer, Transform(), 13, gradient_bytes=0, tile_rows=4)
    loss = head.project(hidden, HeadRequest(targets, targets)).target_logprobs.sum()
    state = torch.get_rng_state()
    for _ in range(2):
        [found] = torch.autograd.grad(loss, hidden, retain_graph=True)
        torch.testing.assert_close(found, expected)
    assert torch.equal(state, torch.get_rng_state())
