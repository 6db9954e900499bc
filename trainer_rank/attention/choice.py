"""Chooses the fastest back end that is right for a layer's tensors, and counts its temporaries.

A fused back end is compared with plain tiles before its first use, once for each kind of layer.
"""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from trainer_rank.attention.backend import QKV, Attended, Backend, Scoring
from trainer_rank.attention.kernels import EfficientKernel, Flash3Kernel, FlashKernel
from trainer_rank.attention.layout import AttentionCall, KernelName, Layout, TreeMask, pack
from trainer_rank.attention.tiled import TiledBackend, cpu_workspace_bytes
from trainer_rank.attention.two_way import two_way_bytes
from trainer_rank.attention.varlen import VarlenBackend
from trainer_rank.planning.chunks import Chunk
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.utils.checking import Tolerances, agree, problem_in
from trainer_rank.utils.messages import WarnOnce
from trainer_rank.utils.rng import RandomState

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


BACKENDS: dict[KernelName, Backend] = {
    "flash": VarlenBackend(FlashKernel),
    "flash3": VarlenBackend(Flash3Kernel),
    "efficient": VarlenBackend(EfficientKernel),
    "cpu": TiledBackend(fused=True),
    "plain": TiledBackend(fused=False),
}

_warn_once = WarnOnce()


@functools.cache
def backend_for(case: Case) -> Backend:
    """The first of the fused back ends that passes its check, or else plain tiles.

    Passing over one that should have served the case gives a warning. So do plain tiles on a GPU,
    where each of their many small kernels costs more to launch than to run.
    """
    chosen, problems = BACKENDS["plain"], []
    for name in _candidates(case):
        if problem := problem_with(BACKENDS[name], case):
            problems.append(f"PyTorch's {name} kernel {problem}")
        else:
            chosen = BACKENDS[name]
            break
    if case.device.type == "cuda" and case.softcap:
        problems.append("PyTorch's fused kernels have no softcap")
    if chosen.name == "flash" and not case.active_flash and case.chosen_flash == "FA4":
        problems.append(
            "FlashAttention 4 runs only once you have called "
            'torch.nn.attention.activate_flash_attention_impl("FA4")'
        )
    if problems:
        path = "plain tiles" if chosen.name == "plain" else f"the {chosen.name} kernel"
        _warn_once(
            f"Attention in {case.dtype} on {case.device} takes a slower path, {path}: "
            f"{'; '.join(problems)}."
        )
    return chosen


def _candidates(case: Case) -> list[KernelName]:
    if case.softcap:
        return []
    if case.device.type != "cuda":
        return [] if case.dropout or case.width != case.value_width else ["cpu"]
    if case.dtype.itemsize != 2 or max(case.width, case.value_width) > FlashKernel.MAX_WIDTH:
        return ["efficient"]
    if case.active_flash == "FA3":  # which has taken the place of FlashAttention 2
        return ["flash3", "efficient"]
    if case.chosen_flash == "FA3" and not case.active_flash:
        return ["flash3", "flash", "efficient"]
    return ["flash", "efficient"]


def problem_with(backend: Backend, case: Case) -> str | None:
    """What is wrong with `backend` for this case, or None."""
    tolerance = Tolerances.ATTENTION.of(case.dtype)
    if isinstance(backend, TiledBackend):  # so that the check's short runs are cut as long ones are
        backend = replace(backend, fewest_band_keys=_RUN_ROWS["cpu"])

    def first_difference() -> str | None:
        for layout in _trees(_RUN_ROWS[case.device.type]):
            for found, expected in _Comparison(backend, case, layout).pairs():
                if not agree(found, expected.cpu(), tolerance):
                    return "disagrees with the plain expression"
        return None

    with torch.no_grad(), RandomState(case.device).restored():
        return problem_in(first_difference)


def _trees(run: int) -> list[Layout]:
    """A tree with long branches, and one whose many short branches attend to the prompt at once."""
    branches = [2 * run, run + 1, 2 * run - 1, 2], [run + run // 3] * 12
    shared = [0, run, run - 1, 0], [0] + [run] * 11
    return [
        pack([np.zeros(length, np.int64) for length in lengths], common)
        for lengths, common in zip(branches, shared, strict=True)
    ]


class _Comparison:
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


def temporary_bytes(
    call: AttentionCall,
    tree: PrefixTree,
    chunk: Chunk | None = None,
    offloaded: bool = False,
    two_way_rows: int = 0,
) -> int:
    """The bytes of the temporaries that `call` would take for this child.

    They depend on the tree's shape and on a kernel's block sizes, so they do not grow smoothly with
    the rows and cannot be extrapolated. A probe leaves them out, and notes an `AttentionCall` in
    their place. The back end that served the call then counts them for each child that is planned.
    """
    if not call.tree:
        return cpu_workspace_bytes(call, tree.longest, tree.longest)
    own = BACKENDS[call.kernel].workspace_bytes(call, tree)
    if two_way_rows:
        own = max(own, two_way_bytes(call, BACKENDS[call.kernel], two_way_rows, tree.rows))
    return own if chunk is None else max(own, _carried_bytes(call, chunk, offloaded))


def _carried_bytes(call: AttentionCall, chunk: Chunk, offloaded: bool) -> int:
    """What `carried.py` takes for its largest block, which is one earlier chunk's."""
    pieces, window = chunk.pieces, call.window_size
    most_rows = max(pieces.rows, chunk.most_rows_before)
    keys = min(chunk.path_length, most_rows, window or most_rows)
    one_start = bool((chunk.starts == chunk.path_length).all())
    whole = one_start and (window is None or chunk.path_length + pieces.longest <= window)
    row = call.heads * (call.width if call.backward else call.value_width) * call.sum_itemsize
    widened = pieces.rows * row if call.is_16_bit else 0  # the total that the blocks are added to
    if not keys:
        return widened
    fetched = 0
    if offloaded:  # this block and the next, and in backward the sums of this one's gradients
        each = 2 * call.itemsize + (call.sum_itemsize if call.backward else 0)
        fetched = keys * call.key_heads * (call.width + call.value_width) * each
    return widened + fetched + BACKENDS[call.kernel].carried_bytes(call, pieces.rows, keys, whole)
