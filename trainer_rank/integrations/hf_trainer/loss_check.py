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
from trainer_rank.integrations.hf_trainer.batch import BOUNDARY_KEYS, TOKEN_TYPE_KEYS, CollatedBatch
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.packing_check import Obstacle
from trainer_rank.model.restore import restoring_state
from trainer_rank.model.self_check import sample_tokens, self_check
from trainer_rank.requests import IGNORE
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import patched
from trainer_rank.utils.precision import matmul_dtype

_LENGTH = 6  # tokens in the sample sequence
_OFFSET = 9  # tokens of padding, or of another sequence, that are put before it
_WINDOW_SIZE = 4  # replaces the model's attention window, which is longer than the sample
_ITEM_COUNT = 37  # a `num_items_in_batch` that cannot be mistaken for the sample's own count
_LOSS_TOLERANCE = 2e-6  # relative; both losses are computed from the same logits


@dataclass(frozen=True)
class StockBehaviour:
    """What the model's own forward does with batches that have a given set of keys."""

    name: str
    divides_by_items: bool  # it divides its loss by `num_items_in_batch`, not by its own count
    depends_on_offset: bool  # what comes before a sequence in its row changes its logits
    uses_cache: bool  # the config's `use_cache`, which is one cause of that
    rope_length_limit: int | None  # past this, RoPE's frequencies follow the longest row
    dynamic_rope: bool  # they then change with every further position, and not just once

    def check(self, batch: CollatedBatch) -> None:
        """Raises if a sequence of `batch` would get other logits in it than it gets alone."""
        if batch.has_offsets and self.depends_on_offset:
            raise TrainerRankRuntimeSupportError(self._offset_message(batch))
        limit = self.rope_length_limit
        if limit is not None and batch.position_count > limit:
            same_rope_from = batch.position_count if self.dynamic_rope else limit + 1
            if any(len(tokens) < same_rope_from for tokens in batch.tokens):
                raise TrainerRankRuntimeSupportError(
                    f"Past {limit} positions, the RoPE of {self.name} follows the batch's width "
                    f"({batch.position_count}), and TrainerRankMixin runs each sequence as if "
                    "alone. Use batches of one sequence, neither padded nor packed, with gradient "
                    "accumulation. Each sequence then gets the RoPE of its own length."
                )

    def _offset_message(self, batch: CollatedBatch) -> str:
        layout = "left padding" if "attention_mask" in batch.keys else "a flattened batch"
        cure = "Use a collator that gives each sequence a row and pads on the right."
        if self.uses_cache and "attention_mask" not in batch.keys:
            cure += " Or set use_cache=False: with a cache, transformers lets the sequences mix."
        return (
            f"In the stock Trainer, {layout} changes what {self.name} computes for a sequence, "
            f"and TrainerRankMixin runs each as if alone. {cure}"
        )


@interruptible
@torch.no_grad()
def measure(model: CausalLM, keys: Set[str], passes_items: bool, training: bool) -> StockBehaviour:
    """Runs the model on a sample batch that has `keys`, and raises if its loss is not ours.

    `passes_items` is whether the Trainer gives the model `num_items_in_batch`. `training` is the
    mode in which the loss is checked: some models add a term in train mode only.
    """
    tokens = torch.from_numpy(sample_tokens(model, _OFFSET + _LENGTH)).to(model.device)[None]
    sequence = tokens[:, _OFFSET:]

    def run(train_mode: bool, **batch: Any) -> Any:
        modes = model.train_mode(train_mode)
        layers = (one for one in model.modules if "gradient_checkpointing" in vars(one))
        modes += [(vars(layer), "gradient_checkpointing", False) for layer in layers]
        outputs: list[Any] = []
        with (
            restoring_state(model),
            patched([*modes, *model.narrowed_window(_WINDOW_SIZE)]),
            # The output is taken before FSDP2's hook, which may round the loss to 16 bits.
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
    for key in keys & set(TOKEN_TYPE_KEYS):
        if changes_the_sequence(input_ids=sequence, **{key: torch.zeros_like(sequence)}):
            raise TrainerRankRuntimeSupportError(
                f"{model.name} computes with the batch's {key}, which TrainerRankMixin cannot pass "
                "on, so training would lose their effect. If the model will be used without them, "
                "tokenize with return_token_type_ids=False. Otherwise use the stock Trainer."
            )
    offset_batch = _offset_batch(tokens, keys)
    depends_on_offset = offset_batch is not None and (
        changes_the_sequence(**offset_batch) or _counts_columns(model)
    )

    batch: dict[str, Any] = {key: torch.zeros_like(sequence) for key in keys & set(TOKEN_TYPE_KEYS)}
    batch |= {"input_ids": sequence, "labels": sequence}
    targets = sequence.roll(-1)
    if "shift_labels" in keys:
        targets = batch["shift_labels"] = sequence.flip(1)
    targets[:, -1] = IGNORE
    if passes_items:
        batch["num_items_in_batch"] = torch.tensor(_ITEM_COUNT, device=model.device)
    output = run(training, **batch)
    if output.logits is None:  # a fused loss makes no logits in train mode
        output = run(False, **batch)
    total = cross_entropy(output.logits[0].float(), targets[0], reduction="sum")
    for divisor in (_ITEM_COUNT, _LENGTH - 1):
        if output.loss is not None and torch.isclose(
            output.loss.float(), total / divisor, rtol=_LOSS_TOLERANCE, atol=0
        ):
            return StockBehaviour(
                name=model.name,
                divides_by_items=divisor == _ITEM_COUNT,
                depends_on_offset=depends_on_offset,
                uses_cache=bool(getattr(model.config, "use_cache", False)),
                rope_length_limit=model.rope_length_limit,
                dynamic_rope=bool(model.dynamic_ropes),
            )
    raise TrainerRankRuntimeSupportError(
        f"The loss of {model.name} is not the plain cross-entropy of its "
        f"{'shift_labels' if 'shift_labels' in keys else 'next tokens'}, and TrainerRankMixin "
        f"computes no other. {_about_the_other_term(model)}"
    )


def _about_the_other_term(model: CausalLM) -> str:
    """What the model probably adds to its loss, and what training without it would lose."""
    if getattr(model.config, "output_router_logits", False):
        return (
            "output_router_logits=True adds the router's auxiliary loss, which is not supported. "
            "Without it nothing keeps the experts' load balanced. Use the stock Trainer to keep it."
        )
    if "AdaLoraConfig" in model.adapters.methods:
        return (
            "AdaLoRA adds an orthogonality penalty, which is not supported. Without it "
            "AdaLoRA's scores of which ranks to prune lose their meaning. Use the stock Trainer to "
            "keep it."
        )
    return (
        "Whatever else is in it, such as a z-loss or a penalty on the weights, would be lost. Use "
        "the stock Trainer. A loop over forward_micro_batches() would have to add that term itself."
    )


def _offset_batch(tokens: torch.Tensor, keys: Set[str]) -> dict[str, Any] | None:
    """A batch with `keys` in which the sample follows left padding or another sequence.

    Returns `None` if these keys can express neither.
    """
    columns = torch.arange(tokens.shape[1], device=tokens.device)[None]
    in_sample = columns >= _OFFSET
    positions = torch.where(in_sample, columns - _OFFSET, columns)
    offered: dict[str, Any]
    if "attention_mask" in keys:
        offered = {
            "attention_mask": in_sample.long(),
            "position_ids": positions.where(in_sample, 0),
        }
    elif "position_ids" in keys:
        ends = tokens.new_tensor([0, _OFFSET, _OFFSET + _LENGTH], dtype=torch.int32)
        marks = (ends, ends, _OFFSET, _OFFSET, in_sample.int())
        offered = {"position_ids": positions, **dict(zip(BOUNDARY_KEYS, marks, strict=True))}
    else:
        return None
    return {"input_ids": tokens} | {key: value for key, value in offered.items() if key in keys}


def _counts_columns(model: CausalLM) -> bool:
    """Whether the model computes with a token's column, and not only with its position.

    Llama 4 scales attention every 8,192 columns, which no short sample shows. The self-check does.
    """
    with restoring_state(model):
        why = self_check(model).why_not_packed
    return why is not None and why.obstacle is Obstacle.DEPENDS_ON_ROW


def _tolerance(model: CausalLM, logits: torch.Tensor) -> float:
    """How far rounding alone may move the sample's logprobs, relative to their spread."""
    dtypes = {p.dtype for p in model.parameters.values()}
    dtypes |= {logits.dtype, matmul_dtype(logits)}
    if any(dtype.itemsize < torch.float32.itemsize for dtype in dtypes):
        return 0.1
    return 0.02 if model.device.type == "cuda" else 1e-3  # CUDA may use TF32
