"""Records a tiny forward and backward's allocations, and leaves no mark on the model."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import nn

from trainer_rank.execution.model import Model
from trainer_rank.execution.runner import Runner, gradient_mode
from trainer_rank.execution.settings import Setting, applied
from trainer_rank.head.protocol import Query
from trainer_rank.memory import ledgers
from trainer_rank.memory.envelope import Trace

# Larger buffers are tables and quantised weights, which no forward changes.
_RESTORED_BUFFER_BYTES = 2**16


def probe(runner: Runner, adapter: str, grad: bool, rows: int) -> Trace:
    model = runner.model
    layout = runner.sample_layout(rows)
    settings = model.snapshot(adapter, packed=runner.packed)
    gradients: dict[str, int] = {}
    drops: list[tuple[int, int]] = []

    def drop(name: str, alias: torch.Tensor) -> None:
        alias.grad = None
        gradients[name] = alias.nbytes
        drops.append((whole.event_count(), alias.nbytes))

    with (
        gradient_mode(grad),
        _unchanged(model),
        applied(_aliases(model, drop) if grad else []),
        ledgers.window(model.device, record=True) as whole,
    ):
        hidden = runner.hidden(layout, settings)
        head = runner.head(settings)
        head_cost = head.cost(hidden)
        # One row shows when the head's gradients come and go, which tied weights change.
        first = np.zeros(1, np.int64)
        loss = head.project(hidden[:1], Query(first, first)).picked.sum() if grad else None
        forward_events = whole.event_count()
        del hidden
        with ledgers.window(model.device, record=True) as backward:
            if loss is not None and loss.requires_grad:
                loss.backward()
        events = np.array(whole.events(), np.int64)

    dropped = np.zeros(len(events) + 1, np.int64)
    for event, nbytes in drops:
        dropped[event] += nbytes
    backward_events = np.array(backward.events(), np.int64)
    return Trace(
        rows, events, forward_events, backward_events, dropped.cumsum()[:-1], gradients, head_cost
    )


def _aliases(model: Model, drop: Callable[[str, torch.Tensor], None]) -> list[Setting]:
    """Stand-ins for the trained parameters, ties kept. They share the weights' memory but not their
    gradients or hooks, and drop each gradient as an accumulating backward would."""
    aliases = {}
    for name, parameter in model.parameters.items():
        if parameter.requires_grad:
            alias = aliases[id(parameter)] = nn.Parameter(parameter.detach())
            alias.register_post_accumulate_grad_hook(functools.partial(drop, name))
    return [
        (module._parameters, name, aliases[id(parameter)])
        for module in model.modules
        for name, parameter in module._parameters.items()
        if id(parameter) in aliases
    ]


@contextmanager
def _unchanged(model: Model) -> Iterator[None]:
    """Puts back the random state, and running statistics kept in buffers."""
    buffers = [
        (buffer, buffer.clone())
        for buffer in model.module.buffers()
        if buffer.nbytes <= _RESTORED_BUFFER_BYTES and not buffer.is_inference()
    ]
    try:
        with torch.random.fork_rng([model.device] if model.device.type == "cuda" else []):
            yield
    finally:
        for buffer, before in buffers:
            if not torch.equal(buffer, before):
                buffer.data.copy_(before)
