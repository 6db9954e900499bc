"""What media add to a plan's memory: the encoders before and after its children, and the front ends
inside them.

The encoders are measured on real media (`profiling/encoder_probe.py`), and the front ends are
counted. This mirrors `execution/encoding.py` and `model/media/packing.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from trainer_rank.cost.scaling import Peaks
from trainer_rank.planning.plan import (
    Child,
    EncoderPlan,
    ForwardKey,
    requests_of,
    requests_to_encode,
)
from trainer_rank.requests import Request

# A front end holds its request's rows so many times: looked up, with the features, and the
# features themselves, joined and cast.
_FRONT_END_COPIES = 4
# CUDA's `masked_scatter` expands its mask, and sums that in int64, for each value of every row. Its
# backward expands the mask too, and takes three int64 indices for each value of a feature.
_SCATTER_BYTES, _SCATTER_INDEX_BYTES = 9, 24
_SAVED_BYTES_PER_TOKEN = 24  # the ids and the masks that a front end's graph holds
_MASK_BYTES = 4  # for each pair of rows, once a layer has made the mask additive


class MediaSize(NamedTuple):
    """What the memory of some media depends on. It is the same for all with one `signature`."""

    values: int  # that the towers are given
    largest_part: int  # the most of those in one call
    placeholders: int
    feature_bytes: int
    row_bytes: int  # that the language model is given for a placeholder
    text_row_bytes: int  # and for any other token
    scattered_width: int  # of the rows that the features are scattered into, if that is on CUDA
    copied_bytes: int  # of the entries that go to the device again for each front end
    is_two_way: bool  # whether placeholders see later ones
    work: int  # the multiply-adds of the encoders' forward

    @property
    def extent(self) -> tuple[int, int, int]:
        return self.values, self.largest_part, self.placeholders


class EncoderBytes(NamedTuple):
    """The memory of encoding some media, above the level at which that begins."""

    forward: int = 0  # the peak
    retained: int = 0  # the features, and what their graph holds
    feature_gradients: int = 0
    backward: int = 0  # the peak above those two, without the parameters' gradients
    backward_alone: int = 0  # the peak of backward's own allocations


class WholeBytes(NamedTuple):
    """What FSDP2 takes for the encoders' weights, on every rank, whether or not it has media."""

    weights: int = 0
    gathering: int = 0  # beside them, before the encoders run
    gradients: int = 0  # whole, until the encoders' backward has ended
    reducing: int = 0  # beside the weights and the gradients, after that


@dataclass(frozen=True, eq=False)
class MediaMemory:
    """The memory of one call's media.

    Attributes:
        sizes: By the media's `signature`.
        predict: Gives the memory of encoding a request's media, and measures it if that is due.
        gradients: The bytes of the gradient of each parameter that the encoders train.
        plans: The ways in which a trained encoder can run.
        layers: How many the language model has.
        whole: It is counted for every plan, since another rank's may have media.
    """

    sizes: Mapping[bytes, MediaSize]
    predict: Callable[[Request, EncoderPlan], EncoderBytes]
    gradients: Mapping[ForwardKey, Mapping[str, int]]
    plans: Sequence[EncoderPlan]
    layers: int
    whole: WholeBytes
    _predicted: dict[object, EncoderBytes] = field(default_factory=dict)

    def size(self, request: Request) -> MediaSize:
        assert request.media is not None
        return self.sizes[request.media.signature]

    def encoder_plans(self, requests: Iterable[Request]) -> list[tuple[EncoderPlan, int]]:
        """The ways to run the encoders for these requests, each with the work that it repeats."""
        trained = [r for r in requests_to_encode(requests) if self.gradients[r.adapter, r.grad]]
        work = sum(self.size(request).work for request in trained)
        return [(plan, plan * work) for plan in (self.plans if trained else self.plans[:1])]

    def encoders(self, requests: Sequence[Request], plan: EncoderPlan) -> EncoderBytes:
        """The memory of encoding all their media, one after another. Backward goes in reverse."""
        each = [self._encoder(request, plan) for request in requests_to_encode(requests)]
        forward = level = backward = freed = 0
        for cost in each:
            forward, level = max(forward, level + cost.forward), level + cost.retained
        for cost in reversed(each):
            backward = max(backward, cost.backward - freed)
            freed += cost.feature_gradients
        gradients = sum(cost.feature_gradients for cost in each)
        alone = max((cost.backward_alone for cost in each), default=0)
        whole = self.whole
        forward = whole.weights + max(forward, whole.gathering)
        if whole.gradients and any(request.grad for request in requests):
            backward, alone = (
                whole.weights + max(whole.gathering, whole.gradients + max(peak, whole.reducing))
                for peak in (backward, alone)
            )
        return EncoderBytes(forward, level, gradients, backward, alone)

    def most_to_encode_one(self, children: Sequence[Child]) -> int | None:
        """The most bytes that one request's media take in this plan, or None if some did not fit
        while they were measured. Their estimate is then only a figure above the limit."""
        plan = max(child.encoder for child in children)
        each = [self._encoder(r, plan) for r in requests_to_encode(requests_of(children))]
        peaks = (max(cost.forward, cost.retained + cost.backward) for cost in each)
        return max(peaks, default=0) if all(cost.retained for cost in each) else None

    def with_front_ends(self, child: Child, peaks: Peaks) -> Peaks:
        """`peaks` are the model's for text of this child's size."""
        tree = child.tree
        having = [request for request in tree.requests if request.media is not None]
        if not having:
            return peaks
        one_bytes = max(map(self.front_end_bytes, having))
        rows_bytes = tree.rows * max(self.size(request).row_bytes for request in having)
        saved = _SAVED_BYTES_PER_TOKEN * sum(len(r.media.tokens) for r in having if r.media)
        masks = 0
        if not tree.packed and self.size(having[0]).is_two_way:
            masks = _MASK_BYTES * tree.rows**2
            saved += masks * self.layers if child.grad else 0
        # The rows exist as text, in the runs' parts, and joined. Two of those last.
        at_the_front = one_bytes + 3 * rows_bytes + saved
        in_the_layers = rows_bytes + saved + 3 * masks
        return peaks._replace(
            forward=max(peaks.forward + in_the_layers, at_the_front),
            replayed_forward=max(peaks.replayed_forward + in_the_layers, at_the_front),
            retained=peaks.retained + saved,
            backward=max(peaks.backward + in_the_layers, at_the_front),
            first_backward=peaks.first_backward + in_the_layers,
            backward_alone=max(peaks.backward_alone + rows_bytes, at_the_front),
        )

    def _encoder(self, request: Request, plan: EncoderPlan) -> EncoderBytes:
        assert request.media is not None
        if not self.gradients[request.adapter, request.grad]:
            plan = EncoderPlan.KEPT
        key = request.adapter, request.grad, request.media.signature, plan
        if key not in self._predicted:
            self._predicted[key] = self.predict(request, plan)
        cost = self._predicted[key]
        # It was measured with a request that may have had less text before its media.
        return cost._replace(
            forward=max(cost.forward, cost.retained + self.front_end_bytes(request))
        )

    def front_end_bytes(self, request: Request) -> int:
        assert request.media is not None
        size = self.size(request)
        tokens = len(request.media.tokens)
        of_text = size.text_row_bytes * (tokens - size.placeholders)
        rows_bytes = size.row_bytes * size.placeholders + of_text
        scatter = _SCATTER_BYTES * tokens
        if self.gradients[request.adapter, request.grad]:
            scatter = max(scatter, tokens + _SCATTER_INDEX_BYTES * size.placeholders)
        return _FRONT_END_COPIES * rows_bytes + scatter * size.scattered_width + size.copied_bytes
