"""Refuses a feature whose private names a newer release of another library no longer has.

No release is too new to be tried. Many of these names are first used in a backward, where an error
would leave half a gradient. So each feature looks for all of its names before it runs.
"""

import importlib
from enum import Enum

import torch

from trainer_rank.errors import TrainerRankRuntimeSupportError


class Feature(Enum):
    """The value is what an error calls it."""

    CALLS = "TrainerRank"
    GRADIENTS = "A call with gradients"
    RANKS = "A model on several ranks"
    DDP = "DistributedDataParallel"
    FSDP2 = "FSDP2"
    COMPILED = "A compiled model"
    ADAPTERS = "A model with PEFT's adapters"
    ACCELERATE = "A model under accelerate's mixed precision"
    CPU_BFLOAT16 = "bfloat16 on a CPU"


# The names inside `torch`. Those of a model or another object are looked for where it is at hand.
NAMES_IN_TORCH = {
    Feature.CALLS: """
        Tensor._version _fused_sdp_choice utils._pytree.tree_leaves utils._pytree.tree_map
        _C._len_torch_function_stack _C._pop_torch_function_stack
        _C._autograd._top_saved_tensors_default_hooks _C._autograd._pop_saved_tensors_default_hooks
        nn.modules.module._global_forward_hooks nn.modules.module._global_forward_pre_hooks
        nn.modules.module._global_backward_hooks nn.modules.module._global_backward_pre_hooks
    """,
    Feature.GRADIENTS: """
        Tensor._backward_hooks Tensor._post_accumulate_grad_hooks autograd.graph.Node._sequence_nr
        autograd.Variable._execution_engine.queue_callback _C._current_graph_task_id
        _C._current_autograd_node _C._will_engine_execute_node _C._autograd._get_sequence_nr
        _C._autograd._get_current_graph_task_keep_graph
    """,
    Feature.RANKS: """
        distributed.distributed_c10d._get_default_store distributed.ProcessGroup._get_backend
        distributed.ProcessGroup._device_types _C._storage_Use_Count UntypedStorage._cdata
    """,
    Feature.DDP: "distributed.Reducer._reset_state _foreach_copy_",
    Feature.COMPILED: """
        _dynamo.maybe_mark_dynamic _dynamo.eval_frame.innermost_backend
        _dynamo.eval_frame._stance.stance _C._dynamo.eval_frame._set_lru_cache
        _dynamo.config.recompile_limit _dynamo.config.skip_nnmodule_hook_guards
        _functorch.config.activation_memory_budget _functorch.config.donated_buffer
        _inductor.config.triton.cudagraph_skip_dynamic_graphs
    """,
    Feature.CPU_BFLOAT16: "ops.mkldnn._is_mkldnn_bf16_supported",
}


def require(feature: Feature) -> None:
    """Raises unless torch has all that the feature needs of it."""
    require_names(feature, torch, NAMES_IN_TORCH[feature])


def require_names(feature: Feature, owner: object, names: str) -> None:
    """Raises unless `owner` has each of `names`, which may have dots and are parted by spaces."""
    missing = [name for name in names.split() if not _has(owner, name)]
    if missing:
        owners_name = getattr(owner, "__name__", type(owner).__name__)
        library = getattr(owner, "__module__", owners_name).partition(".")[0]
        raise TrainerRankRuntimeSupportError(
            f"{feature.value} needs {', '.join(f'{owners_name}.{name}' for name in missing)}, "
            f"which this release of {library} does not have. Upgrade trainer_rank, or install an "
            f"earlier {library}."
        )


def _has(owner: object, dotted_name: str) -> bool:
    for name in dotted_name.split("."):
        try:
            if not hasattr(owner, name) and hasattr(owner, "__path__"):  # a package's module
                importlib.import_module(f"{owner.__name__}.{name}")  # type: ignore[attr-defined]
            owner = getattr(owner, name)
        except (AttributeError, ImportError):
            return False
    return True
