"""Forwards that keep no activations, and run again when backward reaches them.

Autograd's saved-tensor hooks put a placeholder in the graph for each tensor that a child saves.
When backward asks for an empty one, the child's forward runs again and fills them all.

`torch.utils.checkpoint` works that way too, but a plan needs more: one child must be freed before
the next is replayed, and a loss that ignores a child, or `retain_graph`, frees nothing. So even the
children that keep their activations use placeholders, and a replay first empties all the others'.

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
from torch.autograd.graph import saved_tensors_hooks

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.output_guard import OutputGuard
from trainer_rank.execution.weight_guard import WeightGuard
from trainer_rank.memory.free import fragmentation
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.download import Download
from trainer_rank.utils.precision import autocast_dtype, gradient_mode
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import (
    call_after_backward,
    current_backward_id,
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

    def run(self, forward: Callable[[], T], *, keep: bool) -> T:
        """Calls `forward`. With `keep`, what it saves is held until another child is replayed."""
        child = _Child(self, forward, keep)
        self._latest = weakref.ref(child)
        if keep:
            self._holding.add(child)
        with saved_tensors_hooks(child.pack, child.unpack):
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
                "backward, or the forward keeps state of its own. Change the model only after "
                "backward."
            )


class _Saved:
    """The placeholder for one saved tensor. It dies when autograd releases that tensor."""

    __slots__ = ("__weakref__", "form", "held")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.form = tensor.shape, tensor.dtype
        self.held: tuple[Any] | None = None


class _Child:
    """One forward's placeholders, and the random state and autocast needed to run it again."""

    def __init__(self, replays: Replays, forward: Callable[[], object], keep: bool) -> None:
        self._replays, self._forward, self._keep = replays, forward, keep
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
        saved = _Saved(tensor)
        if self._keep:
            saved.held = (self._hold(tensor.detach()),)
        self._saved.append(weakref.ref(saved))
        return saved

    def unpack(self, saved: _Saved) -> torch.Tensor:
        if saved.held is None:
            self.refill()
        assert saved.held is not None
        return self._take(*saved.held)

    def refill(self) -> None:
        self._replays.before_replay(self)
        try:
            self._replay()
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        for reference in self._saved:
            if (saved := reference()) is not None:
                saved.held = None

    @interruptible
    def _replay(self) -> None:
        references = iter(self._saved)

        def refill(tensor: torch.Tensor) -> None:
            reference = next(references, None)
            saved = None if reference is None else reference()
            if reference is None or (saved and saved.form != (tensor.shape, tensor.dtype)):
                raise self._unrepeatable()
            if saved is not None:
                saved.held = (self._hold(tensor.detach()),)

        with (
            self._random.restored(),
            torch.autocast(self._device.type, self._autocast, self._autocast is not None),
            gradient_mode(True),
            saved_tensors_hooks(refill, _never_unpacked),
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
