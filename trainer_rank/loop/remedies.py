"""Tries changes to a refused item on the memory model, to find the ones that would make it fit."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from trainer_rank.cost.bounds import Bound
from trainer_rank.cost.loss_profile import signature_of
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.loop.admission import Admission
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checkpointing import Checkpointing
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.plan import Child, Estimate, requests_of
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.requests import Request

# Where more than this fraction of the weights is trained, an adapter would save most gradients.
_FULL_TRAINING = 0.5
_TURN_CHECKPOINTING_ON = {
    Checkpointing.OFF: "Use activation checkpointing, with the model in train mode.",
    Checkpointing.IDLE_IN_EVAL_MODE: (
        "Call model.train(): activation checkpointing is on, but does nothing in eval mode."
    ),
}


class Remedies:
    """Each remedy is a sentence for the user, given only if its estimate is inside the limit."""

    def __init__(self, admission: Admission, model: CausalLM, packing: PackingOptions) -> None:
        self._admission, self._model, self._packing = admission, model, packing
        self._children = admission.plan.children
        self._requests = requests_of(self._children)
        self._memory_model = admission.memory_model
        # A run is all the chunks of one tree, or a child that is not a chunk.
        by_tree = groupby(self._children, lambda one: one.chunk.whole if one.chunk else one.tree)
        self._runs = [list(run) for _, run in by_tree]

    def that_help(self) -> Iterator[str]:
        unlearned = self._memory_model.unlearned()
        has_logits = any(request.spec.logits for request in self._requests)
        if self._fits(unlearned.estimate(self._children)):
            yield (
                "What was measured in earlier micro-batches is in the way. If the loop body has "
                "become lighter since, or that was a one-off, call reset_profile()."
            )
        if has_logits and self._fits_with(_without_logits, unlearned):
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
        if length := self._longest_that_fits():
            yield f"Cut its requests to {length:,} tokens."

    def _fits(self, estimate: Estimate) -> bool:
        return estimate.required_bytes <= self._admission.available_bytes

    def _fits_with(self, change: Callable[[Request], Request], memory_model: MemoryModel) -> bool:
        """Whether the same plan fits when `change` is made to every request."""
        children = [
            child
            for run in self._runs
            for child in self._run_like(run, [change(request) for request in requests_of(run)])
        ]
        return self._fits(memory_model.estimate(children))

    def _run_like(self, run: Sequence[Child], requests: Sequence[Request]) -> Iterator[Child]:
        """Children for other requests, which save memory in the ways that those of `run` do."""
        first, last, rows = run[0], run[-1], max(child.tree.rows for child in run)
        for tree in PrefixIndex(requests, self._packing).trees(requests):
            if first.chunk is None or tree.rows <= rows:
                yield replace(last, tree=tree, chunk=None, offloaded=False)
                continue
            for chunk in cut_into_chunks(tree, rows):
                yield replace(last if chunk.is_last else first, tree=chunk.pieces, chunk=chunk)

    def _each_request_fits(self) -> bool:
        """Whether each request fits as an item of its own, beside the others' gradients."""
        keys = {child.key for child in self._children}
        later = self._memory_model.after_backward(keys)
        limit = self._admission.available_bytes - self._memory_model.plan_memory.new_gradients(keys)

        def fits_alone(run: Sequence[Child], request: Request) -> bool:
            children = list(self._run_like(run, [request]))
            if len(children) == 1:  # which has no other child to make room for
                children = [replace(children[0], replayed=False, head_replayed=False)]
            return later.estimate(children).required_bytes <= limit

        return all(fits_alone(run, one) for run in self._runs for one in requests_of(run))

    def _fits_with_an_adapter(self) -> bool:
        parameters = self._model.parameters.values()
        trained = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
        if trained <= _FULL_TRAINING * sum(parameter.numel() for parameter in parameters):
            return False
        estimate = self._admission.plan.estimate
        gradient_bytes = estimate.gradient_bytes + self._admission.reserved_gradient_bytes
        if not gradient_bytes or estimate.floor_bytes > estimate.peak_bytes:
            return False
        # Without gradients the loss's phase remains, and backward needs at least as much.
        plan_bytes = self._memory_model.plan_memory.plan(self._children, Bound.LOWER)
        in_loss = plan_bytes.retained + plan_bytes.output_gradients + estimate.loss_bytes
        peak_bytes = max(plan_bytes.forward, in_loss, estimate.peak_bytes - estimate.gradient_bytes)
        limit = self._admission.available_bytes + self._admission.reserved_gradient_bytes
        return replace(estimate, peak_bytes=peak_bytes).required_bytes <= limit

    def _fits_with_checkpointing(self) -> bool:
        """Whether checkpointing would be enough. That mode has not been probed, so this assumes
        that the largest child then saves one layer's activations, and every layer's input."""
        layers = getattr(self._model.config, "num_hidden_layers", 1)
        plan_memory, estimate = self._memory_model.plan_memory, self._admission.plan.estimate
        trained = [child for child in self._children if child.grad]
        if not trained:
            return False
        largest = Child(max((child.tree for child in trained), key=lambda tree: tree.rows))
        cost = plan_memory.child(largest)
        inputs = layers * largest.tree.rows * plan_memory.heads[largest.key].hidden_row_bytes
        saved = (cost.retained - cost.outputs) * (layers - 1) // layers - inputs
        # The gradients are all there at the end of backward, whatever the activations take.
        others = estimate.gradient_bytes + estimate.output_bytes + estimate.loss_bytes
        beside_outputs = self._memory_model.freed_output_bytes + estimate.output_bytes
        return self._fits(Estimate(max(estimate.peak_bytes - saved, others, beside_outputs)))

    def _longest_that_fits(self) -> int:
        """The most tokens that the requests can keep, or 0. It is by the loss's upper bound."""
        is_known = self._memory_model.loss_model.is_known(signature_of(self._requests))
        if self._admission.plan.estimate.loss_bytes and not is_known:
            return 0  # the loss has only been seen to fail, and may do so at any length
        cautious = replace(self._memory_model, bound=Bound.UPPER)

        def too_long(length: int) -> bool:
            return not self._fits_with(lambda request: _cut(request, length), cautious)

        longest = max(len(request.tokens) for request in self._requests)
        return bisect_left(range(1, longest), True, key=too_long)


def _without_logits(request: Request) -> Request:
    spec = request.spec
    hidden_states = spec.logits or spec.hidden_states
    return replace(request, spec=replace(spec, logits=False, hidden_states=hidden_states))


def _cut(request: Request, length: int) -> Request:
    """`request` with at most `length` tokens, and the outputs of its last positions."""
    spec = request.spec
    if spec.length <= length:
        return request
    last = spec.between(spec.length - length, spec.length)
    return replace(request, tokens=request.tokens[:length], spec=last)
