"""The sizes of a micro-batch that a loss's memory can be in proportion to."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from trainer_rank.requests import Request

# The kinds of request in a micro-batch, such as {"targets", "targets+logits+no_grad"}. We cannot
# see the caller's code, so micro-batches with one signature are taken to have one loss.
OutputSignature = frozenset[str]
Sizes = tuple[int, ...]  # as `loss_sizes` returns them


class LossSizes(NamedTuple):
    """Profiles store these in this order."""

    output_bytes: int  # a loss that concatenates the outputs
    item_bytes: int  # of the largest item: one that works on an item at a time
    request_bytes: int  # of the largest request
    padded_bytes: int  # one that pads the outputs to the largest
    requests: int  # one that pads to a fixed width
    scored_rows: int  # one that selects the rows with targets
    tokens: int  # a teacher or a reward model, which reads the inputs
    padded_tokens: int  # one that pads the inputs to the micro-batch's longest
    call_padded_tokens: int  # or to the call's longest, as `to_padded` does
    padded_pairs: int  # a padded teacher's mask and attention scores

    @property
    def is_ragged(self) -> bool:
        return self.padded_tokens > self.tokens


def signature_entry(request: Request) -> str:
    return request.spec.kinds if request.grad else f"{request.spec.kinds}+no_grad"


def signature_of(requests: Iterable[Request]) -> OutputSignature:
    return frozenset(map(signature_entry, requests))


def is_part_of(entry: str, other: str) -> bool:
    """Whether `other` has all the outputs of `entry`, in the same gradient mode."""
    few, many = set(entry.split("+")), set(other.split("+"))
    return few <= many and "no_grad" not in many - few


def loss_sizes(
    requests: Sequence[Request],
    signature: OutputSignature,
    longest_in_call: int,
    outputs: Callable[[Request], tuple[str, int]],
) -> Sizes:
    """`LossSizes`, followed by the output bytes of each entry if `signature` has several.

    `outputs` gives the entry of `signature` that a request counts for, and its output bytes.
    """
    by_item: Counter[int] = Counter()
    by_entry = dict.fromkeys(sorted(signature), 0)
    largest = 0
    for request in requests:
        entry, nbytes = outputs(request)
        by_item[request.item] += nbytes
        by_entry[entry] += nbytes
        largest = max(largest, nbytes)
    lengths, count = [request.spec.length for request in requests], len(requests)
    sizes = LossSizes(
        output_bytes=by_item.total(),
        item_bytes=max(by_item.values()),
        request_bytes=largest,
        padded_bytes=count * largest,
        requests=count,
        scored_rows=sum(len(request.spec.scored) for request in requests),
        tokens=sum(lengths),
        padded_tokens=count * max(lengths),
        call_padded_tokens=count * max(longest_in_call, *lengths),
        padded_pairs=count * max(lengths) ** 2,
    )
    each_entry = by_entry.values() if len(by_entry) > 1 else ()
    return tuple(max(1, size) for size in (*sizes, *each_entry))


def named(sizes: Sizes) -> LossSizes:
    return LossSizes(*sizes[: len(LossSizes._fields)])


def size_count(signature: OutputSignature) -> int:
    return len(LossSizes._fields) + (len(signature) if len(signature) > 1 else 0)
