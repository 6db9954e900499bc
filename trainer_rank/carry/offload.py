"""The `offload=` option: where carried state may wait, and how much room there is."""

import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import torch

from trainer_rank.carry.file_store import FileStore
from trainer_rank.carry.pinned_store import SLAB_BYTES, PinnedStore, slabs
from trainer_rank.carry.store import Store
from trainer_rank.memory import host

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
            share = host.share_of(host.pinnable_bytes(), slabs.cached_bytes())
            return share - share % SLAB_BYTES
        if self.folder is None:
            return 0
        share = host.share_of(host.disk_free_bytes(self.folder))
        if host.is_in_memory(self.folder):
            tensor_bytes = device_limit_bytes if device.type == "cpu" else 0
            share = min(share, host.share_of(host.memory_free_bytes()) - tensor_bytes)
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
