"""The ways in which a plan spends time to save memory, and how often a run took each."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from trainer_rank.cli.report.markup import Markup, counted, number, size, table
from trainer_rank.cli.report.records import Record


class Saving(NamedTuple):
    label: str
    amount: Callable[[Record], int]
    words: Callable[[int], str]
    price: str


_SAVINGS = (
    Saving(
        "Recomputed",
        lambda record: record.recomputed_layers,
        lambda count: counted(count, "layer"),
        "Those layers ran their forward again in backward.",
    ),
    Saving(
        "Replayed",
        lambda record: record.replayed_count,
        lambda count: counted(count, "child", "children"),
        "Those children ran their whole forward again in backward.",
    ),
    Saving(
        "Chunked",
        lambda record: record.chunk_count,
        lambda count: counted(count, "chunk"),
        "A request or a group ran in parts, each from the state of the earlier ones.",
    ),
    Saving(
        "Offloaded",
        lambda record: record.offloaded_bytes,
        size,
        "The chunks' state waited in host memory or in files.",
    ),
)


def savings_table(ran: Sequence[Record]) -> Markup | None:
    """A row for each way that any of these micro-batches took, or None if they took none."""
    rows = []
    for saving in _SAVINGS:
        if amounts := [amount for amount in map(saving.amount, ran) if amount]:
            share, most = f"{len(amounts) / len(ran):.0%}", saving.words(max(amounts))
            rows.append([saving.label, number(len(amounts)), share, most, saving.price])
    headings = ["", "Micro-batches", "Share", "Most in one", ""]
    return table(headings, rows, range(1, 4)) if rows else None
