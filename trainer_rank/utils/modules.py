"""Searches a model's modules, with as little Python code for each as possible.

The user may change the model at any time, so every call and every micro-batch searches it afresh,
and nothing is remembered. A large model with LoRA has thousands of modules, and on a GPU the device
is idle while the host looks at them.
"""

from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import contains
from typing import Any

from torch import nn

from trainer_rank.utils.torch_internals import module_table, parameter_table


def parts_of(root: nn.Module) -> tuple[list[nn.Module], dict[str, nn.Parameter]]:
    """Equals `list(root.modules()), dict(root.named_parameters())`."""
    modules: dict[nn.Module, None] = {}
    parameters: dict[str, nn.Parameter] = {}
    seen: set[int] = set()
    pending: list[tuple[nn.Module | None, str]] = [(root, "")]
    while pending:
        module, prefix = pending.pop()
        if module is None or module in modules:
            continue
        modules[module] = None
        for name, parameter in parameter_table(module).items():
            if parameter is not None and id(parameter) not in seen:
                seen.add(id(parameter))
                parameters[prefix + name] = parameter
        for name, part in reversed(module_table(module).items()):
            pending.append((part, f"{prefix}{name}."))
    return list(modules), parameters


def having(modules: Sequence[nn.Module], name: str) -> list[nn.Module]:
    """Those that have this attribute themselves, and not from their class."""
    return list(compress(modules, map(contains, map(vars, modules), repeat(name))))


def by_class(modules: Sequence[nn.Module], test: Callable[[Any], object]) -> list[Any]:
    """Equals `list(filter(test, modules))`, for a test that depends only on a module's class."""
    kinds = list(map(type, modules))
    passing = {
        kind for kind, module in dict(zip(kinds, modules, strict=True)).items() if test(module)
    }
    return list(compress(modules, map(passing.__contains__, kinds))) if passing else []


def instances(modules: Sequence[nn.Module], kind: type) -> list[Any]:
    return by_class(modules, lambda module: isinstance(module, kind))
