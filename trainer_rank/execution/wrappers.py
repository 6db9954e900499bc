"""What a model may be wrapped in, and what it may not."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from torch.nn.parallel import DistributedDataParallel

from trainer_rank.errors import TrainerRankRuntimeSupportError

# By the name of a class, so that none of these libraries is imported.
_REFUSED = {
    "DataParallel": "DataParallel",
    "DistributedDataParallel": "DDP around only a part of it",
    "DDP": "the composable replicate()",
    "FSDPModule": "FSDP2",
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
