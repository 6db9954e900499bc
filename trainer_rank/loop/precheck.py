"""Finds the items that can never fit, before a call has added any gradient."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.loss_profile import signature_entry
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.loop.admission import Admission
from trainer_rank.loop.pending import PendingItems
from trainer_rank.planning.batching import plan_micro_batch
from trainer_rank.planning.item import plan_item
from trainer_rank.planning.plan import ForwardKey
from trainer_rank.requests import Request


@dataclass(frozen=True)
class Verdict:
    # Each item that cannot fit, with its smallest plan.
    refused: dict[int, Admission]
    # Items that fit only while no gradients exist, as one micro-batch that has to run first.
    first: Admission | None = None


def precheck(pending: PendingItems, memory_model: MemoryModel, limit_bytes: int) -> Verdict:
    """Checks every pending item against the memory that it will have when its turn comes.

    That is less than there is now: the first backward makes the parameter gradients, and they stay.
    Only measured figures count here, so nothing is refused on a guess.
    """
    memory_model = replace(memory_model, bound=Bound.LOWER)
    too_large = _too_large_beside_gradients(pending, memory_model, limit_bytes)
    refused, only_first = {}, []
    for index in (index for index in pending.indices if index in too_large):
        alone = _admit_alone(index, pending, memory_model, limit_bytes)
        if alone.fits:
            only_first.append(index)
        else:
            refused[index] = alone
    if not only_first:
        return Verdict(refused)
    candidates = pending.with_empty_items(only_first)
    plan = plan_micro_batch(candidates, pending.items, pending.prefixes, memory_model, limit_bytes)
    refused |= {index: too_large[index] for index in only_first if index not in plan.items}
    return Verdict(refused, Admission(plan, memory_model, limit_bytes))


def _too_large_beside_gradients(
    pending: PendingItems, memory_model: MemoryModel, limit_bytes: int
) -> dict[int, Admission]:
    """The items that do not fit once the other items have made their gradients.

    Planning every item of a large call would take too long. Memory does not fall as an item grows,
    so one that is smaller in every respect than another that fits is not planned.
    """
    keys = {index: _forward_keys(pending.items[index]) for index in pending.indices}
    users = Counter(key for own in keys.values() for key in own)
    sizes = {index: _sizes(index, pending, memory_model) for index, own in keys.items() if own}
    fitting: defaultdict[Hashable, list[tuple[int, ...]]] = defaultdict(list)
    too_large = {}
    for index in sorted(sizes, key=sizes.__getitem__, reverse=True):
        item = pending.items[index]
        alike = fitting[frozenset((one.adapter, signature_entry(one)) for one in item)]
        is_smaller = any(all(map(int.__le__, sizes[index], other)) for other in alike)
        if is_smaller and memory_model.profile.floors.loss_memory(item) is None:
            continue
        others = [key for key, count in users.items() if count > 1 or key not in keys[index]]
        gradient_bytes = memory_model.plan_memory.new_gradients(others)
        later = memory_model.after_backward(others)
        admission = _admit_alone(index, pending, later, max(0, limit_bytes - gradient_bytes))
        if admission.fits:
            alike.append(sizes[index])
        else:
            too_large[index] = replace(admission, reserved_gradient_bytes=gradient_bytes)
    return too_large


def _admit_alone(
    index: int, pending: PendingItems, memory_model: MemoryModel, limit_bytes: int
) -> Admission:
    item, prefixes = pending.items[index], pending.prefixes
    plan = plan_item(index, item, prefixes, memory_model, limit_bytes, first_fit_wins=True)
    return Admission(plan, memory_model, limit_bytes)


def _forward_keys(item: Sequence[Request]) -> set[ForwardKey]:
    return {(request.adapter, request.grad) for request in item}


def _sizes(index: int, pending: PendingItems, memory_model: MemoryModel) -> tuple[int, ...]:
    item = pending.items[index]
    lengths = [len(request.tokens) for request in item]
    rows = lengths[0] if len(item) == 1 else sum(one.rows for one in pending.prefixes.trees(item))
    output_bytes = memory_model.plan_memory.item_output_bytes(item)
    scored = sum(len(request.spec.scored) for request in item)
    return max(lengths), rows, sum(lengths), len(item), output_bytes, scored
