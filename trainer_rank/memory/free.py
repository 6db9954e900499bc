"""What a device could really give to new tensors now."""

import functools
from pathlib import Path

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.memory import ledgers
from trainer_rank.memory.cuda_room import CudaRoom

# Each cgroup version's names for limit, usage and reclaimable file cache.
_CGROUP_V1 = "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"
_CGROUP_V2 = "memory.max", "memory.current", "inactive_file"


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return _cuda_room(ledgers.resolve(device)).free_bytes()
    free = host_free_bytes(Path("/"))
    under_limit = ledgers.ledger(device).headroom_bytes()
    return max(0, free if under_limit is None else min(free, under_limit))


def make_room(device: torch.device, nbytes: int) -> None:
    """Keeps physical memory free for CUDA's libraries while `nbytes` more go to tensors."""
    if device.type == "cuda":
        _cuda_room(ledgers.resolve(device)).make_room(nbytes)


@functools.cache
def _cuda_room(device: torch.device) -> CudaRoom:
    return CudaRoom(device)


def host_free_bytes(root: Path) -> int:
    """Available memory, held to what this process's cgroup and each of its ancestors allow."""
    system = _fields(root / "proc/meminfo")
    if not system.keys() & {"MemAvailable:", "MemFree:"}:
        raise TrainerRankRuntimeSupportError(
            f"Cannot tell how much memory is free: {root / 'proc/meminfo'} is missing, or has "
            "neither MemAvailable nor MemFree."
        )
    # Old kernels and some sandboxes give no estimate of their own.
    fallback = system.get("MemFree:", 0) + system.get("Inactive(file):", 0)
    free = system.get("MemAvailable:", fallback) * 1024
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, usage_file, cache_field = _CGROUP_V1 if controllers else _CGROUP_V2
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / controllers / level.relative_to("/")
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
            cache = _fields(folder / "memory.stat").get(cache_field, 0)
            free = min(free, limit - max(0, usage - cache))
    return free


def _fields(path: Path) -> dict[str, int]:
    rows = map(str.split, _lines(path))
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdigit()}


def _lines(path: Path) -> list[str]:
    return path.read_text().splitlines() if path.exists() else []
