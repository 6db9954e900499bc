"""Updates the profile from a micro-batch that has run."""

from collections.abc import Sequence
from dataclasses import replace

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.floors import LossMemory
from trainer_rank.cost.memory_model import MemoryModel, signature_of
from trainer_rank.cost.plan_memory import PlanBytes
from trainer_rank.cost.profile import ModelProfile, Profile
from trainer_rank.memory.monitor import ForwardUsage, LossUsage
from trainer_rank.planning.plan import Plan

# A prediction that is too low by no more than this fraction is left to the margin. If so small an
# error were learned, extrapolating it to a larger micro-batch would multiply it.
_NOISE = 0.05
# In backward, the probes may be wrong by this fraction before the loss is blamed.
_BACKWARD_NOISE = 0.25
_AGE_OF_A_REFUSAL = 8  # in micro-batches


def learn(
    memory_model: MemoryModel, plan: Plan, forwards: Sequence[ForwardUsage], usage: LossUsage
) -> bool:
    """Learns from a micro-batch that ran to its end. False if its floor found the table full."""
    children, profile, plan_memory = plan.children, memory_model.profile, memory_model.plan_memory
    if not children:
        return True
    signature = signature_of(children)
    for child, seen in zip(children, forwards, strict=True):
        model = plan_memory.models[child.key]
        model.saw(signature)
        if not child.replayed:
            predicted = plan_memory.child(child)
            sizes = [predicted.forward]
            model.forward_excess.add(sizes, _excess(seen.peak_bytes, predicted.forward))
            model.retained_excess.add(sizes, _excess(seen.retained_bytes, predicted.retained))

    loss = _loss_memory(plan_memory.plan(children, Bound.LOWER), usage)
    profile.loss(signature).add(memory_model.output_sizes(children, signature), loss)
    if not plan.split:
        return True
    mode = memory_model.floor_mode(children)
    return profile.floors.record(children, mode, usage.peak_bytes, loss)


def mark_floors_used(memory_model: MemoryModel) -> None:
    """A floor that keeps a plan from running is never recorded again, but it is still in use."""
    for composition in memory_model.matched_floors:
        memory_model.profile.floors.mark_used(composition)
    memory_model.matched_floors.clear()


def age_after_refusal(memory_model: MemoryModel, plan: Plan, available_bytes: int) -> None:
    """A refusal brings no observation, so one heavy call could refuse all others for ever. The
    observations that refused this plan therefore grow older. Floors and probes do not."""
    children, profile, plan_memory = plan.children, memory_model.profile, memory_model.plan_memory
    models = {key: ModelProfile(one.scaling) for key, one in plan_memory.models.items()}
    unlearned = replace(
        memory_model,
        profile=Profile(profile.floors),
        plan_memory=replace(plan_memory, models=models),
    )
    if unlearned.estimate(children).required_bytes <= available_bytes:
        for key in {child.key for child in children}:
            for bounds in plan_memory.models[key].corrections:
                bounds.age(_AGE_OF_A_REFUSAL)
        for bounds in profile.losses.get(signature_of(children), ()):
            bounds.age(_AGE_OF_A_REFUSAL)


def _loss_memory(model: PlanBytes, usage: LossUsage) -> LossMemory:
    """Separates the loop body's own memory from the model's.

    Until backward reaches an output only the loss runs, so that part is exact. After it the two
    are mixed. What the model does not explain is then charged to the loss in both phases, because
    it may come at any moment.
    """
    # The gradient of a plain sum is a view, and takes no memory.
    output_gradients = min(model.output_gradients, usage.live_at_backward_bytes)
    loss_bytes = usage.loss_bytes - output_gradients
    live_bytes = usage.live_at_backward_bytes - output_gradients
    unexplained = usage.backward_bytes - model.backward_alone
    loss = LossMemory(loss_bytes, live_bytes)
    if unexplained > _BACKWARD_NOISE * model.backward_alone:
        early_bytes = live_bytes + usage.backward_bytes - model.gradients
        loss = LossMemory(max(loss_bytes, early_bytes), live_bytes + unexplained)
    # A backward that retains its graph allocates no more than another, but frees nothing.
    at_the_loss = model.retained + model.output_gradients + loss.loss_bytes
    if usage.peak_in_backward and usage.peak_bytes > at_the_loss:
        return loss.union(LossMemory(0, _excess(usage.peak_bytes, model.retained + model.backward)))
    return loss


def _excess(seen_bytes: int, predicted_bytes: int) -> int:
    return seen_bytes - predicted_bytes if seen_bytes > (1 + _NOISE) * predicted_bytes else 0
