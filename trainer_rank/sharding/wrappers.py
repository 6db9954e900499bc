"""What a model may be wrapped in, and what it may not."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.errors import TrainerRankRuntimeSupportError

# By the name of a class, so that none of these libraries is imported.
_REFUSED = {
    "DataParallel": "DataParallel",
    "DistributedDataParallel": "DDP around only a part of it",
    "DDP": "the composable replicate()",
    "FullyShardedDataParallel": "FSDP1",
    "PipelineEngine": "DeepSpeed's pipeline parallelism",
    "DeepSpeedEngine": "DeepSpeed",
    "_PipelineStageBase": "pipeline parallelism",
    "_PipelineSchedule": "pipeline parallelism",
    "Pipe": "pipeline parallelism",
}


class Unwrapped(NamedTuple):
    module: Any
    ddp: DistributedDataParallel | None
    was_compiled: bool


def unwrap(module: Any) -> Unwrapped:
    """Children change shape from one to the next, so a compiled model would compile for each."""
    ddp, was_compiled = None, False
    while True:
        if "_orig_mod" in module._modules:
            module, was_compiled = module._orig_mod, True
        elif ddp is None and isinstance(module, DistributedDataParallel):
            ddp, module = module, module.module
        else:
            return Unwrapped(module, ddp, was_compiled)


def accelerates_autocast(module: nn.Module) -> torch.dtype | None:
    """For mixed precision, accelerate wraps `forward` in an autocast, which our head is outside."""
    function = vars(module).get("forward") if "_original_forward" in vars(module) else None
    while function is not None:
        for cell in getattr(function, "__closure__", None) or ():
            if isinstance(found := cell.cell_contents, torch.autocast) and found._enabled:
                return found.fast_dtype
        function = getattr(function, "__wrapped__", None)
    return None


def check_wrappers(parts: Iterable[object]) -> None:
    names = {base.__name__ for kind in set(map(type, parts)) for base in kind.__mro__}
    for name, engine in _REFUSED.items():
        if name in names:
            raise unsupported(engine)


def unsupported(engine: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"A model under {engine} is not supported. Wrap the whole model in "
        "DistributedDataParallel, or shard it with fully_shard (FSDP2)."
    )
