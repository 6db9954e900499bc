"""`trainer-rank doctor`: what is installed, which native parts are loaded, and whether it works."""

import functools
import importlib.util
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
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head import kernels
from trainer_rank.head.project import project_head
from trainer_rank.inputs import ForwardInput
from trainer_rank.integrations.trl import status as trl_status
from trainer_rank.memory import ledgers
from trainer_rank.memory.free import free_bytes
from trainer_rank.memory.tracker import PeakTracker
from trainer_rank.model.from_config import tiny_config, with_dummy_weights
from trainer_rank.rank import TrainerRank
from trainer_rank.utils import private_names
from trainer_rank.utils.checking import Tolerances, relative_difference
from trainer_rank.utils.sizes import format_bytes

_BLOCK_BYTES = 1000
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
    yield _finding("TRL", trl_status)
    yield _finding("CUDA", _cuda)
    yield Finding("C++ compiler", _compiler())

    extension = _finding("Extension", lambda: f"loaded from {native.extension().__file__}")
    yield extension
    if extension.failed:
        yield Finding("Self-test", "not run: it needs the extension")
        return
    for device in (_CPU, _CUDA):
        name = device.type.upper()
        yield _finding(f"{name} allocator hook", functools.partial(_hook, device))
        yield _finding(f"{name} head", functools.partial(_head, device))
    for device in (_CPU, _CUDA) if torch.cuda.is_available() else (_CPU,):
        for test in (_test_tracker, _test_head, _test_loop):
            yield _finding(f"Self-test, {device.type}", functools.partial(test, device))


def _finding(subject: str, check: Callable[[], str]) -> Finding:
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


# The self-tests. Each returns a line that says what it found, or raises.


def _test_tracker(device: torch.device) -> str:
    with PeakTracker(device) as measured:
        torch.empty(_BLOCK_BYTES, dtype=torch.uint8, device=device)
    if (measured.peak_bytes, measured.current_bytes) != (_BLOCK_BYTES, 0):
        raise RuntimeError(f"{_BLOCK_BYTES} bytes that came and went were measured as {measured}")
    return "ok: the tracker counts to the byte"


def _test_head(device: torch.device) -> str:
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (
        torch.randn(rows, 16, generator=generator).to(device).requires_grad_() for rows in (9, 3001)
    )
    targets = torch.randint(len(weight), (len(hidden),), generator=generator).to(device)
    found = project_head(hidden, weight, target_tokens=targets).target_logprobs
    assert found is not None
    expected = _target_logprobs(hidden @ weight.T, targets)
    _compare("the head's logprobs", found, expected)
    gradients = torch.autograd.grad(found.sum(), (hidden, weight))
    expected_gradients = torch.autograd.grad(expected.sum(), (hidden, weight))
    _compare("the head's hidden gradient", gradients[0], expected_gradients[0])
    _compare("the head's weight gradient", gradients[1], expected_gradients[1])
    return "ok: the head gives the values and gradients of full logits"


def _test_loop(device: torch.device) -> str:
    if importlib.util.find_spec("transformers") is None:
        return "not run: the loop needs transformers"
    config = tiny_config()
    model = with_dummy_weights(config, device)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(config.vocab_size, (12, 61), generator=generator).to(device)
    tokens[:, :20] = tokens[0, :20].clone()  # a shared prefix
    loss = _target_logprobs(model(input_ids=tokens[:, :-1]).logits, tokens[:, 1:]).sum()
    expected = torch.autograd.grad(loss, list(model.parameters()))

    requests = [ForwardInput(input_tokens=row[:-1], target_tokens=row[1:]) for row in tokens]
    # Halfway between what one request and all of them need, whatever the device's fixed costs.
    rank = TrainerRank(model)
    budget_bytes = (max(_step(rank, requests[:1])) + max(_step(rank, requests))) // 2
    rank.memory_budget = budget_bytes
    model.zero_grad()
    with PeakTracker(device) as measured:
        count = len(_step(rank, requests))
    found = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    _compare("the loop's gradient", torch.cat(found), torch.cat([g.flatten() for g in expected]))
    used = f"{format_bytes(measured.peak_bytes)} of {format_bytes(budget_bytes)}"
    if measured.peak_bytes > budget_bytes:
        raise RuntimeError(f"the loop took {used}")
    return f"ok: {count} micro-batches give the plain model's gradient, in {used}"


def _step(rank: TrainerRank, requests: list[ForwardInput]) -> list[int]:
    """Runs one training step, and returns the bytes that each micro-batch was admitted for."""
    required = []
    for batch in rank.forward_micro_batches(requests):
        torch.cat([output.target_logprobs for output in batch.outputs]).sum().backward()
        required.append(batch.stats.estimated_required_bytes)
    return required


def _target_logprobs(logits: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return logits.log_softmax(-1).gather(-1, targets[..., None]).squeeze(-1)


def _compare(name: str, found: torch.Tensor, expected: torch.Tensor) -> None:
    error = relative_difference(found.detach(), expected.detach())
    if not error <= Tolerances.DOCTOR:
        raise RuntimeError(f"{name} is off by {error:.1e} of its size")
