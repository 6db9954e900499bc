"""Measures the encoders on real media, and predicts them for media of a similar size.

A measurement serves media from half its size to a little more than it, so a run takes a few. Within
that range the activations are scaled with the size, and the temporaries are not scaled down. Where
those are a large part of the limit, the range is narrower, or media that fit would be refused. No
profile keeps these figures: every process finds the same.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from trainer_rank.cost.media_memory import EncoderBytes, MediaSize
from trainer_rank.execution.accumulation import edges_to_parameters
from trainer_rank.execution.encoding import Encodings
from trainer_rank.execution.replay import Replays
from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.no_trace import OwnBackward, restoring_state
from trainer_rank.planning.plan import EncoderPlan
from trainer_rank.profiling.allocation_trace import related_events
from trainer_rank.requests import Request
from trainer_rank.utils.cleanup import interruptible, release_frames
from trainer_rank.utils.device import is_out_of_memory
from trainer_rank.utils.patching import first_pre_hook
from trainer_rank.utils.precision import autocast_dtype, gradient_mode
from trainer_rank.utils.torch_internals import version_counter

_SMALLEST, _LARGEST = 0.5, 1.1  # times a measurement's size
_LARGE_TEMPORARIES, _SMALLEST_WITH_THOSE = 0.25, 0.9  # times the limit, and times the largest part
_RETRY_FACTOR = 1.25  # of the limit under which a measurement ran out of memory


class _Measurement(NamedTuple):
    size: MediaSize
    cost: EncoderBytes
    cast_bytes: int  # the part of `retained` that is autocast's copies of weights

    def serves(self, size: MediaSize, limit_bytes: int) -> bool:
        temporaries = max(self.cost.forward - self.cost.retained, self.cost.backward)
        is_close = size.largest_part >= _SMALLEST_WITH_THOSE * self.size.largest_part
        is_in_range = _SMALLEST <= max(_ratios(size, self.size)) <= _LARGEST
        return is_in_range and (is_close or temporaries <= _LARGE_TEMPORARIES * limit_bytes)


@dataclass(eq=False)
class EncoderProbes:
    """The measurements for one mode, adapter, gradient mode, kind of media and `EncoderPlan`."""

    gradients: dict[str, int] = field(default_factory=dict)  # of the parameters that they trained
    _measured: list[_Measurement] = field(default_factory=list)
    _too_large: list[tuple[MediaSize, int]] = field(default_factory=list)  # with the limit

    def predict(
        self, size: MediaSize, limit_bytes: int, *, is_leanest: bool
    ) -> EncoderBytes | None:
        """None if such media have to be measured first. If there is a leaner plan, this one is not
        tried again for media of nearly a size that did not fit."""
        if near := [known for known in self._measured if known.serves(size, limit_bytes)]:
            return _scaled(max(near, key=lambda known: max(_ratios(size, known.size))), size)
        for failed, too_few_bytes in self._too_large:
            is_as_large = min(_ratios(size, failed)) >= (1 if is_leanest else _SMALLEST)
            if is_as_large and limit_bytes <= _RETRY_FACTOR * too_few_bytes:
                return EncoderBytes(forward=round(_RETRY_FACTOR**2 * too_few_bytes))
        return None

    @interruptible
    def measure(self, probe: "EncoderProbe", size: MediaSize) -> None:
        try:
            cost, cast_bytes = probe.run(self.gradients)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            release_frames(error)
            self._too_large.append((size, probe.limit_bytes))
        else:
            self._measured.append(_Measurement(size, cost, cast_bytes))


def _ratios(size: MediaSize, other: MediaSize) -> list[float]:
    return [a / b for a, b in zip(size.extent, other.extent, strict=True)]


def _scaled(known: _Measurement, size: MediaSize) -> EncoderBytes:
    """Attention's temporaries may grow with the square of the size."""
    cost, old = known.cost, known.size
    growth = max(1, *_ratios(size, old)) ** 2
    activations = max(0, cost.retained - old.feature_bytes - known.cast_bytes)
    share = growth * min(1, max(size.values / old.values, size.placeholders / old.placeholders))
    retained = size.feature_bytes + round(growth * known.cast_bytes + share * activations)
    return EncoderBytes(
        forward=retained + round(growth * (cost.forward - cost.retained)),
        retained=retained,
        feature_gradients=size.feature_bytes if cost.feature_gradients else 0,
        backward=round(growth * cost.backward),
        backward_alone=round(growth * cost.backward_alone),
    )


@dataclass(frozen=True)
class EncoderProbe:
    """Encodes one request's media as a micro-batch would, and runs a backward through that."""

    model: CausalLM
    request: Request
    plan: EncoderPlan
    divisible: Set[nn.Module]
    limit_bytes: int

    def run(self, gradients: dict[str, int]) -> tuple[EncoderBytes, int]:
        """Returns the bytes, and those of the weights' casts. It adds to `gradients`."""
        model, device = self.model, self.model.device
        own = OwnBackward(model, grad=self.request.grad)
        reached: set[str] = set()
        with (
            restoring_state(model),
            own.aliased(),
            ledgers.held_to(device, self.limit_bytes),
            model.whole_encoders(),
            ledgers.meter(device, record=True) as meter,
        ):
            features, encodings = self._encode(meter)
            forward, events = meter.read(), related_events(meter)
            cost = EncoderBytes(forward.own_peak_bytes, forward.own_bytes)
            if features:
                cost = self._with_backward(cost, features, own, reached)
            del encodings
        gradients |= {
            name: model.sharding.gradient_bytes(model.parameters[name]) for name in reached
        }
        return cost, self._cast_bytes(events.tolist())

    def _encode(self, meter: ledgers.Meter) -> tuple[list[torch.Tensor], Encodings]:
        model, front_end = self.model, self.model.front_end
        buffers = {
            name: buffer for part in front_end.encoders for name, buffer in part.named_buffers()
        }
        before = {name: version_counter(buffer) for name, buffer in buffers.items()}
        guard = partial(_stop_at_the_limit, meter, self.limit_bytes, [0])
        hooks = [first_pre_hook(layer, guard) for layer in front_end.layers]
        replays = None if self.plan is EncoderPlan.KEPT else Replays(model)
        encodings = Encodings(model, [self.request], self.plan, self.divisible, replays, hooks)
        for name, buffer in buffers.items():
            if version_counter(buffer) != before[name]:
                raise front_end.refusal(
                    f"its encoder writes to the buffer {name}, whose value would depend on how "
                    "often it runs. Put the encoder in eval mode"
                )
        return encodings.trained_features(), encodings

    def _with_backward(
        self,
        cost: EncoderBytes,
        features: Sequence[torch.Tensor],
        own: OwnBackward,
        reached: set[str],
    ) -> EncoderBytes:
        """Each part of a parameter's gradient is dropped at once, as a real one is added. It adds
        the parameters' names to `reached`."""
        # What the modules hold at present: aliases, or the weights that FSDP2 has gathered.
        names = {id(p): name for name, p in self.model.module.named_parameters()}
        with gradient_mode(True):
            loss = torch.stack([part.sum(dtype=torch.float32) for part in features]).sum()
        assert loss.grad_fn is not None
        for node, edges in edges_to_parameters([loss.grad_fn]):
            leaves = {place: id(getattr(target, "variable")) for place, target in edges}  # noqa: B009
            reached.update(names[leaf] for leaf in leaves.values() if leaf in names)
            node.register_hook(partial(_without, leaves.keys()))
        with ledgers.meter(self.model.device) as meter:
            own.run(loss)
            reading = meter.read()
        return cost._replace(
            feature_gradients=sum(part.nbytes for part in features),
            backward=reading.peak_bytes,
            backward_alone=reading.own_peak_bytes,
        )

    def _cast_bytes(self, events: Sequence[int]) -> int:
        """What is left of the allocations that have the size of a weight under autocast."""
        dtype = autocast_dtype(self.model.device)
        if dtype is None:
            return 0
        weights = (p for part in self.model.front_end.encoders for p in part.parameters())
        casts = {weight.numel() * dtype.itemsize for weight in weights if weight.dtype != dtype}
        counts = Counter(events)
        return sum(size * (counts[size] - counts[-size]) for size in casts)


def _without(places: Set[int], results: Sequence[torch.Tensor | None], _: object) -> object:
    return tuple(None if place in places else part for place, part in enumerate(results))


def _stop_at_the_limit(meter: ledgers.Meter, limit_bytes: int, last: list[int], *_: object) -> None:
    """A hook for each layer. CUDA's allocations cannot be refused, so this stops before a layer
    that would pass the limit if it took as much as the layer before it."""
    reading = meter.read()
    taken_bytes = reading.child_peak_bytes - last[0]
    meter.reset_child()
    last[0] = reading.current_bytes
    if reading.own_bytes + min(taken_bytes, reading.own_peak_bytes // 2) > limit_bytes:
        raise torch.OutOfMemoryError("The encoder does not fit.")
