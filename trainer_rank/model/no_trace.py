"""Keeps the self-check and the probes from leaving a trace, since the user never asked for them.

A forward may count its calls, fill a cache, make a parameter or rebind a weight, which
`restoring_state` undoes. A backward would add to gradients and call their hooks, which
`OwnBackward` prevents. `draws.py` holds the randomness still.
"""

import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.sharding.base import ForwardOrder
from trainer_rank.utils.cleanup import Undo, release_failed_backward
from trainer_rank.utils.patching import hook_tables, last_hook, patched, restorer, silence
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.stopwatch import timing_a_measurement
from trainer_rank.utils.torch_internals import (
    ACCUMULATOR,
    is_reentrant_checkpoint,
    leaves_of,
    newest_sequence_number,
    parameter_table,
    sequence_number,
    tensors_of,
)

# To undo a write in place, tensors are copied to the host, smallest first, up to these totals.
# Larger ones are weights and tables, which a forward only reads.
_COPIED_BYTES = {torch.Tensor: 2**26, nn.Parameter: 2**24}

_Container = dict[Any, Any] | list[Any] | set[Any] | deque[Any]
_OnGradient = Callable[[str, torch.Tensor], None]


@contextmanager
def restoring_state(model: CausalLM, state: "ModelState | None" = None) -> Iterator[None]:
    """A block for a measurement. It ends with the model and the random state as they were.

    Measurements with nothing in between may share one `state`, which takes long to copy.
    """
    random = RandomState(model.device)
    with timing_a_measurement(), random.restored(), Undo((state or ModelState(model)).restore):
        yield


class ModelState:
    """A shallow copy of everything that a model's modules hold.

    That is each module's attributes, and the containers and configs among them at any depth. A
    module keeps its parameters, buffers, submodules and hooks in such containers too. Other objects
    are not entered, since their state may belong with something that cannot be put back.
    """

    def __init__(self, model: CausalLM) -> None:
        from transformers import PreTrainedConfig

        self._containers: list[tuple[_Container, list[Any]]] = []
        self._empty: list[_Container] = []
        tensors: list[torch.Tensor] = []
        # FSDP2 swaps a module's parameters itself, and remembers which ones it left there.
        seen: set[int] = set()
        if model.under_fsdp2:
            seen.update(id(parameter_table(module)) for module in model.modules)
        pending: list[Any] = [vars(module) for module in model.modules]
        # This loop meets some twenty values for each module, and most are empty tables of hooks.
        containers, namespaces = (dict, list, set, deque), (PreTrainedConfig, SimpleNamespace)
        while pending:
            value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, containers):
                if not value:
                    self._empty.append(value)
                    continue
                self._containers.append((value, _entries(value)))
                pending += value.values() if isinstance(value, dict) else value
            elif isinstance(value, tuple):
                pending += value
            elif isinstance(value, namespaces):
                pending.append(vars(value))
            elif _is_ordinary_tensor(value):
                tensors.append(value)
        self._tensors = [(tensor, tensor.detach(), tensor.requires_grad) for tensor in tensors]
        self._contents = [(tensor, _bytes(tensor)) for tensor in _smallest(tensors)]

    def restore(self) -> None:
        for filled in filter(None, self._empty):
            filled.clear()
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
    return len(first) == len(second) and all(map(operator.is_, first, second))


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
    for tensor in sorted(tensors, key=lambda tensor: tensor.nbytes):
        left[type(tensor)] -= tensor.nbytes
        if left[type(tensor)] >= 0 and tensor.numel():
            yield tensor


def _bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


class OwnBackward:
    """A backward that reaches no tensor of the user's. Make it before the forwards, and run them
    and their backwards inside `aliased()`.

    The model's trained parameters are replaced by aliases. An alias has the parameter's memory, but
    not its gradient or its hooks. It drops its gradient at once, which frees what a backward frees
    when it adds to an existing gradient. `on_gradient` gets the parameter's name and its alias just
    before that.

    A forward may also use any other tensor that needs a gradient, such as a steering vector in a
    hook's closure. That may even have a graph, which the user's backward is still to run. So this
    backward runs only the nodes that our forward made.
    """

    def __init__(
        self, model: CausalLM, on_gradient: _OnGradient | None = None, grad: bool = True
    ) -> None:
        self._model = model
        self._aliases: dict[int, nn.Parameter] = {}  # by the parameter's id, so ties stay
        self.names: dict[int, str] = {}  # by the alias's id
        for name, parameter in model.parameters.items():
            if grad and parameter.requires_grad:
                alias = self._aliases[id(parameter)] = nn.Parameter(parameter.detach())
                alias.register_post_accumulate_grad_hook(partial(_drop_gradient, name, on_gradient))
                self.names[id(alias)] = name
        self._first_number = newest_sequence_number() + 1 if grad else 0

    @contextmanager
    def aliased(self) -> Iterator[None]:
        """Under FSDP2, the forwards and backwards in the block need no other rank."""
        patches = [
            (parameter_table(module), name, self._aliases[id(parameter)])
            for module in self._model.modules
            for name, parameter in parameter_table(module).items()
            if id(parameter) in self._aliases
        ]
        with patched(patches), self._model.sharding.probing(self._aliases):
            yield

    def graph(self, outputs: Iterable[torch.Tensor]) -> tuple[list[Node], set[Node]]:
        """Our nodes behind `outputs`, and the others that those lead to."""
        numbers = range(self._first_number, newest_sequence_number() + 1)
        own: list[Node] = []
        others: set[Node] = set()
        for node in _behind(outputs, lambda node: node not in others):
            if isinstance(node, ACCUMULATOR):
                is_own = id(node.variable) in self.names
            else:
                is_own = sequence_number(node) in numbers
            if is_own:
                own.append(node)
            else:
                others.add(node)
        return own, others

    def run(self, loss: torch.Tensor, order: ForwardOrder | None = None) -> None:
        """`order` is that of the model's forward, or None if `loss` is from the head alone."""
        own, others = self.graph([loss])
        # A reentrant checkpoint runs a backward of its own, and allows no choice of nodes.
        is_reentrant = any(map(is_reentrant_checkpoint, own))
        only = [GradientEdge(node, 0) for node in own] if others and not is_reentrant else None
        with self._shielding_leaves(loss) if is_reentrant else nullcontext():
            try:
                if order is None:
                    loss.backward(inputs=only)
                else:
                    self._model.sharding.backward(loss, order, only=only)
            except Exception:  # the call goes on after a probe that ran out of memory
                release_failed_backward()
                raise

    @contextmanager
    def _shielding_leaves(self, loss: torch.Tensor) -> Iterator[None]:
        """Puts the gradients and hooks of the user's leaves aside. Those inside a checkpoint show
        only when it runs again."""
        shielded = set(self.names)
        restorers: list[Callable[[], None]] = []

        def shield(outputs: object, inputs: object = ()) -> None:
            given = set(map(id, leaves_of(inputs)))
            for node in _behind(tensors_of(outputs), lambda _: True):
                leaf: Any = getattr(node, "variable", None)
                if leaf is not None and id(leaf) not in shielded and id(leaf) not in given:
                    shielded.add(id(leaf))
                    tables = hook_tables(leaf, node)
                    restorers.extend([partial(setattr, leaf, "grad", leaf.grad), restorer(tables)])
                    leaf.grad = None
                    silence(tables)

        def restore_all() -> None:
            for restore in restorers:
                restore()

        layers = self._model.checkpointed_modules()
        hooks = [last_hook(layer, lambda _, args, out: shield(out, args)) for layer in layers]
        with Undo(restore_all), patched(hooks):
            shield(loss)
            yield


def _behind(outputs: Iterable[torch.Tensor], goes_on: Callable[[Node], bool]) -> Iterator[Any]:
    """Each node behind `outputs`, once. `goes_on` is asked after a node has been yielded."""
    waiting = [get_gradient_edge(output).node for output in outputs if output.requires_grad]
    seen: set[Node | None] = {None}
    while waiting:
        if (node := waiting.pop()) not in seen:
            seen.add(node)
            yield node
            if goes_on(node):
                waiting += [following for following, _ in node.next_functions if following]


def _drop_gradient(name: str, on_gradient: _OnGradient | None, alias: torch.Tensor) -> None:
    if on_gradient is not None:
        on_gradient(name, alias)
    alias.grad = None
