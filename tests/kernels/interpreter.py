"""Runs other libraries' real Triton kernels on the CPU, in Triton's interpreter.

That has to be chosen before the kernels are defined, so each test's body gets a fresh process. The
interpreter has no bfloat16, and takes a time for each thread block: keep the shapes tiny.
"""

import functools
import importlib
import warnings

from tests.isolated import run_isolated
from trainer_rank import TrainerRankWarning


def run_interpreted(function, *args):
    env = {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
    run_isolated(_interpreted, function.__module__, function.__name__, args, env=env)


def _interpreted(module, name, args):
    import triton.language as tl
    from triton.language.extra import libdevice
    from triton.runtime import interpreter

    from simulated_card.triton_launches import without_tuning

    # Liger needs two things that compiled kernels have and the interpreter lacks: this function,
    # and that a float argument arrives as a tensor.
    libdevice.rsqrt = lambda x: tl.rsqrt(x)
    interpreter._implicit_cvt = functools.singledispatch(interpreter._implicit_cvt)
    interpreter._implicit_cvt.register(float, lambda number: tl.full((), number, tl.float32))
    warnings.simplefilter("error", TrainerRankWarning)
    with without_tuning():
        getattr(importlib.import_module(module), name)(*args)
