"""Gives tensors their places in one long run of bytes, such as a file."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from trainer_rank.carry.store import Tensors

_ENDLESS = 2**62


class _Place(NamedTuple):
    shape: torch.Size
    dtype: torch.dtype
    spans: list[range]


class Space:
    """Keeps track of which bytes belong to which key. It holds no data.

    A tensor takes the lowest bytes that are free, in several spans if need be. So nothing is lost
    between tensors, and the run is never longer than the most that it has held at once.
    """

    def __init__(self, page_bytes: int) -> None:
        self._page_bytes = page_bytes
        self._places: dict[Hashable, list[_Place]] = {}
        self._free = [range(_ENDLESS)]  # ascending, and no two of them touch

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def __len__(self) -> int:
        return len(self._places)

    def reserve(self, key: Hashable, tensors: Tensors) -> None:
        """Makes a place for the tensors, unless `key` has one already."""
        if key not in self._places:
            places = [_Place(one.shape, one.dtype, self._take(one.nbytes)) for one in tensors]
            self._places[key] = places

    def release(self, key: Hashable) -> None:
        for span in self.spans(key):
            self._give_back(span)
        del self._places[key]

    def spans(self, key: Hashable) -> list[range]:
        return [span for place in self._places[key] for span in place.spans]

    def empty(self, key: Hashable, device: torch.device) -> Tensors:
        """Uninitialised tensors like those of `key`."""
        places = self._places[key]
        return tuple(torch.empty(one.shape, dtype=one.dtype, device=device) for one in places)

    def pieces(self, key: Hashable, tensors: Tensors) -> Iterator[tuple[int, Tensor]]:
        """Views of the tensors' bytes, each with its offset in the run. None crosses a page."""
        for place, tensor in zip(self._places[key], tensors, strict=True):
            assert (tensor.shape, tensor.dtype) == (place.shape, place.dtype)
            data, done = _bytes_of(tensor), 0
            for span in place.spans:
                offset = span.start
                while offset < span.stop:
                    size = min(span.stop - offset, self._page_bytes - offset % self._page_bytes)
                    yield offset, data[done : done + size]
                    offset, done = offset + size, done + size

    def _take(self, nbytes: int) -> list[range]:
        spans = []
        while nbytes:
            lowest = self._free.pop(0)
            spans.append(lowest[:nbytes])
            if rest := lowest[nbytes:]:
                self._free.insert(0, rest)
            nbytes -= len(spans[-1])
        return spans

    def _give_back(self, span: range) -> None:
        free, start, stop = self._free, span.start, span.stop
        index = bisect_left(free, start, key=lambda one: one.start)
        if free[index].start == stop:
            stop = free.pop(index).stop
        if index and free[index - 1].stop == start:
            index -= 1
            start = free.pop(index).start
        free.insert(index, range(start, stop))


def _bytes_of(tensor: Tensor) -> Tensor:
    assert tensor.is_contiguous()
    # `view(-1)` would keep the stride of a single element, which need not be 1.
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)
