"""Forwards that keep no activations, and run again when backward reaches them.

Autograd's saved-tensor hooks put a placeholder in the graph for each tensor that a child saves.
When backward asks for an empty one, the child's forward runs again and fills them all.

`torch.utils.checkpoint` works that way too, but a plan needs more: one child must be freed before
the next is replayed, and a loss that ignores a child, or `retain_graph`, frees nothing. So even the
children that keep their activations use placeholders. Backward empties them as it passes
(`utils/sweep.py`), and a replay first empties those of all the other children.

A plan has room for each child's activations once. When a later backward needs them again, the
gradients of the first may have taken that room. They are then made in parts, by a replay for each.

A replay must compute what the forward did. The evidence for that is copied from the device without
waiting, and is judged when it has arrived, at the latest when the backward ends. So `backward()`
raises before any optimizer's step that follows it. If it has to wait, it waits only for the last
replay's forward, while that child's backward keeps the device busy.
"""

import weakref
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.guards import OutputGuard, WeightGuard
from trainer_rank.memory.free import fragmentation
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.device import Download
from trainer_rank.utils.precision import autocast_dtype, gradient_mode
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.sweep import Placeholder, Sweep
from trainer_rank.utils.torch_internals import (
    call_after_backward,
    current_backward_id,
    inner_saved_tensor_hooks,
    saved_tensor_hooks,
    version_counter,
)

T = TypeVar("T")

_STEP_LATER = "Run backward before the optimizer's step."


class _Evidence(NamedTuple):
    """What shows whether one replay repeated its forward. The checksums arrive last."""

    weights: Download
    checksums: Download
    expected: OutputGuard


class Replays:
    """Runs the children of one micro-batch so that each of them can be replayed.

    It refers to them weakly. A child lives as long as its autograd graph does.
    """

    def __init__(self, model: CausalLM) -> None:
        self.model = model
        self._holding: weakref.WeakSet[_Child] = weakref.WeakSet()
        self._weights = WeightGuard(model.parameters)
        self._latest: Callable[[], _Child | None] = lambda: None
        self._unjudged: deque[_Evidence] = deque()

    def run(self, forward: Callable[[], T], *, keep: bool, parts: int = 0) -> T:
        """Calls `forward`. With `keep`, what it saves is held until another child is replayed.

        With `parts`, a backward frees whatever it has passed, and a replay that was not planned
        makes only one of that many parts.
        """
        child = _Child(self, forward, keep, parts)
        self._latest = weakref.ref(child)
        if keep:
            self._holding.add(child)
        with inner_saved_tensor_hooks(child.pack, child.unpack):
            result = forward()
        child.expected = OutputGuard(result, self.model.device)
        self._weights.excuse_writes_so_far()
        return result

    def latest(self) -> Callable[[], None] | None:
        """A function that replays the child that ran last, or None if that child saved nothing."""
        return None if (child := self._latest()) is None else child.refill

    def before_replay(self, replayed: "_Child") -> None:
        _refuse_change_of(self._weights.first_counted())
        for child in self._holding:
            child.release()
        self._holding = weakref.WeakSet([replayed])
        fragmentation(self.model.device).before_replay()

    def after_replay(self, results: object, expected: OutputGuard) -> None:
        _refuse_change_of(self._weights.first_counted())
        evidence = _Evidence(self._weights.sample(), expected.checksums(results), expected)
        self._unjudged.append(evidence)
        while self._unjudged and self._unjudged[0].checksums.has_arrived():
            self._judge(self._unjudged.popleft())
        if current_backward_id() < 0:  # no backward is running, so none will end
            self.confirm()
        elif self._unjudged:
            call_after_backward(self.confirm)

    def confirm(self) -> None:
        """Raises unless every replay so far repeated its forward. It may wait for the last one."""
        while self._unjudged:
            self._judge(self._unjudged.popleft())

    def _judge(self, evidence: _Evidence) -> None:
        _refuse_change_of(self._weights.first_changed_in(evidence.weights))
        if not evidence.expected.matches(evidence.checksums):
            raise TrainerRankRuntimeSupportError(
                f"{self.model.name} did not repeat its forward when a child was replayed: the "
                "results differ. A weight, buffer or attribute changed between the forward and its "
                "backward, the forward keeps state of its own, or another thread drew random "
                "numbers beside its dropout. Change the model only after backward."
            )


class _Saved(Placeholder):
    __slots__ = ("form", "held", "place")

    def __init__(self, tensor: torch.Tensor, place: int) -> None:
        super().__init__()
        self.place = place  # among the tensors that its child saves
        self.form = tensor.shape, tensor.dtype
        self.held: tuple[Any] | None = None

    def release(self) -> None:
        self.held = None


class _Child:
    """One forward's placeholders, and the random state and autocast needed to run it again."""

    def __init__(
        self, replays: Replays, forward: Callable[[], object], keep: bool, parts: int
    ) -> None:
        self._replays, self._forward, self._keep, self._parts = replays, forward, keep, parts
        self._has_been_filled = keep
        self._swept_in: int | None = None  # the backward that knows of what it holds
        self.expected: OutputGuard | None = None  # once the first forward has ended
        self._saved: list[weakref.ref[_Saved]] = []
        self._device = replays.model.device
        self._random = RandomState(self._device)
        self._autocast = autocast_dtype(self._device)
        # The caller's own hooks, such as `save_on_cpu`, still decide how a tensor is held.
        hooks = saved_tensor_hooks() or (_with_version, _unless_changed)
        self._hold: Callable[[torch.Tensor], Any] = hooks[0]
        self._take: Callable[[Any], torch.Tensor] = hooks[1]

    def pack(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved(tensor, len(self._saved))
        if self._keep:
            saved.held = (self._hold(tensor.detach()),)
        self._saved.append(weakref.ref(saved))
        return saved

    def unpack(self, saved: _Saved) -> torch.Tensor:
        sweep = Sweep.of_this_backward()
        sweep.reach(saved)
        if saved.held is None:
            self.refill(self._needed_with(saved))
        # The forward may itself run a backward, and needs its tensors again after that.
        if self._parts and self.expected is not None and self._swept_in != current_backward_id():
            self._swept_in = current_backward_id()
            sweep.follow(self._saved)
        assert saved.held is not None
        return self._take(*saved.held)

    def refill(self, is_needed: Callable[[_Saved], bool] = lambda _: True) -> None:
        self._replays.before_replay(self)
        try:
            self._replay(is_needed)
        except BaseException:
            self.release()
            raise
        self._has_been_filled, self._swept_in = True, None

    def _needed_with(self, read: _Saved) -> Callable[[_Saved], bool]:
        """Tells which placeholders to fill for a backward that finds this one empty."""
        if not self._parts:
            return lambda _: True
        newest, first_place = read.newest_needed(), 0
        if self._has_been_filled and self._parts > 1:
            first_place = read.place - len(self._saved) // self._parts
        return lambda saved: saved.place >= first_place and saved.number <= newest

    def release(self) -> None:
        for reference in self._saved:
            if (saved := reference()) is not None:
                saved.release()

    @interruptible
    def _replay(self, is_needed: Callable[[_Saved], bool]) -> None:
        references = iter(self._saved)

        def refill(tensor: torch.Tensor) -> None:
            reference = next(references, None)
            saved = None if reference is None else reference()
            if reference is None or (saved and saved.form != (tensor.shape, tensor.dtype)):
                raise self._unrepeatable()
            if saved is not None and is_needed(saved):
                saved.held = (self._hold(tensor.detach()),)

        with (
            self._random.restored(),
            torch.autocast(self._device.type, self._autocast, self._autocast is not None),
            gradient_mode(True),
            inner_saved_tensor_hooks(refill, _never_unpacked),
        ):
            results = self._forward()
        if next(references, None) is not None:
            raise self._unrepeatable()
        if self.expected is not None:
            self._replays.after_replay(results, self.expected)

    def _unrepeatable(self) -> TrainerRankRuntimeSupportError:
        return TrainerRankRuntimeSupportError(
            f"{self._replays.model.name} did not repeat its forward when a child was replayed. Do "
            "not change the model, or its requires_grad flags, before backward."
        )


def _refuse_change_of(weight: str | None) -> None:
    if weight is not None:
        raise RuntimeError(
            f"{weight} changed between a replayed child's forward and its backward. {_STEP_LATER}"
        )


def _with_version(tensor: torch.Tensor) -> tuple[torch.Tensor, int]:
    return tensor, version_counter(tensor)


def _unless_changed(held: tuple[torch.Tensor, int]) -> torch.Tensor:
    """Checks for an in-place change, as autograd does itself when there are no hooks."""
    tensor, version = held
    if version_counter(tensor) != version:
        raise RuntimeError(
            f"A tensor of shape {list(tensor.shape)} changed in place between a child's forward "
            f"and its backward. {_STEP_LATER}"
        )
    return tensor


def _never_unpacked(_: None) -> torch.Tensor:
    raise TrainerRankRuntimeSupportError("A forward that runs a backward cannot be replayed.")
