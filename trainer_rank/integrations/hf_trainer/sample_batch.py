"""Runs the model's own forward on a few made-up tokens, and leaves no trace of it."""

from typing import Any

import torch

from trainer_rank.loop.oom import is_out_of_memory
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.restore import restoring_state
from trainer_rank.model.self_check import sample_tokens
from trainer_rank.utils.patching import patched

LENGTH = 6  # tokens in the sample sequence
OFFSET = 9  # tokens of padding, or of another sequence, that are put before it
_WINDOW_SIZE = 4  # replaces the model's attention window, which is longer than the sample


def sample_row(model: CausalLM) -> torch.Tensor:
    """`[1, OFFSET + LENGTH]` token ids."""
    return torch.from_numpy(sample_tokens(model, OFFSET + LENGTH)).to(model.device)[None]


def can_run(model: CausalLM, **batch: Any) -> bool:
    """Whether the model's own forward accepts the batch. No other rank takes part."""
    try:
        with model.sharding.forward():  # which leaves FSDP2 in order if the forward raises
            run_sample(model, False, **batch)
    except Exception as error:
        if isinstance(error, RuntimeError) and is_out_of_memory(error):
            raise
        return False
    return True


def run_sample(model: CausalLM, training: bool, **batch: Any) -> Any:
    modes = model.train_mode(training)
    layers = (one for one in model.modules if "gradient_checkpointing" in vars(one))
    modes += [(vars(layer), "gradient_checkpointing", False) for layer in layers]
    outputs: list[Any] = []
    with (
        restoring_state(model),
        patched([*modes, *model.compiled.uncompiled, *model.narrowed_window(_WINDOW_SIZE)]),
        # The output is taken before FSDP2's hook, which may round the loss to 16 bits.
        model.module.register_forward_hook(lambda *a: outputs.append(a[2]), prepend=True),
    ):
        model.module(**batch, return_dict=True)
    return outputs[0]
