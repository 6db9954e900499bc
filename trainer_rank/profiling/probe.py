"""Records a tiny forward and backward's allocations, and leaves no mark on the model."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from trainer_rank.cost.scaling import ProbeInfo, Shape
from trainer_rank.execution.recompute import with_recomputation
from trainer_rank.execution.replay import Replays
from trainer_rank.execution.runner import Runner
from trainer_rank.head.cost import Workspaces
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import HeadRequest, Transform
from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checkpointing import RecomputationGuard
from trainer_rank.model.logit_trace import RecordedTransform
from trainer_rank.model.restore import restoring_state
from trainer_rank.planning.plan import ForwardKey
from trainer_rank.profiling.allocation_trace import AllocationTrace, LayerTrace, related_events
from trainer_rank.profiling.extrapolation import Trace
from trainer_rank.profiling.head_probe import measure_chunk
from trainer_rank.requests import Ints
from trainer_rank.utils.patching import Patch, patched
from trainer_rank.utils.precision import autocast_dtype, gradient_mode, no_autocast
from trainer_rank.utils.torch_internals import parameter_table

_NARROW_WINDOW = 4  # shorter than every probe


@dataclass(frozen=True, eq=False)
class Prober:
    """Runs probes for one adapter and gradient mode.

    A probe is a real forward and backward on made-up tokens, with its allocations recorded. The
    trained parameters are replaced by aliases, so their gradients and hooks are not touched, and
    buffers and the random state are restored afterwards.
    """

    runner: Runner
    adapter: str
    grad: bool
    # Whether padded rows are longer than the model's window, and so need a mask. The probe is made
    # to need one too, by narrowing the window.
    past_window: bool
    recomputed_layers: int = 0

    @property
    def key(self) -> ForwardKey:
        return self.adapter, self.grad

    def baseline(self, shape: Shape) -> Trace:
        """A probe that is only compared with, and so skips the head's chunk and the replay."""
        self._compile(shape)
        return self._probe(shape, complete=False, autocast_in_backward=True)

    def traces(self, shape: Shape) -> list[Trace]:
        """Under autocast there are two, as the caller's backward may run inside it or outside."""
        self._compile(shape)
        traces = [self._probe(shape, complete=True, autocast_in_backward=True)]
        if self.grad and autocast_dtype(self.runner.model.device) is not None:
            traces.append(self._probe(shape, complete=False, autocast_in_backward=False))
        return traces

    def _compile(self, shape: Shape) -> None:
        """Runs compiled layers once unrecorded. Compiling and tuning them allocates memory too."""
        if self.runner.model.compiled:
            self._probe(shape, complete=False, autocast_in_backward=True)

    def _probe(self, shape: Shape, *, complete: bool, autocast_in_backward: bool) -> Trace:
        model, device = self.runner.model, self.runner.model.device
        guard = RecomputationGuard(model.modules)
        patches = [*model.snapshot(self.adapter, packed=self.runner.packed), *guard.exemption]
        if self.past_window:
            patches += model.narrowed_window(_NARROW_WINDOW)
        patches = with_recomputation(model, patches, self.recomputed_layers)
        gradients: dict[str, int] = {}
        drops: list[tuple[int, int]] = []  # when each gradient was dropped, and its bytes

        def drop(name: str, alias: torch.Tensor) -> None:
            alias.grad = None
            gradients[name] = model.sharding.gradient_bytes(alias)
            drops.append((whole.meter.event_count(), gradients[name]))

        def forward(allocations: AllocationTrace, *more: Patch) -> tuple[torch.Tensor, Transform]:
            layout = replace(self.runner.sample_layout(shape), observer=allocations.span)
            return self.runner.forward(layout, [*patches, *more])

        sharding, aliases = model.sharding, _aliases(model, drop) if self.grad else {}
        with (
            gradient_mode(self.grad),
            restoring_state(model),
            patched(_in_place_of_parameters(model, aliases)),
            sharding.probing(aliases),
        ):
            with AllocationTrace.on(device) as whole:
                with LayerTrace(model.layers.now(), device) as layers, sharding.forward() as order:
                    # The head gets one row. That shows when its weight's gradient comes and goes,
                    # which depends on whether the weight is tied.
                    first = np.zeros(1, np.int64)
                    row, transform = forward(whole, *layers.hooks)
                    row = row.index_select(0, torch.from_numpy(first).to(device))
                    no_rows, head = (
                        row.new_empty(0, row.shape[1]),
                        self.runner.head(patches, transform),
                    )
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
                if isinstance(transform, RecordedTransform):  # whose graph the backward has freed
                    head = replace(head, transform=transform.detached())
                with sharding.forward():
                    chunk = measure_chunk(head, sharding.enter_head(no_rows))
            with AllocationTrace.on(device) as replayed:
                if complete and gradients:
                    with sharding.forward():
                        graph = Replays(model).run(lambda: forward(replayed), keep=False)[0].grad_fn
                    replayed.meter.close()
                    del graph

        events = whole.events()
        dropped = np.zeros(len(events.sizes) + 1, np.int64)
        for event, nbytes in in_backward:
            dropped[event] += nbytes
        hidden_dtype = str(no_rows.dtype).removeprefix("torch.")
        return Trace(
            shape=shape,
            events=events,
            forward_events=split,
            from_backward=_among(related_events(whole.meter)[split:], related_events(backward)),
            dropped_gradient_bytes=dropped.cumsum()[split:-1],
            replayed=replayed.events(),
            info=ProbeInfo(gradients, no_rows.shape[1], hidden_dtype, chunk),
            retained_from_layers=layers.surviving_blocks(),
        )


def _among(events: Ints, some: Ints) -> NDArray[np.bool_]:
    """Which of `events` make up `some`, which is a subsequence of them apart from its zeros."""
    wanted = some[some != 0].tolist()
    found, matched = np.zeros(len(events), bool), 0
    for index, event in enumerate(events.tolist()):
        if matched < len(wanted) and wanted[matched] == event:
            found[index] = True
            matched += 1
    return found


def _aliases(model: CausalLM, drop: Callable[[str, torch.Tensor], None]) -> dict[int, nn.Parameter]:
    """An alias for each trained parameter, by the parameter's id, so that tied ones stay tied.

    An alias has the parameter's memory, but not its gradient or its hooks. It drops its gradient at
    once, which frees what a backward frees when it adds to an existing gradient.
    """
    aliases = {}
    for name, parameter in model.parameters.items():
        if parameter.requires_grad:
            alias = aliases[id(parameter)] = nn.Parameter(parameter.detach())
            alias.register_post_accumulate_grad_hook(functools.partial(drop, name))
    return aliases


def _in_place_of_parameters(model: CausalLM, aliases: dict[int, nn.Parameter]) -> list[Patch]:
    return [
        (parameter_table(module), name, aliases[id(parameter)])
        for module in model.modules
        for name, parameter in parameter_table(module).items()
        if id(parameter) in aliases
    ]
