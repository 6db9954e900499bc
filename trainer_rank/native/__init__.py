"""Finds the compiled extension, or builds it for the torch that is running."""

import functools
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.native.recipe import BuildError, module_name, recipe


@functools.cache
def extension() -> ModuleType:
    """The extension, built first if need be. Loading it installs the CPU allocator hook."""
    name = module_name()
    path = _find(name) or _build(name)
    if name in sys.modules:  # torch imports what it builds
        return sys.modules[name]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def is_built() -> bool:
    return _find(module_name()) is not None


def _cache_dir(name: str) -> Path:
    root = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return Path(root) / "trainer_rank" / name


def _find(name: str) -> Path | None:
    for suffix in importlib.machinery.EXTENSION_SUFFIXES:
        if (path := Path(__file__).with_name(name + suffix)).is_file():
            return path
    finished = (_cache_dir(name) / "finished").exists()
    return _cache_dir(name) / f"{name}.so" if finished else None


def _build(name: str) -> Path:
    import filelock
    import ninja
    from torch.utils import cpp_extension

    try:
        build = recipe()
    except BuildError as error:
        raise TrainerRankRuntimeSupportError(str(error)) from None
    folder = _cache_dir(name)
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / "build.lock"):
        if not (folder / "finished").exists():
            print(f"trainer_rank: building its extension once, in {folder}", file=sys.stderr)
            # torch's own lock is a plain file, which a killed build leaves behind for ever.
            (folder / "lock").unlink(missing_ok=True)
            # ninja is not on the path in a virtual environment that was never activated.
            os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", ""), ninja.BIN_DIR])
            sys.modules[name] = cpp_extension.load(
                name,
                build.sources,
                extra_cflags=build.compile_flags,
                extra_ldflags=build.link_flags,
                extra_include_paths=build.include_dirs,
                build_directory=str(folder),
                with_cuda=False,  # the CUDA hook needs headers and c10_cuda, but no nvcc
            )
            (folder / "finished").touch()
    return folder / f"{name}.so"
