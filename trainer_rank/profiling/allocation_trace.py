"""A probe's allocations, with each attention call's temporaries replaced by its description."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.attention import SDPBackend

from trainer_rank.attention.layout import AttentionCall
from trainer_rank.cost.scaling import AttentionCallFields
from trainer_rank.memory import ledgers
from trainer_rank.memory.ledgers import Meter
from trainer_rank.model import hf_internals
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.profiling.extrapolation import Events
from trainer_rank.requests import Ints
from trainer_rank.utils.patching import Interceptor, first_pre_hook
from trainer_rank.utils.precision import matmul_dtype
from trainer_rank.utils.torch_internals import current_backward_id, map_leaves, sdpa_backend

_MASK_ALIGNMENT = 16  # elements, which is the most that CUDA's memory-efficient attention asks for


class AllocationTrace:
    """Records the size of every allocation and release on a device, in order.

    Attention's temporaries change at sizes that no probe reaches, so they are counted instead. Each
    attention call marks its span of events here, and `events` takes out what came and went in it.
    """

    def __init__(self, meter: Meter, device: torch.device) -> None:
        self.meter = meter
        self._on_cpu = device.type == "cpu"
        self._spans: list[tuple[int, int, AttentionCall]] = []

    @classmethod
    @contextmanager
    def on(cls, device: torch.device, *, follows_sdpa: bool = True) -> Iterator[Self]:
        with ledgers.meter(device, record=True) as meter:
            allocations = cls(meter, device)
            with _OwnAttention(allocations, device) if follows_sdpa else nullcontext():
                yield allocations

    @contextmanager
    def span(self, call: AttentionCall) -> Iterator[None]:
        start = self.meter.event_count()
        yield
        self._spans.append((start, self.meter.event_count(), call))

    def events(self) -> Events:
        """What comes and goes inside a span becomes zeros, and its last event gets the call."""
        sizes = related_events(self.meter)
        related = sizes != 0
        attention_calls: dict[int, AttentionCallFields] = {}
        for start, stop, call in self._spans:
            if any(start <= event < stop for event in attention_calls):
                continue  # a checkpointed layer ran again inside this backward
            alive = defaultdict(list)
            for index, size in enumerate(sizes[start:stop].tolist(), start):
                if size > 0:
                    alive[size].append(index)
                elif alive[-size]:
                    sizes[[alive[-size].pop(), index]] = 0
            if start < stop:
                attention_calls[stop - 1] = tuple(call)
        scratch = _scratch(sizes[related]) if self._on_cpu else frozenset()
        return Events(sizes, attention_calls, scratch)


def may_call_sdpa(model: CausalLM, *, packed: bool) -> bool:
    """Whether a probe must follow the model's own attention. That takes a function mode, under
    which compiled layers are compiled again, so theirs is followed only if the config names it."""
    if packed:
        return False
    return not model.compiled or hf_internals.attention_implementation(model.config) == "sdpa"


class _OwnAttention(Interceptor):
    """Follows a model's own calls of `scaled_dot_product_attention`.

    The CPU's fused kernel has a workspace that jumps at lengths which no probe reaches, so its
    calls get a span. The workspaces of CUDA's kernels grow with the rows, and are probed. Only
    their copy of the mask would mislead, so that is made here.

    A mode acts on its own thread, and on autograd's in a backward that this thread starts.
    """

    def __init__(self, allocations: AllocationTrace, device: torch.device) -> None:
        super().__init__()
        self._span, self._on_cpu = allocations.span, device.type == "cpu"

    def call(self, func: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if func is F.scaled_dot_product_attention:
            return self._attend(*args, **kwargs)
        if func is torch.Tensor.backward:
            kwargs = dict(kwargs)
            func, kwargs["grad_tensors"] = torch.autograd.backward, kwargs.pop("gradient", None)
        if func in (torch.autograd.backward, torch.autograd.grad) and current_backward_id() < 0:
            return self._differentiate(func, args, kwargs)
        return func(*args, **kwargs)

    def _differentiate(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """PyTorch switches a mode off inside any call that it hands to the mode, so recomputed
        layers would not be followed. A backward from edges instead of tensors is not handed on."""
        roots_and_inputs, inputs = map_leaves(_as_edge, (args, kwargs.get("inputs")))
        if inputs is not None:
            kwargs = kwargs | {"inputs": inputs}
        with self:
            return function(*roots_and_inputs, **kwargs)

    def _attend(
        self,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        attn_mask: torch.Tensor | None = None,
        *args: Any,
        **options: Any,
    ) -> torch.Tensor:
        dtype = matmul_dtype(query)
        query, key, value = (tensor.to(dtype) for tensor in (query, key, value))
        if attn_mask is not None and attn_mask.dtype == torch.bool:  # as PyTorch does
            attn_mask = torch.where(attn_mask, query.new_zeros(()), -torch.inf)
        elif attn_mask is not None:
            attn_mask = attn_mask.to(dtype)
        backend = sdpa_backend(query, key, value, attn_mask, *args, **options)
        if backend == SDPBackend.EFFICIENT_ATTENTION and attn_mask is not None:
            attn_mask = _aligned_copy(attn_mask)
        operands: tuple[Any, ...] = query, key, value, attn_mask, *args
        if backend != SDPBackend.FLASH_ATTENTION or not self._on_cpu:
            return F.scaled_dot_product_attention(*operands, **options)
        call = AttentionCall.of(query, key, value, "cpu")._replace(tree=False)
        with self._span(call):
            out = F.scaled_dot_product_attention(*operands, **options)
        if out.grad_fn is not None:
            span, stack = self._span(call._replace(backward=True)), ExitStack()
            out.grad_fn.register_prehook(lambda _: stack.enter_context(span))
            out.grad_fn.register_hook(lambda *_: stack.close())
        return out


def _as_edge(value: object) -> object:
    return get_gradient_edge(value) if isinstance(value, torch.Tensor) else value


def _aligned_copy(mask: torch.Tensor) -> torch.Tensor:
    """Stands in for the copy of a mask that PyTorch makes to align its rows.

    That copy has 127 x 128 elements in a probe of 127 tokens, and so seems to grow only with the
    rows. This one has 127 x 127, and its rows overlap instead. A probe's values do not matter.
    """
    if mask.requires_grad:
        return mask
    copy = mask.new_zeros(mask.shape)
    *outer, last = copy.stride()
    return copy.as_strided(mask.shape, [*(step - step % _MASK_ALIGNMENT for step in outer), last])


class LayerTrace(ExitStack):
    """Finds what is allocated from each layer's call on, and outlives the `with` block.

    The level between two layers would not tell that. It includes what the forward's variables
    hold, such as a mask, which only a checkpoint keeps for backward.
    """

    def __init__(self, layers: Sequence[nn.Module], device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._meters: list[Meter] = []
        self.hooks = [
            first_pre_hook(layer, functools.partial(self._reach, index))
            for index, layer in enumerate(layers)
        ]

    def _reach(self, index: int, *_: object) -> None:
        while len(self._meters) <= index:  # the model may skip a layer
            self._meters.append(self.enter_context(ledgers.meter(self._device, record=True)))

    def surviving_sizes(self) -> list[Ints]:
        """The sizes of those allocations, for each layer."""
        found = [np.zeros(0, np.int64) for _ in self.hooks]
        for index, meter in enumerate(self._meters):
            events = related_events(meter)
            sizes, which = np.unique(np.abs(events), return_inverse=True)
            found[index] = sizes.repeat(np.bincount(which, np.sign(events)).astype(np.int64))
        return found


def related_events(meter: Meter) -> Ints:
    """The meter's events, with 0 for those of threads that took no part in the work.

    A data loader's thread may allocate at any time. Taken for the model's, its tensors would be
    multiplied along with the probe's few rows.
    """
    sizes = np.array(meter.events(), np.int64)
    sizes[meter.unrelated_events()] = 0
    return sizes


def _scratch(events: Ints) -> set[int]:
    """The sizes that are always released at the very next event after their allocation.

    No tensor was computed from such memory, so it may be scratch space. On CPUs with 16-bit
    instructions, oneDNN takes some from PyTorch for each matmul. This is not asked on CUDA, where
    such memory may be attention's, and grows with the rows.
    """
    starts = np.flatnonzero(events > 0)
    lasting = events[starts] != -np.append(events, 0)[starts + 1]
    return set(events[starts].tolist()) - set(events[starts[lasting]].tolist())
