"""Makes a hybrid model's recurrent and convolution layers follow a packed tree.

Such a layer is a *mixer*. Most of it works on each row alone, and runs on the packed rows as it is.
Only its convolution and its scan mix rows. While a mixer's forward runs, those functions are
replaced in its Python module by stand-ins, which call the originals along the tree.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import nn

from trainer_rank.attention.layout import Layout
from trainer_rank.model.scans import (
    CONVOLUTION,
    FUSED_LAYER,
    PACKAGES,
    PADDING_MASK,
    SCANS,
    Function,
)
from trainer_rank.recurrence.convolution import convolve
from trainer_rank.recurrence.scan import Scan, scan_along
from trainer_rank.recurrence.walk import Walk
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import Patch, on_this_thread, patched, shadow

Namespace = dict[str, Any]


class Mixers:
    """A model's mixers. It is false for a model that has none.

    Args:
        modules: All of the model's.
        uncompiled: The patches that take `torch.compile` off them.
    """

    def __init__(self, modules: Sequence[nn.Module], uncompiled: Sequence[Patch]) -> None:
        self._found = {one: space for one in modules if (space := _functions_of_mixer(one))}
        self.modules, self._uncompiled = self._found.keys(), uncompiled
        self._on_scan: Callable[[Scan], None] | None = None

    def __bool__(self) -> bool:
        return bool(self._found)

    @property
    def packages(self) -> set[str]:
        """Those that have fused kernels for them, whether or not they are installed."""
        spaces = self._found.values()
        return {package for name, package in PACKAGES.items() if any(name in one for one in spaces)}

    def watched_by(self, on_scan: Callable[[Scan], None]) -> AbstractContextManager[None]:
        """Inside the block, `on_scan` gets each scan before it runs."""
        return patched([(vars(self), "_on_scan", on_scan)])

    def patches(self, layout: Layout, device: torch.device) -> Iterator[Patch]:
        """Those for one forward of `layout`. Padded rows need none."""
        if not self._found or layout.positions is None:
            return
        walk = Walk(layout, device)
        with patched(self._uncompiled):
            forwards = [mixer.forward for mixer in self._found]
        for index, (mixer, space) in enumerate(self._found.items()):
            forward = _AlongTree(forwards[index], space, walk, index, self._on_scan)
            yield shadow(mixer, "forward", forward)
        for space in {id(space): space for space in self._found.values()}.values():
            if PADDING_MASK in space:
                yield on_this_thread(space, PADDING_MASK, _no_padding)


def _functions_of_mixer(module: nn.Module) -> Namespace | None:
    """Every mixer has a convolution of its own, which PEFT may have wrapped."""
    kind: type = type(module)
    if (space := _functions_near(kind)) is None:
        return None
    parts = (getattr(part, "base_layer", part) for part in module.children())
    return space if any(isinstance(part, nn.Conv1d) for part in parts) else None


@functools.cache
def _functions_near(kind: type) -> Namespace | None:
    spaces = (getattr(sys.modules.get(base.__module__), "__dict__", {}) for base in kind.__mro__)
    return next((space for space in spaces if CONVOLUTION in space), None)


def _no_padding(*_args: Any, **_kwargs: Any) -> None:
    """A packed child has no padding, and so needs no mask for it."""


class _AlongTree:
    """Stands in for one mixer's `forward`, in one child."""

    def __init__(
        self,
        forward: Function,
        space: Namespace,
        walk: Walk,
        index: int,
        on_scan: Callable[[Scan], None] | None,
    ) -> None:
        self._forward, self._space, self._walk = forward, space, walk
        self._index, self._on_scan = index, on_scan

    @interruptible
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A key names one convolution's or scan's state, the same in every chunk and recomputation.
        keys = (("mixer", self._index, call) for call in itertools.count())
        stand_ins: dict[str, Function] = {
            CONVOLUTION: functools.partial(self._convolve, keys),
            FUSED_LAYER: lambda *_args, **_kwargs: None,
            **{name: functools.partial(self._scan, keys, one) for name, one in SCANS.items()},
        }
        names = stand_ins.keys() & self._space.keys()
        with patched(on_this_thread(self._space, name, stand_ins[name]) for name in names):
            return self._forward(*args, **kwargs)

    def _convolve(
        self,
        keys: Iterator[Hashable],
        original: Function,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        /,
        *args: Any,
        **options: Any,
    ) -> torch.Tensor:
        def kernel(stream: torch.Tensor) -> Any:
            return original(stream, weight, *args, **options)

        reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
        return convolve(self._walk, next(keys), kernel, inputs, reach) if reach else kernel(inputs)

    def _scan(
        self, keys: Iterator[Hashable], describe: Function, /, *args: Any, **options: Any
    ) -> Any:
        scan, as_returned = describe(*args, **options)
        if self._on_scan is not None:
            self._on_scan(scan)
        return as_returned(scan_along(self._walk, next(keys), scan))
