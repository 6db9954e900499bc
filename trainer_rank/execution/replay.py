"""Children that keep no activations, and run again when backward reaches them.

Each child is a `Recomputation` (`utils/recomputation.py`), to which a plan adds three things:

- One child must be freed before the next is replayed, but a loss that ignores a child, or
  `retain_graph`, frees nothing. So even the children that keep their activations have placeholders,
  and a replay first empties those of all the others.
- A plan has room for each child's activations once. When a later backward needs them again, the
  gradients of the first may have taken that room. They are then made in parts, a replay for each.
- A weight that has changed since the forward is refused by name, even if the change is too small
  for the results to show it.
"""

import functools
import weakref
from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.guards import WeightGuard
from trainer_rank.memory.free import fragmentation
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.outputs import ForwardOutput, floating_tensors
from trainer_rank.utils.device import Download
from trainer_rank.utils.recomputation import (
    Comparison,
    PendingChecks,
    Recomputation,
    Refusals,
    SavedTensor,
    Sweep,
)
from trainer_rank.utils.torch_internals import current_backward_id, saved_tensor_hooks

T = TypeVar("T")

_STEP_LATER = "Run backward before the optimizer's step."


class Replays:
    """Runs the children of one micro-batch so that each of them can be replayed.

    It refers to them weakly. A child lives as long as its autograd graph does.
    """

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self._holding: weakref.WeakSet[_Child] = weakref.WeakSet()
        self._latest: Callable[[], _Child | None] = lambda: None
        self._weights = WeightGuard(model.parameters)
        self._checks = PendingChecks()

    def run(self, forward: Callable[[], T], *, keep: bool, parts: int = 0) -> T:
        """Calls `forward`. With `keep`, what it saves is held until another child is replayed.

        With `parts`, a backward frees whatever it has passed, and a replay that was not planned
        makes only one of that many parts.
        """
        differs = functools.partial(_other_results, self.model.name)
        comparison = Comparison(self._checks, self.model.device, differs)
        child = _Child(self, forward, comparison, keep, parts)
        self._latest = weakref.ref(child)
        if keep:
            self._holding.add(child)
        with child.recording():
            results = forward()
        comparison.expect(_tensors_in(results))
        self._weights.excuse_writes_so_far()
        return results

    def latest(self) -> Callable[[], None] | None:
        """A function that replays the child that ran last, or None if that child saved nothing."""
        child = self._latest()
        return None if child is None else child.refill

    def confirm(self) -> None:
        """Raises unless every replay so far repeated its forward. It may wait for the last one."""
        self._checks.finish()

    def before_replay(self, replayed: "_Child") -> None:
        _refuse_change_of(self._weights.first_counted())
        for child in self._holding:
            child.release()
        self._holding = weakref.WeakSet([replayed])
        fragmentation(self.model.device).before_replay()

    def after_replay(self, comparison: Comparison, results: object) -> None:
        _refuse_change_of(self._weights.first_counted())
        self._checks.add(self._weights.sample(), functools.partial(_check_sample, self._weights))
        comparison.compare(_tensors_in(results))


class _Child(Recomputation):
    """A recomputation that may keep its first tensors, and that holds a tensor past its reading."""

    def __init__(
        self,
        replays: Replays,
        forward: Callable[[], object],
        comparison: Comparison,
        keep: bool,
        parts: int,
    ) -> None:
        check = functools.partial(replays.after_replay, comparison)
        super().__init__(forward, replays.model.device, _refusals(replays.model.name), check)
        self._replays, self._comparison, self._keep, self._parts = replays, comparison, keep, parts
        self._has_been_filled = keep
        self._swept_in: int | None = None  # the backward that knows of what it holds
        # The caller's own hooks, such as `save_on_cpu`, still decide how a tensor is held.
        if (hooks := saved_tensor_hooks()) is not None:
            hold, self._take = hooks
            self._hold = lambda tensor: hold(tensor.detach())

    def refill(self, is_needed: Callable[[SavedTensor], bool] = lambda _: True) -> None:
        self._replays.before_replay(self)
        super().refill(is_needed)
        self._has_been_filled, self._swept_in = True, None

    def _pack(self, tensor: Tensor) -> SavedTensor:
        saved = super()._pack(tensor)
        if self._keep:
            saved.held = (self._hold(tensor),)
        return saved

    def _unpack(self, saved: SavedTensor) -> Tensor:
        sweep = Sweep.of_this_backward()
        sweep.reach(saved)
        if saved.held is None:
            self.refill(self._needed_with(saved))
        # The forward may itself run a backward, and needs its tensors again after that.
        if self._parts and self._comparison.is_ready and self._swept_in != current_backward_id():
            self._swept_in = current_backward_id()
            sweep.follow(self._saved)
        assert saved.held is not None
        return self._take(*saved.held)

    def _needed_with(self, read: SavedTensor) -> Callable[[SavedTensor], bool]:
        """Tells which placeholders to fill for a backward that finds this one empty."""
        if not self._parts:
            return lambda _: True
        newest, first_place = read.newest_needed(), 0
        if self._has_been_filled and self._parts > 1:
            first_place = read.place - len(self._saved) // self._parts
        return lambda saved: saved.place >= first_place and saved.number <= newest


def _tensors_in(results: object) -> Iterator[Tensor]:
    if isinstance(results, Tensor):
        yield results
    elif isinstance(results, ForwardOutput):
        yield from floating_tensors(results)
    elif isinstance(results, tuple | list):
        for part in results:
            yield from _tensors_in(part)


def _check_sample(weights: WeightGuard, sample: Download) -> None:
    _refuse_change_of(weights.first_changed_in(sample))


def _refuse_change_of(weight: str | None) -> None:
    if weight is not None:
        raise RuntimeError(
            f"{weight} changed between a replayed child's forward and its backward. {_STEP_LATER}"
        )


def _other_results(model_name: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"{model_name} did not repeat its forward when a child was replayed: the results differ. A "
        "weight, buffer or attribute changed between the forward and its backward, the forward "
        "keeps state of its own, or another thread drew random numbers beside its dropout. Change "
        "the model only after backward."
    )


def _refusals(model_name: str) -> Refusals:
    return Refusals(
        TrainerRankRuntimeSupportError,
        saved_other_tensors=(
            f"{model_name} did not repeat its forward when a child was replayed. Do not change the "
            "model, or its requires_grad flags, before backward."
        ),
        ran_a_backward="A forward that runs a backward cannot be replayed.",
        changed_in_place=(
            "A tensor of shape {shape} changed in place between a child's forward and its "
            f"backward. {_STEP_LATER}"
        ),
    )
