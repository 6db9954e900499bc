"""Measures, on a few tokens, what the model's own forward makes of a kind of batch.

The mixin runs each sequence alone and adds up cross-entropy. That is the stock loss only if the
model adds nothing to it, and if a sequence's result does not depend on where in its row it lies.
"""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.functional import cross_entropy

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.hf_trainer.batch import BOUNDARY_KEYS, TYPE_KEYS, Collated
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.restore import restoring_state
from trainer_rank.model.self_check import sample_tokens, self_check
from trainer_rank.requests import IGNORE
from trainer_rank.utils.patching import patched
from trainer_rank.utils.precision import matmul_dtype

_BEFORE, _LENGTH = 9, 6  # tokens of padding or of a neighbour, and of the sequence
_WINDOW = 4  # in place of the model's, whose edge the sample would not reach
_ITEMS = 37  # a `num_items_in_batch` that is not the sample's own count


@dataclass(frozen=True)
class Stock:
    name: str
    divides_by_items: bool  # and not by its own count, when it is given `num_items_in_batch`
    minds_displacement: bool
    rope_length_limit: int | None
    dynamic_rope: bool

    def check(self, batch: Collated) -> None:
        if batch.displaced and self.minds_displacement:
            left = "attention_mask" in batch.keys
            raise TrainerRankRuntimeSupportError(
                f"In the stock Trainer, {'left padding' if left else 'a flattened batch'} changes "
                f"what {self.name} computes for a sequence, and TrainerRankMixin runs each as if "
                "alone. Use a collator that pads on the right."
            )
        if self.rope_length_limit is not None and batch.reach > self.rope_length_limit:
            shortest = min(map(len, batch.tokens), default=batch.reach)
            if shortest < (batch.reach if self.dynamic_rope else self.rope_length_limit + 1):
                raise TrainerRankRuntimeSupportError(
                    f"Past {self.rope_length_limit} positions, the RoPE of {self.name} follows the "
                    f"batch's width ({batch.reach}), and TrainerRankMixin runs each sequence as if "
                    "alone. Use per_device_train_batch_size=1 with gradient accumulation."
                )


@torch.no_grad()
def measure(model: CausalLM, keys: Set[str], passes_items: bool) -> Stock:
    """`keys` are the batch's. `passes_items` is whether the Trainer gives the model a count."""
    tokens = torch.from_numpy(sample_tokens(model, _BEFORE + _LENGTH)).to(model.device)[None]
    sequence = tokens[:, _BEFORE:]

    def run(training: bool, **batch: Any) -> Any:
        modes = [(vars(module), "training", training) for module in model.modules]
        layers = (one for one in model.modules if "gradient_checkpointing" in vars(one))
        modes += [(vars(layer), "gradient_checkpointing", False) for layer in layers]
        outputs: list[Any] = []
        with (
            restoring_state(model),
            patched([*modes, *model.narrowed_window(_WINDOW)]),
            # As the model made it: FSDP2's hook may round the loss to 16 bits.
            model.module.register_forward_hook(lambda *a: outputs.append(a[2]), prepend=True),
        ):
            model.module(**batch, return_dict=True)
        return outputs[0]

    def changes_the_sequence(**batch: Any) -> bool:
        found = run(False, **batch).logits[0, -_LENGTH:].float().log_softmax(-1)
        spread = (alone - alone.mean(-1, keepdim=True)).norm()
        return not (found - alone).norm() <= _tolerance(model, logits) * spread

    logits = run(False, input_ids=sequence).logits
    alone = logits[0].float().log_softmax(-1)
    for key in keys & set(TYPE_KEYS):
        if changes_the_sequence(input_ids=sequence, **{key: torch.zeros_like(sequence)}):
            raise TrainerRankRuntimeSupportError(
                f"{model.name} computes with the batch's {key}, which TrainerRankMixin cannot pass "
                "on. Leave them out in the collator."
            )
    displaced = _displaced(tokens, keys)
    minds_displacement = displaced is not None and (
        changes_the_sequence(**displaced) or _counts_columns(model)
    )

    batch: dict[str, Any] = {key: torch.zeros_like(sequence) for key in keys & set(TYPE_KEYS)}
    batch |= {"input_ids": sequence, "labels": sequence}
    targets = sequence.roll(-1)
    if "shift_labels" in keys:
        targets = batch["shift_labels"] = sequence.flip(1)
    targets[:, -1] = IGNORE
    if passes_items:
        batch["num_items_in_batch"] = torch.tensor(_ITEMS, device=model.device)
    output = run(True, **batch)
    if output.logits is None:  # a fused loss makes none in training
        output = run(False, **batch)
    total = cross_entropy(output.logits[0].float(), targets[0], reduction="sum")
    for divisor in (_ITEMS, _LENGTH - 1):
        if output.loss is not None and torch.isclose(output.loss.float(), total / divisor, 2e-6, 0):
            dynamic = bool(model.dynamic_ropes)
            return Stock(
                model.name, divisor == _ITEMS, minds_displacement, model.rope_length_limit, dynamic
            )
    routed = getattr(model.config, "output_router_logits", False)
    raise TrainerRankRuntimeSupportError(
        f"The loss of {model.name} is not the plain cross-entropy of its "
        f"{'shift_labels' if 'shift_labels' in keys else 'next tokens'}, and TrainerRankMixin "
        "computes no other. "
        + (
            "output_router_logits=True adds the router's auxiliary loss: turn it off."
            if routed
            else "Write the loop with forward_micro_batches()."
        )
    )


def _displaced(tokens: torch.Tensor, keys: Set[str]) -> dict[str, Any] | None:
    """The sequence after left padding, or after a neighbour, as such a batch would have it."""
    columns = torch.arange(tokens.shape[1], device=tokens.device)[None]
    own = (columns >= _BEFORE).long()
    positions = columns - _BEFORE * own
    offered: dict[str, Any]
    if "attention_mask" in keys:
        offered = {"attention_mask": own, "position_ids": positions * own}
    elif "position_ids" in keys:
        ends = tokens.new_tensor([0, _BEFORE, _BEFORE + _LENGTH], dtype=torch.int32)
        marks = (ends, ends, _BEFORE, _BEFORE, own.int())
        offered = {"position_ids": positions, **dict(zip(BOUNDARY_KEYS, marks, strict=True))}
    else:
        return None
    return {"input_ids": tokens} | {key: value for key, value in offered.items() if key in keys}


def _counts_columns(model: CausalLM) -> bool:
    """A scale that changes every 8,192 columns shows in no short sample."""
    with restoring_state(model):
        return "depend on a token's row" in (self_check(model).why_not_packed or "")


def _tolerance(model: CausalLM, logits: torch.Tensor) -> float:
    dtypes = {p.dtype for p in model.parameters.values()}
    dtypes |= {logits.dtype, matmul_dtype(logits)}
    if any(dtype.itemsize < 4 for dtype in dtypes):
        return 0.1
    return 0.02 if model.device.type == "cuda" else 1e-3  # CUDA may use TF32
