"""The settings and models of a `Trainer` whose step cannot be reproduced."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model import discovery
from trainer_rank.model.adapters import Adapters
from trainer_rank.sharding.protocol import unwrap

if TYPE_CHECKING:
    from transformers import Trainer

_OWN_LOOP = (
    "To keep that code, use the stock Trainer, or move it into a loop of your own over "
    "forward_micro_batches(from_padded(...))"
)
_TRL_TRAINERS = {f"{name}Trainer" for name in ("SFT", "DPO", "KTO", "GRPO", "RLOO", "Reward")}


def check_trainer(trainer: "Trainer", mixin: type) -> None:
    """Raises for the first unsupported setting. `mixin` is `TrainerRankMixin`."""
    for found, cure in _unsupported(trainer, mixin):
        raise TrainerRankRuntimeSupportError(f"TrainerRankMixin does not support {found}. {cure}.")
    check_engine(trainer)


def check_engine(trainer: "Trainer") -> None:
    """Raises if the `Trainer` runs its backward, or divides its work, in an unsupported way."""
    for found, cure in _unsupported_engines(trainer):
        raise TrainerRankRuntimeSupportError(f"trainer_rank does not support {found}. {cure}.")


def check_model(model: nn.Module) -> None:
    """Raises for a model that a `TrainerRank` will refuse, as far as a trainer's constructor knows.

    The weights may not be on their device yet, so this makes no `CausalLM`.
    """
    module = unwrap(model).module
    modules = list(module.modules())
    discovery.check_modules(module, modules)
    discovery.find_head(module, modules)
    Adapters(modules)


def check_evaluation(trainer: "Trainer", mixin: type, prediction_loss_only: bool) -> None:
    """Raises if the stock `prediction_step` would do other than one forward and its loss."""
    from transformers import Seq2SeqTrainer, Trainer

    check_trainer(trainer, mixin)
    if list(trainer.label_names) != ["labels"]:
        raise TrainerRankRuntimeSupportError(
            f"label_names is {trainer.label_names}, and the mixin computes a loss for ['labels']."
        )
    if not prediction_loss_only and getattr(trainer.args, "predict_with_generate", False):
        raise TrainerRankRuntimeSupportError("predict_with_generate=True calls generate().")
    bases = type(trainer).__mro__
    for base in bases[bases.index(mixin) + 1 :]:
        # Unless it generates, Seq2SeqTrainer's method just calls the Trainer's.
        if "prediction_step" in vars(base) and base not in (Trainer, Seq2SeqTrainer):
            raise TrainerRankRuntimeSupportError(
                f"{base.__name__} has its own prediction_step, which has to run."
            )


def _unsupported(trainer: "Trainer", mixin: type) -> Iterator[tuple[str, str]]:
    """Yields each unsupported setting, with what to do about it."""
    from transformers import Trainer
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    bases = type(trainer).__mro__
    for base in bases:
        if base.__module__.startswith("trl.") and base.__name__ in _TRL_TRAINERS:
            yield (
                f"TRL's {base.__name__}, whose compute_loss it would not call",
                f"Use `from trainer_rank.integrations.trl import {base.__name__}` instead, without "
                "the mixin",
            )
    for name, skipped in (("compute_loss", bases), ("training_step", bases[bases.index(mixin) :])):
        for base in skipped:
            if name in vars(base) and base not in (Trainer, mixin):
                yield f"the {name} of {base.__name__}, which it would not call", _OWN_LOOP
    if "compute_loss" in vars(trainer):
        yield "a replaced compute_loss, which it would not call", _OWN_LOOP
    if trainer.compute_loss_func is not None:
        yield "compute_loss_func, which needs the logits of the whole batch", _OWN_LOOP

    model = getattr(trainer.model, "get_base_model", lambda: trainer.model)()
    name = type(model).__name__.removeprefix("FSDP")
    if trainer.label_smoother and name not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values():
        yield (
            f"label smoothing for {name}, whose labels the Trainer does not shift",
            "Set label_smoothing_factor=0 to train without smoothing",
        )


def _unsupported_engines(trainer: "Trainer") -> Iterator[tuple[str, str]]:
    if trainer.args.optim in ("lomo", "adalomo"):
        yield (
            "LOMO, for which the Trainer replaces the backward with the optimizer's own",
            "Use the stock Trainer, or another optim, which will keep all the gradients in memory",
        )

    if trainer.args.n_gpu > 1:
        yield "DataParallel", "Start one process for each GPU with torchrun"
    if trainer.is_deepspeed_enabled:
        yield "DeepSpeed", "Use DDP or FSDP2"
    if trainer.is_fsdp_enabled and not trainer.accelerator.is_fsdp2:
        yield "FSDP1", "Set the version in fsdp_config to 2"
    parallelism = trainer.accelerator.parallelism_config
    if parallelism is not None and parallelism.non_data_parallel_size > 1:
        yield "tensor, context or sequence parallelism", "Use DDP or FSDP2"
