"""For a refusal: whether more room for offloaded state would be enough, and how to get it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

import torch

from trainer_rank.carry import offload
from trainer_rank.carry.offload import Offload
from trainer_rank.carry.stores import whole_slabs
from trainer_rank.loop.admission import Admission
from trainer_rank.planning.item import plan_item
from trainer_rank.planning.plan import requests_of
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.utils.sizes import format_at_least, format_bytes

_UNLIMITED_BYTES = 2**62


@dataclass(frozen=True)
class OffloadShortage:
    """An item would fit on the device, if `needed_bytes` of its state could wait elsewhere."""

    offload: Offload
    device: torch.device
    needed_bytes: int
    limit_bytes: int

    @classmethod
    def of(
        cls, refused: Admission, packing: PackingOptions, offload: Offload, device: torch.device
    ) -> Self | None:
        """Plans the item again with unlimited room. None if that does not help."""
        requests, memory_model = requests_of(refused.plan.children), refused.memory_model
        if not requests or not memory_model.can_chunk:
            return None
        roomy = replace(memory_model, offload_limit_bytes=_UNLIMITED_BYTES)
        prefixes, available = PrefixIndex(requests, packing), refused.available_bytes
        plan = plan_item(refused.plan.items[-1], requests, prefixes, roomy, available)
        needed, limit = plan.estimate.offloaded_bytes, memory_model.offload_limit_bytes
        if plan.required_bytes > available or needed <= limit:
            return None
        return cls(offload, device, needed, limit)

    def findings(self) -> Iterator[str]:
        folder = self.offload.folder
        if self.offload.uses_host(self.device):
            place = "host memory"
        elif folder is None:
            return
        elif not folder.is_dir():
            place = f"{folder}, which no longer exists,"
        elif offload.is_in_memory(folder):
            place = f"{folder}, which is in memory and not on a disk,"
        else:
            place = f"the disk of {folder}"
        ranks = offload.local_ranks()
        share = f" for each of this host's {ranks} ranks" if ranks > 1 else ""
        yield (
            f"It would fit with {format_bytes(self.needed_bytes)} of its state offloaded, but "
            f"{place} has room for {format_bytes(self.limit_bytes)}{share}."
        )

    def suggestion(self) -> str:
        on_disk = format_at_least(offload.free_bytes_for(self.needed_bytes))
        to_disk = f"offload= a folder on a disk with {on_disk} free"
        if self.offload.folder is not None or self.device.type != "cuda":
            return f"Give {to_disk}."
        pinned = format_at_least(offload.free_bytes_for(whole_slabs(self.needed_bytes)))
        action = "Run it where" if self.offload.to_host else 'Pass offload="auto" if'
        return f"{action} the host has {pinned} of memory free, or give {to_disk}."
