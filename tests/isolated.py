"""Runs a test's body in a fresh interpreter: allocator hooks and CUDA's state are global."""

import inspect
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]
# The garbage collector would look through the libraries' objects several times as they load.
_CALL = """
import gc
gc.disable()
from {module} import {name} as function
gc.collect()
gc.enable()
function(*{args!r})
"""


def run_isolated(function, *args, env=None):
    module = inspect.getmodule(function).__name__
    code = _CALL.format(module=module, name=function.__name__, args=args)
    return run_python(["-c", code], env=env)


def run_python(arguments, env=None, cwd=ROOT, timeout=500):
    result = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert result.returncode == 0, f"exit {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def exit_at_once():
    """For a body that ends with a CUDA backward: if the interpreter shuts down while autograd's
    thread is still letting go of Python objects, PyTorch aborts."""
    os._exit(0)
