"""Finds or builds the head's CUDA kernels, and hands them to the extension."""

import functools
import sys
from pathlib import Path

import torch

from trainer_rank import native
from trainer_rank.native import cache
from trainer_rank.native.recipe import BuildError, compile_kernels, kernels_name


@functools.cache
def load(*, simulated: bool) -> str | None:
    """Returns why the kernels cannot be had, or None once they are loaded. It needs no GPU."""
    if torch.version.cuda is None:
        return "this torch was built without CUDA"
    extension = native.extension()
    try:
        # The simulated card's driver has stand-ins for the kernels, which count their launches.
        path = Path("libcuda.so.1") if simulated else library()
    except (BuildError, OSError) as error:
        return str(error)
    try:
        extension.open_cuda_kernels(str(path))
    except RuntimeError as error:
        return f"the CUDA kernels could not be opened ({error})"
    return None


def library() -> Path:
    """The library that setup.py built, or else one in the user's cache, built if need be."""
    import filelock

    name = kernels_name()
    cached = cache.binary(name.removesuffix(".so"))
    for path in (Path(__file__).with_name(name), cached):
        if path.is_file():
            return path
    cached.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(cached.with_suffix(".lock")):
        if not cached.is_file():
            compile_kernels(cached)
            print(f"trainer_rank: built its CUDA kernels once, as {cached}", file=sys.stderr)
    return cached
