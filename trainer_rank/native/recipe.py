"""What the extension is built from, and how: the one list that setup.py, CMake and the loader use.

This file imports nothing from the package, because setup.py and CMake run it by path.
"""

import hashlib
import importlib.util
import os
import re
import shutil
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

SOURCES = (
    "bindings.cpp",
    "memory/ledger.cpp",
    "memory/heap.cpp",
    "memory/cpu_hook.cpp",
    "head/cpu_matmul.cpp",
    "head/cpu_rows.cpp",
    "head/operators.cpp",
)
CUDA_SOURCES = ("memory/cuda_hook.cpp", "head/cuda_library.cpp")
# nvcc makes a library of this alone. It has no torch, and the extension opens it at run time.
KERNEL_SOURCE = "head/cuda_kernels.cu"

# Without -fopenmp, at::parallel_for is silently serial. Without -fno-trapping-math, GCC does not
# vectorise a loop that has a conditional in it.
_COMPILE_FLAGS = ("-O3", "-g0", "-fopenmp", "-fno-trapping-math", "-fvisibility=hidden")
# Machine code for Ampere, Ada and Hopper. Turing and newer cards compile the PTX when it is loaded.
_NVCC_FLAGS = (
    "-std=c++17",
    "-O3",
    "-shared",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
    "--threads=0",
    "-gencode=arch=compute_75,code=compute_75",
    "-gencode=arch=compute_80,code=sm_80",
    "-gencode=arch=compute_90,code=[sm_90,compute_90]",
)
_RUNTIME_HEADERS = ("cuda.h", "cuda_runtime.h")
# The runtime's headers include this one, which belongs to nvcc.
_COMPILER_HEADER = "crt/host_config.h"


class BuildError(RuntimeError):
    """Something that the build needs is missing."""


@dataclass(frozen=True)
class Recipe:
    """All that a compiler needs to build the extension."""

    name: str
    sources: list[str]
    include_dirs: list[str]
    compile_flags: list[str]
    link_flags: list[str]


def source_dir() -> Path:
    """`csrc`: inside the package when installed, beside it in a checkout."""
    here = Path(__file__).resolve().parent
    return here / "csrc" if (here / "csrc").is_dir() else here.parents[1] / "csrc"


def module_name() -> str:
    """The extension's name. It holds a digest of all that the binary is tied to, so a binary built
    from other sources, or for another torch or Python, is never picked up."""
    tied_to = (
        torch.__version__,
        torch.version.git_version,
        torch.version.cuda,
        sysconfig.get_config_var("SOABI"),
        _COMPILE_FLAGS,
    )
    return f"_C_{_digest(tied_to, source_dir(), ('.h', '.cpp'))}"


def kernels_name() -> str:
    """The file of the CUDA kernels, with a digest like the extension's."""
    tied_to = torch.version.cuda, sysconfig.get_platform(), _NVCC_FLAGS
    return f"cuda_kernels_{_digest(tied_to, source_dir() / 'head', ('.h', '.cuh', '.cu'))}.so"


def _digest(tied_to: object, folder: Path, suffixes: tuple[str, ...]) -> str:
    digest = hashlib.sha256(repr(tied_to).encode())
    for path in sorted(folder.rglob("*")):
        if path.suffix in suffixes:
            digest.update(path.read_bytes())
    return digest.hexdigest()[:12]


def recipe(toolkits: Iterable[Path] | None = None) -> Recipe:
    """The build for the torch that is installed. A GPU need not be visible.

    The CUDA headers come from one of `toolkits`, which are the machine's by default, or else from
    the wheels that torch has installed.
    """
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler) is None:  # torch runs all of CXX as one program
        raise BuildError(
            f"trainer_rank needs a C++ compiler to build its extension, and {compiler!r} was not "
            "found. Install g++, or set CXX to one program, without arguments."
        )
    sources = list(SOURCES)
    include_dirs = [source_dir()]
    compile_flags = list(_COMPILE_FLAGS)
    link_flags = ["-fopenmp"]
    if torch.version.cuda is not None:
        sources += CUDA_SOURCES
        homes = [*(_toolkits() if toolkits is None else toolkits), *_nvidia_wheels()]
        tritons = _in_package("triton", "backends/nvidia")
        include_dirs += find_cuda_headers(torch.version.cuda, homes, tritons)
        compile_flags.append("-DTRAINER_RANK_CUDA")
        link_flags += ["-lc10_cuda", "-ldl"]
    return Recipe(
        module_name(),
        [str(source_dir() / source) for source in sources],
        [str(path) for path in include_dirs],
        compile_flags,
        link_flags,
    )


def check() -> None:
    """Exits with what is missing, if anything is: pip would bury that in its own output."""
    try:
        recipe()
    except BuildError as error:
        raise SystemExit(str(error)) from None


def compile_kernels(target: Path) -> None:
    """Builds the head's CUDA kernels with nvcc. The file `target` appears whole or not at all."""
    assert torch.version.cuda is not None
    nvcc = find_nvcc(torch.version.cuda, [*_toolkits(), *_nvidia_wheels()])
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        output = Path(folder) / target.name
        command = [nvcc, *_NVCC_FLAGS, f"-I{source_dir()}", source_dir() / KERNEL_SOURCE]
        command += [f"-L{nvcc.parents[1] / 'lib'}", "-o", output]  # where NVIDIA's wheels have it
        result = subprocess.run(list(map(str, command)), capture_output=True, text=True)
        if result.returncode != 0:
            lines = (result.stderr + result.stdout).splitlines() or ["it gave no reason"]
            reason = next((line for line in lines if "error" in line), lines[0])
            raise BuildError(f"{nvcc} could not compile the CUDA kernels: {reason.strip()}")
        output.replace(target)


def find_nvcc(cuda_version: str, homes: list[Path]) -> Path:
    """The first nvcc of the same major version as torch's CUDA, which the driver surely runs."""
    major = cuda_version.split(".")[0]
    others = ""
    for nvcc in dict.fromkeys(home / "bin/nvcc" for home in homes):
        if os.access(nvcc, os.X_OK):
            about = subprocess.run([nvcc, "--version"], capture_output=True, text=True).stdout
            if f"release {major}." in about:
                return nvcc
            others += f" {nvcc} is of another version."
    cure = f"Install the CUDA {major} toolkit, or set CUDA_HOME to one."
    if int(major) >= 13:  # before that, NVIDIA's wheel of this name had no nvcc in it
        cure = f'`pip install "cuda-toolkit[nvcc,cccl]=={cuda_version}.*"` gives one.'
    raise BuildError(
        f"no nvcc for CUDA {major} was found to compile the CUDA kernels.{others} {cure}"
    )


def find_cuda_headers(cuda_version: str, homes: list[Path], lenders: list[Path]) -> list[Path]:
    """The include folder of the first home that has the same major version as torch's CUDA.

    The wheels that torch installs lack nvcc's own headers. Triton has them, so the folder of one
    of `lenders` may follow. It gives nothing else, since it can be of another major version.
    """
    major = int(cuda_version.split(".")[0])
    offered = [lender / "include" for lender in lenders]
    spares = [include for include in offered if (include / _COMPILER_HEADER).is_file()]
    problems = []
    for include in dict.fromkeys(home / "include" for home in homes):
        needed = _RUNTIME_HEADERS if spares else (*_RUNTIME_HEADERS, _COMPILER_HEADER)
        if missing := [header for header in needed if not (include / header).is_file()]:
            problems.append(f"{include} lacks {', '.join(missing)}")
            continue
        found = re.search(r"#define CUDA_VERSION (\d+)", (include / "cuda.h").read_text("latin-1"))
        if found and int(found[1]) // 1000 != major:
            problems.append(f"{include} is CUDA {int(found[1]) // 1000}")
            continue
        return [include] if (include / _COMPILER_HEADER).is_file() else [include, spares[0]]
    raise BuildError(
        f"This torch was built for CUDA {cuda_version}, so trainer_rank needs the CUDA {major} "
        f"headers for its allocator hook. Looked in: {'; '.join(problems)}. Install torch with "
        f"its dependencies, Triton among them, or set CUDA_HOME to a CUDA {major} toolkit."
    )


def _toolkits() -> Iterator[Path]:
    """The folders that may hold a CUDA toolkit, in the order in which they are tried."""
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            yield Path(os.environ[variable])
    if nvcc := shutil.which("nvcc"):
        # The nvcc on the path may be a wrapper script, so ask it where it lives.
        dry_run = subprocess.run(
            [nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True
        )
        if top := re.search(r"^#\$ TOP=(.+)$", dry_run.stderr, re.MULTILINE):
            yield Path(top[1]).resolve()
    yield Path("/usr/local/cuda")


def _nvidia_wheels() -> list[Path]:
    """The parts of a toolkit that pip has installed. Since CUDA 13 they share one folder."""
    return [*_in_package("nvidia", "cu[0-9][0-9]"), *_in_package("nvidia", "cuda_runtime")]


def _in_package(package: str, pattern: str) -> list[Path]:
    """The paths that match inside an installed package, which is not imported."""
    spec = importlib.util.find_spec(package)
    if spec is None:
        return []
    folders = spec.submodule_search_locations or ()
    return [path for folder in folders for path in sorted(Path(folder).glob(pattern))]


def _print_for_cmake() -> None:
    from torch.utils import cpp_extension

    build = recipe()
    variables = {
        "NAME": [build.name],
        "SOURCES": build.sources,
        "INCLUDE_DIRS": build.include_dirs + cpp_extension.include_paths(),
        "LIBRARY_DIRS": cpp_extension.library_paths(),
        "COMPILE_FLAGS": build.compile_flags,
        "LINK_FLAGS": build.link_flags,
    }
    for variable, values in variables.items():
        print(f"set(EXTENSION_{variable} [[{';'.join(values)}]])")


if __name__ == "__main__":
    _print_for_cmake()
