"""Forwards that keep no activations, and run again when backward reaches them.

This is not `torch.utils.checkpoint`, because a plan counts on backward having freed one child
before it replays the next. A loss that ignores a child, or `retain_graph`, frees nothing. So every
child of such a micro-batch can let go of what it saved, and a replay makes the others do so.
"""

import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch.autograd.graph import saved_tensors_hooks

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.fingerprints import Fingerprints
from trainer_rank.execution.model import Model
from trainer_rank.execution.random_state import RandomState
from trainer_rank.precision import autocast_dtype, gradient_mode

T = TypeVar("T")


class Replays:
    """The children of one micro-batch. Their graphs own them."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._children: weakref.WeakSet[_Child] = weakref.WeakSet()
        self._weights = Fingerprints(model.parameters)

    def run(self, forward: Callable[[], T], *, keep: bool) -> T:
        child = _Child(self, forward, keep)
        self._children.add(child)
        with saved_tensors_hooks(child.pack, child.unpack):
            result = forward()
        self._weights.excuse_writes_so_far()
        return result

    def before_replay(self) -> None:
        for child in self._children:
            for saved in child.living():
                saved.tensor = None
        if (name := self._weights.first_changed()) is not None:
            raise RuntimeError(
                f"{name} changed between a replayed child's forward and its backward. Run "
                "backward before the optimizer's step."
            )


class _Saved:
    """Stands for one saved tensor in the graph, and dies when autograd releases that."""

    __slots__ = ("__weakref__", "form", "tensor", "version")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.form = tensor.shape, tensor.dtype
        self.tensor: torch.Tensor | None = None
        self.version = 0

    def hold(self, tensor: torch.Tensor) -> None:
        self.tensor, self.version = tensor.detach(), tensor._version


class _Child:
    def __init__(self, replays: Replays, forward: Callable[[], object], keep: bool) -> None:
        self._replays, self._forward, self._keep = replays, forward, keep
        self._saved: list[weakref.ref[_Saved]] = []
        self._device = replays.model.device
        self._random = RandomState(self._device)
        self._autocast = autocast_dtype(self._device)

    def living(self) -> Iterator[_Saved]:
        return (saved for reference in self._saved if (saved := reference()) is not None)

    def pack(self, tensor: torch.Tensor) -> _Saved:
        saved = _Saved(tensor)
        if self._keep:
            saved.hold(tensor)
        self._saved.append(weakref.ref(saved))
        return saved

    def unpack(self, saved: _Saved) -> torch.Tensor:
        if saved.tensor is None:
            self._replay()
        assert saved.tensor is not None
        if saved.tensor._version != saved.version:  # autograd does not check under hooks
            raise RuntimeError(
                f"A tensor of shape {list(saved.form[0])} changed in place between a child's "
                "forward and its backward. Run backward before the optimizer's step."
            )
        return saved.tensor

    def _replay(self) -> None:
        self._replays.before_replay()
        references = iter(self._saved)

        def refill(tensor: torch.Tensor) -> Any:
            reference = next(references, None)
            saved = None if reference is None else reference()
            if reference is None or (saved and saved.form != (tensor.shape, tensor.dtype)):
                raise self._unrepeatable()
            if saved is not None:
                saved.hold(tensor)
            return tensor.detach()

        enabled = self._autocast is not None
        with (
            self._random.in_force(),
            torch.autocast(self._device.type, self._autocast, enabled),
            gradient_mode(True),
            saved_tensors_hooks(refill, lambda tensor: tensor),
        ):
            self._forward()
        if next(references, None) is not None:
            raise self._unrepeatable()

    def _unrepeatable(self) -> TrainerRankRuntimeSupportError:
        for saved in self.living():
            saved.tensor = None
        return TrainerRankRuntimeSupportError(
            f"{self._replays.model.name} did not repeat its forward when a child was replayed. Do "
            "not change the model, or its requires_grad flags, before backward."
        )
