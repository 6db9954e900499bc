"""What a model may be wrapped in, and what it may not."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.utils import torch_internals

# From a class's name to what an error calls it. Going by name avoids importing these libraries.
_REFUSED = {
    "DataParallel": "DataParallel",
    "DistributedDataParallel": "DDP around only a part of it",
    "DDP": "the composable replicate()",
    "FullyShardedDataParallel": "FSDP1",
    "PipelineEngine": "DeepSpeed's pipeline parallelism",
    "DeepSpeedEngine": "DeepSpeed",
    "PipelineScheduleSingle": "pipeline parallelism",
    "PipelineScheduleMulti": "pipeline parallelism",
    torch_internals.PIPELINE_STAGE_BASE: "pipeline parallelism",
    "Pipe": "pipeline parallelism",
}


class Unwrapped(NamedTuple):
    """The Hugging Face or PEFT model, and the wrappers that were found around it."""

    module: Any
    ddp: DistributedDataParallel | None


def unwrap(module: Any) -> Unwrapped:
    """Takes off DDP and `torch.compile`, in any order."""
    ddp = None
    while True:
        original = torch_internals.compiled_original(module)
        if original is not None:
            module = original
        elif ddp is None and isinstance(module, DistributedDataParallel):
            ddp, module = module, module.module
        else:
            return Unwrapped(module, ddp)


def accelerates_autocast(module: nn.Module) -> torch.dtype | None:
    """The type of the autocast that accelerate has put around the module's `forward`, if any.

    We apply the head outside that `forward`, and so have to enter the same autocast ourselves.
    """
    if torch_internals.forward_before_accelerate(module) is None:
        return None
    function = vars(module).get("forward")
    while function is not None:
        for cell in getattr(function, "__closure__", None) or ():
            found = cell.cell_contents
            if isinstance(found, torch.autocast):
                dtype = torch_internals.dtype_of_autocast(found)
                if dtype is not None:
                    return dtype
        function = getattr(function, "__wrapped__", None)
    return None


def check_wrappers(parts: Iterable[object]) -> None:
    """Refuses a model if it, or any of its modules, belongs to an engine that is not supported."""
    names = {base.__name__ for kind in set(map(type, parts)) for base in kind.__mro__}
    for name, engine in _REFUSED.items():
        if name in names:
            raise unsupported(engine)


def unsupported(engine: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"A model under {engine} is not supported. Wrap the whole model in "
        "DistributedDataParallel, or shard it with fully_shard (FSDP2)."
    )
