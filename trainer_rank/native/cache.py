"""Builds a binary at first use, into the user's cache. The package's folder is never written to.

Each attempt has a folder of its own, and a binary gets its name in one step, once it has loaded. So
neither a build that was killed nor a compiler that outlived it can spoil the next.
"""

import importlib.util
import logging
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from trainer_rank.native.recipe import BuildError, Recipe


def binary(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root).absolute() / "trainer_rank" / name / f"{name}.so"


def load(name: str, paths: Iterable[Path]) -> ModuleType | None:
    """Imports the first of `paths` that loads.

    A file may exist and not load: several machines with different C++ libraries may use one home.
    """
    if name in sys.modules:
        return sys.modules[name]
    for path in filter(os.path.isfile, paths):
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        try:
            module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
        except ImportError:
            continue
        sys.modules[name] = module
        return module
    return None


def build(recipe: Recipe, why: str) -> ModuleType:
    """Builds and imports the extension. Of several processes, one builds and the others wait."""
    import filelock

    target = binary(recipe.name)
    folder = target.parent
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(folder / "build.lock"):
            if module := load(recipe.name, [target]):
                return module
            for killed in folder.glob("attempt-*"):
                shutil.rmtree(killed, ignore_errors=True)
            with tempfile.TemporaryDirectory(
                prefix="attempt-", dir=folder, ignore_cleanup_errors=True
            ) as attempt:
                print(f"trainer_rank: building its extension {why}, in {folder}", file=sys.stderr)
                module = _compile(recipe, attempt, folder / "build.log")
                with open(Path(attempt, target.name), "rb") as built:
                    os.fsync(built.fileno())  # a binary that is cut short crashes the loader
                os.replace(built.name, target)
    except OSError as error:
        raise BuildError(
            f"trainer_rank cannot build its extension in {folder} ({error.strerror or error}). "
            "Set XDG_CACHE_HOME to a folder that can be written."
        ) from None
    module.__file__ = str(target)
    sys.modules[recipe.name] = module
    return module


def _compile(recipe: Recipe, folder: str, log: Path) -> ModuleType:
    import ninja

    # With no GPU in sight, this import warns about a CUDA home that the build does not use.
    logger = logging.getLogger("torch.utils.cpp_extension")
    disabled, logger.disabled = logger.disabled, True
    try:
        from torch.utils import cpp_extension
    finally:
        logger.disabled = disabled

    # Or torch would give a second attempt in this process another module name.
    cpp_extension.JIT_EXTENSION_VERSIONER.entries.pop(recipe.name, None)
    # ninja is not on the path in a virtual environment that was never activated.
    if shutil.which("ninja") is None:
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), ninja.BIN_DIR])
    # torch hands its own folder to the shell unquoted, which fails for a path with a space.
    libraries = cpp_extension.TORCH_LIB_PATH
    Path(folder, "torch_lib").symlink_to(libraries)
    cpp_extension.TORCH_LIB_PATH = "torch_lib"
    try:
        module: ModuleType = cpp_extension.load(
            recipe.name,
            recipe.sources,
            extra_cflags=recipe.compile_flags,
            extra_ldflags=recipe.link_flags,
            extra_include_paths=recipe.include_dirs,
            build_directory=folder,
            with_cuda=False,  # the CUDA hook needs headers and c10_cuda, but no nvcc
        )
    except (RuntimeError, ImportError, subprocess.CalledProcessError) as error:
        log.write_text(f"{error}\n", "utf-8")
        raise BuildError(
            f"trainer_rank could not build its extension: {_cause(str(error))}. {_cure(str(error))}"
            f" The whole output is in {log}"
        ) from None
    finally:
        cpp_extension.TORCH_LIB_PATH = libraries
    log.unlink(missing_ok=True)
    return module


def _cause(output: str) -> str:
    """The compiler's first complaint, out of pages of commands."""
    found = re.search(r"\b(?:error|ld): (.+)", output)
    return (found[1] if found else output.strip().rpartition("\n")[2])[:300].rstrip(".")


def _cure(output: str) -> str:
    if "Python.h" in output:
        return "Install Python's headers (python3-dev)."
    if "Killed signal" in output:
        return "The compiler ran out of memory: set MAX_JOBS=1."
    if "failed to map segment" in output or "No space left" in output:
        return "Set XDG_CACHE_HOME to a folder that has free space, and whose files may be run."
    compiler = os.environ.get("CXX", "c++")
    return f"It needs a C++20 compiler with OpenMP, and used {compiler!r}; CXX chooses another."
