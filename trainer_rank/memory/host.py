"""What the host's memory and disks have free for offloaded state, and this rank's share of it."""

import os
from pathlib import Path

import torch

from trainer_rank.memory.free import host_free_bytes
from trainer_rank.utils.simulation import simulated_host_free_bytes

# Left for the rest of the process, and for others: pinned memory can never be swapped out.
_RESERVE_PERCENT = 10
_IN_MEMORY = "tmpfs", "ramfs", "devtmpfs"
# How many ranks run on this host, as torchrun or accelerate, Open MPI, and MPICH say it.
_LOCAL_RANKS = "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"


def memory_free_bytes() -> int:
    return max(0, host_free_bytes(Path("/")))


def pinnable_bytes() -> int:
    simulated = simulated_host_free_bytes()
    return memory_free_bytes() if simulated is None else simulated


def disk_free_bytes(folder: Path) -> int:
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
    kinds = (line.partition(" - ")[2].split()[0] for line in mounts if line.split()[2] == number)
    return next(kinds, None) in _IN_MEMORY


def share_of(free_bytes: int, cached_bytes: int = 0) -> int:
    """All the ranks of a host may see the same bytes free at once, so each counts on a part of
    them, and on what it has cached itself."""
    return (free_bytes // local_ranks() + cached_bytes) * (100 - _RESERVE_PERCENT) // 100


def free_bytes_for(share_bytes: int) -> int:
    """What must be free for every rank to have a share of this size."""
    return -(-share_bytes * 100 // (100 - _RESERVE_PERCENT)) * local_ranks()


def local_ranks() -> int:
    """The ranks on this host. If the launcher does not say, it is as many as there could be."""
    for variable in _LOCAL_RANKS:
        if (value := os.environ.get(variable, "")).isdecimal() and int(value):
            return int(value)
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return 1
    ranks = torch.distributed.get_world_size()
    gpus = torch.cuda.device_count()  # a rank that sees only one may have been given its own
    return min(ranks, gpus) if gpus > 1 else ranks
