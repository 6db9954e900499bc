"""The memory of one child: the model's probed peaks, joined with the head's counted ones."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from trainer_rank.cost.output_cost import OutputCost
from trainer_rank.cost.scaling import Peaks
from trainer_rank.head.cost import HeadBytes
from trainer_rank.planning.plan import Child


@dataclass(frozen=True)
class ChildBytes:
    """One child's memory, above the level at which its forward begins."""

    outputs: int
    forward: int  # the peak of its forward
    retained: int  # what is alive after that, outputs included
    output_gradients: int = 0
    released: int = 0  # how much of `retained` and `output_gradients` its backward frees
    # The peak of its backward, above `retained` and `output_gradients`:
    backward: int = 0  # when it adds to gradients that exist
    first_backward: int = 0  # when it creates them
    backward_alone: int = 0  # counting only its own allocations, and nothing that it frees
    # The peak of the model's forward, which a second backward may have to run again:
    replay: int = 0
    least_replay: int = 0  # when it saves no activations
    head_saved: int = 0  # the part of `retained` that no replay can make again


class UnshardedBytes(NamedTuple):
    """Under FSDP2, the all-gathered weights that are alive at moments which no probe shows."""

    head_forward: int
    head_backward: int
    all_gather_peak: int  # while they are gathered for a backward


def child_bytes(
    child: Child,
    peaks: Peaks,
    head_cost: OutputCost,
    unsharded: UnshardedBytes | None,
    *,
    trains: bool,
) -> ChildBytes:
    """`peaks` are the model's at this child's size. `trains` is whether it has a backward."""
    tree = child.tree
    specs = [request.spec for request in tree.requests]
    head = head_cost.of(specs, tree.shared.tolist(), tree.rows, trains)
    if unsharded:
        head = _with_unsharded_weights(head, unsharded)
    hidden = tree.rows * head_cost.hidden_row_bytes
    routers = head_cost.router_table_bytes(specs, tree.rows)
    if routers:
        peaks = _with_router_logits(peaks, routers, hidden)
    forward = max(peaks.forward, peaks.retained + hidden + head.forward)
    if not trains:
        return ChildBytes(head.outputs, forward, head.outputs)
    if not child.replayed:
        return _with_backward(peaks, head, forward, peaks.retained + head.saved)

    graph = peaks.replayed_retained  # what a graph holds even when it saves no activation
    first_forward = max(peaks.replayed_forward, graph + hidden + head.forward)
    if child.head_replayed:
        # The whole forward runs again beside the graph and the outputs' gradients. It drops the
        # new outputs, and the head's backward then runs beside all that was saved.
        again = graph + forward + head.output_gradients
        replay = max(again, peaks.retained + head.saved + head.backward)
        return _with_backward(peaks, head, first_forward, graph, replay)
    if unsharded:
        # The model's forward runs again first, and the head's backward beside its activations.
        replay = head.saved + max(graph + peaks.forward, peaks.retained + head.backward)
    else:
        # The head's backward runs first. It frees the outputs' gradients, and leaves those of the
        # forward's results and of its own weights, which wait while that forward runs again.
        waiting = hidden + routers + head_cost.gradient_bytes
        replay = graph + peaks.forward + waiting - head.output_gradients
    return _with_backward(peaks, head, first_forward, graph + head.saved, replay)


def _with_router_logits(peaks: Peaks, table: int, hidden: int) -> Peaks:
    """A forward holds each router's logits until it ends, and then stacks them into a table. The
    table's gradient lasts until backward has reached the first layer."""
    stacking = hidden + 2 * table
    return peaks._replace(
        forward=max(peaks.forward + table, peaks.retained + stacking),
        replayed_forward=max(peaks.replayed_forward + table, peaks.replayed_retained + stacking),
        backward=peaks.backward + table,
        first_backward=peaks.first_backward + table,
        backward_alone=peaks.backward_alone + table,
    )


def _with_unsharded_weights(head: HeadBytes, unsharded: UnshardedBytes) -> HeadBytes:
    backward, alone = (
        max(peak + unsharded.head_backward, unsharded.all_gather_peak)
        for peak in (head.backward, head.backward_alone)
    )
    forward = head.forward + unsharded.head_forward
    return replace(head, forward=forward, backward=backward, backward_alone=alone)


def _with_backward(
    peaks: Peaks, head: HeadBytes, forward: int, saved: int, replay: int | None = None
) -> ChildBytes:
    """`saved` is what the child keeps for backward, and `replay` is the peak of running it again.
    Neither includes the outputs or their gradients."""
    before_the_model = max(saved + head.backward, replay or 0)
    backward, first_backward = (
        max(before_the_model, peak - head.output_gradients)
        for peak in (peaks.backward, peaks.first_backward)
    )
    alone = max(head.backward_alone, peaks.backward_alone)
    released = saved - peaks.replayed_retained if replay is None else 0
    if replay is not None:
        alone = max(alone, backward + head.output_gradients)
    return ChildBytes(
        outputs=head.outputs,
        forward=forward,
        retained=saved + head.outputs,
        output_gradients=head.output_gradients,
        released=released + head.output_gradients,
        backward=backward - saved,
        first_backward=first_backward - saved,
        backward_alone=alone,
        replay=peaks.forward,
        least_replay=peaks.replayed_forward,
        head_saved=min(saved, head.saved),
    )
