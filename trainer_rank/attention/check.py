"""Compares a back end with plain tiles before its first use."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from trainer_rank.attention.backend import QKV, Attended, Backend, Scoring
from trainer_rank.attention.layout import Layout, pack
from trainer_rank.attention.mask import TreeMask
from trainer_rank.attention.tiled.backend import TiledBackend
from trainer_rank.utils.messages import first_line
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.simulation import has_values

# The GPU's kernels work on blocks of up to 128 rows, and these runs cross their edges. The CPU's
# check counts against the budget, so it is small.
_RUN_ROWS = {"cuda": 141, "cpu": 3}
_KEY_HEADS = _GROUPS = 2  # at most; more heads would take the same code
_DROPOUT = 0.5
_CPU = torch.device("cpu")


class Case(NamedTuple):
    """All that decides which kernel a layer's attention reaches."""

    device: torch.device
    dtype: torch.dtype
    heads: int
    key_heads: int
    width: int
    value_width: int
    window: bool = False
    softcap: bool = False
    dropout: bool = False
    # Later releases of FlashAttention: the model's choice, and the one that PyTorch has active.
    chosen_flash: str | None = None
    active_flash: str | None = None

    @classmethod
    def of(cls, qkv: QKV, mask: TreeMask, scoring: Scoring) -> "Case":
        q, k, v = qkv
        sizes = q.shape[1], k.shape[1], q.shape[2], v.shape[2]
        options = mask.has_window, scoring.softcap is not None, scoring.dropout > 0
        return cls(
            q.device, q.dtype, *sizes, *options, mask.layout.flash, current_flash_attention_impl()
        )


def problem_with(backend: Backend, case: Case) -> str | None:
    """What is wrong with `backend` for this case, or None."""
    tolerance = 0.03 if case.dtype.itemsize == 2 else 0.005  # a kernel may multiply in TF32
    try:
        with torch.no_grad(), RandomState(case.device).restored():
            for layout in _trees(_RUN_ROWS[case.device.type]):
                for found, expected in _Trial(backend, case, layout).pairs():
                    if has_values(case.device) and not _close(
                        found.cpu(), expected.cpu(), tolerance
                    ):
                        return "disagrees with the plain expression"
    except (torch.OutOfMemoryError, Warning):
        raise
    except Exception as error:  # an operator may have gone, or be another library's Python code
        return f"failed ({first_line(error)})"
    return None


def _trees(run: int) -> list[Layout]:
    """A tree with long branches, and one whose many short branches attend to the prompt at once."""
    branches = [2 * run, run + 1, 2 * run - 1, 2], [run + run // 3] * 12
    shared = [0, run, run - 1, 0], [0] + [run] * 11
    return [
        pack([np.zeros(length, np.int64) for length in lengths], common)
        for lengths, common in zip(branches, shared, strict=True)
    ]


class _Trial:
    """One forward and backward on random tensors. The reference runs on the CPU."""

    def __init__(self, backend: Backend, case: Case, layout: Layout) -> None:
        self._backend, self._case, self._layout = backend, case, layout
        self._key_heads = min(case.key_heads, _KEY_HEADS)
        heads = self._key_heads * min(case.heads // case.key_heads, _GROUPS)
        generator = torch.Generator().manual_seed(0)

        def sample(count: int, width: int) -> Tensor:
            shape = layout.tokens.size, count, width
            return torch.randn(shape, generator=generator, device=_CPU).to(case.device, case.dtype)

        q, k = sample(heads, case.width), sample(self._key_heads, case.width)
        self._qkv = backend.operands((q, k, sample(self._key_heads, case.value_width)))
        self._grad, self._out = (sample(heads, self._qkv[2].shape[2]) for _ in range(2))
        self._scoring = Scoring(2 * case.width**-0.5)

    def pairs(self) -> Iterator[tuple[Tensor, Tensor]]:
        """What the back end gives, each beside what it should equal."""
        plan = self._backend.plan(self._mask(self._case.device))
        found = plan.forward(self._qkv, self._scoring)
        # Backward is given the result over more keys than the plan has.
        merged = Attended(self._out, found.log_sum + 0.5)
        gradients = plan.backward(self._grad, self._qkv, merged, self._scoring)
        yield from zip((*found, *gradients), self._expected(), strict=True)

        if self._case.dropout:
            # The output is linear in the values, so these two sums are equal if, and only if,
            # backward drops the weights that the forward dropped.
            scoring = self._scoring._replace(dropout=_DROPOUT)
            found = plan.forward(self._qkv, scoring)
            found = found._replace(out=found.out.to(self._case.dtype))
            grad_values = plan.backward(self._grad, self._qkv, found, scoring)[2]
            outputs = (self._grad.float() * found.out).unflatten(1, (self._key_heads, -1))
            yield (grad_values.float() * self._qkv[2]).sum(0), outputs.sum((0, 2))

    def _expected(self) -> tuple[Tensor, ...]:
        q, k, v, grad, out = (tensor.cpu() for tensor in (*self._qkv, self._grad, self._out))
        plan = TiledBackend(fused=False).plan(self._mask(_CPU))
        found = plan.forward((q, k, v), self._scoring)
        merged = Attended(out, found.log_sum + 0.5)
        return *found, *plan.backward(grad, (q, k, v), merged, self._scoring)

    def _mask(self, device: torch.device) -> TreeMask:
        rows = self._layout.tokens.size
        window = _RUN_ROWS[self._case.device.type] // 2 + 1 if self._case.window else rows
        return TreeMask(self._layout, lambda _b, _h, q, k: (k <= q) & (k > q - window), device)


def _close(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    if found.shape != expected.shape:
        return False
    return bool((found - expected).norm() <= tolerance * expected.norm())
