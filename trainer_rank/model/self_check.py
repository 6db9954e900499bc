"""Measures what a model does, so that nothing has to be known about its architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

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

_PREFIX, _BRANCH = 3, 4
_USUAL_CHUNK_ROWS = 64  # of fused recurrent kernels, which show no padding


@dataclass(frozen=True)
class ModelTraits:
    transform: Transform
    why_not_packed: str | None
    chunk_rows: int | None  # what padded rows are rounded up to


def sample_tokens(model: CausalLM, count: int) -> Ints:
    """Spread over the vocabulary, and clear of the special tokens at its ends."""
    fractions = 0.1 + 0.8 * (np.arange(1, count + 1) * 0.618 % 1)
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
    exponents = np.array([-10, 15, *range(-9, 15)])[index // 2 % 26]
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
) -> str | None:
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
        return str(error)
    except Exception as error:  # the padded forward worked, so the model just cannot take a tree
        if model.sharding.interrupted:
            raise
        return f"it does not run on transformers' attention interface ({type(error).__name__})"
    found = hidden[layout.rows[2]]
    if found.isnan().any():
        return "some layer mixes neighbouring rows (recurrence, convolution, or its own attention)"
    if rows.used_as_positions or not _close(found, expected, tolerance):
        return "its results depend on a token's row, and not only on its position"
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
        return 0.06
    tf32 = model.device.type == "cuda" and torch.backends.cuda.matmul.fp32_precision == "tf32"
    return 0.02 if tf32 else 1e-4


def _close(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    return bool((found.float() - expected).norm() <= tolerance * expected.float().norm())
