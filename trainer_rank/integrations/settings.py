"""What a trainer makes of its arguments: those that it refuses, and those left to the planner.

A refusal comes as early as it can be known. `check_arguments` runs before the stock constructor,
which may load a model and tokenise a data set. `check_engine` and `check_model` run after it, on
what it has set up. None of them waits for another process: each process raises for itself.
"""

import inspect
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model import discovery
from trainer_rank.model.adapters import Adapters, check_adapter
from trainer_rank.model.hf_internals import CHECKPOINT_FUNCTION
from trainer_rank.rank import TrainerRank, read_options
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import check_wrappers, unwrap
from trainer_rank.utils.patching import Patch
from trainer_rank.utils.private_names import Feature, require
from trainer_rank.utils.sizes import parse_bytes

_SET_BY_THE_TRAINER = {"model", "memory_budget", "data"}
# The keys of `gradient_checkpointing_kwargs` that only trade memory for time.
_SAVE_MEMORY = ("every_n_layers", "offload", "selective")


def read_rank_options(
    memory_budget: int | float | str | None, rank_options: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The arguments for the ranks. Those are made late, so mistakes are found here."""
    if not isinstance(rank_options, Mapping | None):
        raise TypeError(
            "rank_options must be a dict of TrainerRank's arguments; found "
            f"{type(rank_options).__name__}"
        )
    options = dict(rank_options or {})
    known = inspect.signature(TrainerRank).parameters.keys() - _SET_BY_THE_TRAINER
    for name in options:
        if name not in known:
            raise TypeError(f"rank_options may have {sorted(known)}; found {name!r}")
    read_options(**options)
    if memory_budget is not None:
        options["memory_budget"] = parse_bytes("memory_budget", memory_budget)
    return options


def by_name(
    constructor: Callable[..., None], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments of a call that are not `None`. A mistake in it is left to the constructor."""
    parameters = inspect.signature(constructor).parameters.values()
    names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    named = {**dict(zip(names, args, strict=False)), **kwargs}
    return {name: value for name, value in named.items() if value is not None}


def check_arguments(args: Any) -> None:
    """Raises for what `check_engine` will refuse, as far as the `TrainingArguments` show it."""
    _check_optimizer(args)
    if args.deepspeed_plugin is not None:
        raise _deepspeed()
    # accelerate passes over FSDP in one process and on the CPU.
    if args.world_size > 1 and args.device.type != "cpu":
        _check_requested_fsdp(args.fsdp_plugin_args)
    _check_parallelism(args.parallelism_config)


def check_engine(trainer: Any) -> None:
    """Raises if the `Trainer` runs its backward, or divides its work, in an unsupported way."""
    _check_optimizer(trainer.args)
    if trainer.args.n_gpu > 1:
        raise _refusal("DataParallel", "Start one process for each GPU with torchrun")
    if trainer.is_deepspeed_enabled:
        raise _deepspeed()
    if trainer.is_fsdp_enabled:
        from torch.distributed.fsdp import CPUOffloadPolicy

        plugin = trainer.accelerator.state.fsdp_plugin
        _check_fsdp(plugin.fsdp_version, isinstance(plugin.cpu_offload, CPUOffloadPolicy))
    _check_parallelism(trainer.accelerator.parallelism_config)


def check_model(model: nn.Module, *, is_placed: bool = False) -> None:
    """Raises for a model that a `TrainerRank` will refuse, as far as that shows without a forward.

    Unless it `is_placed`, its weights may have yet to be loaded, sharded or moved to their device.
    """
    require(Feature.CALLS)
    module = unwrap(model).module
    modules = list(module.modules())
    check_wrappers(modules)
    discovery.check_modules(module, modules)
    discovery.find_head(module, modules)
    discovery.find_embeddings(module)
    Adapters(modules)
    if is_placed and not any(map(is_unit, modules)):
        discovery.find_device(module, dict(module.named_parameters()), under_fsdp2=False)


def has_placed_its_model(trainer: Any) -> bool:
    """Whether the stock constructor has left the weights where they will be trained."""
    return not trainer.is_fsdp_enabled and (
        trainer.place_model_on_device or trainer.is_model_parallel
    )


def check_peft_config(config: Any) -> None:
    """Anything that is not one of PEFT's configs is left to TRL, which names the mistake."""
    if hasattr(config, "peft_type"):
        check_adapter("default", config)


def plain_checkpointing(args: Any, model: nn.Module) -> list[Patch]:
    """Patches that leave the layers to the planner, whatever the arguments do to save memory.

    A `TrainerRank` keeps a checkpoint function that is not PyTorch's plain one, and every layer is
    then recomputed. That is right for a `context_fn` of the user's, which may change the results.
    """
    options = getattr(args, "activation_checkpointing_kwargs", None)  # since transformers 5.23
    options = options or getattr(args, "gradient_checkpointing_kwargs", None) or {}
    if "context_fn" in options or not any(name in options for name in _SAVE_MEMORY):
        return []
    plain = partial(checkpoint, use_reentrant=False)
    namespaces = map(vars, model.modules())
    return [(n, CHECKPOINT_FUNCTION, plain) for n in namespaces if CHECKPOINT_FUNCTION in n]


def _check_optimizer(args: Any) -> None:
    if args.optim in ("lomo", "adalomo"):
        raise _refusal(
            "LOMO, for which the Trainer replaces the backward with the optimizer's own",
            "Use the stock Trainer, or another optim, which will keep all the gradients in memory",
        )


def _check_requested_fsdp(plugin_args: Mapping[str, Any] | None) -> None:
    """`fsdp_config` comes first, and then the variables that `accelerate launch` sets."""
    from accelerate.utils import parse_flag_from_env

    if plugin_args is not None or parse_flag_from_env("ACCELERATE_USE_FSDP"):
        given = plugin_args or {}
        version = given.get("fsdp_version", os.environ.get("FSDP_VERSION", 1))
        offloads = given.get("cpu_offload", parse_flag_from_env("FSDP_OFFLOAD_PARAMS"))
        _check_fsdp(int(version), offloads)


def _check_fsdp(version: int, offloads: bool) -> None:
    if version != 2:
        raise _refusal(
            "FSDP1", "Set the version in fsdp_config, or fsdp_version in accelerate's file, to 2"
        )
    if offloads:
        raise _refusal(
            "FSDP2's cpu_offload (fsdp_offload_params in accelerate's file)",
            "Switch it off. If the weights and the optimizer then do not fit, use more devices or "
            "LoRA",
        )


def _check_parallelism(config: Any) -> None:
    if config is not None and config.non_data_parallel_size > 1:
        raise _refusal("tensor, context or sequence parallelism", "Use DDP or FSDP2")


def _deepspeed() -> TrainerRankRuntimeSupportError:
    return _refusal("DeepSpeed", "Use DDP or FSDP2")


def _refusal(found: str, cure: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(f"trainer_rank does not support {found}. {cure}.")
