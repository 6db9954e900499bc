"""Finds the routers of a mixture of experts, and records their logits in one forward."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.discovery import is_pretrained
from trainer_rank.utils.patching import Function, Patch, last_hook


class Router(NamedTuple):
    module: nn.Module
    place: int  # of the logits in its output, if that is a tuple


def has_routers(model: nn.Module) -> bool:
    """Whether requests to this model can ask for `router_logits`."""
    return any(find_routers(model))


def find_routers(
    module: nn.Module, path: str = "", recorders: Sequence[Any] = ()
) -> Iterator[Router]:
    """The modules from which transformers takes `router_logits`.

    Each of its models declares them in `can_record_outputs`, for the modules down to the next model
    inside it. `recorders` are those of the model that encloses `module`.
    """
    if is_pretrained(module):
        recorders = _declared_recorders(module)
    # PEFT's layer around a router gives the logits with the adapter's part in them.
    own = module.get_base_layer() if "base_layer" in dict(module.named_children()) else module  # type: ignore[operator]
    for recorder in recorders:
        if _matches(recorder, own, path):
            yield Router(module, recorder.index)
            return
    for name, child in module.named_children():
        yield from find_routers(child, f"{path}.{name}", recorders)


def _declared_recorders(model: Any) -> list[Any]:
    """A declaration may be short for a recorder: a class, or the end of a module's path."""
    from transformers.utils.output_capturing import OutputRecorder

    def in_full(declared: object) -> object:
        if isinstance(declared, str):
            return OutputRecorder(None, index=1, class_name=declared)
        return OutputRecorder(declared, index=1) if isinstance(declared, type) else declared

    declared = model.can_record_outputs.get("router_logits", [])
    return list(map(in_full, declared if isinstance(declared, list) else [declared]))


def _matches(recorder: Any, module: nn.Module, path: str) -> bool:
    if recorder.layer_name and f".{recorder.layer_name.strip('.')}." not in f"{path}.":
        return False
    by_path = recorder.class_name is not None and path.endswith(recorder.class_name)
    return by_path or isinstance(module, recorder.target_class or ())


class RouterRecorder:
    """Collects the routers' logits of one forward, in the order in which the routers run.

    `output_router_logits=True` would do that too. But it leaves hooks on the model, computes a loss
    that counts a shared row only once, and gives logits without a graph under reentrant
    checkpointing. Here a checkpointed layer returns its routers' logits among its own outputs, so
    they are differentiable under either kind.
    """

    def __init__(
        self, routers: Iterable[Router], modules: Iterable[nn.Module], model_name: str
    ) -> None:
        from transformers import GradientCheckpointingLayer

        self._model_name = model_name
        self._logits: list[torch.Tensor] = []
        # A compiled layer has a graph for each length of a list that it adds to. So the routers add
        # to one that is emptied after each layer.
        self._of_this_layer: list[torch.Tensor] = []
        self._grad = torch.is_grad_enabled()
        layers = [module for module in modules if isinstance(module, GradientCheckpointingLayer)]
        self.hooks: list[Patch] = [
            *(last_hook(module, _Hook(self, place)) for module, place in routers),
            *(last_hook(layer, self._end_layer) for layer in layers),
        ]

    def row_bytes(self, rows: int) -> int:
        """The size of one row of what `take` would return."""
        self._end_layer()
        itemsize = max((logits.element_size() for logits in self._logits), default=0)
        return sum(logits.numel() for logits in self._logits) * itemsize // rows

    def take(self, rows: int) -> torch.Tensor:
        """The logits as `[rows, layers, experts]`. The recorder lets go of them."""
        self._end_layer()
        layers, self._logits = self._logits, []
        shapes = {(logits.shape[:-1].numel(), logits.shape[-1]) for logits in layers}
        if [count for count, _ in shapes] != [rows]:
            raise TrainerRankRuntimeSupportError(
                f"The routers of {self._model_name} must each give one logit for each token and "
                f"expert, with equally many experts; for {rows} tokens they gave {sorted(shapes)}."
            )
        return torch.stack([logits.reshape(rows, -1) for logits in layers], 1)

    def keep(self, logits: torch.Tensor) -> None:
        if self._grad and not torch.is_grad_enabled():
            raise TrainerRankRuntimeSupportError(
                f"The routers of {self._model_name} run without gradients, so their logits would "
                "have none. If that is nested activation checkpointing, use use_reentrant=False."
            )
        self._of_this_layer.append(logits)

    def _end_layer(self, *_: object) -> None:
        self._logits += self._of_this_layer
        self._of_this_layer = []

    @contextmanager
    def _apart(self) -> Iterator[list[torch.Tensor]]:
        """Collects the logits of the block in a list of their own."""
        outer = self._logits, self._of_this_layer, self._grad
        self._logits, self._of_this_layer, self._grad = [], [], torch.is_grad_enabled()
        try:
            yield self._logits
            self._end_layer()
        finally:
            self._logits, self._of_this_layer, self._grad = outer

    def checkpoint(
        self, checkpoint: Function, layer: Function, /, *args: Any, **kwargs: Any
    ) -> Any:
        """Calls the `checkpoint` function, with the layer's routers' logits among its outputs."""
        own_count: int | None = None  # of the layer's outputs, if they are a tuple

        def with_logits(function: Function, /, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
            nonlocal own_count
            with self._apart() as logits:
                output = function(*args, **kwargs)
            if not isinstance(output, tuple):
                return output, *logits
            own_count = len(output)
            return *output, *logits

        # `checkpointing.py` looks for a layer's masks among the keywords of its partial.
        bound = layer if isinstance(layer, functools.partial) else functools.partial(layer)
        layer = functools.partial(with_logits, bound.func, *bound.args, **bound.keywords)
        results = checkpoint(layer, *args, **kwargs)
        self._end_layer()
        self._logits += results[1 if own_count is None else own_count :]
        return results[0] if own_count is None else results[:own_count]


@dataclass(frozen=True)
class _Hook:
    """A router's forward hook. A partial would make the compiler start again for each recorder."""

    recorder: RouterRecorder
    place: int

    def __call__(self, _module: nn.Module, _args: object, output: Any) -> None:
        logits = output[self.place] if isinstance(output, tuple) else output
        if logits is not None:
            self.recorder.keep(logits)
