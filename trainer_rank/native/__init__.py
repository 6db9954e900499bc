"""Finds the compiled extension, or builds it for the torch that is running.

`recipe` says what it is built from. `setup.py` builds it ahead of time if torch can be imported,
and otherwise `cache` does at first use. With a CUDA torch it has the CUDA allocator's hook, which
needs headers but no nvcc. The head's `cuda_kernels` do need nvcc, so they are a library apart.
"""

import functools
import importlib.machinery
from pathlib import Path
from types import ModuleType

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.native import cache
from trainer_rank.native.recipe import BuildError, module_name, recipe

_HERE = Path(__file__).parent


@functools.cache
def extension() -> ModuleType:
    """The extension, built first if need be. Loading it installs the CPU allocator hook."""
    if module := _existing():
        return module
    try:
        return cache.build(recipe(), _why())
    except BuildError as error:
        raise TrainerRankRuntimeSupportError(str(error)) from None


def is_built() -> bool:
    """Whether there is a binary that loads. It stays loaded."""
    return _existing() is not None


def _existing() -> ModuleType | None:
    name = module_name()
    installed = [_HERE / (name + suffix) for suffix in importlib.machinery.EXTENSION_SUFFIXES]
    return cache.load(name, [*installed, cache.binary(name)])


def _why() -> str:
    """Completes "building its extension ..."."""
    reason = f"for torch {torch.__version__}"
    if any(_HERE.glob(f"{module_name()}.*")) or cache.binary(module_name()).is_file():
        return f"{reason} (the one that is there does not load on this machine)"
    if any(_HERE.glob("_C_*.so")):
        return f"{reason} (the installed one is for another torch, Python or source)"
    return reason
