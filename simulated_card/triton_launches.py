"""Notes the launches of Triton's kernels, in place of compiling and tuning them.

The simulated card can load a real compiled kernel, but would only drop it, and a library such as
flash-linear-attention takes minutes to tune. All of that library's Python still runs: its checks,
its allocations, its copies and its grids. So does Triton's own choice of what to compile.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

from triton.runtime import Autotuner, JITFunction, driver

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
    launches = []

    def run(kernel: JITFunction, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        *_, bind = kernel.device_caches[driver.active.get_current_device()]
        arguments, specialization, options = bind(*args, **kwargs)
        sizes = grid(arguments) if callable(grid) else grid
        if any(size > limit for size, limit in zip(sizes, _GRID_LIMITS, strict=False)):
            raise RuntimeError(f"Triton Error [CUDA]: invalid argument (a grid of {sizes})")
        launches.append(TritonLaunch(kernel.__name__, f"{specialization} {options}"))

    with without_tuning(), mock.patch.object(JITFunction, "run", run):
        yield launches
