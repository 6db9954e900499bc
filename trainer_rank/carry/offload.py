"""The `offload=` option: where carried state may wait, and how much room this rank has there."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from trainer_rank.carry.stores import SLAB_BYTES, FileStore, PinnedStore, Store, slabs
from trainer_rank.memory.free import host_free_bytes
from trainer_rank.utils.device import simulated_host_free_bytes

# Left for the rest of the process, and for others: pinned memory can never be swapped out.
_RESERVE_PERCENT = 10
_IN_MEMORY = "tmpfs", "ramfs", "devtmpfs"
# How many ranks run on this host, as torchrun or accelerate, Open MPI, and MPICH say it.
_LOCAL_RANKS = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"
_CHOICES = 'offload must be "auto", False or the path of a folder'


@dataclass(frozen=True)
class Offload:
    """Makes the stores of one `TrainerRank`'s offloaded trees. The default offloads nowhere."""

    to_host: bool = False  # if the model is on a GPU
    folder: Path | None = None

    @classmethod
    def parse(cls, value: object) -> Self:
        if isinstance(value, bool | np.bool_) and not value:
            return cls()
        if isinstance(value, str) and value == "auto":
            return cls(to_host=True)
        return cls(folder=_writable_folder(value))

    def uses_host(self, device: torch.device) -> bool:
        return self.to_host and device.type == "cuda"

    def limit_bytes(self, device: torch.device, device_limit_bytes: int) -> int:
        """How much state this process may offload now, while the device fills up to its limit."""
        if self.uses_host(device):
            share = _share_of(_pinnable_bytes(), slabs.cached_bytes())
            return share - share % SLAB_BYTES
        if self.folder is None:
            return 0
        share = _share_of(_disk_free_bytes(self.folder))
        if is_in_memory(self.folder):
            tensor_bytes = device_limit_bytes if device.type == "cpu" else 0
            share = min(share, _share_of(memory_free_bytes()) - tensor_bytes)
        return max(0, share)

    def store(self, device: torch.device) -> Store:
        """A new, empty store for one tree."""
        if self.folder is not None:
            return FileStore(self.folder, device)
        assert self.uses_host(device), "a plan was offloaded, though there was no room"
        return PinnedStore(device)


def _writable_folder(value: object) -> Path:
    """The absolute path, which a later change of directory does not affect.

    A missing folder is not made, or "cpu" and "off" would quietly become folders.
    """
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{_CHOICES}; found {value!r}")
    typed = os.fsdecode(value)
    folder = os.path.realpath(os.path.expanduser(typed))
    if not typed:
        raise ValueError(f"{_CHOICES}; found ''")
    try:
        with tempfile.TemporaryFile(dir=folder):
            return Path(folder)
    except OSError as error:
        why = f"no file can be made in {folder} ({error.strerror})"
    if not os.path.isdir(folder):
        why = f"{folder} {'is not a folder' if os.path.exists(folder) else 'does not exist'}"
    raise ValueError(f"{_CHOICES}; found {typed!r}, but {why}")


def memory_free_bytes() -> int:
    return max(0, host_free_bytes(Path("/")))


def _pinnable_bytes() -> int:
    simulated = simulated_host_free_bytes()
    return memory_free_bytes() if simulated is None else simulated


def _disk_free_bytes(folder: Path) -> int:
    try:
        disk = os.statvfs(folder)
    except OSError:  # it has been removed
        return 0
    return disk.f_bavail * disk.f_frsize


def is_in_memory(folder: Path) -> bool:
    """Whether files in this folder take the host's memory, as those in /dev/shm do."""
    try:
        device = os.stat(folder).st_dev
        mounts = Path("/proc/self/mountinfo").read_text(errors="replace").splitlines()
    except OSError:
        return False
    number = f"{os.major(device)}:{os.minor(device)}"
    for mount in mounts:
        if mount.split()[2] == number:
            file_system = mount.partition(" - ")[2].split()[0]
            return file_system in _IN_MEMORY
    return False


def _share_of(free_bytes: int, cached_bytes: int = 0) -> int:
    """All the ranks of a host may see the same bytes free at once, so each counts on a part of
    them, and on what it has cached itself."""
    return (free_bytes // local_ranks() + cached_bytes) * (100 - _RESERVE_PERCENT) // 100


def free_bytes_for(share_bytes: int) -> int:
    """What must be free for every rank to have a share of this size."""
    return -(-share_bytes * 100 // (100 - _RESERVE_PERCENT)) * local_ranks()


def local_ranks() -> int:
    """The ranks on this host. If the launcher does not say, it is as many as there could be."""
    for variable in _LOCAL_RANKS:
        value = os.environ.get(variable, "")
        if value.isdecimal() and int(value):
            return int(value)
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 1
    ranks = torch.distributed.get_world_size()
    gpus = torch.cuda.device_count()  # a rank that sees only one may have been given its own
    return min(ranks, gpus) if gpus > 1 else ranks
