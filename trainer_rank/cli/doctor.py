"""`trainer-rank doctor`: what is installed, which native parts are loaded, and whether it works."""

import functools
import os
import platform
import shutil
import subprocess
from collections.abc import Callable, Iterator
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import torch

import trainer_rank
from trainer_rank import native
from trainer_rank.cli import self_test
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head import kernels
from trainer_rank.integrations.trl import versions as trl_versions
from trainer_rank.memory import ledgers
from trainer_rank.memory.free import free_bytes
from trainer_rank.utils import private_names
from trainer_rank.utils.sizes import format_bytes

_CPU, _CUDA = torch.device("cpu"), torch.device("cuda")
_NO_CUDA = "not built: this torch has no CUDA"


class Finding(NamedTuple):
    """One line of the doctor's output."""

    subject: str
    text: str
    failed: bool = False


def examine() -> Iterator[Finding]:
    """Yields each finding as it is made, so that a slow or crashing check hides no earlier one."""
    folder = Path(trainer_rank.__file__).parent
    yield Finding("trainer_rank", f"{trainer_rank.__version__}, in {folder}")
    system = f"{platform.system()} {platform.machine()}"
    yield Finding("Python", f"{platform.python_version()}, on {system}")
    yield Finding("torch", torch.__version__)
    yield from _refused_features()
    for package in ("transformers", "peft", "accelerate"):
        yield Finding(package, _version(package) or "not installed")
    yield _attempt("TRL", trl_versions.status)
    yield _attempt("CUDA", _cuda)
    yield Finding("C++ compiler", _compiler())

    extension = _attempt("Extension", lambda: f"loaded from {native.extension().__file__}")
    yield extension
    if extension.failed:
        yield Finding("Self-test", "not run: it needs the extension")
        return
    for device in (_CPU, _CUDA):
        name = device.type.upper()
        yield _attempt(f"{name} allocator hook", functools.partial(_hook, device))
        yield _attempt(f"{name} head", functools.partial(_head, device))
    for device in (_CPU, _CUDA) if torch.cuda.is_available() else (_CPU,):
        for test in (self_test.tracker, self_test.head, self_test.loop):
            yield _attempt(f"Self-test, {device.type}", functools.partial(test, device))


def _attempt(subject: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(subject, check())
    except Exception as error:  # a broken installation can raise anything, and that is the finding
        return Finding(subject, f"FAILED: {str(error) or type(error).__name__}", failed=True)


def _refused_features() -> Iterator[Finding]:
    """Those that this torch lacks a name for. If every call needs it, the self-test fails."""
    for feature in private_names.NAMES_IN_TORCH:
        try:
            private_names.require(feature)
        except TrainerRankRuntimeSupportError as error:
            yield Finding("Refused", str(error))


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _cuda() -> str:
    if torch.version.cuda is None:
        return "none: this torch was built without it"
    if not torch.cuda.is_available():
        hidden = os.environ.get("CUDA_VISIBLE_DEVICES")
        why = "" if hidden is None else f" (CUDA_VISIBLE_DEVICES is {hidden!r})"
        return f"{torch.version.cuda}, but torch sees no GPU{why}"
    names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
    gpus = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return f"{torch.version.cuda}, {gpus}, {torch.cuda.get_allocator_backend()} allocator"


def _compiler() -> str:
    """Describes the compiler. A missing one is no failure, since the extension may be built."""
    name = os.environ.get("CXX", "c++")
    try:
        result = subprocess.run([name, "--version"], capture_output=True, timeout=30)
    except (OSError, subprocess.TimeoutExpired):
        return f"{name!r} was not found, or does not run"
    version = result.stdout.decode(errors="replace").partition("\n")[0]
    return f"{version or 'no version'}, at {shutil.which(name)}"


def _hook(device: torch.device) -> str:
    if device == _CUDA and not torch.cuda.is_available():
        return _NO_CUDA if torch.version.cuda is None else "built, but not in use: there is no GPU"
    ledgers.ledger(ledgers.resolve(device))
    return f"loaded; {format_bytes(free_bytes(device))} is free"


def _head(device: torch.device) -> str:
    return _NO_CUDA if device == _CUDA and torch.version.cuda is None else kernels.status(device)
