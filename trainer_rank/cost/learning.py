"""Updates the profile from a micro-batch that has run.

Three things are learned: by how much the forwards exceeded the probes, what the loop body took, and
for an item that was split or recomputed, the peak as a floor.
"""

from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.cost.bounds import Bound, Observation
from trainer_rank.cost.loss_profile import (
    LossMemory,
    LossProfile,
    Measured,
    OutputSignature,
    Overrun,
    signature_of,
)
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.plan_memory import PlanBytes
from trainer_rank.cost.profile import Floor
from trainer_rank.cost.profile_keys import item_key
from trainer_rank.cost.retained_graph import second_backward_bytes
from trainer_rank.memory.tracker import ForwardUsage, LossUsage
from trainer_rank.planning.plan import Plan, requests_of

# A prediction that is too low by no more than this fraction is left to the margin. If so small an
# error were learned, extrapolating it to a larger micro-batch would multiply it.
_NOISE = 0.05
# In backward, the probes may be wrong by this fraction before the loss is blamed.
_BACKWARD_NOISE = 0.25
# A forward that takes under this fraction of its prediction casts doubt on the probes.
_FAR_LESS = 0.5
# A micro-batch that ran out of memory is assumed to need this many times what it had asked for.
_BEYOND_A_FAILURE = 1.5
# However much it asked for, one failure makes micro-batches at most this many times smaller.
_MOST_SHRINKAGE = 16
_MAX_SKIPPED_TRIALS = 2

# What the first two loop bodies of one call have left alive.
FirstLeftovers = dict[OutputSignature, list[Observation]]


def learn(
    memory_model: MemoryModel,
    plan: Plan,
    forwards: Sequence[ForwardUsage],
    usage: LossUsage,
    leftover_bytes: int,
    first_leftovers: FirstLeftovers,
) -> bool:
    """Learns from a micro-batch that ran to its end. False if its floor found the table full."""
    children, profile, plan_memory = plan.children, memory_model.profile, memory_model.plan_memory
    requests = requests_of(children)
    signature = signature_of(requests)
    for child, seen in zip(children, forwards, strict=True):
        plan_memory.models[child.key].saw(signature)
        if not child.replayed:
            cost, profiles = plan_memory.child(child), plan_memory.profiles(child)
            recomputes_all = child.recomputed_layers == plan_memory.recomputable_layers
            entry = profiles[-1] if recomputes_all else profiles[0]
            entry.forward_excess.observe(cost.forward, _excess(seen.peak_bytes, cost.forward))
            entry.retained_excess.observe(cost.forward, _excess(seen.retained_bytes, cost.retained))

    plan_bytes = plan_memory.plan(children, Bound.LOWER)
    loss, loss_profile = _whole_loss_memory(memory_model, plan, usage), profile.loss(signature)
    if not _is_a_skipped_trial(loss_profile, plan_bytes, usage):
        sizes = memory_model.loss_model.sizes(requests, signature)
        cached_bytes = loss_profile.cached_bytes
        leftovers = first_leftovers.setdefault(signature, [])
        if len(leftovers) < 2:
            leftovers.append(Observation(sizes, leftover_bytes))
            cached_bytes = _cached_bytes(leftovers, cached_bytes)
        measured = Measured(
            sizes,
            loss,
            plan_bytes.output_gradients,
            leftover_bytes,
            repeats_backward=usage.backward_count > 1,
            retains_graph=usage.retains_graph,
            cached_bytes=cached_bytes,
        )
        loss_profile.add(measured)
    recomputes = any(child.recomputed_layers for child in children)
    if not (plan.split or (recomputes and len({request.item for request in requests}) == 1)):
        return True
    floor = Floor(memory_model.floor_key(children), item_key(requests), usage.peak_bytes, loss)
    return profile.floors.record(floor)


def learn_overrun(memory_model: MemoryModel, plan: Plan, usage: LossUsage) -> None:
    """Learns from a loop body that ran to its end, and passed the budget."""
    loss = _whole_loss_memory(memory_model, plan, usage)
    _add_overrun(memory_model, plan, loss, assumed_bytes=max(loss))


def learn_failure(
    memory_model: MemoryModel, plan: Plan, usage: LossUsage, limit_bytes: int, *, may_refuse: bool
) -> None:
    """Learns from a loop body that ran out of memory, where `usage` counts the failed allocation.

    That shows only the least that the body needs. It is not a floor, which is a whole peak. Later
    micro-batches are smaller in any case, but an item is refused for it only with `may_refuse`.
    """
    plan_bytes = memory_model.plan_memory.plan(plan.children, Bound.LOWER)
    peak_bytes = round(_BEYOND_A_FAILURE * max(usage.peak_bytes, plan.estimate.peak_bytes))
    peak_bytes = min(peak_bytes, _MOST_SHRINKAGE * limit_bytes)
    assumed_bytes = max(
        0, peak_bytes - max(plan_bytes.forward, plan_bytes.retained + plan_bytes.backward)
    )
    if not usage.reached_backward:  # part of its peak may have been the outputs' gradients
        usage = replace(usage, live_at_backward_bytes=plan_bytes.output_gradients)
    loss = _loss_memory(plan_bytes, usage) if may_refuse else LossMemory()
    _add_overrun(memory_model, plan, loss, assumed_bytes)


def doubts_the_probes(
    memory_model: MemoryModel, plan: Plan, forwards: Sequence[ForwardUsage]
) -> bool:
    """Whether a real forward took far less than predicted. Corrections only ever add."""
    for child, seen in zip(plan.children, forwards, strict=True):
        predicted_bytes = memory_model.plan_memory.child(child).forward
        if not child.replayed and seen.peak_bytes < _FAR_LESS * predicted_bytes:
            return True
    return False


def mark_floors_used(memory_model: MemoryModel) -> None:
    """A floor that keeps a plan from running is never recorded again, but it is still in use."""
    for key in memory_model.matched_floors:
        memory_model.profile.floors.mark_used(key)
    memory_model.matched_floors.clear()


def _cached_bytes(leftovers: Sequence[Observation], believed_bytes: int) -> int:
    """How much of what a call's first loop body left alive its second did not have to make again.
    Until the second has run, the first can only lower what was believed."""
    if len(leftovers) == 1:
        return min(believed_bytes, leftovers[0].nbytes)
    first, second = leftovers
    # The second body left only its variables. The first's are at most those, scaled to its sizes.
    ratios = (a / b for a, b in zip(first.sizes, second.sizes, strict=True))
    variable_bytes = round(second.nbytes * max(1, *ratios))
    return max(0, first.nbytes - variable_bytes)


def _is_a_skipped_trial(profile: LossProfile, plan_bytes: PlanBytes, usage: LossUsage) -> bool:
    """Whether the body seems to have skipped an unknown loss, as GRPO may for a group without
    advantages. Some loops never run a backward, so this is believed only a few times."""
    if profile.is_known or usage.reached_backward or not plan_bytes.output_gradients:
        return False
    profile.skipped_trials += 1
    return profile.skipped_trials <= _MAX_SKIPPED_TRIALS


def _add_overrun(
    memory_model: MemoryModel, plan: Plan, loss: LossMemory, assumed_bytes: int
) -> None:
    requests = requests_of(plan.children)
    signature = signature_of(requests)
    sizes = memory_model.loss_model.sizes(requests, signature)
    memory_model.profile.loss(signature).add(Overrun(sizes, loss, assumed_bytes))


def _whole_loss_memory(memory_model: MemoryModel, plan: Plan, usage: LossUsage) -> LossMemory:
    """What the loss needs in every phase, from a body that ran to its end."""
    plan_memory = memory_model.plan_memory
    loss = _loss_memory(plan_memory.plan(plan.children, Bound.LOWER), usage)
    gradient_bytes = plan_memory.new_gradients(child.key for child in plan.children)
    variable_bytes = max(0, usage.live_after_backward_bytes - gradient_bytes)
    return loss._replace(after_backward_bytes=variable_bytes + usage.after_backward_bytes)


def _loss_memory(plan_bytes: PlanBytes, usage: LossUsage) -> LossMemory:
    """Separates the loop body's own memory from the model's, up to the end of backward.

    Until backward reaches an output only the loss runs, so that part is exact. After it the two
    are mixed. What the model does not explain is then charged to the loss in both phases, because
    it may come at any moment.
    """
    # The gradient of a plain sum is a view, and takes no memory.
    output_gradients = min(plan_bytes.output_gradients, usage.live_at_backward_bytes)
    loss_bytes = max(0, usage.loss_bytes - output_gradients)
    live_bytes = usage.live_at_backward_bytes - output_gradients
    alone_bytes, backward_bytes = plan_bytes.backward_alone, plan_bytes.backward
    if usage.backward_count > 1:  # a further one may replay a child, beside the first's gradients
        alone_bytes += plan_bytes.forward
        backward_bytes = max(backward_bytes, second_backward_bytes(plan_bytes))
    unexplained = usage.backward_bytes - alone_bytes
    loss = LossMemory(loss_bytes, live_bytes)
    if unexplained > _BACKWARD_NOISE * alone_bytes:
        early_bytes = live_bytes + usage.backward_bytes - plan_bytes.gradients
        loss = LossMemory(max(loss_bytes, early_bytes), live_bytes + unexplained)
    # A backward that retains its graph allocates no more than another, but frees nothing.
    at_the_loss = plan_bytes.retained + plan_bytes.output_gradients + loss.loss_bytes
    peak_bytes = usage.whole_peak_in_backward_bytes
    if peak_bytes > at_the_loss:
        predicted_bytes = plan_bytes.retained + backward_bytes
        return loss.union(LossMemory(0, _excess(peak_bytes, predicted_bytes)))
    return loss


def _excess(seen_bytes: int, predicted_bytes: int) -> int:
    return seen_bytes - predicted_bytes if seen_bytes > (1 + _NOISE) * predicted_bytes else 0
