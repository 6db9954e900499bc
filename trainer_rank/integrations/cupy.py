"""Lets CuPy share a device with PyTorch, so that budgets, trackers and floors count its arrays."""

from collections.abc import Callable

from trainer_rank.memory import ledgers

__all__ = ["use_torch_allocator"]


def use_torch_allocator() -> "_AllocatorHandle":
    """Makes CuPy allocate from PyTorch's CUDA cache, on every thread and device.

    To put the previous allocator back, use the result in a `with` statement or call its `close()`.
    Arrays stay valid either way. If CuPy already allocates from PyTorch, both do nothing.

    Running out of memory raises an error that is both `torch.OutOfMemoryError` and CuPy's
    `OutOfMemoryError`.
    """
    try:
        from trainer_rank.integrations import _cupy_allocator
    except ModuleNotFoundError as error:
        if error.name != "cupy":
            raise
        raise ModuleNotFoundError(
            "use_torch_allocator() needs CuPy. Install it with: pip install 'trainer-rank[cupy]' "
            "(for CUDA 13), or the CuPy build for your CUDA version.",
            name="cupy",
        ) from None
    ledgers.resolve("cuda")
    return _AllocatorHandle(_cupy_allocator.install())


class _AllocatorHandle:
    """Puts CuPy's previous allocator back on `close()`, or at the end of a `with` block."""

    def __init__(self, restore: Callable[[], None]) -> None:
        self.close = restore

    def __enter__(self) -> "_AllocatorHandle":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
