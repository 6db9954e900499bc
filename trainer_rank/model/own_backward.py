"""A backward of our own, which reaches no tensor of the user's.

The model's trained parameters are replaced by aliases. But a forward may use any other tensor that
needs a gradient, such as a steering vector in a hook's closure. That may even have a graph, which
the user's backward is still to run. So our backward runs only the nodes that our forward made.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import GradientEdge, Node, get_gradient_edge

from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.sharding.protocol import ForwardOrder
from trainer_rank.utils.cleanup import Undo, release_failed_backward
from trainer_rank.utils.gradient_hooks import hook_tables, restorer, silence
from trainer_rank.utils.patching import last_hook, patched
from trainer_rank.utils.torch_internals import (
    ACCUMULATOR,
    leaves_of,
    newest_sequence_number,
    parameter_table,
    sequence_number,
)


class OwnBackward:
    """Make it before the forwards, and run them and their backwards inside `aliased()`.

    An alias has the parameter's memory, but not its gradient or its hooks. It drops its gradient at
    once, which frees what a backward frees when it adds to an existing gradient. `on_gradient` gets
    the parameter's name and its alias just before that.
    """

    def __init__(
        self, model: CausalLM, on_gradient: Callable[[str, torch.Tensor], None], grad: bool = True
    ) -> None:
        self._model = model
        self._aliases: dict[int, nn.Parameter] = {}  # by the parameter's id, so ties stay
        self.names: dict[int, str] = {}  # by the alias's id
        for name, parameter in model.parameters.items():
            if grad and parameter.requires_grad:
                alias = self._aliases[id(parameter)] = nn.Parameter(parameter.detach())
                alias.register_post_accumulate_grad_hook(_dropping(name, on_gradient))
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
        is_reentrant = any("checkpoint" in type(node).__name__.lower() for node in own)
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
            for node in _behind(filter(torch.is_tensor, leaves_of(outputs)), lambda _: True):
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


def _dropping(
    name: str, on_gradient: Callable[[str, torch.Tensor], None]
) -> Callable[[torch.Tensor], None]:
    def drop(alias: torch.Tensor) -> None:
        on_gradient(name, alias)
        alias.grad = None

    return drop
