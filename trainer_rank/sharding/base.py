"""What the code that runs a model needs to know about how its weights are sharded."""

from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn
from torch.autograd.graph import GradientEdge

from trainer_rank.cost.child_memory import UnshardedBytes
from trainer_rank.cost.media_memory import WholeBytes
from trainer_rank.utils.patching import Patch

# The order in which one forward ran FSDP2's units, as patches that put it back for that forward's
# backward, which prefetches by it.
ForwardOrder = Sequence[Patch]


class Sharding:
    """Lets the runner, the self-check and the probes treat sharded and whole models alike.

    They run each forward inside `forward()`, and pass its hidden states through `enter_head`. This
    base class serves a model whose weights are whole on this rank, as in one process and under DDP.
    `FSDP2Sharding` overrides all of it.
    """

    # The memory of the weights that are gathered around the head, if any are.
    gathered: UnshardedBytes | None = None
    # What the sharding adds to the key of a memory profile.
    signature: tuple[object, ...] = ()
    # Patches under which the head can be called many times without gathering its weights again.
    head_unhooked: Sequence[Patch] = ()
    # Patches under which the head shows the shapes and types that it has when it is gathered.
    head_outline: Sequence[Patch] = ()
    # The type to which the model's floating-point inputs are cast before its forward, if any.
    input_dtype: torch.dtype | None = None

    @property
    def interrupted(self) -> bool:
        """Whether an error has come from another rank, and so says nothing about this model."""
        return False

    def on_any_rank(self, value: bool) -> bool:
        """Whether `value` is true on any of the ranks that must run the model together."""
        return value

    def gradient_bytes(self, parameter: torch.Tensor) -> int:
        """The size of this rank's part of the parameter's gradient."""
        return parameter.nbytes

    def forward(self) -> AbstractContextManager[ForwardOrder]:
        """A block for one forward of the model, and for everything that then uses its head."""
        return nullcontext(())

    def enter_head(self, hidden: torch.Tensor) -> torch.Tensor:
        """Makes the head's weights whole, and returns `hidden` in the type that the head takes."""
        return hidden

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
        loss.backward(inputs=only)

    def in_turns(self, join: Callable[[], object]) -> AbstractContextManager[None]:
        """A block that all ranks enter, in which each may make any number of forwards. At its end
        `join`, which must make one, is called for as long as another rank has more."""
        return nullcontext()

    def without_collectives(self) -> list[Patch]:
        """Patches under which calling a module gathers nothing, and so needs no other rank."""
        return []

    def whole(self, modules: Iterable[nn.Module]) -> AbstractContextManager[None]:
        """A block that all ranks enter together, in which these modules' own weights are whole.
        Each rank may call the modules any number of times, or not at all."""
        return nullcontext()

    def whole_backward(self, modules: Iterable[nn.Module], loss: torch.Tensor) -> None:
        """Runs the backward of a `whole` block. All ranks must, each with any graph or none."""
        loss.backward()

    def whole_bytes(self, modules: Iterable[nn.Module], trained: Set[nn.Module]) -> WholeBytes:
        """What those two take for the weights, if backward reaches only the `trained` modules."""
        return WholeBytes()

    def probing(self, aliases: Mapping[int, nn.Parameter]) -> AbstractContextManager[None]:
        """A block in which forwards and backwards need no other rank.

        `aliases` maps the id of a parameter to the alias that takes its gradient meanwhile.
        """
        return nullcontext()
