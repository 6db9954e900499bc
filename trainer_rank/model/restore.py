"""Undoes what a forward of our own does to the model and to the random state."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.utils.patching import preserved
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import buffer_table

# Buffers are copied to the host, smallest first. Past this they are tables or quantised weights.
_COPIED_BYTES = 2**26


@contextmanager
def restoring_state(model: CausalLM) -> Iterator[None]:
    """A buffer may be written in place, or replaced along with attributes that describe it."""
    copies, total = [], 0
    for buffer in sorted(model.module.buffers(), key=lambda buffer: buffer.nbytes):
        total += buffer.nbytes
        if total <= _COPIED_BYTES and type(buffer) is torch.Tensor and not buffer.is_inference():
            copies.append((buffer, _contents(buffer)))
    spaces = [s for m in model.modules if buffer_table(m) for s in (vars(m), buffer_table(m))]
    try:
        with RandomState(model.device).restored(), preserved(spaces):
            yield
    finally:
        for buffer, before in copies:
            if _contents(buffer) != before:
                values = torch.frombuffer(bytearray(before), dtype=buffer.dtype)
                buffer.data.copy_(values.view(buffer.shape))


def _contents(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
