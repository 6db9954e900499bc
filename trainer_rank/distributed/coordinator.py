"""What one call asks of the other ranks. For one process, that is nothing."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist

from trainer_rank.execution.runner import Runner
from trainer_rank.memory.monitor import MemoryMonitor
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import ForwardOutput
from trainer_rank.planning.batching import Items
from trainer_rank.planning.lockstep import AlignedForward
from trainer_rank.planning.plan import Child, ForwardKey
from trainer_rank.requests import Request

Outputs = dict[Request, ForwardOutput]


class Coordinator:
    """Made for each call. A loop goes through `read` and `begin`; then `another_round`, `run` and
    `forwards_done` for each micro-batch; and `finish`. `forward()` has no rounds."""

    rank: int | None = None  # global

    @property
    def is_first(self) -> bool:
        return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0

    def propagating_errors(self) -> AbstractContextManager[None]:
        """An error inside is raised on every rank."""
        return nullcontext()

    def read(self, model: CausalLM, items: Items, terms: Mapping[str, Any]) -> None:
        """The call's inputs were found good. `terms` are settings that the ranks must share."""

    def begin(
        self,
        items: Items,
        shares_prefixes: Callable[[], bool],
        completed: Sequence[int],
        room_bytes: Callable[[], int],
    ) -> list[int]:
        """This rank's items. `completed` will grow, and `room_bytes` is what may be allocated."""
        return list(range(len(items)))

    def another_round(self, has_items: bool) -> bool:
        return has_items

    def forward_keys(self, own: Set[ForwardKey]) -> Set[ForwardKey]:
        """The kinds of child that this rank may have to run."""
        return own

    def align_forwards(self, runner: Runner, children: Sequence[Child]) -> Sequence[AlignedForward]:
        """The forwards that all the ranks must make together, if any."""
        return ()

    def all_can(self, fits: bool) -> bool:
        return fits

    def run(
        self, runner: Runner, children: Sequence[Child], monitor: MemoryMonitor
    ) -> Outputs | None:
        """None if another rank ran out of memory, and all must line up again."""
        return runner.run(children, monitor)

    def ran_out_of_memory(self) -> None:
        """In `run`."""

    def forwards_done(self, outputs: Outputs) -> None:
        """The micro-batch is about to be handed over."""

    def finish(self) -> None:
        """The generator is exhausted."""

    def close(self) -> None:
        """However the call ended."""

    def reduce(self, tensor: torch.Tensor, op: Any) -> None:
        pass
