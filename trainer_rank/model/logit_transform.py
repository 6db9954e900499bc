"""Finds what a model does to its head's output, in every forward.

Many models scale their logits, softcap them or cut off the padding of their vocabulary, and the
tiled head has to do the same. So in place of real logits, each forward hands the model's code one
known row, the *ramp*. What comes out shows the transform, even if it has changed since the last.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.protocol import Cut, Transform
from trainer_rank.utils.checking import Tolerances, holds
from trainer_rank.utils.device import has_values, upload
from trainer_rank.utils.patching import Function
from trainer_rank.utils.tape import Operation, Tape, Traced, leading_to, repeat, traced_among
from trainer_rank.utils.torch_internals import leaves_of, map_leaves, tensors_of

# The ramp repeats these powers of two, which every floating type holds exactly. The smallest comes
# first and shows the scale. The largest comes next and shows the softcap.
RAMP_VALUES = np.array(
    [sign * 2.0**power for power in (-10, 15, *range(-9, 15)) for sign in (1, -1)], np.float32
)
_SMALLEST, _LARGEST = 0, 2
_REMEMBERED_FITS = 64  # a scale that is annealed makes a new one at every step

# Operations that treat each element apart, so that one row shows what they do to any number.
_ELEMENTWISE = frozenset(
    {"add", "sub", "rsub", "mul", "div", "rdiv", "truediv", "rtruediv", "true_divide", "reciprocal"}
    | {"tanh", "to", "float", "contiguous", "clone"}
)
# Operations that return no tensor, and give no access to a tensor's memory.
_QUERIES = frozenset(
    {"get", "size", "dim", "len", "numel", "is_floating_point", "register_hook"}
    | {"item", "tolist", "bool", "int", "float", "repr", "format"}
)
_HEAD_OUTPUT = Traced(0)
_CONSTANTS = (int, float, str, type(None), type(...), slice, np.generic, torch.dtype, torch.device)


class RampResponse(NamedTuple):
    """What one forward made of the ramp."""

    logits: torch.Tensor
    trace: "LogitTrace"


def ramp(values: torch.Tensor, vocabulary: int) -> torch.Tensor:
    """`values` are `RAMP_VALUES` on the model's device. The result is [1, 1, vocabulary]."""
    repeats = vocabulary // len(values) + 1
    return values.repeat(repeats)[:vocabulary].view(1, 1, vocabulary)


class LogitTransforms:
    """Turns each forward's `RampResponse` into the transform for that child's head.

    A fit of a scale and a softcap is kept under the signature of the operations that were traced,
    and is repeated only when they change. Reading a GPU's logits for it would wait for the device,
    so those operations are done again on the host.
    """

    def __init__(self, model_name: str, vocabulary: int) -> None:
        self._model_name, self._vocabulary = model_name, vocabulary
        self._fits: dict[str, Transform] = {}
        # Once some forward has needed a recording, all are planned for the head that can apply one.
        self.needs_recording = False

    def of(self, response: RampResponse) -> Transform:
        logits, trace = response
        if (recording := trace.recording(logits)) is not None:
            self.needs_recording = True
            return recording
        signature = trace.signature(logits)
        if signature in self._fits:
            return self._fits[signature]
        if logits.requires_grad:
            raise TrainerRankRuntimeSupportError(
                f"{self._model_name} applies trained parameters to its head's output by more than "
                "elementwise arithmetic, and they would get no gradient. Take that step out of the "
                "model, and do it in your loss with map_logits() or logits=True."
            )
        cut = None
        if signature is not None:
            if logits.shape[:-1] == (1, 1) and logits.shape[-1] < self._vocabulary:
                cut = Cut(logits.shape[-1], self._vocabulary)
            if cut is not None or logits.device.type != "cpu":
                logits = self._repeated_on_host(response, cut)
        shape = 1, 1, self._vocabulary if cut is None else cut.kept
        transform = _fit(logits) if logits.shape == shape else None
        if transform is None:
            raise TrainerRankRuntimeSupportError(
                f"{self._model_name} does more to its head's output than scale and softcap it, "
                "and cut off its end."
            )
        transform = replace(transform, cut=cut)
        if signature is not None:
            if len(self._fits) == _REMEMBERED_FITS:
                self._fits.clear()
            self._fits[signature] = transform
        return transform

    def _repeated_on_host(self, response: RampResponse, cut: Cut | None) -> torch.Tensor:
        """The ramp repeats, so NaN marks its end here. That shows which part a cut has kept."""
        on_host = ramp(torch.from_numpy(RAMP_VALUES), self._vocabulary)
        if cut is not None:
            on_host[..., cut.kept :] = torch.nan
        try:
            return response.trace.repeat_on_host(on_host, response.logits)
        except NotImplementedError:  # an operator that only a GPU has
            return response.logits


@np.errstate(all="ignore")
def _fit(logits: torch.Tensor) -> Transform | None:
    """The scale and softcap that turn the ramp into `logits`, if there are any.

    It computes in NumPy, so that a forward allocates the same tensors with a fit as without one.
    """
    found = np.array(logits[0, 0].tolist())
    if len(found) <= _LARGEST:
        return None
    if not has_values(logits.device):
        return Transform(1.0)
    given = np.resize(RAMP_VALUES, len(found)).astype(np.float64)
    tolerance = Tolerances.LOGIT_TRANSFORM.of(logits.dtype)
    slope, softcap = float(found[_SMALLEST] / given[_SMALLEST]), float(abs(found[_LARGEST]))
    if np.allclose(given * slope, found, rtol=tolerance, atol=0):
        return Transform(slope)
    # A very tight softcap bends the ramp even at its smallest value, which this undoes.
    unbent = float(softcap * np.arctanh(found[_SMALLEST] / softcap) / given[_SMALLEST])
    for scale in (slope, unbent):
        if np.allclose(softcap * np.tanh(given * scale / softcap), found, rtol=tolerance, atol=0):
            return Transform(scale, softcap)
    return None


class Pooling(LogitTransforms):
    """For a classifier, checks that a position's `scores` are what the model returns for a sequence
    that ends there.

    So the model may pick the last position, and must leave the values as they are. Only the first
    forward's values are read, which is the self-check's, because that waits for the device.
    """

    _checked = False

    def of(self, response: RampResponse) -> Transform:
        logits = response.logits
        if logits.requires_grad or not (self._checked or self._are_marks(logits)):
            raise TrainerRankRuntimeSupportError(
                f"{self._model_name} does more to its head's output than take the last position's "
                "scores. Take that step out of the model, and do it in your loss."
            )
        self._checked = True
        return Transform()

    def _are_marks(self, logits: torch.Tensor) -> bool:
        found = np.array(logits[0].tolist(), ndmin=2)
        expected = torch.from_numpy(_marks(len(found), self._vocabulary)).to(logits.dtype)
        return holds(np.array_equal(found, expected.tolist()), logits.device)


def marked_scores(shape: tuple[int, ...], labels: int, device: torch.device) -> torch.Tensor:
    """Stands in for the head's output, as the ramp does for a vocabulary's."""
    sequences, length = shape
    return upload(_marks(length, labels), device).expand(sequences, length, labels)


def _marks(length: int, labels: int) -> np.ndarray:
    """Each differs from the others, and is changed by any usual activation. The last position's
    do not depend on the length."""
    counts = np.arange(length * labels, dtype=np.float32)[::-1]
    return (-3 - counts).reshape(length, labels)


@dataclass(frozen=True, eq=False)
class RecordedTransform(Transform):
    """Repeats the model's own operations, with the tensors that they used in one forward.

    Those tensors are still part of the graph, so a trained logit scale gets its gradient. Only a
    head that goes through `apply` can use this. The fused head needs a plain scale and softcap.
    """

    steps: Sequence[Operation] = ()
    result: Traced = _HEAD_OUTPUT

    def apply(self, products: torch.Tensor) -> torch.Tensor:
        results = {_HEAD_OUTPUT: products[None].clone()}  # the model may work in place
        repeat(self.steps, results)
        return results[self.result][0].float()

    def detached(self) -> Self:
        """The same arithmetic on new leaves, which any number of backward passes may reach."""

        def detach(argument: object) -> object:
            if isinstance(argument, torch.Tensor):
                return argument.detach().requires_grad_(argument.requires_grad)
            return argument

        steps = [step._replace(arguments=map_leaves(detach, step.arguments)) for step in self.steps]
        return replace(self, steps=steps)


class LogitTrace(Tape):
    """Watches the operations on `head_output`, and on all that is made from it, inside its block.

    Two things can be asked afterwards. If the operations took only Python constants, `signature`
    names them, an equal signature means an equal transform, and `repeat_on_host` shows which one.
    If they took other tensors, whose values the host cannot know, `recording` may be able to repeat
    them on the device.
    """

    def __init__(self, head_output: torch.Tensor) -> None:
        super().__init__()
        self._shape, self._grad = head_output.shape, torch.is_grad_enabled()
        self._only_constants = True
        self._steps: list[Operation] = []
        self._repeatable = set(self.follow([head_output]))

    def signature(self, logits: torch.Tensor) -> str | None:
        if not self._only_constants or self.name(logits) is logits:
            return None
        calls = [(step.function, step.arguments) for step in self.operations]
        return repr((calls, self.name(logits)))

    def repeat_on_host(self, head_output: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        """What `logits`, which have a signature, would be for this `head_output` on the CPU."""

        def on_host(argument: object) -> object:
            return head_output.device if isinstance(argument, torch.device) else argument

        steps = [s._replace(arguments=map_leaves(on_host, s.arguments)) for s in self.operations]
        results = {_HEAD_OUTPUT: head_output}
        repeat(steps, results)
        return results[self.name(logits)]

    def recording(self, logits: torch.Tensor) -> RecordedTransform | None:
        """None unless `logits` came from elementwise operations that took another tensor."""
        result = self.name(logits)
        if result is logits:
            return None
        steps, needed = leading_to(result, self._steps)
        operands = leaves_of([step.arguments for step in steps])
        if needed <= self._repeatable and any(map(torch.is_tensor, operands)):
            return RecordedTransform(steps=steps, result=result)
        return None

    def record(self, function: Function, arguments: Any, returned: object) -> None:
        name = getattr(function, "__name__", "")
        tensors = tensors_of(returned)
        if not tensors and name.strip("_") in _QUERIES:
            return
        in_place = not tensors or any(self.name(tensor) is not tensor for tensor in tensors)
        results, operands = self.follow(tensors), leaves_of(arguments)
        if tensors and all(isinstance(operand, (Traced, *_CONSTANTS)) for operand in operands):
            self.operations.append(Operation(function, arguments, results, grad=True))
        else:
            self._only_constants = False
        if (
            name.strip("_") in _ELEMENTWISE
            and traced_among(arguments) <= self._repeatable
            and [tensor.shape for tensor in tensors] == [self._shape]
            and torch.is_grad_enabled() == self._grad  # or it is inside a custom autograd function
        ):
            copied = map_leaves(_copied, arguments)
            self._steps.append(Operation(function, copied, results, grad=True))
            self._repeatable.update(results)
        elif in_place:  # it may have written through a view, which no step would repeat
            self._repeatable.clear()


def _copied(argument: object) -> object:
    """Backward repeats the steps, by when the caller may have changed a buffer."""
    return argument.clone() if isinstance(argument, torch.Tensor) else argument
