"""What the code that runs a model needs to know about how its weights are sharded."""

from collections.abc import Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from enum import Enum, unique
from typing import Any, NamedTuple, Protocol

import torch
from torch import nn
from torch.autograd.graph import GradientEdge
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.cost.child_memory import UnshardedBytes
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.utils import torch_internals
from trainer_rank.utils.patching import Patch

# MERGED The points in a call at which the ranks wait for one another.
#
# `distributed` does the waiting. The steps are defined in this lower layer because several of them
# lie around one forward or backward under FSDP2.


@unique
class Step(Enum):
    """Ranks send and compare a step's name. Its description is only for error messages."""

    # The public calls.
    LOOP = "forward_micro_batches()"
    FORWARD = "forward()"
    REDUCE = "reduce()"
    ALL_REDUCE = "the all-reduce of reduce()"
    WARM_UP = "the warm-up of the collectives"

    # A loop, under either engine.
    START_OF_LOOP = "the start of the loop"
    ASSIGN_ITEMS = "the assignment of items to ranks"
    NEXT_MICRO_BATCH = "the next micro-batch"
    WEIGHTS = "the comparison of the weights"
    END_OF_LOOP = "the end of the loop"

    # DDP.
    COUNT_TRAINED = "the count of trained parameters"
    ANY_GRADIENTS = "the exchange of gradient modes"
    BUFFERS = "the broadcast of the buffers at the start of forward() or a loop"
    LOOP_BODY = "the loop body"
    WEIGHTS_IN_DOUBT = "the start or end of a loop or backward"
    EARLIER_GRADIENTS = "the comparison of earlier gradients"
    SUM_GRADIENTS = "the sum of the gradients"
    MAP_LOGITS = "the backward of map_logits"
    BUCKET_SIZE = "the choice of a bucket size"

    # FSDP2.
    FORWARD_KEYS = "the exchange of adapters and gradient modes"
    SELF_CHECK = "the self-check"
    PLANS = "the exchange of plans"
    ADMISSION = "admission"
    CHILD_FORWARD = "a forward of the model"
    INSIDE_PASS = "one of FSDP2's collectives, or the end of a forward or backward of the model"
    END_OF_FORWARDS = "the end of the forwards"
    FORWARD_IN_BODY = "forward() in a loop's body"
    BACKWARD = "a backward"
    CHILD_BACKWARD = "a backward of the model"
    END_OF_BACKWARD = "the end of a backward"

    # Trouble. A rank sends one of these in place of the step that the others are at.
    OUT_OF_MEMORY = "a forward that ran out of memory"
    FAILED = "an error"
    LEFT = "an early exit"
    READ_FAILURE = "another rank's failure"
    SETTLE = "the clean-up after a failure"

    @property
    def description(self) -> str:
        return self.value


# The order in which one forward ran FSDP2's units, as patches that put it back for that forward's
# backward, which prefetches by it.
ForwardOrder = Sequence[Patch]


class Sharding(Protocol):
    """Lets the runner, the self-check and the probes treat sharded and whole models alike.

    They run each forward inside `forward()`, and pass its hidden states through `enter_head`. The
    implementations are `Unsharded`, which also serves DDP, and `FSDP2Sharding`.
    """

    # The memory of the weights that are gathered around the head, if any are.
    gathered: UnshardedBytes | None
    # What the sharding adds to the key of a memory profile.
    signature: tuple[object, ...]
    # Patches under which the head can be called many times without gathering its weights again.
    head_unhooked: Sequence[Patch]
    # Patches under which the head shows the shapes and types that it has when it is gathered.
    head_outline: Sequence[Patch]

    @property
    def interrupted(self) -> bool:
        """Whether an error has come from another rank, and so says nothing about this model."""

    def on_any_rank(self, step: Step, value: bool) -> bool:
        """Whether `value` is true on any of the ranks that must run forwards together."""

    def gradient_bytes(self, parameter: torch.Tensor) -> int:
        """The size of this rank's part of the parameter's gradient."""

    def forward(self) -> AbstractContextManager[ForwardOrder]:
        """A block for one forward of the model, and for everything that then uses its head."""

    def enter_head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Makes the head's weights whole, and returns `hidden` in the type that the head takes."""

    def backward(
        self,
        loss: torch.Tensor,
        order: ForwardOrder,
        *,
        ignored: Set[int] = frozenset(),
        only: Sequence[GradientEdge] | None = None,
    ) -> None:
        """Runs one forward's backward.

        The inputs of `loss` at the `ignored` positions add nothing to any gradient. Backward only
        goes through them to join the other ranks' collectives. With `only`, backward runs only
        those nodes, the ones that give gathered weights their gradients, and what leads to them.
        """

    def probing(self, aliases: Mapping[int, nn.Parameter]) -> AbstractContextManager[None]:
        """A block in which forwards and backwards need no other rank.

        `aliases` maps the id of a parameter to the alias that takes its gradient meanwhile.
        """


class Unsharded:
    """The `Sharding` of a model whose weights are whole on this rank."""

    gathered: UnshardedBytes | None = None
    signature: tuple[object, ...] = ()
    head_unhooked: Sequence[Patch] = ()
    head_outline: Sequence[Patch] = ()
    interrupted = False

    def on_any_rank(self, step: Step, value: bool) -> bool:
        return value

    def gradient_bytes(self, parameter: torch.Tensor) -> int:
        return parameter.nbytes

    def forward(self) -> AbstractContextManager[ForwardOrder]:
        return nullcontext(())

    def enter_head(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden

    def backward(
        self,
        loss: torch.Tensor,
        order: ForwardOrder,
        *,
        ignored: Set[int] = frozenset(),
        only: Sequence[GradientEdge] | None = None,
    ) -> None:
        loss.backward(inputs=only)

    def probing(self, aliases: Mapping[int, nn.Parameter]) -> AbstractContextManager[None]:
        return nullcontext()


# MERGED What a model may be wrapped in, and what it may not.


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
        if (original := torch_internals.compiled_original(module)) is not None:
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
            if isinstance(found, torch.autocast) and (
                dtype := torch_internals.dtype_of_autocast(found)
            ):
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
