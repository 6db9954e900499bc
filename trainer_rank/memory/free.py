"""What a device could really give to new tensors now."""

from pathlib import Path

import torch

from trainer_rank.memory import ledgers

# cuBLAS, NCCL and lazily loaded kernels allocate outside PyTorch.
CUDA_RESERVE_BYTES = 512 * 2**20

# Where each cgroup version is mounted, and its names for limit, usage and reclaimable file cache.
_CGROUPS = {
    "": ("", "memory.max", "memory.current", "inactive_file"),
    "memory": ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return max(0, _cuda_free_bytes(device))
    free = host_free_bytes(Path("/"))
    under_limit = ledgers.ledger(device).headroom_bytes()
    return max(0, free if under_limit is None else min(free, under_limit))


def _cuda_free_bytes(device: torch.device) -> int:
    physical, total = torch.cuda.mem_get_info(device)
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, active, fragments = (
        int(stats[name]["all"]["current"])
        for name in ("reserved_bytes", "active_bytes", "inactive_split_bytes")
    )
    allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
    growth = min(physical - CUDA_RESERVE_BYTES, allowed - reserved)
    # A cached segment can be reused or returned whole. A gap in a used one may fit nothing.
    return growth + reserved - active - fragments


def host_free_bytes(root: Path) -> int:
    """Available memory, held to what this process's cgroup and each of its ancestors allow."""
    free = _fields(root / "proc/meminfo")["MemAvailable:"] * 1024
    membership = root / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, group = line.split(":", 2)
        if controllers not in _CGROUPS:
            continue
        mount, limit_file, usage_file, cache_field = _CGROUPS[controllers]
        for level in (Path(group), *Path(group).parents):
            folder = root / "sys/fs/cgroup" / mount / level.relative_to("/")
            try:
                limit = int((folder / limit_file).read_text())
                usage = int((folder / usage_file).read_text())
                cache = _fields(folder / "memory.stat").get(cache_field, 0)
            except (OSError, ValueError):  # not mounted here, or "max"
                continue
            free = min(free, limit - usage + cache)
    return free


def _fields(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, path.read_text().splitlines())}
