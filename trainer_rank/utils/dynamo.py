"""The private names of `torch.compile` that this library relies on."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import nn

from trainer_rank.utils.keys import stable_str
from trainer_rank.utils.modules import having
from trainer_rank.utils.private_names import Feature, require, require_names
from trainer_rank.utils.torch_internals import compiled_original

# `torch.compile` with the back end and the options that the user gave it.
Compiler = Callable[[Callable[..., Any]], Callable[..., Any]]

# While a frame of this module is on the stack, the tensors in use are the compiler's stand-ins.
COMPILING_MODULE = "torch._dynamo.convert_frame"
_RECOMPILE_LIMIT = 32


class Compilation(NamedTuple):
    compiler: Compiler
    without: dict[str, Any]  # the values for the module's attributes with which it runs eagerly


def compilations(modules: Sequence[nn.Module]) -> dict[nn.Module, Compilation]:
    """How each of these was compiled, for those that were, in order."""
    candidates = {*having(modules, "forward"), *having(modules, "_compiled_call_impl")}
    found = {module: compilation_of(module) for module in filter(candidates.__contains__, modules)}
    return {module: how for module, how in found.items() if how is not None}


def compilation_of(module: nn.Module) -> Compilation | None:
    """How a module was compiled, if it was.

    It may come from `torch.compile(module)`, `module.compile()` or `torch.compile(module.forward)`.
    """
    without: dict[str, Any] = {}
    forward: Any = vars(module).get("forward")
    compiler = _compiler_of(forward)
    if compiler is not None:
        original = compiled_original(module)
        without["forward"] = forward._torchdynamo_orig_callable if original is None else original
    calls_compiler = _compiler_of(vars(module).get("_compiled_call_impl"))
    if calls_compiler is not None:
        compiler = calls_compiler
        without["_compiled_call_impl"] = None
    return None if compiler is None else Compilation(compiler, without)


def _compiler_of(function: Any) -> Compiler | None:
    """A compiled function has a getter, whose closure holds the context that compiled it."""
    getter = getattr(function, "get_compiler_config", None)
    if getter is None or getattr(function, "_torchdynamo_disable", False):
        return None
    if hasattr(getattr(function, "__wrapped__", None), "get_compiler_config"):
        return None  # the user's own wrapper, which `functools.wraps` gave the getter to
    require(Feature.COMPILED)
    require_names(Feature.COMPILED, function, "_torchdynamo_orig_callable")
    compiler: Compiler = inspect.getclosurevars(getter).nonlocals["self"]
    return compiler


def is_disabled(module: nn.Module) -> bool:
    """Whether `torch.compiler.disable` was applied to the module or to its `forward`."""
    return bool(getattr(module.forward, "_torchdynamo_disable", False))


def describe(compiler: Any) -> str:
    """The back end and the settings that decide what its graphs save for backward."""
    from torch._dynamo import eval_frame
    from torch._functorch import config

    backend = eval_frame.innermost_backend(compiler.callback)
    options = getattr(backend, "config", None) or getattr(backend, "kwargs", None)
    name = getattr(backend, "compiler_name", None)
    saving = config.activation_memory_budget, config.donated_buffer
    return stable_str((name, options, saving, eval_frame._stance.stance))


def mark_dynamic(tensor: torch.Tensor, axes: Iterable[int]) -> None:
    """Asks for graphs that take any size on these axes, unless the code needs a fixed one."""
    torch._dynamo.maybe_mark_dynamic(tensor, list(axes))


@contextmanager
def for_children() -> Iterator[None]:
    """The compiler's settings while it runs a child's layer.

    Each adapter, and each gradient and train mode, needs a graph. That soon passes the usual limit
    of 8, beyond which a layer runs uncompiled. A hook that is added later needs a graph too, and
    would otherwise be skipped. And a CUDA graph would be recorded for every length, each holding
    memory that no plan has counted.
    """
    from torch._dynamo import config
    from torch._inductor import config as inductor

    # A recomputation must get the graph that its forward had, and not a newer one that fits too.
    # This switch cannot be read, and so is not put back. It changes only the order of look-ups.
    torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
    limit = max(config.recompile_limit, _RECOMPILE_LIMIT)
    with (
        config.patch(recompile_limit=limit, skip_nnmodule_hook_guards=False),
        inductor.patch({"triton.cudagraph_skip_dynamic_graphs": True}),
    ):
        yield
