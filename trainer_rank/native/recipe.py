"""What the extension is built from, and how: the one list that setup.py, CMake and the loader use.

This file imports nothing from the package, because setup.py and CMake run it by path.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sysconfig
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch

SOURCES = (
    "bindings.cpp",
    "memory/ledger.cpp",
    "memory/cpu_hook.cpp",
    "head/cpu_rows.cpp",
    "head/operators.cpp",
)
CUDA_SOURCES = ("memory/cuda_hook.cpp",)

# Without -fopenmp, at::parallel_for is silently serial. Without -fno-trapping-math, GCC does not
# vectorise a loop that has a conditional in it.
_COMPILE_FLAGS = ("-O3", "-g0", "-fopenmp", "-fno-trapping-math", "-fvisibility=hidden")
_CUDA_HEADERS = ("cuda.h", "cuda_runtime.h", "crt/host_config.h")


class BuildError(RuntimeError):
    """Something that the build needs is missing."""


@dataclass(frozen=True)
class Recipe:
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
    digest = hashlib.sha256(repr(tied_to).encode())
    for path in sorted(source_dir().rglob("*")):
        if path.suffix in (".h", ".cpp"):
            digest.update(path.read_bytes())
    return f"_C_{digest.hexdigest()[:12]}"


def recipe() -> Recipe:
    """The build for the torch that is installed. A GPU need not be visible."""
    compiler = os.environ.get("CXX", "c++")
    if shutil.which(compiler.split()[0]) is None:
        raise BuildError(
            f"trainer_rank needs a C++ compiler to build its extension, and {compiler!r} was not "
            "found. Install g++, or set CXX."
        )
    sources = list(SOURCES)
    include_dirs = [source_dir()]
    compile_flags = list(_COMPILE_FLAGS)
    link_flags = ["-fopenmp"]
    if torch.version.cuda is not None:
        sources += CUDA_SOURCES
        include_dirs.append(find_cuda_headers(torch.version.cuda, list(_cuda_homes())))
        compile_flags.append("-DTRAINER_RANK_CUDA")
        link_flags.append("-lc10_cuda")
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


def find_cuda_headers(cuda_version: str, homes: list[Path]) -> Path:
    """The first include folder that is complete, and of the same major version as torch's CUDA."""
    major = int(cuda_version.split(".")[0])
    problems = []
    for include in dict.fromkeys(home / "include" for home in homes):
        missing = [header for header in _CUDA_HEADERS if not (include / header).is_file()]
        if missing:
            problems.append(f"{include} lacks {', '.join(missing)}")
            continue
        found = re.search(r"#define CUDA_VERSION (\d+)", (include / "cuda.h").read_text("latin-1"))
        if found and int(found[1]) // 1000 != major:
            problems.append(f"{include} is CUDA {int(found[1]) // 1000}")
            continue
        return include
    raise BuildError(
        f"This torch was built for CUDA {cuda_version}, so trainer_rank needs the CUDA {major} "
        f"headers for its allocator hook. Looked in: {'; '.join(problems)}. Install the CUDA "
        f"{major} toolkit, or set CUDA_HOME to one."
    )


def _cuda_homes() -> Iterator[Path]:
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
    # NVIDIA's wheels, which a CUDA torch installs beside itself.
    wheels = Path(torch.__file__).parents[1] / "nvidia"
    yield from sorted(wheels.glob("cu[0-9][0-9]"))
    yield from wheels.glob("cuda_runtime")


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
