"""Undoes whatever the self-check's and the probes' forwards do to the model.

A forward may count its calls, fill a cache, make a parameter or rebind a weight. The user never
asked for these forwards, so none of that may last.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import parameter_table

# To undo a write in place, tensors are copied to the host, smallest first, up to these totals.
# Larger ones are weights and tables, which a forward only reads.
_COPIED_BYTES = {torch.Tensor: 2**26, nn.Parameter: 2**24}

_Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]


@contextmanager
def restoring_state(model: CausalLM) -> Iterator[None]:
    """Puts the model and the random state back as they were, when the block ends."""
    with RandomState(model.device).restored(), Undo(_ModelState(model).restore):
        yield


class _ModelState:
    """A shallow copy of everything that a model's modules hold.

    That is each module's attributes, and the containers and configs among them at any depth. A
    module keeps its parameters, buffers, submodules and hooks in such containers too. Other objects
    are not entered, since their state may belong with something that cannot be put back.
    """

    def __init__(self, model: CausalLM) -> None:
        from transformers import PreTrainedConfig

        self._containers: list[tuple[_Container, list[Any]]] = []
        tensors: list[torch.Tensor] = []
        # FSDP2 swaps a module's parameters itself, and remembers which ones it left there.
        seen = {id(parameter_table(one)) for one in model.modules} if model.under_fsdp2 else set()
        pending: list[Any] = [vars(module) for module in model.modules]
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, dict | list | set | deque):
                self._containers.append((value, _entries(value)))
                pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, tuple):
                pending += value
            elif isinstance(value, PreTrainedConfig | SimpleNamespace):
                pending.append(vars(value))
            elif _is_ordinary_tensor(value):
                tensors.append(value)
        self._tensors = [(tensor, tensor.detach(), tensor.requires_grad) for tensor in tensors]
        self._contents = [(tensor, _bytes(tensor)) for tensor in _smallest(tensors)]

    def restore(self) -> None:
        for container, entries in self._containers:
            if not _same_objects(_entries(container), entries):
                _refill(container, entries)
        for tensor, data, requires_grad in self._tensors:
            if not (tensor.dtype == data.dtype and tensor.is_set_to(data)):
                tensor.data = data
            if tensor.requires_grad != requires_grad and tensor.is_leaf:
                tensor.requires_grad_(requires_grad)
        for tensor, contents in self._contents:
            if _bytes(tensor) != contents:
                values = torch.frombuffer(bytearray(contents), dtype=tensor.dtype)
                tensor.data.copy_(values.view(tensor.shape))


def _entries(container: _Container) -> list[Any]:
    """The elements in order. For a dict, all the keys and then all the values."""
    return [*container, *container.values()] if isinstance(container, dict) else [*container]


def _same_objects(first: list[Any], second: list[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _refill(container: _Container, entries: list[Any]) -> None:
    container.clear()
    if isinstance(container, dict):
        half = len(entries) // 2
        container.update(dict(zip(entries[:half], entries[half:], strict=True)))
    elif isinstance(container, set):
        container.update(entries)
    else:
        container.extend(entries)


def _is_ordinary_tensor(value: object) -> bool:
    """A subclass, such as a quantised weight, may set itself up in its first forward."""
    return (
        isinstance(value, torch.Tensor)
        and type(value) in _COPIED_BYTES
        and value.layout == torch.strided
        and not (value.is_meta or value.is_quantized or value.is_inference())
    )


def _smallest(tensors: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    left = dict(_COPIED_BYTES)
    for tensor in sorted(tensors, key=lambda one: one.nbytes):
        left[type(tensor)] -= tensor.nbytes
        if left[type(tensor)] >= 0 and tensor.numel():
            yield tensor


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
