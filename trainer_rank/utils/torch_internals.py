"""The private names of PyTorch that this library relies on, so that an upgrade breaks one file.

FSDP2's are in `sharding/fsdp2_state.py`, and the attention operators in `attention/`. A name
that is added here also goes into `private_names.py`, under the feature that needs it.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import Node, get_gradient_edge
from torch.nn.attention import SDPBackend

from trainer_rank.utils.private_names import Feature, require, require_names

# The attributes of a module that hold its hooks: dicts by the hooks' ids, in the order of calling.
FORWARD_PRE_HOOKS, FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
_BACKWARD_HOOKS = "_backward_pre_hooks", "_backward_hooks"

# What calling a module runs, hooks included: the second if `module.compile()` has set it.
CALL, COMPILED_CALL = "_call_impl", "_compiled_call_impl"

# The class that every stage of `torch.distributed.pipelining` derives from.
PIPELINE_STAGE_BASE = "_PipelineStageBase"

# The class of the nodes that add to a leaf's `.grad`. Their `variable` is that leaf.
with torch.inference_mode(False):
    ACCUMULATOR: Any = type(get_gradient_edge(torch.empty(0, device="cpu").requires_grad_()).node)

HookTable = dict[int, Callable[..., Any]]
SavedTensorHooks = tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]]


def parameter_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own parameters. Writing to it bypasses `__setattr__`."""
    return module._parameters


def module_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's children."""
    return module._modules


def buffer_table(module: nn.Module) -> dict[str, Any]:
    """The dict that holds the module's own buffers. Writing to it bypasses `__setattr__`."""
    return module._buffers


def has_hooks(module: nn.Module) -> bool:
    """Whether the module has forward or backward hooks of its own."""
    return bool(
        module._forward_pre_hooks
        or module._forward_hooks
        or module._backward_pre_hooks
        or module._backward_hooks
    )


def forward_hook_tables(modules: Iterable[nn.Module]) -> list[dict[Any, Any]]:
    """Every dict of forward hooks or pre-hooks that applies to these modules, global ones too."""
    shared = nn.modules.module._global_forward_pre_hooks, nn.modules.module._global_forward_hooks
    return [*shared, *_tables(map(vars, modules), FORWARD_PRE_HOOKS, FORWARD_HOOKS)]


def backward_hook_tables(module: nn.Module) -> tuple[HookTable, HookTable]:
    """The dicts that hold the module's own backward pre-hooks and backward hooks."""
    return module._backward_pre_hooks, module._backward_hooks


def all_backward_hook_tables(modules: Iterable[nn.Module]) -> list[HookTable]:
    """The same for all these modules, after the two for the hooks that apply to every module."""
    shared = nn.modules.module._global_backward_pre_hooks, nn.modules.module._global_backward_hooks
    return [*shared, *_tables(map(vars, modules), *_BACKWARD_HOOKS)]


def module_hook_tables(namespaces: Iterable[dict[str, Any]]) -> list[HookTable]:
    """All four kinds, global ones too, in one pass over the modules' namespaces."""
    own = _tables(namespaces, FORWARD_PRE_HOOKS, FORWARD_HOOKS, *_BACKWARD_HOOKS)
    return [*forward_hook_tables(()), *all_backward_hook_tables(()), *own]


def _tables(namespaces: Iterable[dict[str, Any]], *names: str) -> Iterator[HookTable]:
    return itertools.chain.from_iterable(map(operator.itemgetter(*names), namespaces))


def gradient_hooks(tensor: torch.Tensor) -> HookTable:
    """The dict that holds the hooks from `register_hook`, or an empty one."""
    return tensor._backward_hooks or {}


def post_accumulate_hooks(tensor: torch.Tensor) -> HookTable:
    """The dict that holds the hooks from `register_post_accumulate_grad_hook`, or an empty one."""
    return tensor._post_accumulate_grad_hooks or {}


def have_hooks(tensors: Iterable[torch.Tensor]) -> Iterator[bool]:
    """Whether each has a hook of either of those two kinds."""
    return map(
        any, map(operator.attrgetter("_backward_hooks", "_post_accumulate_grad_hooks"), tensors)
    )


def compiled_original(module: nn.Module) -> nn.Module | None:
    """The module that was given to `torch.compile`, if `module` is what that returned."""
    return module._modules.get("_orig_mod")


def dtype_of_autocast(autocast: torch.autocast) -> torch.dtype | None:
    """The type that this context manager would cast to, or None if it is disabled."""
    require_names(Feature.ACCELERATE, autocast, "fast_dtype _enabled")
    return autocast.fast_dtype if autocast._enabled else None


def version_counter(tensor: torch.Tensor) -> int:
    """Autograd's count of in-place writes. It misses those through `.data`."""
    return tensor._version


def saved_tensor_hooks() -> SavedTensorHooks | None:
    """The innermost pack and unpack hooks that are active, such as those of `save_on_cpu`."""
    hooks: Any = torch._C._autograd._top_saved_tensors_default_hooks(False)
    return hooks if hooks else None


def sdpa_backend(*operands: Any, **options: Any) -> SDPBackend:
    """The kernel that `scaled_dot_product_attention` would choose for these arguments."""
    return SDPBackend(torch._fused_sdp_choice(*operands, **options))


def forward_before_accelerate(module: nn.Module) -> Callable[..., Any] | None:
    """The module's own `forward`, if accelerate has wrapped that for mixed precision.

    This name is accelerate's. It is here because `sharding` needs it, and lies below `model`.
    """
    return vars(module).get("_original_forward")


def onednn_has_bfloat16() -> bool:
    """Whether oneDNN computes bfloat16 matmuls on this CPU."""
    if not torch.backends.mkldnn.is_available():
        return False
    require(Feature.CPU_BFLOAT16)
    return bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def leaves_of(nested: object) -> list[Any]:
    """The values inside nested tuples, lists, dicts and transformers' output classes."""
    return torch.utils._pytree.tree_leaves(nested)


def tensors_of(nested: object) -> list[torch.Tensor]:
    """The tensors among those values."""
    return [leaf for leaf in leaves_of(nested) if isinstance(leaf, torch.Tensor)]


def map_leaves(function: Callable[..., object], *nested: object, is_leaf: Any = None) -> Any:
    """A copy of such a nesting, with `function` applied to each value. Given several nestings of
    one form, it gets a value from each."""
    return torch.utils._pytree.tree_map(function, *nested, is_leaf=is_leaf)


class ThreadState:
    """A copy of the per-thread settings that PyTorch's context managers change in a forward."""

    def __init__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._autocast = {
            device: (torch.is_autocast_enabled(device), torch.get_autocast_dtype(device))
            for device in ("cpu", "cuda")
        }
        self._autocast_cache = torch.is_autocast_cache_enabled()
        self._autocast_depth = _autocast_depth()
        self._function_modes = torch._C._len_torch_function_stack()
        self._saved_tensor_hooks = saved_tensor_hooks()

    def restore(self) -> None:
        """Also leaves every function mode and saved-tensor hook that has been entered since."""
        while torch._C._len_torch_function_stack() > self._function_modes:
            torch._C._pop_torch_function_stack()
        while saved_tensor_hooks() not in (None, self._saved_tensor_hooks):
            torch._C._autograd._pop_saved_tensors_default_hooks()
        while _autocast_depth() > self._autocast_depth:  # or autocast never empties its cache again
            torch.autocast_decrement_nesting()
        for device, (enabled, dtype) in self._autocast.items():
            torch.set_autocast_enabled(device, enabled)
            torch.set_autocast_dtype(device, dtype)
        torch.set_autocast_cache_enabled(self._autocast_cache)
        torch.set_grad_enabled(self._grad)


def _autocast_depth() -> int:
    # It can only be read by changing it. `map` makes both calls with no room for an interrupt.
    steps = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    _, depth = map(operator.call, steps)
    return depth


def current_backward_id() -> int:
    """A number that is the same throughout one backward, and no other. Outside them it is -1."""
    return torch._C._current_graph_task_id()


def backward_keeps_graph() -> bool:
    """From inside a backward, whether it was given `retain_graph=True`."""
    return bool(torch._C._autograd._get_current_graph_task_keep_graph())


def call_after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward, has autograd call `callback` when that backward has succeeded."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def backward_accumulates_in(accumulator: Node) -> bool:
    """From inside a backward, whether it adds to the `.grad` of this node's leaf."""
    try:
        return torch._C._will_engine_execute_node(accumulator)
    except RuntimeError:  # `torch.autograd.grad` is going to return that leaf's gradient
        return False


def is_reentrant_checkpoint(node: Node) -> bool:
    """Such a node runs a backward of its own, and so hides which leaves it reaches."""
    return "checkpoint" in type(node).__name__.lower()


def sequence_number(node: Node) -> int:
    """Its place among the nodes that its thread has made. Backward runs the highest first."""
    return node._sequence_nr()


def newest_sequence_number() -> int:
    """The `sequence_number` of the latest node that this thread has made."""
    return torch._C._autograd._get_sequence_nr() - 1


def running_node() -> Node | None:
    """The node whose backward this thread is in."""
    node: Node | None = torch._C._current_autograd_node()
    return node


def inner_saved_tensor_hooks(
    pack: Callable[[torch.Tensor], Any], unpack: Callable[[Any], torch.Tensor]
) -> torch.autograd.graph.saved_tensors_hooks:
    """Hooks to enter now, which selective checkpointing looks past as it does PyTorch's own.

    From torch 2.16 on, it refuses to run under hooks that it takes for the user's.
    """
    marked: Any = functools.partial(pack)
    marked._checkpoint_internal = True  # since torch 2.16
    marked._user_hooks = saved_tensor_hooks()  # since torch 2.16
    return torch.autograd.graph.saved_tensors_hooks(marked, unpack)


def copy_each(targets: Sequence[torch.Tensor], sources: Sequence[torch.Tensor]) -> None:
    """Copies each source into its target, in few kernel launches."""
    torch._foreach_copy_(list(targets), list(sources))


def storage_use_count(storage: torch.UntypedStorage) -> int:
    """How many references the storage has, including those that only C++ holds."""
    return torch._C._storage_Use_Count(storage._cdata)


def default_store() -> Any:
    """The key-value store through which the default process group was set up."""
    return torch.distributed.distributed_c10d._get_default_store()


def process_group_timeout() -> timedelta:
    """How long the default process group waits for a collective."""
    world: Any = torch.distributed.group.WORLD
    options = getattr(world._get_backend(world._device_types[0]), "options", None)
    timeout: timedelta = getattr(options, "_timeout", default_store().timeout)
    return timeout


def reset_ddp_reducer(ddp: nn.parallel.DistributedDataParallel) -> None:
    """Makes DDP's reducer stop expecting the backward of its latest forward."""
    ddp.reducer._reset_state()
