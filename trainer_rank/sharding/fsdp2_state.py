"""The units that `fully_shard` made of a model, read from FSDP2's own state."""

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.sharding.wrappers import unsupported
from trainer_rank.utils.patching import Patch


def is_unit(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of it."""
    return getattr(tensor, "_local_tensor", tensor)


def mesh_of(root: nn.Module) -> Any:
    groups = (group for state in _states(list(root.modules())) for group in groups_of(state))
    return next(groups).mesh_info.mesh


def groups_of(state: Any) -> list[Any]:
    """A unit's parameters are in one group, or none. Since torch 2.12 there may be more."""
    found = vars(state).get("_fsdp_param_groups", [vars(state).get("_fsdp_param_group")])
    return [group for group in found if group is not None]


def gathered_dtype(parameter: Any) -> torch.dtype:
    dtype: torch.dtype = parameter.sharded_param.dtype
    return (parameter.mp_policy.param_dtype or dtype) if dtype.is_floating_point else dtype


def gathered_bytes(group: Any) -> int:
    shards = (
        p.padded_sharded_param_size.numel() * gathered_dtype(p).itemsize for p in group.fsdp_params
    )
    return int(sum(shards) * group.mesh_info.shard_mesh_size)


class Units:
    """`modules` are the model's, the root first."""

    def __init__(self, modules: Sequence[nn.Module], head: nn.Module) -> None:
        if not is_unit(modules[0]):
            raise unsupported("FSDP2 without fully_shard on its outermost module")
        self.states = _states(modules)
        self.groups = [group for state in self.states for group in groups_of(state)]
        self.parameters = [p for group in self.groups for p in group.fsdp_params]
        self._check()
        self.reshard()
        self._check_all_trained_are_sharded(modules[0])
        self._in_head = set(head.modules())
        self.head_groups = [g for g in self.groups if any(map(self._uses, g.fsdp_params))]
        # Those whose backward begins before the head's: FSDP2 would wait for the model's logits.
        self.head_states = [
            state
            for state in self.states
            if any(group in self.head_groups for group in groups_of(state))
            or any(head in module.modules() for module in state._modules)
        ]

    def signature(self) -> object:
        """All that their memory depends on."""
        shards = [[tuple(p.padded_sharded_param_size) for p in g.fsdp_params] for g in self.groups]
        layouts = [(group.mesh_info.shard_mesh_size, group.mp_policy) for group in self.groups]
        prefetches = [
            (len(state._states_to_forward_prefetch), len(state._states_to_backward_prefetch))
            for state in self.states
        ]
        return shards, layouts, prefetches

    def head_unhooked(self) -> list[Patch]:
        """A head that is called for each chunk must not gather its weights each time."""
        patches: list[Patch] = []
        for module in filter(is_unit, self._in_head):
            state = _state(module)
            handles = state._pre_forward_hook_handle, state._post_forward_hook_handle
            ids = {one.id for handle in handles for one in getattr(handle, "handles", [handle])}
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                others = {key: hook for key, hook in vars(module)[name].items() if key not in ids}
                patches.append((vars(module), name, others))
        return patches

    def head_stand_ins(self) -> list[Patch]:
        """Parameters without memory, in the shape and type that the head's have when gathered."""
        patches: list[Patch] = []
        for p in filter(self._uses, (p for group in self.head_groups for p in group.fsdp_params)):
            sharded = p.sharded_param
            if type(sharded._local_tensor) is torch.Tensor:
                empty = torch.empty(sharded.shape, dtype=gathered_dtype(p), device="meta")
                stand_in = nn.Parameter(empty, sharded.requires_grad)
                patches += [(module._parameters, name, stand_in) for module, name in _places(p)]
        return patches

    def reshard(self) -> None:
        """And ends the forward of any unit that has only partly run."""
        for state in self.states:
            state._training_state = type(state._training_state).IDLE
            state._modules_to_run_forward.clear()
        for group in self.groups:
            group._training_state = type(group._training_state).IDLE
            group.wait_for_unshard()  # for a prefetch that was not needed
            group.reshard()

    def drop_gathered_gradients(self) -> None:
        for p in self.parameters:
            if hasattr(p, "_unsharded_param"):
                p._unsharded_param.grad = None

    def recover(self) -> None:
        """From an error in the middle of a forward or a backward."""
        root = self.states[0]
        if root._device.type == "cuda":  # other streams may still use what is freed here
            torch.cuda.synchronize(root._device)
        root._state_ctx.iter_forward_root = None
        root._state_ctx.post_backward_final_callback_queued = False
        in_flight = vars(root._comm_ctx)
        in_flight.update(
            dict.fromkeys(in_flight.keys() & {"all_gather_state", "reduce_scatter_state"})
        )
        in_flight.get("reduce_scatter_states", []).clear()
        for group in self.groups:
            group._all_gather_result = group._all_reduce_state = None
        self.reshard()
        for p in self.parameters:
            p.to_sharded()
        self.drop_gathered_gradients()

    def _uses(self, parameter: Any) -> bool:
        return any(module in self._in_head for module, _ in _places(parameter))

    def _check(self) -> None:
        meshes = {group.mesh_info.mesh for group in self.groups}
        if any(p.is_dtensor for p in self.parameters) or len(meshes) > 1:
            raise unsupported("FSDP2 with tensor or expert parallelism, or on several meshes,")
        if not all(hasattr(group.mesh_info, "shard_mesh_size") for group in self.groups):
            raise unsupported("the composable replicate()")
        if "pp" in (meshes.pop()._get_root_mesh().mesh_dim_names or ()):
            raise unsupported("pipeline parallelism")
        if any(p.offload_to_cpu for p in self.parameters):
            raise unsupported("FSDP2 with CPUOffloadPolicy")
        waiting = [group._partial_reduce_output for group in self.groups]
        for p in self.parameters:
            gathered = getattr(p, "_unsharded_param", None)
            waiting += [p.unsharded_accumulated_grad, None if gathered is None else gathered.grad]
        if any(gradient is not None for gradient in waiting):
            raise TrainerRankRuntimeSupportError(
                "The model has gradients from a backward under set_requires_gradient_sync(False), "
                "which FSDP2 has not reduced yet. Run that backward with the reduction on."
            )

    def _check_all_trained_are_sharded(self, root: nn.Module) -> None:
        for name, parameter in root.named_parameters():
            if parameter.requires_grad and not hasattr(parameter, "device_mesh"):
                raise TrainerRankRuntimeSupportError(
                    f"{name} is trained, but FSDP2 does not manage it, so nothing would sum its "
                    "gradient. Add adapters before fully_shard, and ignore only frozen parameters."
                )


def _state(module: Any) -> Any:
    return module._get_fsdp_state()


def _states(modules: Sequence[nn.Module]) -> list[Any]:
    return list(dict.fromkeys(map(_state, filter(is_unit, modules))))


def _places(parameter: Any) -> Iterator[tuple[nn.Module, str]]:
    info = parameter._module_info
    yield info.module, info.param_name
    yield from zip(info.shared_modules, info.shared_param_names, strict=True)
