"""Opens meters on the native ledgers.

A *ledger* is the record of one device's live blocks, which a hook in PyTorch's allocator keeps
current. A *meter* measures a ledger from the moment that it opens. `csrc/memory/ledger.h` has
the contract of both, and the meaning of each field of a `Reading`.

Nothing here resets PyTorch's own peak counters. So the `cudaMallocAsync` allocator is refused: it
has no hook, and those counters are its only peak.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Protocol, cast

import torch

from trainer_rank import native
from trainer_rank.errors import TrainerRankRuntimeSupportError

# The CPU hook does not see a tensor that is older than itself being freed, so it goes in early.
if native.is_built():
    native.extension()


class Reading(Protocol):
    current_bytes: int
    peak_bytes: int
    child_peak_bytes: int
    own_bytes: int
    own_peak_bytes: int
    other_threads_bytes: int
    other_threads_child_peak_bytes: int
    failures: int
    failed_peak_bytes: int


class Meter(Protocol):
    def read(self) -> Reading: ...
    def reset_child(self) -> None: ...
    def close(self) -> None: ...
    def events(self) -> list[int]: ...
    def event_count(self) -> int: ...
    def unrelated_events(self) -> list[int]: ...


class Ledger(Protocol):
    def level_bytes(self) -> int: ...
    def headroom_bytes(self) -> int | None: ...


def resolve(device: torch.device | str | int) -> torch.device:
    """`device` with its index. Naming a CUDA device initialises CUDA: the hook needs that."""
    device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if device.type == "cpu":
        return torch.device("cpu")
    if device.type != "cuda":
        raise TrainerRankRuntimeSupportError(
            f"Memory can be measured on 'cpu' and 'cuda' only; found {device.type!r}."
        )
    if torch.version.cuda is None or not torch.cuda.is_available():
        raise TrainerRankRuntimeSupportError(
            f"Cannot measure {device}: torch {torch.__version__} sees no NVIDIA GPU."
        )
    torch.cuda.init()
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())


def ledger(device: torch.device, *, reserved: bool = False) -> Ledger:
    """The ledger of the device's tensors or, with `reserved`, of the CUDA allocator's segments."""
    extension = native.extension()
    try:
        if device.type == "cpu":
            return cast(Ledger, extension.cpu_ledger())
        if reserved:
            return cast(Ledger, extension.cuda_reserved_ledger(device.index))
        return cast(Ledger, extension.cuda_requested_ledger(device.index))
    except RuntimeError as error:
        raise TrainerRankRuntimeSupportError(f"Cannot measure {device}: {error}.") from None


def held_to(device: torch.device, limit_bytes: int) -> AbstractContextManager[object]:
    """On the CPU, this thread's allocations beyond the limit raise. CUDA's cannot be refused.

    What other threads allocate meanwhile does not count.
    """
    if device.type != "cpu":
        return nullcontext()
    return meter(device, limit_bytes=limit_bytes, limit_this_thread=True)


def open_meter(device: torch.device, *, reserved: bool = False, **options: int | bool) -> Meter:
    """A meter that the caller closes. `options` are those of the native `Meter`."""
    opened: Meter = native.extension().Meter(ledger(device, reserved=reserved), **options)
    return opened


@contextmanager
def meter(device: torch.device, **options: int | bool) -> Iterator[Meter]:
    opened = open_meter(device, reserved=False, **options)
    try:
        yield opened
    finally:
        opened.close()
