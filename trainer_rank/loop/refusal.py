"""The error for an item that does not fit: what its memory is for, and what would help."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.loop.admission import Admission
from trainer_rank.loop.budget import Budget
from trainer_rank.loop.carryover import Carryover
from trainer_rank.loop.offload_shortage import OffloadShortage
from trainer_rank.loop.optimizer_state import optimizer_state_bytes
from trainer_rank.loop.remedies import Remedies
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.planning.plan import MARGIN_PERCENT
from trainer_rank.planning.tree import PackingOptions
from trainer_rank.utils.sizes import format_at_least, format_bytes

_LISTED_ITEMS = 8
# A loop body that takes between these multiples of the optimizer's state has probably made it.
_STEP_IN_BODY = 0.9, 2
_SLACK = 0.05  # with more memory the model gets a larger probe, which moves the estimate a little


@dataclass(frozen=True)
class Refusal:
    """Words the refusal of `admission`. A remedy is suggested only if it would be enough."""

    admission: Admission
    model: CausalLM
    packing: PackingOptions
    budget: Budget
    carryover: Carryover
    shortage: OffloadShortage | None

    def error(self, completed: Sequence[int], *, by_index: bool) -> TrainerRankMemoryError:
        """`by_index` is whether the caller can drop an item by its index."""
        refused = self.admission.refused_indices if by_index else []
        optimizer_bytes = self._optimizer_bytes_in_the_way()
        return TrainerRankMemoryError(
            " ".join(self._findings(refused, optimizer_bytes)),
            predicted_peak_bytes=self.admission.plan.required_bytes,
            usable_limit_bytes=self.admission.available_bytes,
            suggestion=" ".join(self._suggestions(bool(refused), optimizer_bytes)),
            completed_indices=completed,
            refused_indices=refused,
        )

    @property
    def _total_leftover_bytes(self) -> int:
        """All that this call's loop bodies have left alive, but for gradients and held outputs."""
        carryover = self.carryover
        return max(0, self.budget.used_bytes - carryover.gradient_bytes - carryover.held_bytes)

    def _findings(self, refused: Sequence[int], optimizer_bytes: int) -> Iterator[str]:
        plan, estimate = self.admission.plan, self.admission.plan.estimate
        subject = "Joining the other ranks' forwards"
        if plan.children:
            name = f"Item {plan.items[-1]}" if refused else "The input of forward()"
            subject = f"{name} does not fit. Its smallest plan ({plan.describe()})"
        left = "left of memory_budget" if self.budget.is_the_limit() else "free"
        if reserved := self.admission.reserved_gradient_bytes:
            left += f" once the other items have made {format_bytes(reserved)} of gradients"
        yield (
            f"{subject} needs {format_bytes(plan.required_bytes)} with the {MARGIN_PERCENT}% "
            f"margin, and {format_bytes(self.admission.available_bytes)} is {left}."
        )

        parts = {
            "outputs and their gradients": estimate.output_bytes + estimate.output_gradient_bytes,
            "parameter gradients": estimate.gradient_bytes,
            "your loss as seen before": estimate.loss_bytes,
        }
        parts["activations and temporaries"] = max(0, estimate.peak_bytes - sum(parts.values()))
        uses = (f"{format_bytes(nbytes)} for {use}" for use, nbytes in parts.items() if nbytes)
        yield f"The estimate is {', '.join(uses)}."
        if estimate.floor_bytes > estimate.peak_bytes:
            peak = format_bytes(estimate.floor_bytes)
            yield f"A floor decided: this split was seen to peak at {peak}."
        if optimizer_bytes:
            yield f"The optimizer's state has taken {format_bytes(optimizer_bytes)}."
        if self.shortage is not None:
            yield from self.shortage.findings()
        if len(refused) > 1:
            listed = ", ".join(map(str, refused[:_LISTED_ITEMS]))
            more = ", ..." if len(refused) > _LISTED_ITEMS else ""
            yield f"In all, {len(refused):,} items are refused: {listed}{more}."

    def _suggestions(self, has_indices: bool, optimizer_bytes: int) -> Iterator[str]:
        if self.carryover.held_bytes >= self.admission.missing_bytes:
            yield "Put `del batch` at the end of the loop body, to free its outputs sooner."
        elif (
            self.carryover.held_bytes + self._total_leftover_bytes >= self.admission.missing_bytes
            and not optimizer_bytes
        ):
            kept = format_bytes(self.carryover.held_bytes + self._total_leftover_bytes)
            yield f"Free the {kept} that earlier micro-batches' variables and outputs still hold."
        if optimizer_bytes and self.budget.is_the_limit():
            yield "Step the optimizer after the loop, and then call reset_profile()."
        elif optimizer_bytes:
            yield "Use an optimizer with less state, such as an 8-bit one or Adafactor."
        if self.shortage is not None:
            yield self.shortage.suggestion()
        if self.admission.plan.children:
            yield from Remedies(self.admission, self.model, self.packing).that_help()
        yield self._more_memory()
        if has_indices:
            yield "Or drop the items in refused_indices, and call again."

    def _more_memory(self) -> str:
        budget, missing = self.budget, self.admission.missing_bytes
        remedies, left = [], budget.left_bytes()
        needed = budget.limit_bytes() + missing + round(_SLACK * self.admission.plan.required_bytes)
        if budget.total_bytes is not None and left is not None and left < needed:
            total = format_at_least(budget.total_bytes + needed - left)
            remedies.append(f"raise memory_budget to {total}")
        if (free := free_bytes(budget.device)) < needed:
            remedies.append(f"free {format_at_least(needed - free)} on the device")
        return f"To run it as it is, {' and '.join(remedies)}."

    def _optimizer_bytes_in_the_way(self) -> int:
        """The optimizer's state, if the item would fit without it. That state is made by the first
        step, so in full training it is why a second step can fail where the first did not."""
        in_the_body = max(self._total_leftover_bytes, self.admission.plan.estimate.loss_bytes)
        # State that was made before the call is outside the budget.
        if self.budget.is_the_limit() and in_the_body < self.admission.missing_bytes:
            return 0
        nbytes = optimizer_state_bytes(self.model.parameters.values(), self.budget.device)
        made_in_the_body = _STEP_IN_BODY[0] * nbytes <= in_the_body <= _STEP_IN_BODY[1] * nbytes
        if nbytes < self.admission.missing_bytes or (
            self.budget.is_the_limit() and not made_in_the_body
        ):
            return 0
        return nbytes
