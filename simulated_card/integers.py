"""Gives values to the card's integer and boolean tensors, which models with images have to read.

A vision tower reads its images' grids, and a front end counts placeholders and indexes by masks. So
each operator that makes integers from integers also runs on the host, on copies of their storages.
It still runs on the card, which allocates, launches and waits as before. Floating-point tensors
have no values, and integers that are computed from them are zero.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

aten = torch.ops.aten

_UNWRITTEN = {aten.empty, aten.empty_strided, aten.empty_like, aten.new_empty, aten._unsafe_view}
_UNWRITTEN |= {aten.new_empty_strided, aten.set_, aten.resize_, aten.record_stream}
_READS_ONLY_A_SHAPE = {aten.ones_like, aten.full_like, aten.new_ones, aten.new_full}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}


@contextmanager
def integer_values() -> Iterator[None]:
    """In this block, integers on the card keep their values. Those from before it are zero.
    The card has no cuDNN, so a convolution only allocates its results."""
    usual = torch._C._only_lift_cpu_tensors()
    torch._C._set_only_lift_cpu_tensors(True)  # or no mode sees `torch.tensor` copy to the card
    try:
        # That setting is a thread's own, so backward stays on this one.
        with torch.autograd.set_multithreading_enabled(False), _Integers():
            yield
    finally:
        torch._C._set_only_lift_cpu_tensors(usual)


class _Integers(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._storages = WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()

    def __torch_dispatch__(
        self, operator: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with torch._C.DisableTorchFunction():  # or the self-check takes this for the user's code
            return self._run(operator, args, kwargs or {})

    def _run(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        packet = operator.overloadpacket
        if operator.is_view or packet in _UNWRITTEN:
            return operator(*args, **kwargs)
        if packet in (aten.convolution, aten.convolution_backward) and args[0].is_cuda:
            shapes = operator(
                *tree_map_only(Tensor, partial(torch.empty_like, device="meta"), args)
            )
            return tree_map_only(Tensor, partial(torch.empty_like, device=args[0].device), shapes)
        if packet is aten.masked_scatter_backward and args[0].is_cuda:
            gradient, mask, shape = args
            return self._run(aten.index.Tensor, (gradient, [mask.expand_as(gradient)]), {}).view(
                shape
            )
        if packet in _INDEXING:
            # To put one number at a mask, PyTorch needs no indices.
            if packet is aten.index or args[2].is_cuda or args[2].numel() > 1:
                args = args[0], self._without_masks(args[1]), *args[2:]
        elif torch.Tag.dynamic_output_shape in operator.tags and _are_known(args, kwargs):
            # The card would find a size of zero. This copy waits, as reading the size does.
            found = self._on_host(operator, args, kwargs)
            device = {"device": args[0].device}
            return tree_map(lambda x: self._run(aten._to_copy.default, (x,), device), found)

        result = operator(*args, **kwargs)
        results = _tensors([result])
        is_number = isinstance(result, int)
        if not is_number and not (results and all(map(_is_integer, results))):
            return result
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        is_known = _are_known(args, kwargs) or packet in _READS_ONLY_A_SHAPE
        if is_random or not is_known or not any(x.is_cuda for x in (*results, *_tensors(args))):
            return result
        found = self._on_host(operator, args, kwargs)
        if is_number:
            return found
        if not operator._schema.is_mutable:
            for tensor, values in zip(results, _tensors([found]), strict=True):
                self._host(tensor).copy_(values)
        return result

    def _without_masks(self, indices: Sequence[Tensor | None]) -> list[Tensor | None]:
        """As PyTorch does inside the operator, where the card would find each mask empty."""
        places: list[Tensor | None] = []
        for index in indices:
            if index is not None and index.is_cuda and index.dtype == torch.bool:
                places += self._run(aten.nonzero.default, (index,), {}).unbind(1)
            else:
                places.append(index)
        return places

    def _on_host(self, operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        args, kwargs = tree_map(self._host, (args, kwargs))
        return operator(*args, **kwargs)

    def _host(self, value: Any) -> Any:
        if isinstance(value, torch.device):
            return torch.device("cpu")
        if not isinstance(value, Tensor) or not value.is_cuda:
            return value
        if not _is_integer(value):
            return torch.zeros((), dtype=value.dtype).expand(value.shape)
        storage = value.untyped_storage()
        if storage not in self._storages:
            self._storages[storage] = torch.UntypedStorage(storage.nbytes()).fill_(0)
        copy = torch.empty(0, dtype=value.dtype)
        return copy.set_(
            self._storages[storage], value.storage_offset(), value.shape, value.stride()
        )


def _tensors(values: Any) -> list[Tensor]:
    """An operator's arguments and results are nested only once, and pytrees are slow."""
    groups = (value if isinstance(value, list | tuple) else [value] for value in values)
    return [part for group in groups for part in group if isinstance(part, Tensor)]


def _is_integer(tensor: Tensor) -> bool:
    return not tensor.dtype.is_floating_point and not tensor.dtype.is_complex


def _are_known(args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    return all(_is_integer(x) or not x.is_cuda for x in _tensors([*args, *kwargs.values()]))
