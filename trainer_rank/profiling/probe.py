"""Records a tiny forward and backward's allocations, and leaves no mark on the model."""

from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank.cost.scaling import ProbeInfo, Shape
from trainer_rank.execution.recompute import with_recomputation
from trainer_rank.execution.replay import Replays
from trainer_rank.execution.runner import Runner
from trainer_rank.head.cost import Workspaces
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import HeadRequest, Transform
from trainer_rank.memory import ledgers
from trainer_rank.model.checkpointing import RecomputationGuard
from trainer_rank.model.draws import HeldDraws
from trainer_rank.model.logit_trace import RecordedTransform
from trainer_rank.model.own_backward import OwnBackward
from trainer_rank.model.restore import restoring_state
from trainer_rank.planning.plan import ForwardKey
from trainer_rank.profiling.allocation_trace import (
    AllocationTrace,
    LayerTrace,
    may_call_sdpa,
    related_events,
)
from trainer_rank.profiling.extrapolation import Trace
from trainer_rank.profiling.head_probe import measure_chunk
from trainer_rank.requests import Ints
from trainer_rank.utils.patching import Patch
from trainer_rank.utils.precision import autocast_dtype, gradient_mode, no_autocast

_NARROW_WINDOW = 4  # shorter than every probe


@dataclass(frozen=True, eq=False)
class Prober:
    """Runs probes for one adapter and gradient mode.

    A probe is a real forward and backward on made-up tokens, with its allocations recorded. Its
    backward reaches no tensor of the user's, and the model and the random state are restored.
    """

    runner: Runner
    adapter: str
    grad: bool
    # Whether padded rows are longer than the model's window, and so need a mask. The probe is made
    # to need one too, by narrowing the window.
    past_window: bool
    recomputed_layers: int = 0
    # Rows that all have one token go to the same experts, whose temporaries are then the largest.
    one_token: bool = False

    @property
    def key(self) -> ForwardKey:
        return self.adapter, self.grad

    def baseline(self, shape: Shape) -> Trace:
        """A probe that is only compared with, and so skips the head's chunk and the replay."""
        self._warm_up(shape)
        return self._probe(shape, complete=False, autocast_in_backward=True)

    def traces(self, shape: Shape) -> list[Trace]:
        """Under autocast there are two, as the caller's backward may run inside it or outside."""
        self._warm_up(shape)
        traces = [self._probe(shape, complete=True, autocast_in_backward=True)]
        if self.grad and autocast_dtype(self.runner.model.device) is not None:
            traces.append(self._probe(shape, complete=False, autocast_in_backward=False))
        return traces

    def _warm_up(self, shape: Shape) -> None:
        """Runs the probe once unrecorded where kernels are compiled and tuned at their first use.
        That allocates too: Triton's autotuner takes 256 MiB."""
        if self.runner.model.compiled or self.runner.model.device.type == "cuda":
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
            gradients[name] = model.sharding.gradient_bytes(alias)
            drops.append((whole.meter.event_count(), gradients[name]))

        def forward(allocations: AllocationTrace, *more: Patch) -> tuple[torch.Tensor, Transform]:
            layout = replace(self.runner.sample_layout(shape), observer=allocations.span)
            if self.one_token:
                layout = replace(layout, tokens=np.full_like(layout.tokens, layout.tokens[0, 0]))
            # A layer that LayerDrop skipped would be missing from every prediction.
            with HeldDraws(of_one_number=True) if skips_layers else nullcontext():
                return self.runner.forward(layout, [*patches, *more])

        sharding, own = model.sharding, OwnBackward(model, drop, self.grad)
        follows_sdpa = may_call_sdpa(model, packed=self.runner.packed)
        skips_layers = self.runner.traits.draws_for_whole_sequences
        with gradient_mode(self.grad), restoring_state(model), own.aliased():
            with AllocationTrace.on(device, follows_sdpa=follows_sdpa) as whole:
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
                    if trains := loss.requires_grad:
                        own.run(loss, order)
            del loss
            in_backward = list(drops)
            chunk: Workspaces = {}
            if complete and isinstance(head, ModuleHead):
                if isinstance(transform, RecordedTransform):  # whose graph the backward has freed
                    head = replace(head, transform=transform.detached())
                with sharding.forward():
                    chunk = measure_chunk(head, sharding.enter_head(no_rows), own)
            with AllocationTrace.on(device, follows_sdpa=follows_sdpa) as replayed:
                if complete and trains:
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
