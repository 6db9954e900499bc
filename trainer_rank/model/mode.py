"""All that changes a model's memory. It is read for every micro-batch, so that has to be quick."""

from collections.abc import Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import torch
from torch import nn

from trainer_rank.utils.digest import digest

CHECKPOINT = "_gradient_checkpointing_func"

# Attributes of modules and of the config. `p` is a dropout's.
_SWITCHES = ("gradient_checkpointing", "p", "attention_dropout", "merged_adapters")
_OPTIONS = (
    "_experts_implementation",
    "output_hidden_states",
    "output_attentions",
    "output_router_logits",
)
# Which fused attention is allowed. These flags hold on the CPU too.
_SDP_BACKENDS = ("flash", "mem_efficient")


class Mode:
    """Modules and parameters are those at its making. Their state is read afresh."""

    def __init__(
        self, modules: Sequence[nn.Module], parameters: Mapping[str, nn.Parameter], config: Any
    ) -> None:
        self._config, self._parameters = config, list(parameters.values())
        self._spaces: list[dict[str, Any]] = [vars(module) for module in modules]
        self._switches = [(s, name) for name in _SWITCHES for s in self._spaces if name in s]
        self._checkpointed = [s for s in self._spaces if "gradient_checkpointing" in s]
        self._models = [s for s in self._spaces if "config" in s]
        shapes = [(name, *parameter.shape) for name, parameter in parameters.items()]
        self._structure = digest(([type(module).__name__ for module in modules], shapes))
        self._last: tuple[object, str] | None = None

    def digest(self, numerics: object) -> str:
        options = [getattr(self._config, name, None) for name in _OPTIONS]
        options += [self.input_requires_grad, callers_saved_tensor_hooks() is not None]
        options += [getattr(torch.backends.cuda, f"{name}_sdp_enabled")() for name in _SDP_BACKENDS]
        on = (space for space in self._checkpointed if space["gradient_checkpointing"])
        functions = {space.get(CHECKPOINT) for space in on}
        state = (
            self._structure,
            numerics,
            options,
            list(map(itemgetter("training"), self._spaces)),
            [str(value) if (value := space[name]) else "" for space, name in self._switches],
            sorted({str(getattr(function, "keywords", None)) for function in functions}),
            list(map(attrgetter("dtype", "requires_grad"), self._parameters)),
        )
        if self._last is None or self._last[0] != state:
            self._last = state, digest(state)
        return self._last[1]

    @property
    def dtypes(self) -> list[str]:
        dtypes = set(map(attrgetter("dtype"), self._parameters))
        return sorted(str(dtype).removeprefix("torch.") for dtype in dtypes)

    @property
    def input_requires_grad(self) -> bool:
        """After transformers' `enable_input_require_grads()`."""
        return any(space.get("_require_grads_hooks") for space in self._models)


def callers_saved_tensor_hooks() -> tuple[Any, Any] | None:
    """The pack and unpack hooks in force, as `save_on_cpu` sets them."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks if hooks else None
