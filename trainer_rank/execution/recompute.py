"""Checkpoints as many of a model's layers as a child's plan says.

They are the first layers, whose activations would otherwise be held the longest. A layer's
`forward` is checkpointed, and not its call, so the layer's own hooks and FSDP2's run once. The
checkpoint is non-reentrant: the graph is that of the plain forward, and only saved tensors are made
again. So gradients also flow through whatever a layer hands on beside its result.

The user may never have asked for checkpointing, so a recomputation must repeat its forward or
raise. It refuses changed weights, and its results are compared with the forward's. That takes a
checksum for each row, which is judged once it has reached the host, at the latest when the
backward ends.
"""

import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.guards import OutputGuard
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checkpointing import OUR_CHECKPOINT
from trainer_rank.utils.device import Download
from trainer_rank.utils.patching import Patch, patched, shadow
from trainer_rank.utils.torch_internals import (
    call_after_backward,
    current_backward_id,
    leaves_of,
    version_counter,
)

Function = Callable[..., Any]


class UnrepeatableLayerError(TrainerRankRuntimeSupportError):
    """A recomputation gave other results than its forward."""


def with_recomputation(model: CausalLM, patches: Sequence[Patch], layers: int) -> list[Patch]:
    """A child's `patches`, and then those that checkpoint the model's first `layers` layers."""
    if not layers:
        return list(patches)
    chosen = model.layers.now()[:layers]
    assert len(chosen) == layers
    with patched(patches):
        forwards = [layer.forward for layer in chosen]  # which may be compiled
    more: list[Patch] = []
    for layer, forward in zip(chosen, forwards, strict=True):
        checkpointed = _CheckpointedForward(layer, forward, model.device)
        more += [shadow(layer, "forward", checkpointed), checkpointed.patch]
    return [*patches, *more]


class _CheckpointedForward:
    """Stands in for one layer's `forward`."""

    def __init__(self, layer: nn.Module, forward: Function, device: torch.device) -> None:
        self._layer, self._forward, self._device = layer, forward, device
        # A recomputation would otherwise stop at the last saved tensor, and give no results.
        function = functools.partial(checkpoint, use_reentrant=False, early_stop=False)
        # `recomputing_under` finds this patch, and makes the function apply the child's patches.
        self._slot: dict[str, Function] = {OUR_CHECKPOINT: function}
        self.patch: Patch = self._slot, OUR_CHECKPOINT, function

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._forward(*args, **kwargs)
        call = _LayerCall(self._layer, self._forward, self._device)
        return self._slot[OUR_CHECKPOINT](functools.partial(call, **kwargs), *args)


class _LayerCall:
    """One forward of a layer. Each call after the first is a recomputation."""

    def __init__(self, layer: nn.Module, forward: Function, device: torch.device) -> None:
        self._layer, self._forward, self._device = layer, forward, device
        self._weights: list[tuple[torch.Tensor, int]] = []
        self._expected: OutputGuard | None = None

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(self._forward, *args, **kwargs)
        return self._first(run) if self._expected is None else self._again(run, self._expected)

    def _first(self, run: Function) -> Any:
        before = [(weight, version_counter(weight)) for weight in self._layer.parameters()]
        results = run()
        # A parametrization assigns a weight to itself in every forward, which counts as a write.
        self._weights = [pair for pair in before if version_counter(pair[0]) == pair[1]]
        self._expected = OutputGuard(_rows_of(results), self._device)
        return results

    def _again(self, run: Function, expected: OutputGuard) -> Any:
        changed = {id(one) for one, version in self._weights if version_counter(one) != version}
        watching: AbstractContextManager[object] = _Refusing(changed) if changed else nullcontext()
        with watching:
            results = run()
        checksums = expected.checksums(_rows_of(results))
        judge = functools.partial(self._judge, expected, checksums)
        if checksums.has_arrived() or current_backward_id() < 0:
            judge()
        else:
            call_after_backward(judge)
        return results

    def _judge(self, expected: OutputGuard, checksums: Download) -> None:
        if not expected.matches(checksums):
            raise UnrepeatableLayerError(
                f"{type(self._layer).__name__} did not repeat its forward when it was recomputed: "
                "the results differ. A hook, buffer or attribute changed between the forward and "
                "its backward, the forward keeps state of its own, or another thread drew random "
                "numbers beside its dropout. Change the model only after backward, or pass "
                "recompute='model'."
            )


class _Refusing(TorchFunctionMode):
    """Raises when a weight with one of these ids is used. Another adapter's may change freely."""

    def __init__(self, changed: set[int]) -> None:
        super().__init__()
        self._changed = changed

    def __torch_function__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        is_used = not self._changed.isdisjoint(map(id, leaves_of((args, kwargs))))
        if is_used and isinstance(result, torch.Tensor):
            raise RuntimeError(
                "A weight changed between a recomputed layer's forward and its backward. Run "
                "backward before the optimizer's step."
            )
        return result


def _rows_of(results: object) -> list[torch.Tensor]:
    tensors = (one for one in leaves_of(results) if isinstance(one, torch.Tensor))
    return [one.detach().flatten(0, -2) for one in tensors if one.requires_grad and one.ndim > 1]
