"""The errors for what does not fit: what the memory was needed for, and what would help.

A `Refusal` is for an item that admission turned down. It suggests a change only if an estimate says
that this change alone would be enough. The other errors are for memory that really ran out.
"""

import gc
import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

import numpy as np
import torch

from trainer_rank.carry import offload
from trainer_rank.carry.offload import Offload
from trainer_rank.carry.stores import whole_slabs
from trainer_rank.cost.bounds import Bound, is_at_least
from trainer_rank.cost.loss_profile import signature_of
from trainer_rank.errors import TrainerRankMemoryError, TrainerRankPartialExecutionError
from trainer_rank.loop.admit import UNLIMITED_BYTES, Admission, Limits, admit
from trainer_rank.loop.budget import Budget
from trainer_rank.loop.learn import HeldMemory
from trainer_rank.memory.free import free_bytes
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.layers import Checkpointing
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.plan import MARGIN_PERCENT, Child, Estimate, Plan, requests_of
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Request
from trainer_rank.utils.sizes import format_at_least, format_bytes

_LISTED_ITEMS = 8
# A loop body that takes between these multiples of the optimizer's state has probably made it.
_STEP_IN_BODY = 0.9, 2
_SLACK = 0.05  # with more memory the model gets a larger probe, which moves the estimate a little
# Where more than this fraction of the weights is trained, an adapter would save most gradients.
_FULL_TRAINING = 0.5
# A plan of many children or requests is dear to estimate, so its lengths are tried in steps of 8%.
_FEW_PARTS, _LENGTH_STEP = 128, 1.08
_TURN_CHECKPOINTING_ON = {
    Checkpointing.OFF: "Use activation checkpointing, with the model in train mode.",
    Checkpointing.IDLE_IN_EVAL_MODE: (
        "Call model.train(): activation checkpointing is on, but does nothing in eval mode."
    ),
}


class Refusal:
    """Words the refusal of `admission`: first what was found, and then the suggestions."""

    def __init__(
        self,
        admission: Admission,
        model: CausalLM,
        budget: Budget,
        held: HeldMemory,
        offload: Offload,
    ) -> None:
        self._admission, self._model, self._budget = admission, model, budget
        self._offload, self._held_output_bytes = offload, held.output_bytes
        # All that the call's loop bodies have left alive, but for gradients and held outputs.
        self._kept_by_bodies_bytes = max(
            0, budget.used_bytes - held.gradient_bytes - held.output_bytes
        )
        media, children = admission.memory_model.plan_memory.media, admission.plan.children
        self._encoder_bytes = media.most_to_encode_one(children) if media and children else 0
        self._offloaded_bytes = self._offloaded_bytes_that_would_do()
        self._optimizer_bytes = self._optimizer_bytes_in_the_way()

    def error(self, completed: Sequence[int], *, by_index: bool) -> TrainerRankMemoryError:
        """`by_index` is whether the caller can drop an item by its index."""
        refused = self._admission.refused_indices if by_index else []
        return TrainerRankMemoryError(
            " ".join([*self._findings(refused), *_list_of(refused)]),
            predicted_peak_bytes=self._admission.plan.required_bytes,
            usable_limit_bytes=self._admission.available_bytes,
            suggestion=" ".join(self._suggestions(refused)),
            completed_indices=completed,
            refused_indices=refused,
        )

    def _findings(self, refused: Sequence[int]) -> Iterator[str]:
        plan, estimate = self._admission.plan, self._admission.plan.estimate
        subject = "Joining the other ranks' forwards"
        if plan.children:
            name = f"Item {plan.items[-1]}" if refused else "The input of forward()"
            if self._encoder_bytes is None:
                limit = format_bytes(self._admission.limits.limit_bytes)
                yield f"{name} does not fit. The encoder ran out of {limit} on its media alone."
                return
            subject = f"{name} does not fit. Its smallest plan ({plan.describe()})"
        left = "left of memory_budget" if self._budget.is_the_limit() else "free"
        reserved = self._admission.limits.reserved_gradient_bytes
        if reserved:
            left += f" once the other items have made {format_bytes(reserved)} of gradients"
        yield (
            f"{subject} needs {format_bytes(plan.required_bytes)} with the {MARGIN_PERCENT}% "
            f"margin, and {format_bytes(self._admission.available_bytes)} is {left}."
        )

        parts = {
            "outputs and their gradients": estimate.output_bytes + estimate.output_gradient_bytes,
            "parameter gradients": estimate.gradient_bytes,
            "your loss as seen before": estimate.loss_bytes,
        }
        parts["activations and temporaries"] = max(0, estimate.peak_bytes - sum(parts.values()))
        uses = (f"{format_bytes(nbytes)} for {use}" for use, nbytes in parts.items() if nbytes)
        yield f"The estimate is {', '.join(uses)}."
        if self._encoder_bytes:
            yield f"The encoder takes {format_bytes(self._encoder_bytes)} for one request's media."
        if estimate.floor_bytes > estimate.peak_bytes:
            peak = format_bytes(estimate.floor_bytes)
            yield f"A floor decided: this split was seen to peak at {peak}."
        if self._optimizer_bytes:
            yield f"The optimizer's state has taken {format_bytes(self._optimizer_bytes)}."
        if self._offloaded_bytes:
            yield from self._room_to_offload()

    def _suggestions(self, refused: Sequence[int]) -> Iterator[str]:
        if self._encoder_bytes is None:  # so nothing says how much would be enough
            yield "Have the processor make the media smaller."
            yield f"Or {_any_more_memory(self._budget).lower()}"
        else:
            yield from self._changes_that_are_enough()
        if refused:
            yield "Or drop the items in refused_indices, and call again."

    def _changes_that_are_enough(self) -> Iterator[str]:
        missing_bytes = self._admission.missing_bytes
        kept_bytes = self._held_output_bytes + self._kept_by_bodies_bytes
        if self._held_output_bytes >= missing_bytes:
            yield "Put `del batch` at the end of the loop body, to free its outputs sooner."
        elif kept_bytes >= missing_bytes and not self._optimizer_bytes:
            kept = format_bytes(kept_bytes)
            yield f"Free the {kept} that earlier micro-batches' variables and outputs still hold."
        if self._optimizer_bytes and self._budget.is_the_limit():
            yield "Step the optimizer after the loop, and then call reset_profile()."
        elif self._optimizer_bytes:
            yield "Use an optimizer with less state, such as an 8-bit one or Adafactor."
        if self._offloaded_bytes:
            yield self._more_room_to_offload()
        if self._admission.plan.children:
            yield from _Remedies(self._admission, self._model).that_help()
        yield self._more_memory()

    def _more_memory(self) -> str:
        budget, missing = self._budget, self._admission.missing_bytes
        remedies, left = [], budget.left_bytes()
        needed = (
            budget.limit_bytes() + missing + round(_SLACK * self._admission.plan.required_bytes)
        )
        if budget.total_bytes is not None and left is not None and left < needed:
            total = format_at_least(budget.total_bytes + needed - left)
            remedies.append(f"raise memory_budget to {total}")
        free = free_bytes(budget.device)
        if free < needed:
            remedies.append(f"free {format_at_least(needed - free)} on the device")
        return f"To run it as it is, {' and '.join(remedies)}."

    def _optimizer_bytes_in_the_way(self) -> int:
        """The optimizer's state, if the item would fit without it. That state is made by the first
        step, so in full training it is why a second step can fail where the first did not."""
        missing_bytes, is_budgeted = self._admission.missing_bytes, self._budget.is_the_limit()
        in_the_body = max(self._kept_by_bodies_bytes, self._admission.plan.estimate.loss_bytes)
        # State that was made before the call is outside the budget.
        if is_budgeted and in_the_body < missing_bytes:
            return 0
        nbytes = _optimizer_state_bytes(self._model, self._budget.device)
        made_in_the_body = _STEP_IN_BODY[0] * nbytes <= in_the_body <= _STEP_IN_BODY[1] * nbytes
        if nbytes < missing_bytes or (is_budgeted and not made_in_the_body):
            return 0
        return nbytes

    def _offloaded_bytes_that_would_do(self) -> int:
        """What the item would offload, if all that it lacks is the room for that, and else 0."""
        refused, memory = self._admission, self._admission.memory_model
        if not refused.plan.children or not memory.can_chunk:
            return 0
        without_aims = Limits(
            refused.limits.limit_bytes,
            held_output_bytes=memory.freed_output_bytes,
            outputs_were_freed=True,
            largest_leftover_bytes=memory.largest_leftover_bytes,
        )
        roomy = replace(memory, offload_limit_bytes=UNLIMITED_BYTES)
        queue = refused.queue.only(refused.plan.items)
        admission = admit(replace(queue, first_fit_wins=True), roomy, without_aims)
        nbytes = admission.plan.estimate.offloaded_bytes
        return nbytes if admission.fits and nbytes > memory.offload_limit_bytes else 0

    def _room_to_offload(self) -> Iterator[str]:
        folder = self._offload.folder
        if self._offload.uses_host(self._model.device):
            place = "host memory"
        elif folder is None:
            return
        elif not folder.is_dir():
            place = f"{folder}, which no longer exists,"
        elif offload.is_in_memory(folder):
            place = f"{folder}, which is in memory and not on a disk,"
        else:
            place = f"the disk of {folder}"
        room_bytes = self._admission.memory_model.offload_limit_bytes
        ranks = offload.local_ranks()
        share = f" for each of this host's {ranks} ranks" if ranks > 1 else ""
        yield (
            f"It would fit with {format_bytes(self._offloaded_bytes)} of its state offloaded, but "
            f"{place} has room for {format_bytes(room_bytes)}{share}."
        )

    def _more_room_to_offload(self) -> str:
        on_disk = format_at_least(offload.free_bytes_for(self._offloaded_bytes))
        to_disk = f"offload= a folder on a disk with {on_disk} free"
        if self._offload.folder is not None or self._model.device.type != "cuda":
            return f"Give {to_disk}."
        pinned = format_at_least(offload.free_bytes_for(whole_slabs(self._offloaded_bytes)))
        action = "Run it where" if self._offload.to_host else 'Pass offload="auto" if'
        return f"{action} the host has {pinned} of memory free, or give {to_disk}."


class _Remedies:
    """Finds the changes to the item or to the model that would make a refused plan fit.

    Each is tried on that plan, which is already the item's smallest, and so costs one estimate.
    Admitting the changed item would cost a whole search, for each length that is tried.
    """

    def __init__(self, admission: Admission, model: CausalLM) -> None:
        self._admission, self._model, self._memory = admission, model, admission.memory_model
        self._children = admission.plan.children
        self._requests = requests_of(self._children)
        # A run is all the chunks of one tree, or a child that is not a chunk.
        by_tree = groupby(
            self._children, lambda child: child.chunk.whole if child.chunk else child.tree
        )
        self._runs = {tree: list(run) for tree, run in by_tree}

    def that_help(self) -> Iterator[str]:
        unlearned = self._memory.unlearned()
        has_logits = any(request.spec.logits for request in self._requests)
        if self._fits(unlearned.estimate(self._children)):
            yield (
                "What was measured in earlier micro-batches is in the way. If the loop body has "
                "become lighter since, or that was a one-off, call reset_profile()."
            )
        if has_logits and self._fits(unlearned.estimate(self._with(_without_logits))):
            yield "Ask for hidden_states in place of logits and use map_logits(), or ask for top_k."
        if len(self._requests) > 1 and self._each_request_fits():
            yield "If the loss does not couple this item's requests, pass each as an item."
        if self._fits_with_an_adapter():
            yield "Train fewer parameters, as with LoRA."
        advice = _TURN_CHECKPOINTING_ON.get(self._model.checkpointing)
        if advice and self._fits_with_checkpointing():
            yield advice
            if self._model.recompute == "model":
                yield "Or pass recompute='auto', which checkpoints only the layers that it must."
        length = self._longest_that_fits()
        if length:
            yield f"Cut its requests to {length:,} tokens."

    def _fits(self, estimate: Estimate) -> bool:
        return estimate.required_bytes <= self._admission.available_bytes

    def _with(self, change: Callable[[Request], Request]) -> list[Child]:
        """The same plan for changed requests. `change` may take tokens off their ends."""
        children: list[Child] = []
        for tree, run in self._runs.items():
            requests = tuple(map(change, tree.requests))
            lengths = np.array([len(request.tokens) for request in requests])
            changed = PrefixTree(requests, np.minimum(tree.shared, lengths), tree.packed)
            children += self._run_like(run, changed)
        return children

    def _run_like(self, run: Sequence[Child], tree: PrefixTree) -> list[Child]:
        """Children for another tree, which save memory in the ways that those of `run` do."""
        first, last, rows = run[0], run[-1], max(child.tree.rows for child in run)
        if first.chunk is None or tree.rows <= rows:
            return [replace(last, tree=tree, chunk=None, offloaded=False)]
        keeps_media_whole = self._admission.queue.prefixes.packing.keeps_media_whole
        return [
            replace(last if chunk.is_last else first, tree=chunk.pieces, chunk=chunk)
            for chunk in cut_into_chunks(tree, rows, keeps_media_whole=keeps_media_whole)
        ]

    def _each_request_fits(self) -> bool:
        """Whether each request fits as an item of its own, beside the others' gradients. One that
        is no larger than a request that fits is not estimated."""
        keys = {child.key for child in self._children}
        later = self._memory.after_backward(keys)
        limit = self._admission.available_bytes - self._memory.plan_memory.new_gradients(keys)
        for tree, run in self._runs.items():
            fitting: list[Request] = []
            for request in sorted(tree.requests, key=lambda r: r.spec.sizes, reverse=True):
                if any(_is_no_larger(request, other) for other in fitting):
                    continue
                [alone] = self._admission.queue.prefixes.trees([request])
                children = self._run_like(run, alone)
                if len(children) == 1:  # which has no other child to make room for
                    children = [replace(children[0], replayed=False, head_replayed=False)]
                if later.estimate(children).required_bytes > limit:
                    return False
                fitting.append(request)
        return True

    def _fits_with_an_adapter(self) -> bool:
        parameters = self._model.parameters.values()
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        if trained <= _FULL_TRAINING * sum(parameter.numel() for parameter in parameters):
            return False
        estimate = self._admission.plan.estimate
        reserved_bytes = self._admission.limits.reserved_gradient_bytes
        gradient_bytes = estimate.gradient_bytes + reserved_bytes
        if not gradient_bytes or estimate.floor_bytes > estimate.peak_bytes:
            return False
        # Without gradients the loss's phase remains, and backward needs at least as much.
        plan_bytes = self._memory.plan_memory.plan(self._children, Bound.LOWER)
        in_loss = plan_bytes.retained + plan_bytes.output_gradients + estimate.loss_bytes
        peak_bytes = max(plan_bytes.forward, in_loss, estimate.peak_bytes - estimate.gradient_bytes)
        limit = self._admission.available_bytes + reserved_bytes
        return replace(estimate, peak_bytes=peak_bytes).required_bytes <= limit

    def _fits_with_checkpointing(self) -> bool:
        """Whether checkpointing would be enough. That mode has not been probed, so this assumes
        that the largest child then saves one layer's activations, and every layer's input."""
        layers = getattr(self._model.config, "num_hidden_layers", 1)
        plan_memory, estimate = self._memory.plan_memory, self._admission.plan.estimate
        trained = [child for child in self._children if child.grad]
        if not trained:
            return False
        largest = Child(max((child.tree for child in trained), key=lambda tree: tree.rows))
        cost = plan_memory.child(largest)
        inputs = layers * largest.tree.rows * plan_memory.heads[largest.key].hidden_row_bytes
        saved = (cost.retained - cost.outputs) * (layers - 1) // layers - inputs
        # The gradients are all there at the end of backward, whatever the activations take.
        others = estimate.gradient_bytes + estimate.output_bytes + estimate.loss_bytes
        beside_outputs = self._memory.freed_output_bytes + estimate.output_bytes
        return self._fits(Estimate(max(estimate.peak_bytes - saved, others, beside_outputs)))

    def _longest_that_fits(self) -> int:
        """The most tokens that the requests can keep, or 0. It is by the loss's upper bound."""
        is_known = self._memory.loss_model.is_known(signature_of(self._requests))
        if self._admission.plan.estimate.loss_bytes and not is_known:
            return 0  # the loss has only been seen to fail, and may do so at any length
        cautious = replace(self._memory, bound=Bound.UPPER)

        longest = max(len(request.tokens) for request in self._requests)
        ends = (request.media.blocks[-1].stop for request in self._requests if request.media)
        shortest = max(ends, default=1)  # no cut may take a placeholder
        lengths: Sequence[int] = range(shortest, longest)
        if len(self._children) + len(self._requests) > _FEW_PARTS:
            steps = range(math.ceil(math.log(longest / shortest, _LENGTH_STEP)))
            lengths = sorted({int(shortest * _LENGTH_STEP**step) for step in steps})

        def is_too_long(length: int) -> bool:
            children = self._with(lambda request: _cut(request, length))
            return not self._fits(cautious.estimate(children))

        fitting = bisect_left(lengths, True, key=is_too_long)
        return lengths[fitting - 1] if fitting else 0


def _list_of(refused: Sequence[int]) -> Iterator[str]:
    if len(refused) > 1:
        listed = ", ".join(map(str, refused[:_LISTED_ITEMS]))
        more = ", ..." if len(refused) > _LISTED_ITEMS else ""
        yield f"In all, {len(refused):,} items are refused: {listed}{more}."


def _any_more_memory(budget: Budget) -> str:
    return "Raise memory_budget." if budget.is_the_limit() else "Free memory on the device."


def _without_logits(request: Request) -> Request:
    spec = request.spec
    hidden_states = spec.logits or spec.hidden_states
    return replace(request, spec=replace(spec, logits=False, hidden_states=hidden_states))


def _is_no_larger(request: Request, other: Request) -> bool:
    spec, larger = request.spec, other.spec
    is_alike = spec.kinds == larger.kinds and len(spec.sizes) == len(larger.sizes)
    return is_alike and request.media is None and is_at_least(larger.sizes, spec.sizes)


def _cut(request: Request, length: int) -> Request:
    """`request` with at most `length` tokens, and the outputs of its last positions."""
    spec = request.spec
    if spec.length <= length:
        return request
    last = spec.between(spec.length - length, spec.length)
    return request.with_part(request.tokens[:length], last)


def _optimizer_state_bytes(model: CausalLM, device: torch.device) -> int:
    """The bytes on `device` that any optimizer keeps for the model's parameters.

    We are never given the optimizer, so this looks through all live objects. That is too slow for
    every call, and fast enough for an error.
    """
    own = set(map(id, model.parameters.values()))
    shards: dict[int, torch.Tensor] = {}
    for found in gc.get_objects():
        if not issubclass(type(found), torch.optim.Optimizer):
            continue
        # A wrapper, such as accelerate's, has no state of its own.
        for parameter, state in vars(found).get("state", {}).items():
            if id(parameter) in own and isinstance(state, dict):
                for tensor in filter(torch.is_tensor, state.values()):
                    shards[id(tensor)] = (
                        tensor.to_local() if hasattr(tensor, "to_local") else tensor
                    )
    return sum(shard.nbytes for shard in shards.values() if shard.device == device)


def probe_error(
    budget: Budget,
    limit_bytes: int,
    pending: Sequence[int],
    completed: Sequence[int],
    what: str = "a few tokens",
) -> TrainerRankMemoryError:
    """The error for a probe. If its few tokens do not fit, every pending item is refused."""
    return TrainerRankMemoryError(
        f"Measuring the model on {what} ran out of {format_bytes(limit_bytes)}.",
        predicted_peak_bytes=limit_bytes + 1,
        usable_limit_bytes=limit_bytes,
        suggestion=_any_more_memory(budget),
        completed_indices=completed,
        refused_indices=pending,
    )


def forward_error(
    plan: Plan,
    finished: int,
    limit_bytes: int,
    completed: Sequence[int],
    *,
    can_shrink: bool,
    by_index: bool,
) -> TrainerRankMemoryError:
    """The error for a plan that ran out of memory after `finished` children.

    `can_shrink` is whether a smaller plan exists, and `by_index` whether the caller can drop an
    item by its index.
    """
    kind = TrainerRankMemoryError
    message = (
        f"The forward of items {sorted(plan.items)} ({plan.describe()}) ran out of memory, "
        f"though it was predicted to need {format_bytes(plan.required_bytes)} of "
        f"{format_bytes(limit_bytes)}."
    )
    if plan.split or finished:
        kind = TrainerRankPartialExecutionError
        message += f" {finished} of {len(plan.children)} children had finished."
    refused = {request.item for child in plan.children for request in child.tree.requests}
    suggestion = "Free memory on the device, or drop the item in refused_indices and call again."
    if can_shrink:
        refused = set()
        lower = format_bytes(plan.required_bytes // 2)
        suggestion = f"Raise oom_retries, or plan smaller from the start: memory_budget={lower!r}."
    elif len(refused) != 1 or not by_index:
        refused, suggestion = set(), "Free memory on the device."
    return kind(
        message,
        predicted_peak_bytes=plan.required_bytes,
        usable_limit_bytes=limit_bytes,
        suggestion=suggestion,
        completed_indices=completed,
        refused_indices=refused,
    )
