"""Counts the bytes that offloading moves."""

from dataclasses import dataclass


@dataclass
class Traffic:
    """Running totals, which every store of one `TrainerRank` adds to."""

    written_bytes: int = 0  # from the device to host memory or files
    read_bytes: int = 0  # and back
