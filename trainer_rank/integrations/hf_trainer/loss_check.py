"""Measures, on a few tokens, what loss the model's own forward computes for a kind of batch.

The mixin adds up cross-entropy, and the router's loss if the model has one. That is the stock loss
only if the model adds nothing else.
"""

from collections.abc import Set
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.nn.functional import cross_entropy

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.integrations.hf_trainer import layout_check
from trainer_rank.integrations.hf_trainer.batch import TOKEN_TYPE_KEYS
from trainer_rank.integrations.hf_trainer.router_loss import RouterLoss
from trainer_rank.integrations.hf_trainer.sample_batch import LENGTH, OFFSET, run_sample, sample_row
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.requests import IGNORE
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.precision import matmul_dtype

_ITEM_COUNT = 37  # a `num_items_in_batch` that cannot be mistaken for the sample's own count
_LOSS_TOLERANCE = 2e-6  # relative; both losses are computed from the same logits
_FUSED_TOLERANCE = 1e-4  # relative, unless the logits have 16 bits
_ROUTER_TOLERANCE = 1e-4  # relative, unless the router's logits have 16 bits
_ROUTER_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


@dataclass(frozen=True)
class StockBehaviour:
    """What the model's own forward does with batches that have a given set of keys."""

    layout: layout_check.StockLayout
    divides_by_items: bool  # it divides its loss by `num_items_in_batch`, not by its own count
    adds_router_loss: bool
    outputs: tuple[str, ...]  # what it returns besides the loss


@interruptible
@torch.no_grad()
def measure(model: CausalLM, keys: Set[str], passes_items: bool) -> StockBehaviour:
    """Runs the model on a sample batch that has `keys`, and raises if its loss is not ours.

    `passes_items` is whether the Trainer gives the model `num_items_in_batch`. The result holds
    for the mode that the model is in: some models add a term in train mode only.
    """
    layout = layout_check.measure(model, keys)
    sequence = sample_row(model)[:, OFFSET:]
    batch: dict[str, Any] = {key: torch.zeros_like(sequence) for key in keys & set(TOKEN_TYPE_KEYS)}
    batch |= {"input_ids": sequence, "labels": sequence}
    targets = sequence.roll(-1)
    if "shift_labels" in keys:
        targets = batch["shift_labels"] = sequence.flip(1)
    targets[:, -1] = IGNORE
    if passes_items:
        batch["num_items_in_batch"] = torch.tensor(_ITEM_COUNT, device=model.device)
    output = run_sample(model, **batch)
    logits, tolerance = output.logits, _LOSS_TOLERANCE
    if logits is None:  # a fused loss, such as Liger's, makes its own and keeps none
        unlabelled = {key: batch[key] for key in batch.keys() - {"labels", "shift_labels"}}
        logits = run_sample(model, **unlabelled).logits
        tolerance = max(_FUSED_TOLERANCE, torch.finfo(matmul_dtype(logits)).eps)
    total = cross_entropy(logits[0].float(), targets[0], reduction="sum")
    added = None
    if (router := router_loss_of(model.module)) and _gives_aux_loss(router, output):
        added = router.coefficient * output.aux_loss.float()
    for divisor in (_ITEM_COUNT, LENGTH - 1):
        if output.loss is not None and torch.isclose(
            output.loss.float(), total / divisor + (added or 0), rtol=tolerance, atol=0
        ):
            return StockBehaviour(
                layout=layout,
                divides_by_items=divisor == _ITEM_COUNT,
                adds_router_loss=added is not None,
                outputs=tuple(key for key in output if key != "loss"),
            )
    raise TrainerRankRuntimeSupportError(
        f"The loss of {model.name} is not the plain cross-entropy of its "
        f"{'shift_labels' if 'shift_labels' in keys else 'next tokens'}, and TrainerRankMixin "
        f"computes no other. {_about_the_other_term(model)}"
    )


def router_loss_of(model: nn.Module) -> RouterLoss | None:
    """The router's loss by the model's settings now, which a callback may change at any step."""
    config: Any = model.config
    config = config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return None

    def setting(*names: str) -> Any:
        """A model copies these from its config when it is made, and then reads its own."""
        values = (vars(one).get(name) for one in (*model.modules(), config) for name in names)
        return next((value for value in values if value is not None), None)

    top_k, coefficient = setting("num_experts_per_tok"), setting(*_ROUTER_COEFFICIENTS)
    if isinstance(top_k, int) and isinstance(coefficient, int | float) and coefficient:
        return RouterLoss(top_k, coefficient)
    return None


def _gives_aux_loss(router: RouterLoss, output: Any) -> bool:
    layers, found = getattr(output, "router_logits", None), getattr(output, "aux_loss", None)
    if not layers or not isinstance(found, torch.Tensor):
        return False
    ours = router.unweighted(map(router.sums, layers))
    tolerance = max(_ROUTER_TOLERANCE, 2 * torch.finfo(layers[0].dtype).eps)
    return bool(torch.isclose(ours, found.float(), rtol=tolerance, atol=0))


def _about_the_other_term(model: CausalLM) -> str:
    """What the model probably adds to its loss, and what training without it would lose."""
    if getattr(model.config, "output_router_logits", False):
        return (
            "With output_router_logits=True it adds more, or something else, than the Switch "
            "Transformer's auxiliary loss. Without that nothing may keep the experts' load "
            "balanced. Use the stock Trainer to keep it."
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
