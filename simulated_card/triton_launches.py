"""Notes the launches of Triton's kernels, in place of compiling and tuning them.

The simulated card can load a real compiled kernel, but would only drop it, and a library such as
flash-linear-attention takes minutes to tune. All of that library's Python still runs: its checks,
its allocations, its copies and its grids. So does Triton's own choice of what to compile.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

from triton.runtime import Autotuner, JITFunction

_GRID_LIMITS = 2**31 - 1, 65_535, 65_535


class TritonLaunch(NamedTuple):
    kernel: str
    variant: str  # Triton compiles a kernel once for each of these


@contextmanager
def without_tuning() -> Iterator[None]:
    """Each kernel takes the first of its configurations that suits the arguments."""
    suitable = Autotuner.prune_configs
    with mock.patch.object(Autotuner, "prune_configs", lambda *args: suitable(*args)[:1]):
        yield


@contextmanager
def triton_launches() -> Iterator[list[TritonLaunch]]:
    """Gives a list that grows with each launch. One whose grid CUDA would refuse raises."""
    launches: list[TritonLaunch] = []

    def compile_(kernel: JITFunction, key: str, _signature: Any, device: int, *_: Any) -> _Noted:
        compiled, *_ = kernel.device_caches[device]
        compiled[key] = _Noted(TritonLaunch(kernel.__name__, key), launches)
        stack.callback(compiled.pop, key)
        return compiled[key]

    with ExitStack() as stack:
        stack.enter_context(without_tuning())
        stack.enter_context(mock.patch.object(JITFunction, "_do_compile", compile_))
        yield launches


class _Noted:
    """Takes the place of a compiled kernel."""

    function = packed_metadata = None

    def __init__(self, launch: TritonLaunch, launches: list[TritonLaunch]) -> None:
        self._launch, self._launches = launch, launches

    def launch_metadata(self, *_: Any) -> None:
        return None

    def run(self, *arguments: Any) -> None:
        grid = arguments[: len(_GRID_LIMITS)]
        if any(size > limit for size, limit in zip(grid, _GRID_LIMITS, strict=True)):
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument (a grid of {grid})")
        self._launches.append(self._launch)
