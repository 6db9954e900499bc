"""What the code that runs a model needs to know about how its weights are sharded."""

from collections.abc import Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from typing import Protocol

import torch
from torch import nn
from torch.autograd.graph import GradientEdge

from trainer_rank.cost.child_memory import UnshardedBytes
from trainer_rank.sharding.steps import Step
from trainer_rank.utils.patching import Patch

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
