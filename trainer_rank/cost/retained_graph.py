"""Keeps a plan within its limit if the caller's backward turns out to retain the graph.

An estimate counts on backward freeing the activations as it goes, and nothing tells beforehand that
it will not. Where there is room for them all to stay, they may, and a second backward costs what it
does in plain PyTorch. Otherwise the children free them all the same, and replay for a second one.
"""

import math
from dataclasses import replace

from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.planning.plan import Child, Plan, with_margin

_MOST_PARTS = 8  # each is a whole forward


def ready_for_a_retained_graph(plan: Plan, memory_model: MemoryModel, available_bytes: int) -> Plan:
    """`plan`, with the `replay_parts` that its children need."""
    # A replay's own estimate counts on its activations going, so `retaining_bytes` cannot vouch.
    replays = any(child.replayed for child in plan.children)
    has_room = not replays and with_margin(plan.estimate.retaining_bytes) <= available_bytes
    if has_room or memory_model.plan_memory.unsharded:  # FSDP2 drops each child's graph itself
        return plan
    missing_bytes = with_margin(plan.estimate.second_backward_bytes) - available_bytes

    def in_parts(child: Child) -> Child:
        activation_bytes = memory_model.plan_memory.activation_bytes(child)
        room_bytes = max(1, activation_bytes - missing_bytes)
        parts = max(1, math.ceil(activation_bytes / room_bytes))
        return replace(child, replay_parts=min(parts, _MOST_PARTS))

    children = tuple(in_parts(child) if child.grad else child for child in plan.children)
    return replace(plan, children=children)
