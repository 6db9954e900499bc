"""Runs the model's own forward on a few made-up tokens, and leaves no trace of it."""

from typing import Any

import torch

from trainer_rank.memory.ledgers import is_out_of_memory
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.trials import sample_tokens, without_saving
from trainer_rank.model.draws import without_randomness
from trainer_rank.model.neftune import no_noise
from trainer_rank.model.no_trace import restoring_state
from trainer_rank.utils.patching import Patch, patched
from trainer_rank.utils.precision import gradient_mode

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
            run_sample(model, **batch)
    except Exception as error:
        if is_out_of_memory(error):
            raise
        return False
    return True


def has_gradients(model: CausalLM) -> bool:
    """Whether a sample runs with gradients. A layer that sees none may set itself up for inference.

    FSDP2 would wait for the backward of such a forward.
    """
    return model.module.training and not model.under_fsdp2


def run_sample(model: CausalLM, **batch: Any) -> Any:
    """The model's output, in the mode that it is in, but without dropout or noise."""
    layers = (one for one in model.modules if "gradient_checkpointing" in vars(one))
    patches: list[Patch] = [(vars(layer), "gradient_checkpointing", False) for layer in layers]
    patches += no_noise(model.embeddings)
    outputs: list[Any] = []
    with (
        restoring_state(model),
        patched([*patches, *model.compiled.uncompiled, *model.narrowed_window(_WINDOW_SIZE)]),
        without_randomness(model.modules),
        gradient_mode(has_gradients(model)),
        without_saving(),
        # The output is taken before FSDP2's hook, which may round the loss to 16 bits.
        model.module.register_forward_hook(lambda *a: outputs.append(a[2]), prepend=True),
    ):
        model.module(**batch, return_dict=True)
    return outputs[0]
