"""Finds what the stock `Trainer`'s loss is made of, and adds it up over the parts of a batch.

The mixin adds up cross-entropy, and the router's loss if the model has one. That is the stock loss
only if the model adds nothing else, which is measured on a few tokens for each kind of batch.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.batch import TOKEN_TYPE_KEYS, CollatedBatch, raising_on_every_rank
from trainer_rank.integrations.core import MeasuredLoop, Role, TrainerCore
from trainer_rank.integrations.layout import (
    LENGTH,
    OFFSET,
    StockLayout,
    kind_of_batch,
    run_sample,
    sample_row,
)
from trainer_rank.integrations.predictions import LogitsPart
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.requests import IGNORE
from trainer_rank.utils.checking import Tolerances, holds
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.precision import matmul_dtype

_ITEM_COUNT = 37  # a `num_items_in_batch` that cannot be mistaken for the sample's own count
_ROUTER_COEFFICIENTS = ("router_aux_loss_coef", "aux_loss_coef")


class RouterLoss(NamedTuple):
    """The Switch Transformer's loss that balances the experts' load, as transformers computes it.

    Over all the tokens and layers of a batch, it equals

        experts * (share of tokens sent to each expert * mean probability of each expert).sum()

    That is not a sum over tokens, but both factors are. So each part of a batch gives its `sums`,
    and the loss is taken from all of them together.
    """

    top_k: int  # experts that a token is sent to
    coefficient: float  # of this loss in the model's

    def sums(self, router_logits: Tensor) -> Tensor:
        """Sums `[..., experts]` logits to `[2, experts]`: the tokens sent, and probabilities."""
        sums: Tensor = _RouterSums.apply(router_logits, self.top_k)
        return sums

    def unweighted(self, sums: Iterable[Tensor]) -> Tensor:
        """The model's `aux_loss`, for the tokens of all these `sums`."""
        sent, probabilities = torch.stack(list(sums)).sum(0)
        rows = sent.detach().sum() / self.top_k
        return torch.sum(sent / rows * (probabilities / rows)) * len(sent)

    def weighted(self, sums: Iterable[Tensor]) -> Tensor:
        """What the model adds to its cross-entropy."""
        return self.coefficient * self.unweighted(sums)


class _RouterSums(torch.autograd.Function):
    """Saves only the logits. They are alive anyway, and their softmax would be as large again."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, top_k: int) -> Tensor:
        ctx.save_for_backward(logits)
        probabilities = logits.softmax(-1).flatten(0, -2)
        chosen = probabilities.topk(top_k).indices.flatten()
        sent = chosen.new_zeros(logits.shape[-1]).index_add_(0, chosen, torch.ones_like(chosen))
        return torch.stack([sent.float(), probabilities.sum(0, dtype=torch.float32)])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (logits,) = ctx.saved_tensors
        probabilities = logits.softmax(-1, dtype=torch.float32)
        mean = (probabilities * gradient[1]).sum(-1, keepdim=True)
        return probabilities.mul_(gradient[1] - mean).to(logits.dtype), None


@dataclass(frozen=True)
class StockLoss:
    """What the stock `compute_loss` makes of the batches that have a given set of keys."""

    layout: StockLayout
    divides_by_items: bool  # by `num_items_in_batch`, and not by the batch's own count
    router: RouterLoss | None
    outputs: tuple[str, ...]  # what the model returns besides the loss
    media_outputs: tuple[str, ...]  # what it may add to those if the batch has media
    smoothing: float = 0.0

    @staticmethod
    def of(
        trainer: TrainerCore, role: Role, keys: frozenset[str], *, has_items: bool
    ) -> "StockLoss":
        """Measures a new kind of batch, and raises on every rank if its loss is not ours.

        `has_items` is whether the step was given a `num_items_in_batch`.
        """
        module = trainer.model
        router, keys = _router_loss_of(module), kind_of_batch(keys, module)
        passes_items = has_items and trainer.model_accepts_loss_kwargs
        kind = keys, passes_items, module.training, module.dtype, router is not None
        with raising_on_every_rank(role.rank):
            if kind not in role.measured:
                model = CausalLM(module)
                with trainer.compute_loss_context_manager(), model.precision():
                    layout = StockLayout(model, role.rank.self_checks, keys)
                    role.measured[kind] = _measure_loss(model, layout, keys, passes_items, router)
        measured: StockLoss = role.measured[kind]
        if trainer.label_smoother is not None:  # it replaces the model's loss, the router's too
            smoothing = trainer.label_smoother.epsilon
            return replace(measured, divides_by_items=True, router=None, smoothing=smoothing)
        return measured if measured.router is None else replace(measured, router=router)

    def weight_and_count(
        self, trainer: TrainerCore, target_count: int, num_items_in_batch: Tensor | int | None
    ) -> tuple[float, float]:
        """The stock loss is `weight * (summed cross-entropy / count + the router's loss)`."""
        if num_items_in_batch is None:
            return 1, target_count
        weight = 1
        if trainer.model_accepts_loss_kwargs and trainer.args.average_tokens_across_devices:
            weight = trainer.accelerator.num_processes
        return weight, float(num_items_in_batch) if self.divides_by_items else target_count


def read_batch(
    trainer: TrainerCore,
    role: Role,
    inputs: Mapping[str, Any],
    *,
    has_items: bool,
    keep_unscored: bool = False,
) -> tuple[CollatedBatch, StockLoss]:
    """Returns a batch's sequences and its loss, if each gives alone what it gives in the batch.

    The ranks agree before and after measuring, because under FSDP2 all must measure or none.
    """
    with raising_on_every_rank(role.rank):
        batch = CollatedBatch.read(inputs, trainer.model, keep_unscored=keep_unscored)
        if trainer.label_smoother is not None and "shift_labels" in batch.keys:
            raise TrainerRankRuntimeSupportError(
                "The Trainer's label smoothing does not read shift_labels, and scores labels "
                "instead. To train on shift_labels, set label_smoothing_factor=0. To smooth, "
                "put the same targets in labels, not shifted, and pass no shift_labels."
            )
    stock = StockLoss.of(trainer, role, batch.keys, has_items=has_items)
    with raising_on_every_rank(role.rank):
        if stock.router is not None and not keep_unscored:  # its loss counts every token
            batch = CollatedBatch.read(inputs, trainer.model, keep_unscored=True)
        with trainer.compute_loss_context_manager():
            stock.layout.check(batch)
    return batch, stock


class LossTerms(NamedTuple):
    """The two terms of the loss of a batch, or of a part of one."""

    cross_entropy: Tensor  # summed over the targets
    router: Tensor | float  # with its coefficient

    def loss(self, count: float) -> Tensor:
        return self.cross_entropy / count + self.router


class LossSum:
    """Adds up the terms of a batch's loss over its parts, without their graphs."""

    def __init__(self, stock: StockLoss, device: torch.device) -> None:
        self._smoothing, self._router = stock.smoothing, stock.router
        self._cross_entropy = torch.zeros((), device=device)
        self._router_sums: list[Tensor] = []

    def terms(self) -> LossTerms:
        router = 0.0 if self._router is None else self._router.weighted(self._router_sums)
        return LossTerms(self._cross_entropy, router)

    def add_sequences(
        self,
        loop: MeasuredLoop,
        batch: CollatedBatch,
        forward_context: Callable[[], AbstractContextManager[object]],
        backward: Callable[[LossTerms], None] | None,
    ) -> None:
        """Runs all of a batch's sequences through `loop`.

        `backward` is called with each micro-batch's terms. Without it there are no gradients.
        """
        requests = [
            ForwardInput(
                input_tokens=tokens,
                target_tokens=targets,
                logits=bool(self._smoothing),  # which nothing else needs
                output_mask=targets != IGNORE if self._smoothing else None,
                router_logits=self._router is not None,
                media=media,
            )
            for tokens, targets, media in zip(batch.tokens, batch.targets, batch.media, strict=True)
        ]
        # The router's gradient for one token depends on where all the others went. So the batch is
        # then one item, which is recomputed or split if it does not fit.
        coupled = self._router is not None and backward is not None
        items: Sequence[object] = [requests] if coupled else requests
        batches = loop.begin(items, no_grad=backward is None, forward_context=forward_context)
        for micro_batch in batches:
            outputs = micro_batch.outputs[0] if coupled else micro_batch.outputs
            terms = self._add(
                self._cross_entropy_of(outputs), [output.router_logits for output in outputs]
            )
            if backward is not None:
                backward(terms)
            del micro_batch, outputs, terms

    def add_logits(self, targets: Tensor, part: LogitsPart) -> None:
        """Scores a part of the logits against the batch's `[B, T]` targets.

        It takes a quarter of a row at a time, so its temporaries are no larger than a row's logits.
        """
        total = part.logits.new_zeros((), dtype=torch.float32)
        for row_logits, row_targets in zip(part.logits, targets[part.place], strict=True):
            for logits, labels in zip(row_logits.chunk(4), row_targets.chunk(4), strict=True):
                total += cross_entropy(
                    logits.float(), labels, reduction="sum", label_smoothing=self._smoothing
                )
        self._add(total, part.router_logits)

    def _add(self, summed: Tensor, router_logits: Sequence[Tensor]) -> LossTerms:
        """Adds a part, and returns its terms as if it were the whole batch."""
        self._cross_entropy += summed.detach()
        if self._router is None:
            return LossTerms(summed, 0.0)
        sums = torch.stack([self._router.sums(logits) for logits in router_logits]).sum(0)
        self._router_sums.append(sums.detach())
        return LossTerms(summed, self._router.weighted([sums]))

    def _cross_entropy_of(self, outputs: Sequence[Any]) -> Tensor:
        loss = -torch.cat([output.target_logprobs for output in outputs]).sum()
        if not self._smoothing:
            return loss
        means = [output.logits.float().log_softmax(-1).mean(-1) for output in outputs]
        return torch.lerp(loss, -torch.cat(means).sum(), self._smoothing)


@interruptible
@torch.no_grad()
def _measure_loss(
    model: CausalLM,
    layout: StockLayout,
    keys: Set[str],
    passes_items: bool,
    router: RouterLoss | None,
) -> StockLoss:
    """Runs the model on a sample batch that has `keys`, and raises if its loss is not ours.

    `passes_items` is whether the Trainer gives the model `num_items_in_batch`. The result holds
    for the mode that the model is in: some models add a term in train mode only.
    """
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
    logits, tolerance = output.logits, Tolerances.LOSS
    if logits is None:  # a fused loss, such as Liger's, makes its own and keeps none
        unlabelled = {key: batch[key] for key in batch.keys() - {"labels", "shift_labels"}}
        logits = run_sample(model, **unlabelled).logits
        tolerance = Tolerances.FUSED_LOSS.of(matmul_dtype(logits))
    total = cross_entropy(logits[0].float(), targets[0], reduction="sum")
    if router is not None and not _gives_aux_loss(router, output):
        router = None
    added = 0 if router is None else router.coefficient * output.aux_loss.float()
    for divisor in (_ITEM_COUNT, LENGTH - 1):
        if output.loss is not None and _equal(output.loss, total / divisor + added, tolerance):
            outputs = tuple(key for key in output if key != "loss")
            return StockLoss(layout, divisor == _ITEM_COUNT, router, outputs, _for_media(output))
    raise TrainerRankRuntimeSupportError(
        f"The loss of {model.name} is not the plain cross-entropy of its "
        f"{'shift_labels' if 'shift_labels' in keys else 'next tokens'}, and TrainerRankMixin "
        f"computes no other. {_about_the_other_term(model)}"
    )


def _for_media(output: Any) -> tuple[str, ...]:
    """The fields that an output for text has left empty, and that no text model's output has."""
    from transformers.modeling_outputs import MoeCausalLMOutputWithPast

    known = {*output, *(field.name for field in fields(MoeCausalLMOutputWithPast))}
    own = fields(output) if is_dataclass(output) else ()
    return tuple(field.name for field in own if field.name not in known)


def _router_loss_of(model: nn.Module) -> RouterLoss | None:
    """The router's loss by the model's present settings, which a callback may change."""
    config: Any = model.config
    config = config.get_text_config()
    if not getattr(config, "output_router_logits", False):
        return None

    def setting(*names: str) -> Any:
        """A model copies these from its config when it is made, and then reads its own."""
        for owner in (*model.modules(), config):
            for name in names:
                if vars(owner).get(name) is not None:
                    return vars(owner)[name]
        return None

    top_k, coefficient = setting("num_experts_per_tok"), setting(*_ROUTER_COEFFICIENTS)
    if isinstance(top_k, int) and isinstance(coefficient, int | float) and coefficient:
        return RouterLoss(top_k, coefficient)
    return None


def _gives_aux_loss(router: RouterLoss, output: Any) -> bool:
    layers, found = getattr(output, "router_logits", None), getattr(output, "aux_loss", None)
    if not layers or not isinstance(found, Tensor):
        return False
    ours = router.unweighted(map(router.sums, layers))
    return _equal(ours, found, Tolerances.ROUTER_LOSS.of(layers[0].dtype))


def _equal(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    is_close = torch.isclose(found.float(), expected.float(), rtol=tolerance, atol=0)
    return holds(bool(is_close), found.device)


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
