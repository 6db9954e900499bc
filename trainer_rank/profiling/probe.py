"""Records a tiny forward and backward's allocations, and leaves no mark on the model."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import nn

from trainer_rank.cost.scaling import ProbeInfo, Shape, Trace
from trainer_rank.execution.replay import Replays
from trainer_rank.execution.runner import Runner
from trainer_rank.head.cost import Workspaces
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import HeadRequest
from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checkpointing import RecomputationGuard
from trainer_rank.model.restore import restoring_state
from trainer_rank.profiling.allocation_trace import AllocationTrace
from trainer_rank.profiling.head_probe import measure_chunk
from trainer_rank.utils.patching import Patch, patched
from trainer_rank.utils.precision import autocast_dtype, gradient_mode, no_autocast

_NARROW_WINDOW = 4


@dataclass(frozen=True, eq=False)
class Prober:
    """For one kind of child."""

    runner: Runner
    adapter: str
    grad: bool
    past_window: bool  # padded rows then need masks, which a probe gets from a shorter window

    def first(self, shape: Shape) -> Trace:
        """One that others are only compared with."""
        return self._probe(shape, complete=False, autocast_in_backward=True)

    def traces(self, shape: Shape) -> list[Trace]:
        """The caller's backward may run inside its autocast block, or outside."""
        traces = [self._probe(shape, complete=True, autocast_in_backward=True)]
        if self.grad and autocast_dtype(self.runner.model.device) is not None:
            traces.append(self._probe(shape, complete=False, autocast_in_backward=False))
        return traces

    def _probe(self, shape: Shape, *, complete: bool, autocast_in_backward: bool) -> Trace:
        model, device = self.runner.model, self.runner.model.device
        guard = RecomputationGuard(model.modules)
        patches = [*model.snapshot(self.adapter, packed=self.runner.packed), guard.mark]
        patches += model.narrowed_window(_NARROW_WINDOW) if self.past_window else []
        gradients: dict[str, int] = {}
        drops: list[tuple[int, int]] = []

        def drop(name: str, alias: torch.Tensor) -> None:
            alias.grad = None
            gradients[name] = model.sharding.gradient_bytes(alias)
            drops.append((whole.meter.event_count(), gradients[name]))

        def forward(allocations: AllocationTrace) -> torch.Tensor:
            layout = replace(self.runner.sample_layout(shape), observer=allocations.span)
            return self.runner.hidden(layout, patches)

        sharding, aliases = model.sharding, _aliases(model, drop) if self.grad else {}
        with (
            gradient_mode(self.grad),
            restoring_state(model),
            patched(_in_place_of_parameters(model, aliases)),
            sharding.probing(aliases),
        ):
            with AllocationTrace.on(device) as whole:
                with sharding.forward() as order:
                    # One row shows when the head's gradients come and go, which ties change.
                    first = np.zeros(1, np.int64)
                    row = forward(whole).index_select(0, torch.from_numpy(first).to(device))
                    form, head = row.new_empty(0, row.shape[1]), self.runner.head(patches)
                    loss = head.project(row, HeadRequest(first, first)).target_logprobs.sum()
                    del row
                split = whole.meter.event_count()
                with (
                    nullcontext() if autocast_in_backward else no_autocast(device),
                    ledgers.meter(device, record=True) as backward,
                    guard.watching(),
                ):
                    if loss.requires_grad:
                        sharding.backward(loss, order)
            del loss
            in_backward = list(drops)
            chunk: Workspaces = {}
            if complete and isinstance(head, ModuleHead):
                with sharding.forward():
                    chunk = measure_chunk(head, sharding.enter_head(form))
            with AllocationTrace.on(device) as again:
                if complete and gradients:
                    with sharding.forward():
                        graph = Replays(model).run(lambda: forward(again), keep=False).grad_fn
                    again.meter.close()
                    del graph

        events = whole.events()
        dropped = np.zeros(len(events.sizes) + 1, np.int64)
        for event, nbytes in in_backward:
            dropped[event] += nbytes
        return Trace(
            shape=shape,
            events=events,
            forward_events=split,
            own=_among(whole.meter.events()[split:], backward.events()),
            dropped=dropped.cumsum()[split:-1],
            replayed=again.events(),
            info=ProbeInfo(gradients, form.shape[1], str(form.dtype).removeprefix("torch."), chunk),
        )


def _among(events: list[int], some: list[int]) -> np.ndarray:
    """Which of `events` make up `some`, a subsequence."""
    found, matched = np.zeros(len(events), bool), 0
    for index, event in enumerate(events):
        if matched < len(some) and some[matched] == event:
            found[index] = True
            matched += 1
    return found


def _aliases(model: CausalLM, drop: Callable[[str, torch.Tensor], None]) -> dict[int, nn.Parameter]:
    """Stand-ins for the trained parameters, ties kept. They share the weights' memory but not their
    gradients or hooks, and drop each gradient as an accumulating backward would."""
    aliases = {}
    for name, parameter in model.parameters.items():
        if parameter.requires_grad:
            alias = aliases[id(parameter)] = nn.Parameter(parameter.detach())
            alias.register_post_accumulate_grad_hook(functools.partial(drop, name))
    return aliases


def _in_place_of_parameters(model: CausalLM, aliases: dict[int, nn.Parameter]) -> list[Patch]:
    return [
        (module._parameters, name, aliases[id(parameter)])
        for module in model.modules
        for name, parameter in module._parameters.items()
        if id(parameter) in aliases
    ]
