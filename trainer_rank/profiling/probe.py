"""Runs the probes: tiny forwards and backwards whose allocations are recorded.

`best_scaling` chooses the largest that fit in the free memory, and a `Prober` runs each. A plain
packed model takes three forwards: 5 tokens, 67 tokens, and those 67 again as a replayed child runs
them. Autocast, experts, a compiler or a GPU each add some.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from trainer_rank.cost.scaling import ProbeInfo, Scaling, Shape, peak_candidates_among
from trainer_rank.execution.replay import Replays
from trainer_rank.execution.runner import Runner
from trainer_rank.head.cost import Workspaces, variant
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import HeadRequest, Transform
from trainer_rank.memory import ledgers
from trainer_rank.model.checkpointing import RecomputationGuard
from trainer_rank.model.draws import NoLayerDrop
from trainer_rank.model.logit_transform import RecordedTransform
from trainer_rank.model.no_trace import ModelState, OwnBackward, restoring_state
from trainer_rank.planning.plan import ForwardKey
from trainer_rank.profiling.allocation_trace import (
    AllocationTrace,
    LayerTrace,
    may_call_sdpa,
    related_events,
)
from trainer_rank.profiling.extrapolation import Trace, extrapolate, has_unexplained_sizes
from trainer_rank.requests import Ints
from trainer_rank.utils.patching import Patch
from trainer_rank.utils.precision import autocast_dtype, gradient_mode, no_autocast

# Lengths are primes, so that an allocation's size tells how it grows. Every probe is compared with
# the first, and the second is the least that a prediction can be made from.
FIRST_PROBE, SECOND_PROBE = Shape(1, 5), Shape(1, 11)
# Larger probes predict better. They are listed best first, and wait for a call that has the memory.
# Padded rows need several sequences, and a length that nearly fills two of a scan's blocks of 64.
# So does a packed hybrid, whose recurrent layers pad each branch.
_PACKED_PROBES = (Shape(1, 67),)
_PADDED_PROBES = (Shape(3, 127), Shape(3, 61), Shape(1, 127), Shape(3, 11))
# A varlen scan keeps a float32 state for each segment, and makes a 16-bit one for each block. With
# two blocks in a segment, their sizes could not be told apart.
_VARLEN_PROBES = (Shape(3, 131), Shape(3, 61), Shape(3, 11))
# What the best probes are compared with if they have unexplained sizes. It must differ from them
# even after rounding up to a kernel's block.
_THIRD_PROBES = {
    Shape(1, 67): Shape(1, 131),
    Shape(3, 127): Shape(2, 61),
    Shape(3, 131): Shape(2, 61),
}
# A larger probe runs if this many times its predicted peak is free.
_MARGIN = 1.25
_MARGIN_FROM_FIRST_PROBE = 2

_NARROW_WINDOW = 4  # shorter than every probe
_TILE_ROWS = 7  # a prime too
_ITEMSIZES = np.array([1, 2, 4, 8])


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

    @cached_property
    def _state(self) -> ModelState:
        return ModelState(self.runner.model)

    def baseline(self, shape: Shape) -> Trace:
        """A probe that is only compared with, and so skips the head's tile and the replay."""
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
        patches = model.snapshot(
            self.adapter, packed=self.runner.packed, recomputed_layers=self.recomputed_layers
        )
        patches += guard.exemption
        if self.past_window:
            patches += model.narrowed_window(_NARROW_WINDOW)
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
            with NoLayerDrop() if skips_layers else nullcontext():
                return self.runner.forward(layout, [*patches, *more])

        sharding, own = model.sharding, OwnBackward(model, drop, self.grad)
        follows_sdpa = may_call_sdpa(model, packed=self.runner.packed)
        skips_layers = self.runner.traits.draws_for_whole_sequences
        with gradient_mode(self.grad), restoring_state(model, self._state), own.aliased():
            with AllocationTrace.on(device, follows_sdpa=follows_sdpa) as whole:
                with LayerTrace(model.layers.now(), device) as layers, sharding.forward() as order:
                    # The head gets one row. That shows when its weight's gradient comes and goes,
                    # which depends on whether the weight is tied.
                    first = np.zeros(1, np.int64)
                    row, transform = forward(whole, *layers.hooks)
                    row = row.index_select(0, torch.from_numpy(first).to(device))
                    no_rows = row.new_empty(0, row.shape[1])
                    head = self.runner.head(patches, transform)
                    loss = head.project(row, HeadRequest(first, first)).target_logprobs.sum()
                    del row
                split, trains = whole.meter.event_count(), loss.requires_grad
                with (
                    nullcontext() if autocast_in_backward else no_autocast(device),
                    ledgers.meter(device, record=True) as backward,
                    guard.watching(),
                ):
                    if trains:
                        own.run(loss, order)
            del loss
            in_backward = list(drops)
            tile: Workspaces = {}
            if complete and isinstance(head, ModuleHead):
                if isinstance(transform, RecordedTransform):  # whose graph the backward has freed
                    head = replace(head, transform=transform.detached())
                with sharding.forward():
                    tile = measure_tile(head, sharding.enter_head(no_rows), own.run)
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
            info=ProbeInfo(gradients, no_rows.shape[1], hidden_dtype, tile),
            retained_from_layers=layers.surviving_sizes(),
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


def best_scaling(
    prober: Prober, best: Scaling | None, limit_bytes: int, too_large: dict[Shape, int]
) -> Scaling:
    """Returns `best`, unless there is none yet or a better probe now fits.

    A probe that runs out of memory is noted in `too_large`, with the bytes that were too few
    for it: the limit, less what other threads took meanwhile.
    """
    runner, model = prober.runner, prober.runner.model
    longest = min(filter(None, (model.max_positions, model.rope_length_limit)), default=math.inf)
    block_rows, varlen, first = runner.traits.block_rows, runner.traits.varlen_scans, None
    shapes: tuple[Shape, ...] = _PACKED_PROBES if block_rows is None else _PADDED_PROBES
    if varlen:
        shapes = _VARLEN_PROBES
    larger = [shape for shape in shapes if shape.length <= longest]

    def measure(first: Trace, shape: Shape) -> Scaling:
        traces = prober.traces(shape)
        if not has_unexplained_sizes(first, traces[0], block_rows):
            return extrapolate(first, traces, block_rows, varlen=varlen)
        with suppress(torch.OutOfMemoryError):  # they may be experts' shares of the rows
            traces += replace(prober, one_token=True).traces(shape)
        scaling = extrapolate(first, traces, block_rows, varlen=varlen)
        third = _THIRD_PROBES.get(shape)
        if third is None or third.length > longest:
            return scaling
        if _MARGIN * _probe_bytes(scaling, third) <= limit_bytes:
            with suppress(torch.OutOfMemoryError):
                return extrapolate(first, traces, block_rows, prober.baseline(third), varlen=varlen)
        return scaling

    if best is None:
        first, second = prober.baseline(FIRST_PROBE), SECOND_PROBE
        # Nothing in a packed child grows faster than its rows, so the first probe bounds the best.
        row_bytes = first.events.sizes.cumsum().max() / FIRST_PROBE.rows
        affordable_rows = limit_bytes / (_MARGIN_FROM_FIRST_PROBE * row_bytes)
        if block_rows is None and larger and larger[0].rows <= affordable_rows:
            second = larger[0]
        best = measure(first, second)
    for shape in larger:
        if shape == best.probed:
            break
        if _MARGIN * max(_probe_bytes(best, shape), too_large.get(shape, 0)) <= limit_bytes:
            with ledgers.meter(model.device) as meter:
                try:
                    first = first or prober.baseline(FIRST_PROBE)
                    return measure(first, shape)
                except torch.OutOfMemoryError:
                    too_large[shape] = limit_bytes - meter.read().other_threads_child_peak_bytes
    return best


def _probe_bytes(scaling: Scaling, shape: Shape) -> int:
    peaks = scaling.at(shape)
    return max(peaks.forward, peaks.backward)  # not `first_backward`: a probe keeps no gradients


def measure_tile(
    head: ModuleHead,
    like: torch.Tensor,
    run_backward: Callable[[torch.Tensor], object] = torch.Tensor.backward,
) -> Workspaces:
    """The peak candidates of one tile, forward and backward, for each mix of outputs. They are
    measured for a head that is more than a linear layer, such as one with an adapter.

    A candidate is a pair: fixed bytes, and bytes for each row. `like` has the width, type and
    device of the head's input.
    """
    head = replace(head, tile_rows=_TILE_ROWS)
    rows, found = np.arange(_TILE_ROWS), {}
    widths = head.transform.cut or [head.vocabulary]
    for entropy, top_k in itertools.product((False, True), repeat=2):
        hidden = like.new_zeros(_TILE_ROWS, like.shape[1], requires_grad=torch.is_grad_enabled())
        request = HeadRequest(rows, np.zeros_like(rows), 1 if top_k else 0, entropy)
        with ledgers.meter(like.device, record=True) as forward:
            result = head.project(hidden, request)
        outputs = [result.target_logprobs]
        if entropy:
            outputs.append(result.entropy)
        if top_k:
            outputs.append(result.top_logprobs)
        with ledgers.meter(like.device, record=True) as backward:
            if hidden.requires_grad:
                run_backward(torch.stack([output.sum() for output in outputs]).sum())
        found[variant(False, entropy, top_k)] = _tile_candidates(forward, widths)
        found[variant(True, entropy, top_k)] = _tile_candidates(backward, widths)
    return found


def _tile_candidates(meter: ledgers.Meter, widths: Sequence[int]) -> list[list[int]]:
    """An allocation with one element for each logit grows with the rows, and the rest are fixed."""
    sizes = related_events(meter)
    grows = np.isin(np.abs(sizes), _TILE_ROWS * np.outer(widths, _ITEMSIZES))
    fixed, per_row = np.where(grows, 0, sizes), np.where(grows, sizes / _TILE_ROWS, 0)
    moments = np.stack([fixed, per_row], 1).cumsum(0)
    candidates: list[list[int]] = peak_candidates_among(moments).astype(int).tolist()
    return candidates
