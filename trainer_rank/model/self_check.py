"""Measures what a model does, so that nothing has to be known about its architecture.

A few forwards of about ten tokens answer three questions. What does the model do to its head's
output? Is it causal? And does a sequence give the same result inside a packed tree as alone?
"""

import enum
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from trainer_rank.attention.layout import pack, pad
from trainer_rank.attention.mask import NotPackableError
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.protocol import Transform
from trainer_rank.inputs import Unset
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.requests import Ints
from trainer_rank.utils.patching import Patch, patched
from trainer_rank.utils.precision import matmul_dtype

# The sample is two sequences with a common prefix, each with a branch of its own.
_PREFIX, _BRANCH = 3, 4
# Fused recurrent kernels pad their input to chunks of this size, where no observer can see it.
_USUAL_CHUNK_ROWS = 64
# Multiples of this fraction never repeat, and spread evenly.
_GOLDEN_FRACTION = 0.618
# The ramp's values are plus and minus two to these powers, the smallest and the largest first.
_RAMP_EXPONENTS = (-10, 15, *range(-9, 15))
# Relative differences that rounding can explain.
_SIXTEEN_BIT_TOLERANCE, _TF32_TOLERANCE, _FLOAT32_TOLERANCE = 0.06, 0.02, 1e-4


class Obstacle(enum.Enum):
    """What keeps a model from running packed trees."""

    OWN_ATTENTION = enum.auto()  # its attention or its mask cannot be replaced by tree attention
    MIXES_ROWS = enum.auto()
    DEPENDS_ON_ROW = enum.auto()


class WhyNotPacked(NamedTuple):
    obstacle: Obstacle
    explanation: str  # completes "The model runs as padded rows because"


@dataclass(frozen=True)
class ModelTraits:
    """What the self-check found."""

    transform: Transform  # what the model does to its head's output
    why_not_packed: WhyNotPacked | None
    chunk_rows: int | None  # a recurrent layer rounds each padded row up to a multiple of this


def sample_tokens(model: CausalLM, count: int) -> Ints:
    """Token ids spread over the middle of the vocabulary, clear of the special ones at its ends."""
    fractions = 0.1 + 0.8 * (np.arange(1, count + 1) * _GOLDEN_FRACTION % 1)
    return (fractions * model.input_vocabulary).astype(np.int64)


@torch.no_grad()
def self_check(model: CausalLM) -> ModelTraits:
    tokens = sample_tokens(model, _PREFIX + 2 * _BRANCH)
    sequence, sibling = tokens[:-_BRANCH], np.delete(tokens, np.s_[_PREFIX:-_BRANCH])
    plain = _in_eval_mode(model, packed=False)
    ramp = _ramp(model)
    with model.sharding.forward():
        hidden, logits = model.forward(pad([sequence]), plain, ramp)
        with patched([*plain, *model.sharding.head_unhooked]):
            found = model.head(hidden[:1]).shape[-1]
    if found != model.vocabulary:
        raise TrainerRankRuntimeSupportError(
            f"The head of {model.name} gives {found} logits, but declares {model.vocabulary}."
        )
    transform = _fit_transform(model, ramp.flatten(), logits.flatten())

    tolerance = _tolerance(model, hidden)
    with model.sharding.forward(), _Rounding(len(sibling)) as rounding:
        other, _ = model.forward(pad([sibling]), plain)
    if not _close(other[:_PREFIX], hidden[:_PREFIX], tolerance):
        finite = bool(hidden.isfinite().all())
        fault = "is not causal: later tokens change earlier ones" if finite else "computes NaN"
        raise TrainerRankRuntimeSupportError(f"{model.name} {fault}.")
    why_not_packed = _why_not_packed(model, sibling, sequence, hidden, tolerance)
    chunk_rows = None if why_not_packed is None else rounding.chunk_rows or _USUAL_CHUNK_ROWS
    return ModelTraits(transform, why_not_packed, chunk_rows)


def _in_eval_mode(model: CausalLM, *, packed: bool) -> list[Patch]:
    patches = model.snapshot(model.adapters.label(Unset), packed=packed)
    return patches + [(vars(module), "training", False) for module in model.modules]


def _ramp(model: CausalLM) -> torch.Tensor:
    """Powers of two, of both signs, which every floating type holds exactly."""
    index = np.arange(model.vocabulary)
    exponents = np.array(_RAMP_EXPONENTS)[index // 2 % len(_RAMP_EXPONENTS)]
    ramp = (2.0**exponents * (1 - index % 2 * 2)).astype(np.float32)
    return torch.from_numpy(ramp).to(model.device).view(1, 1, -1)


def _fit_transform(model: CausalLM, ramp: torch.Tensor, logits: torch.Tensor) -> Transform:
    """The scale is the slope at the ramp's smallest value, and the softcap its largest's logit."""
    if logits.shape == ramp.shape and len(ramp) > 2:
        scale, top = float(logits[0] / ramp[0]), float(logits[2])
        tolerance = max(1e-5, 2 * torch.finfo(logits.dtype).eps)
        for transform in (Transform(scale), Transform(scale, abs(top) or None)):
            if torch.allclose(transform.apply(ramp), logits.float(), rtol=tolerance, atol=0):
                return transform
    raise TrainerRankRuntimeSupportError(
        f"{model.name} does more to its head's output than scale and softcap it."
    )


def _why_not_packed(
    model: CausalLM, sibling: Ints, sequence: Ints, expected: torch.Tensor, tolerance: float
) -> WhyNotPacked | None:
    """Packs `sequence` after a sibling whose own tokens are NaN: any leak shows, in any type."""
    # The first branch is attended in one block with the prefix, so the second has the NaNs.
    layout = pack([sibling[: _PREFIX + 1], sibling[:-1], sequence], [0, _PREFIX, _PREFIX])

    def poison(_module: object, _args: object, embedded: torch.Tensor) -> torch.Tensor:
        embedded = embedded.clone()
        embedded[:, layout.rows[1][_PREFIX:]] = torch.nan
        return embedded

    patches = _in_eval_mode(model, packed=True)
    try:
        with (
            model.sharding.forward(),
            model.embeddings.register_forward_hook(poison),
            _RowNumbers(layout.tokens.size) as rows,
        ):
            hidden, _ = model.forward(layout, patches)
    except (torch.OutOfMemoryError, Warning):
        raise
    except NotPackableError as error:
        return WhyNotPacked(Obstacle.OWN_ATTENTION, str(error))
    except Exception as error:  # the padded forward worked, so the model just cannot take a tree
        if model.sharding.interrupted:
            raise
        return WhyNotPacked(
            Obstacle.OWN_ATTENTION,
            f"it does not run on transformers' attention interface ({type(error).__name__})",
        )
    found = hidden[layout.rows[2]]
    if found.isnan().any():
        return WhyNotPacked(
            Obstacle.MIXES_ROWS,
            "some layer mixes neighbouring rows (recurrence, convolution, or its own attention)",
        )
    if rows.used_as_positions or not _close(found, expected, tolerance):
        return WhyNotPacked(
            Obstacle.DEPENDS_ON_ROW,
            "its results depend on a token's row, and not only on its position",
        )
    return None


class _Observer(TorchFunctionMode):
    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows = rows

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.saw(func, args, result)
        return result

    def saw(self, func: object, args: tuple[Any, ...], result: torch.Tensor) -> None:
        raise NotImplementedError


class _RowNumbers(_Observer):
    """Notices `arange(rows)` being made into real numbers. A scale that changes every 8,192 rows is
    invisible to a short numeric check, but it is made this way."""

    def __init__(self, rows: int) -> None:
        super().__init__(rows)
        self.used_as_positions = False
        self._derived: dict[int, torch.Tensor] = {}

    def saw(self, func: object, args: tuple[Any, ...], result: torch.Tensor) -> None:
        one_per_row = result.numel() == self._rows
        if one_per_row and (func is torch.arange or any(id(a) in self._derived for a in args)):
            self._derived[id(result)] = result
            self.used_as_positions |= result.is_floating_point()


class _Rounding(_Observer):
    """Notices a sequence being padded to a power of two, as a recurrent layer fills its chunks."""

    chunk_rows = 0

    def saw(self, func: object, args: tuple[Any, ...], result: torch.Tensor) -> None:
        if func is torch.nn.functional.pad:
            for before, after in zip(args[0].shape, result.shape, strict=True):
                if before == self._rows and after.bit_count() == 1:
                    self.chunk_rows = max(self.chunk_rows, after)


def _tolerance(model: CausalLM, hidden: torch.Tensor) -> float:
    dtypes = {matmul_dtype(hidden), *(p.dtype for p in model.parameters.values())}
    if any(dtype.itemsize < 4 for dtype in dtypes):
        return _SIXTEEN_BIT_TOLERANCE
    tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return _TF32_TOLERANCE if tf32 else _FLOAT32_TOLERANCE


def _close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((found.float() - expected).norm() <= tolerance * expected.float().norm())
