"""Runs the real CuPy on the simulated runtime.

CuPy links the CUDA runtime statically, so preloading does not reach it. Its modules call that
runtime through a table of function pointers, which they read once, on import. The entries that
allocation needs are pointed at the simulated runtime first. Kernels still do not run.
"""

import ctypes
import sys
from ctypes import byref, c_int, c_size_t, c_ssize_t, c_uint, c_void_p, py_object

from tests.cuda.blocks import runtime

destroyed_streams = []


def import_cupy():
    from cupy_backends.cuda.api import runtime as table

    assert "cupy" not in sys.modules
    host = runtime()

    def result(kind, function, *arguments):
        value = kind()
        assert function(byref(value), *arguments) == 0
        return value.value

    def new_stream(flags=0, priority=0):
        return result(c_void_p, host.cudaStreamCreateWithPriority, flags, priority)

    entries = {
        "getDevice": (lambda: result(c_int, host.cudaGetDevice), c_int),
        "getDeviceCount": (lambda: result(c_int, host.cudaGetDeviceCount), c_int),
        "setDevice": (host.cudaSetDevice, py_object, c_int),
        "malloc": (lambda n: result(c_void_p, host.cudaMalloc, c_size_t(n)), c_ssize_t, c_size_t),
        "free": (lambda pointer: host.cudaFree(c_void_p(pointer)), py_object, c_ssize_t),
        "streamCreate": (new_stream, c_ssize_t),
        "streamCreateWithFlags": (new_stream, c_ssize_t, c_uint),
        "streamCreateWithPriority": (new_stream, c_ssize_t, c_uint, c_int),
        "streamDestroy": (destroyed_streams.append, py_object, c_ssize_t),
    }
    for name, (function, *signature) in entries.items():
        callback = ctypes.PYFUNCTYPE(*signature)(function)
        ctypes.pythonapi.Py_IncRef(py_object(callback))  # CuPy may call it during shutdown
        ctypes.pythonapi.PyCapsule_SetPointer(py_object(table.__pyx_capi__[name]), callback)

    import cupy

    return cupy
