"""A plain head for the stock trainers of TRL 1.15, whose own runs only on a GPU, with Triton."""

from types import SimpleNamespace

import torch
import trl
from trl.trainer import utils


def _per_token(hidden, weight, bias, labels, temperature, _chunk, softcap, scale, _outputs):
    logits = scale * torch.nn.functional.linear(hidden, weight, bias)
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    logits = logits / temperature
    logprobs = logits.log_softmax(-1)
    return (
        logprobs.gather(1, labels[:, None])[:, 0],
        -(logprobs.exp() * logprobs).sum(-1),
        (2 * logprobs.detach()).logsumexp(-1),
        logits.detach().mean(-1),
        logits.argmax(-1) == labels,
    )


def install_if_trl_has_none():
    if trl.__version__.startswith("1.15."):
        utils._ChunkedLogProbFunction = SimpleNamespace(apply=_per_token)
