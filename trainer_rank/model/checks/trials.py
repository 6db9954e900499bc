"""Runs the self-check's forwards, and tells whether two of them agree up to rounding.

Rounding grows from layer to layer: in 16 bits, two right forwards of a deep model may end 7% apart,
which would hide a real fault. So in a trial every layer is given the input of the first, which is
the same in both forwards to the last bit, and the forwards are compared after every layer. What is
left is one layer's rounding, at any depth.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn
from torch.autograd.graph import saved_tensors_hooks

from trainer_rank.attention.layout import Layout, pack, pad
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.draws import HeldDraws
from trainer_rank.model.logit_transform import RampResponse
from trainer_rank.model.routers import RouterRecorder
from trainer_rank.requests import Ints
from trainer_rank.utils.checking import Tolerances, attempt, relative_difference
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.device import upload
from trainer_rank.utils.patching import Args, Function, Interceptor, Kwargs, Patch, last_hook
from trainer_rank.utils.precision import gradient_mode, matmul_dtype, no_autocast
from trainer_rank.utils.torch_internals import leaves_of

T = TypeVar("T")

_CHOOSING = frozenset({"topk", "max", "argmax", "sort", "argsort"})
# Multiples of this fraction never repeat, and spread evenly.
_GOLDEN_FRACTION = 0.618
_DIRECTIONS = 32  # a row is kept as its components along this many random directions
_ROWS_JUDGED_TOGETHER = 16  # so that a few wrong rows show in a long sequence
# A layer's error is held against what it adds to its input, plus this much of the sum, for the
# rounding of the sum itself.
_SHARE_OF_THE_SUM = 1 / 8


def sample_tokens(model: CausalLM, count: int) -> Ints:
    """Token ids spread over the middle of the vocabulary, clear of the special ones at its ends."""
    fractions = 0.1 + 0.8 * (np.arange(1, count + 1) * _GOLDEN_FRACTION % 1)
    return (fractions * model.input_vocabulary).astype(np.int64)


def side_by_side(sequences: list[Ints], *, packed: bool) -> Layout:
    """The layout of sequences that share nothing."""
    return pack(sequences, [0] * len(sequences)) if packed else pad(sequences)


def without_saving() -> AbstractContextManager[object]:
    """A block whose forwards keep no activations, though the model sees gradients switched on."""

    def refuse(_: None) -> torch.Tensor:
        raise TrainerRankRuntimeSupportError("A forward that runs a backward is not supported.")

    return saved_tensors_hooks(lambda _: None, refuse)


def layer_tolerance(model: CausalLM, hidden: torch.Tensor) -> float:
    """How far rounding may move one layer's output, in a forward that gave `hidden`."""
    dtypes = {matmul_dtype(hidden), *(p.dtype for p in model.parameters.values())}
    # Triton's kernels multiply float32 in TF32, whatever PyTorch's own setting is.
    tf32 = bool(model.fused_kernels) or torch.backends.cuda.matmul.fp32_precision == "tf32"
    return Tolerances.LAYER.of(*dtypes, tf32=tf32 and model.device.type == "cuda")


class _Sketch(NamedTuple):
    """Some rows of one layer's output, on the host, each as a few random projections."""

    components: NDArray[np.float32]  # [rows, _DIRECTIONS], with about the rows' own norms
    sizes: NDArray[np.float32]  # [rows]: what each row's error is relative to


@dataclass(frozen=True, eq=False)
class TrialResult:
    """What one trial made of a run of a sequence's positions, from `start` on."""

    start: int
    choices: "Choices"
    sketches: list[_Sketch] = field(default_factory=list)  # the last is of the head's input

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(sketch.components).all() for sketch in self.sketches)

    def difference_from(self, reference: "TrialResult") -> float:
        """The largest relative error, in any layer, at the positions that both have. It is
        infinite if they ran other layers, or if only one has a NaN."""
        if len(self.sketches) != len(reference.sketches):
            return np.inf
        first = self.start - reference.start
        count = min(len(self.sketches[-1].sizes), len(reference.sketches[-1].sizes) - first)
        worst = 0.0
        for found, expected in zip(self.sketches, reference.sketches, strict=True):
            rows = slice(first, first + count)
            errors = _relative_errors(found.components[:count], expected, rows)
            for some in np.array_split(errors, -(-count // _ROWS_JUDGED_TOGETHER)):
                worst = max(worst, float(np.sqrt(np.square(some).mean())))
        return worst


@np.errstate(all="ignore")
def _relative_errors(found: NDArray[np.float32], expected: _Sketch, rows: slice) -> NDArray[Any]:
    wanted = expected.components[rows]
    distances = np.linalg.norm(found - wanted, axis=1)
    errors = np.where(distances == 0, 0, distances / expected.sizes[rows])
    both_overflow = ~np.isfinite(found).all(1) & ~np.isfinite(wanted).all(1)
    return np.where(both_overflow, 0, np.where(np.isnan(errors), np.inf, errors))


class Trials:
    """Runs forwards of the active adapter, in the train mode and gradient mode that are in use."""

    # The latest trial sets these.
    tolerance: float
    response: RampResponse
    head_input: torch.Tensor  # its first row

    def __init__(self, model: CausalLM, grad: bool) -> None:
        self.model, self.grad = model, grad
        self._stacks = list(_stacks_of_layers(model.module))

    def agree(self, found: TrialResult, reference: TrialResult) -> bool:
        return found.difference_from(reference) <= self.tolerance

    @interruptible
    def run(
        self,
        layout: Layout,
        rows: Ints,
        *,
        like: TrialResult | None = None,
        start: int = 0,
        patches: Sequence[Patch] = (),
        draws: HeldDraws | None = None,
        observer: Interceptor | None = None,
        recorder: RouterRecorder | None = None,
    ) -> TrialResult:
        """One forward of `layout`, in which `rows` hold a sequence's positions from `start` on.

        Args:
            like: An earlier trial of that sequence alone. Its routers' near ties are repeated.
            patches: To apply besides those that make the forward repeatable.
            draws: Holds the random numbers, in place of the usual constants.
            observer: Sees the calls of the forward before anything else does.
        """
        model, count = self.model, layout.tokens.size
        result = TrialResult(start, Choices(count))
        all_patches = [*model.repeatable(packed=layout.positions is not None), *patches]
        for layers in self._stacks:
            watcher = _LayerWatcher(layout, rows, result.sketches)
            all_patches += [last_hook(layer, watcher) for layer in dict.fromkeys(layers)]
        choices = [result.choices]
        if like is not None:
            choices.insert(0, like.choices.repeated(count, rows, self.tolerance, start))
        with gradient_mode(self.grad), without_saving(), model.sharding.forward():
            with _CombinedInterceptor(choices, draws or HeldDraws()), observer or nullcontext():
                hidden, self.response = model.forward(layout, all_patches, recorder)
            self.head_input = hidden[:1].detach().clone()
            self.tolerance = layer_tolerance(model, hidden)
            result.sketches.append(_sketch(hidden[None], None, (0, 1), rows))
        return result

    def attempt(self, trial: Callable[[], T]) -> T | Exception:
        """What `trial` gives, or its error. That of another rank says nothing about the model."""
        return attempt(trial, unless=lambda: self.model.sharding.interrupted)


def in_lockstep(model: CausalLM, checks: Sequence[Callable[[], T]]) -> list[T]:
    """The results of checks that only this rank has. FSDP2's ranks must all call it.

    A forward that fails would end the other ranks' too. So each check first runs alone, on weights
    that are not the real ones. Those that find nothing there run again on the real ones, while the
    ranks that have none left join with a few tokens of text.
    """
    if not model.under_fsdp2:
        return [check() for check in checks]
    with model.sharding.probing({}):
        found = [check() for check in checks]
    layout = pad([sample_tokens(model, 2)])
    with model.sharding.in_turns(lambda: Trials(model, grad=False).run(layout, layout.rows[0])):
        return [finding or check() for finding, check in zip(found, checks, strict=True)]


class _LayerWatcher:
    """A hook that sketches a layer's output, and then replaces it by the first layer's input."""

    def __init__(self, layout: Layout, rows: Ints, sketches: list[_Sketch]) -> None:
        self._shape, self._rows, self._sketches = layout.tokens.shape, rows, sketches
        self._first_input: torch.Tensor | None = None

    def __call__(self, _layer: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        if self._first_input is None and args and self._token_axes(args[0]):
            self._first_input = args[0].detach()
        in_tuple = type(output) is tuple and bool(output)
        hidden = output[0] if in_tuple else output
        given = self._first_input
        if given is None or not torch.is_tensor(hidden) or hidden.shape != given.shape:
            return None
        axes = self._token_axes(hidden)
        assert axes is not None
        self._sketches.append(_sketch(hidden, given, axes, self._rows))
        restart = given.to(hidden.dtype, copy=True)
        if hidden.requires_grad:  # not as a leaf, which could not be written to
            restart = restart.requires_grad_().clone()
        return (restart, *output[1:]) if in_tuple else restart

    def _token_axes(self, value: object) -> tuple[int, int] | None:
        """Where a layer's input has its sequences and their positions. Some have streams first."""
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            for axis in range(value.ndim - 2):
                if value.shape[axis : axis + 2] == self._shape:
                    return axis, axis + 1
        return None


@torch.no_grad()
def _sketch(
    output: torch.Tensor, given: torch.Tensor | None, axes: tuple[int, int], rows: Ints
) -> _Sketch:
    index = upload(rows, output.device)

    def rows_of(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.detach().movedim(axes, (0, 1)).flatten(0, 1)[index].flatten(1).float()

    values = rows_of(output)
    sizes = values.norm(dim=1)
    if given is not None:
        added = (values - rows_of(given)).norm(dim=1)
        sizes = torch.minimum(sizes, added + _SHARE_OF_THE_SUM * sizes)
    with no_autocast(output.device):
        components = values @ upload(_directions(values.shape[1]), output.device)
    return _Sketch(components.cpu().numpy().copy(), sizes.cpu().numpy().copy())


@functools.cache
def _directions(width: int) -> NDArray[np.float32]:
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (width, _DIRECTIONS))
    return np.asarray(signs / np.sqrt(_DIRECTIONS), np.float32)


def _stacks_of_layers(module: nn.Module) -> Iterator[nn.ModuleList]:
    if isinstance(module, nn.ModuleList):
        yield module
    else:
        for part in module.children():
            yield from _stacks_of_layers(part)


class Choices(Interceptor):
    """Records the scores by which a forward of `rows` rows makes a choice for each row.

    Two forwards of the same tokens round differently if their shapes or kernels differ. In 16 bits
    that often swaps two experts whose scores nearly tie, and the token's result then changes as
    much as a real fault would change it. So a later forward chooses by the recorded scores, but
    only where its own agree with them up to rounding. Scores that really differ are left to show.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows
        self._scores: defaultdict[Hashable, list[torch.Tensor]] = defaultdict(list)

    def repeated(self, rows: int, same_rows: Ints, tolerance: float, start: int = 0) -> "Choices":
        """A block for a forward of `rows` rows, whose `same_rows` are the recorded one's from
        `start` on."""
        repeating = _RepeatedChoices(rows, same_rows, tolerance)
        for kind, recorded in self._scores.items():
            repeating._scores[kind] = [scores[start:] for scores in recorded]
        return repeating

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        return func(*self.arguments_for(func, args, kwargs), **kwargs)

    def arguments_for(self, func: Function, args: Args, kwargs: Kwargs) -> Args:
        """`args`, with the scores to choose by if this call makes a choice for each row."""
        name = getattr(func, "__name__", "")
        if name in _CHOOSING and args and self._chooses_for_each_row(args, kwargs):
            scores = args[0].reshape(self._rows, -1)
            chosen_by = self._scores_for((name, scores.shape[1]), scores)
            args = chosen_by.view(args[0].shape), *args[1:]
        return args

    def _chooses_for_each_row(self, args: Args, kwargs: Kwargs) -> bool:
        """Whether the call's only tensor has several floating-point scores for each row."""
        scores, others = args[0], leaves_of((args[1:], kwargs))
        if not scores.is_floating_point() or any(map(torch.is_tensor, others)):
            return False
        leading = scores.shape[:-1]
        return self._rows in (leading[:1].numel(), leading[:2].numel())

    def _scores_for(self, kind: Hashable, scores: torch.Tensor) -> torch.Tensor:
        self._scores[kind].append(scores.detach().clone())
        return scores


class _RepeatedChoices(Choices):
    def __init__(self, rows: int, same_rows: Ints, tolerance: float) -> None:
        super().__init__(rows)
        self._same_rows, self._tolerance = same_rows, tolerance

    def _scores_for(self, kind: Hashable, scores: torch.Tensor) -> torch.Tensor:
        waiting = self._scores[kind]
        recorded = waiting.pop(0) if waiting else None
        if recorded is None or recorded.dtype != scores.dtype:
            return scores
        same = self._same_rows[: len(recorded)]
        recorded = recorded[: len(same)]
        difference = relative_difference(_contrasts(scores.detach()[same]), _contrasts(recorded))
        if not difference <= self._tolerance:
            return scores
        scores = scores.clone()
        scores.data[same] = recorded  # which leaves their gradient as it is
        return scores


class _CombinedInterceptor(Interceptor):
    """Does the work of several interceptors, each of which would slow every call of PyTorch."""

    def __init__(self, choices: list[Choices], draws: HeldDraws) -> None:
        super().__init__()
        self._choices, self._draws = choices, draws

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        for choices in self._choices:
            args = choices.arguments_for(func, args, kwargs)
        return self._draws.call(func, args, kwargs)


def _contrasts(scores: torch.Tensor) -> torch.Tensor:
    """Each score's distance from its row's mean. One that is masked out counts as the mean."""
    wide = scores.float().masked_fill(scores.isinf(), torch.nan)
    return (wide - wide.nanmean(1, keepdim=True)).masked_fill(scores.isinf(), 0)
