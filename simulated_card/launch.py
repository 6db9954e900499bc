"""Builds the simulated runtime, and starts Python on it: `launch.py SCRIPT [ARGUMENTS]`.

It imports torch only in order to build, since that import takes seconds.
"""

import hashlib
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

_HERE = Path(__file__).resolve().parent


def environment(*, drops_kernels: bool) -> dict[str, str]:
    """The variables with which a process takes the simulated runtime for CUDA's.

    Without `drops_kernels` it has only memory, streams and copies, which keep their values. That is
    for tests that compute values on the host, so the library's value checks then stay in force.
    """
    library = _library(drops_kernels)
    return {
        "LD_PRELOAD": _in_front(library, "LD_PRELOAD"),
        "LD_LIBRARY_PATH": _in_front(library.parent, "LD_LIBRARY_PATH"),
        "TRITON_LIBCUDA_PATH": str(library.parent),
        "PYTHONPATH": _in_front(_HERE.parent, "PYTHONPATH"),
        "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES") or "0",
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",  # cuDNN is not simulated
        "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0",  # nor is NVML, which sharing a segment asks
    }


def _in_front(path: Path, variable: str) -> str:
    return os.pathsep.join(filter(None, [str(path), os.environ.get(variable)]))


def _library(drops_kernels: bool) -> Path:
    digest = hashlib.sha256(f"{version('torch')} {drops_kernels}".encode())
    for path in sorted([*_HERE.glob("*.cpp"), *_HERE.glob("*.h")]):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache").absolute()
    library = cache / "trainer_rank" / f"simulated_{digest.hexdigest()[:12]}" / "libcuda.so.1"
    if not library.is_file():
        _compile(library, drops_kernels)
    return library


def _compile(library: Path, drops_kernels: bool) -> None:
    """The file appears whole or not at all, so several processes may build it at once."""
    import torch

    from trainer_rank.native.recipe import BuildError, recipe

    if torch.version.cuda is None:
        raise SystemExit(
            f"The simulated card needs a CUDA build of torch, and {sys.prefix} has "
            f"{torch.__version__}. Without VENV, scripts/simulate-gpu installs one in .venv-cuda."
        )
    try:
        includes = [f"-I{folder}" for folder in recipe().include_dirs]
    except BuildError as error:
        raise SystemExit(str(error)) from None
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-O1", "-shared", "-fPIC", *includes]
    command += [f"-Wl,-soname,{library.name}", str(_HERE / "device.cpp"), str(_HERE / "memory.cpp")]
    if drops_kernels:
        command += ["-DDROPS_KERNELS", str(_HERE / "kernels.cpp")]
    library.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=library.parent) as folder:
        built = Path(folder, library.name)
        subprocess.run([*command, "-o", built], check=True)
        built.replace(library)


if __name__ == "__main__":
    sys.path[0] = str(_HERE.parent)
    variables = os.environ | environment(drops_kernels=True)
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], variables)
