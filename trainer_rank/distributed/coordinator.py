"""What one call needs from the other ranks."""

from collections.abc import Callable, Mapping, Sequence, Set
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist

from trainer_rank.execution.runner import Runner
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import ForwardOutput
from trainer_rank.planning.balance import AlignedForward
from trainer_rank.planning.batching import Items
from trainer_rank.planning.plan import Child, ForwardKey
from trainer_rank.requests import Request

Outputs = dict[Request, ForwardOutput]
Reduction = dist.ReduceOp | dist.ReduceOp.RedOpType


class Coordinator:
    """Keeps the ranks in agreement during one call. This base class serves a single process.

    `TrainerRank` and `Scheduler` call these methods wherever other ranks could matter, and so
    do no communication themselves. `factory` makes a new coordinator for each call. A loop goes:

    1. `read`, in `forward_micro_batches()` itself.
    2. `wait_for_ranks`, `assign_items` and `forward_keys` when the generator starts, or `cancel` if
       it never does.
    3. For each micro-batch: `another_round`; `align_forwards` and `fits_on_all_ranks`, until every
       rank's plan fits; `run`; and `forwards_done`. The caller's loop body follows.
    4. `finish` if the generator was exhausted, and `close` in any case.

    `forward()` is `read`, and then one micro-batch without `another_round`.
    """

    rank: int | None = None  # the global rank, if the model is distributed

    @property
    def is_first(self) -> bool:
        """Whether this is the rank that shows the progress bar."""
        return not (dist.is_available() and dist.is_initialized()) or dist.get_rank() == 0

    def propagating_errors(self) -> AbstractContextManager[None]:
        """A block whose errors are raised on every rank."""
        return nullcontext()

    def read(self, model: CausalLM, items: Items, settings: Mapping[str, object]) -> None:
        """Takes the call's checked inputs, and the arguments that all ranks must have alike."""

    def wait_for_ranks(self) -> None:
        """Waits until every rank has started its generator, and raises if one never will."""

    def cancel(self) -> None:
        """Called if the generator is closed or dropped before it has started."""

    def assign_items(
        self,
        items: Items,
        shares_prefixes: Callable[[], bool],
        completed: Sequence[int],
        available_bytes: Callable[[], int],
    ) -> list[int]:
        """Opens the loop, and returns the indices of the items that this rank must run.

        Args:
            items: All the items that this rank was passed.
            shares_prefixes: Says whether common prefixes are computed once, which decides how much
                work an item is. It may run the self-check.
            completed: The scheduler's list of yielded items, which grows as the loop goes on.
            available_bytes: Says how much the call may still allocate.
        """
        return list(range(len(items)))

    def another_round(self, has_items: bool) -> bool:
        """Whether the loop goes on to another micro-batch, which may be empty on this rank."""
        return has_items

    def forward_keys(self, own: Set[ForwardKey]) -> Set[ForwardKey]:
        """The adapters and gradient modes that this rank may have to run, given its own items'."""
        return own

    def align_forwards(self, runner: Runner, children: Sequence[Child]) -> Sequence[AlignedForward]:
        """The forwards that all ranks must make together, if the engine has that rule."""
        return ()

    def fits_on_all_ranks(self, fits: bool) -> bool:
        """Whether the aligned forwards fit on every rank that takes part in them."""
        return fits

    def run(
        self, runner: Runner, children: Sequence[Child], monitor: MemoryMonitor
    ) -> Outputs | None:
        """Runs the forwards. Returns None if another rank ran out of memory, so all must retry."""
        return runner.run(children, monitor)

    def ran_out_of_memory(self) -> None:
        """Tells the ranks that depend on this one that its `run` ran out of memory."""

    def forwards_done(self, outputs: Outputs) -> None:
        """Called just before a micro-batch is handed to the caller."""

    @property
    def gradient_scale(self) -> float | None:
        """After a `forward()`, the factor on its gradients, if the ranks have agreed on one."""
        return None

    def finish(self) -> None:
        """Called when this rank has no more micro-batches."""

    def close(self) -> None:
        """Called once when the call ends, however it ends."""

    def reduce(self, tensor: torch.Tensor, op: Reduction) -> None:
        """Reduces the tensor in place over the model's ranks."""
