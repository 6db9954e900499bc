"""The only module that reads or changes FSDP2's private state, so that an upgrade breaks one file.

Each `fully_shard` call makes a *unit* of one or more modules. FSDP2 keeps a state object for the
unit, and in it a *parameter group*: the parameters that are gathered and reduced together. Those
objects have no public types, so they are `Any` here. `tests/test_private_names.py` looks for every
name in the installed torch, and reads the comments that say which versions have one.
"""

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.sharding.fsdp2_collectives import Collectives
from trainer_rank.sharding.wrappers import unsupported
from trainer_rank.utils.patching import Patch, on_this_thread, patched, preserved, shadow
from trainer_rank.utils.private_names import Feature, require_names
from trainer_rank.utils.torch_internals import map_leaves

# What this module takes from each of FSDP2's objects in every supported torch. Much of it is first
# used in a backward or after an error, so it is all looked for before anything runs.
_NAMES_IN_A_STATE = """
    _comm_ctx _device _lazy_init _modules _modules_to_run_forward _mp_policy.cast_forward_inputs
    _mp_policy.output_dtype _mp_policy.param_dtype
    _post_forward_hook_handle _pre_backward _pre_forward_hook_handle
    _state_ctx.iter_forward_root _state_ctx.post_backward_final_callback_queued
    _states_to_backward_prefetch _states_to_forward_prefetch _training_state.__class__.IDLE
"""
_NAMES_IN_A_GROUP = """
    _all_gather_comm _all_gather_result _all_reduce_hook _all_reduce_state _is_hsdp
    _partial_reduce_output _post_forward_indices _reduce_scatter_comm _training_state.__class__.IDLE
    device fsdp_params mesh_info.mesh._get_root_mesh modules post_backward reshard unshard
    wait_for_unshard
"""
_NAMES_IN_A_GROUPS_CLASS = """
    _all_gather_process_group _all_reduce_process_group _reduce_scatter_process_group
"""
_NAMES_IN_A_PARAMETER = """
    _module_info.module _module_info.param_name _module_info.shared_modules
    _module_info.shared_param_names _param_fqn is_dtensor mp_policy offload_to_cpu
    padded_sharded_param_size sharded_param._local_tensor to_sharded
"""
_NAMES_IN_A_STARTED_ROOT = "_comm_ctx.all_gather_state _comm_ctx.post_forward_order"


def is_unit(module: nn.Module) -> bool:
    """Whether `fully_shard` was applied to the module. This does not import FSDP2."""
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(module, fsdp.FSDPModule)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's shard of a DTensor, with its own version counter, or a plain tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def mesh_of(root: nn.Module) -> DeviceMesh:
    groups = (group for state in _states(list(root.modules())) for group in _groups(state))
    mesh: DeviceMesh = next(groups).mesh_info.mesh
    return mesh


def device_of(root: nn.Module) -> torch.device:
    device: torch.device = _state(root)._device
    return device


class TrainedParameter(NamedTuple):
    name: str
    sharded: nn.Parameter
    gathered: nn.Parameter  # which the forward uses, and autograd gives the gradient to


class ParameterGroup:
    """The parameters of one unit, which one all-gather makes whole."""

    def __init__(self, group: Any) -> None:
        self._group = group

    @property
    def gathered_bytes(self) -> int:
        shard_bytes = sum(
            p.padded_sharded_param_size.numel() * _gathered_dtype(p).itemsize
            for p in self._group.fsdp_params
        )
        return int(shard_bytes * self._group.mesh_info.shard_mesh_size)

    def gradient_bytes(self, modules: Set[nn.Module]) -> int:
        """The most that the whole gradients of these modules' parameters in the group take."""
        shard_bytes = 0
        for p in self._group.fsdp_params:
            if p.sharded_param.requires_grad and _is_in(modules, p):
                dtypes = _gathered_dtype(p), p.mp_policy.reduce_dtype or _gathered_dtype(p)
                shard_bytes += p.padded_sharded_param_size.numel() * max(d.itemsize for d in dtypes)
        return int(shard_bytes * self._group.mesh_info.shard_mesh_size)

    def wraps(self, module: nn.Module) -> bool:
        return module in self._group.modules

    def gather(self) -> None:
        self._group.unshard()
        self._group.wait_for_unshard()

    def reshard(self) -> None:
        self._group.wait_for_unshard()  # for a prefetch that was not needed
        self._group.reshard()

    def trained_parameters(self) -> list[TrainedParameter]:
        """The group must have been gathered at some time."""
        trained = [p for p in self._group.fsdp_params if p.sharded_param.requires_grad]
        if trained:
            _require(trained[0], "_unsharded_param")
        return [
            TrainedParameter(p._param_fqn, p.sharded_param, p._unsharded_param) for p in trained
        ]

    def collectives(self) -> Collectives:
        group = self._group
        all_reduce = getattr(group, "_all_reduce_comm", dist.all_reduce)  # since torch 2.16
        return Collectives(
            all_gather=group._all_gather_comm,
            reduce_scatter=group._reduce_scatter_comm,
            all_reduce=all_reduce,
            all_reduce_hook=group._all_reduce_hook,
            gather_group=group._all_gather_process_group,
            scatter_group=group._reduce_scatter_process_group,
            replica_group=group._all_reduce_process_group if group._is_hsdp else None,
            device=group.device,
        )

    def with_collectives(self, collectives: Collectives) -> list[Patch]:
        """Patches under which FSDP2 calls these in place of its own."""
        attributes, all_reduce = vars(self._group), collectives.all_reduce
        patches: list[Patch] = [
            (attributes, "_all_gather_comm", collectives.all_gather),
            (attributes, "_reduce_scatter_comm", collectives.reduce_scatter),
            (attributes, "_all_reduce_hook", collectives.all_reduce_hook),
        ]
        if "_all_reduce_comm" in attributes:  # since torch 2.16
            patches.append((attributes, "_all_reduce_comm", all_reduce))  # since torch 2.16
        elif self._group._is_hsdp:
            patches.append(self._divert_all_reduce(all_reduce))
        return patches

    def _divert_all_reduce(self, all_reduce: Callable[..., object]) -> Patch:
        """For a torch in which FSDP2 calls `dist.all_reduce` itself, on autograd's thread."""
        group, reduce = self._group, self._group.post_backward

        def post_backward() -> None:
            has_reduced = False  # any later all-reduce is that of a hook of the user's

            def stand_in(original: Callable[..., object], *args: Any, **options: Any) -> object:
                nonlocal has_reduced
                if has_reduced or options.get("group") is not group._all_reduce_process_group:
                    return original(*args, **options)
                has_reduced = True
                return all_reduce(*args, **options)

            with patched([on_this_thread(vars(dist), "all_reduce", stand_in)]):
                reduce()

        return shadow(group, "post_backward", post_backward)

    def before_reducing(self, callback: Callable[["ParameterGroup"], None]) -> Patch:
        """A patch that calls `callback` when the group's gradients are complete."""
        group, reduce, has_reduced = self._group, self._group.post_backward, False

        def post_backward() -> None:
            nonlocal has_reduced
            # torch 2.11 ends a unit's backward once for each of its modules, though it is idle.
            if not has_reduced or group._training_state is not type(group._training_state).IDLE:
                callback(self)
            has_reduced = True
            reduce()

        return shadow(group, "post_backward", post_backward)


class Units:
    """All the units of one model, whose `modules` are given with the root first.

    Making one refuses the set-ups that are not supported, and reshards every weight. Methods that
    change how FSDP2 behaves return patches, so that the caller decides how long the change lasts.
    """

    def __init__(self, modules: Sequence[nn.Module], head: nn.Module) -> None:
        if not is_unit(modules[0]):
            raise unsupported("FSDP2 without fully_shard on its outermost module")
        self._states = _states(modules)
        self._root = self._states[0]
        self._groups = [group for state in self._states for group in _groups(state)]
        self._parameters = [p for group in self._groups for p in group.fsdp_params]
        self._check_set_up()
        self._check_no_gradient_is_unreduced()
        self.reshard()
        _check_all_trained_are_sharded(modules[0])

        self._head_modules = set(head.modules())
        self._head_groups = [g for g in self._groups if any(map(self._is_in_head, g.fsdp_params))]
        # The units that hold the head's weights or enclose the head. Backward starts in these.
        self._head_states = [
            state
            for state in self._states
            if any(group in self._head_groups for group in _groups(state))
            or any(head in module.modules() for module in state._modules)
        ]
        casts = (_input_dtype(state) for state in self._head_states if head in state._modules)
        self.head_input_dtype = next(casts, None)
        self.input_dtype = _input_dtype(self._root)

        views = {group: ParameterGroup(group) for group in self._groups}
        self.device: torch.device = self._root._device
        self.groups = list(views.values())
        self.head_groups = [views[group] for group in self._head_groups]
        self.first_groups_in_backward = [
            views[group] for state in self._head_states for group in _groups(state)
        ]
        # What those units prefetch: the groups that the user named, or one of FSDP2's choice.
        lists = [state._states_to_backward_prefetch for state in self._head_states]
        named = {group for states in lists for state in states for group in _groups(state)}
        self.named_first_prefetches = [views[group] for group in self._groups if group in named]
        self.first_prefetch_is_implicit = not all(lists)

    def signature(self) -> object:
        """Everything about the units that their memory depends on."""
        shards = [[tuple(p.padded_sharded_param_size) for p in g.fsdp_params] for g in self._groups]
        layouts = [(g.mesh_info.shard_mesh_size, *_precision_policies(g)) for g in self._groups]
        prefetches = [
            (len(state._states_to_forward_prefetch), len(state._states_to_backward_prefetch))
            for state in self._states
        ]
        return shards, layouts, prefetches

    def padded_shard_bytes(self, parameter: torch.Tensor) -> int:
        found = next(p for p in self._parameters if p.sharded_param is parameter)
        return int(found.padded_sharded_param_size.numel() * parameter.itemsize)

    def summing_settings(self) -> list[Patch]:
        """Patches under which every backward sums its gradients, and only the head stays gathered.

        FSDP2 has public setters for all of this, but no getters. So this calls the setters, notes
        what they changed, and undoes it.
        """
        owners = [self._root._state_ctx, *self._states, *self._groups]
        before = [dict(vars(owner)) for owner in owners]
        with preserved(map(vars, owners)):
            for state in self._states:
                unit = state._modules[0]
                has_head = any(group in self._head_groups for group in _groups(state))
                unit.set_reshard_after_forward(not has_head, recurse=False)
                unit.set_unshard_in_backward(True)
                unit.set_reshard_after_backward(True, recurse=False)
                unit.set_requires_gradient_sync(True, recurse=False)
                unit.set_gradient_divide_factor(1.0)
                unit.set_force_sum_reduction_for_comms(True)
                unit.set_is_last_backward(True)
            # Its setter raises inside a backward, where a replay runs.
            self._root._state_ctx.manual_backward_finalization = False  # since torch 2.16
            return [
                (vars(owner), name, value)
                for owner, old in zip(owners, before, strict=True)
                for name, value in vars(owner).items()
                if name in old and value is not old[name]
            ]

    def new_forward_order(self) -> list[Patch]:
        """Patches that give FSDP2 empty lists in which to record the order of one forward."""
        self._root._lazy_init()
        _require(self._root, _NAMES_IN_A_STARTED_ROOT)
        return [
            (vars(self._root._comm_ctx), "post_forward_order", []),
            *((vars(group), "_post_forward_indices", []) for group in self._groups),
        ]

    def not_in_backward(self) -> Patch:
        """A patch that keeps FSDP2 from taking a replay for a checkpointed layer's recomputation.

        It would then leave every unit gathered.
        """
        module = sys.modules[type(self._groups[0]).__module__]
        return on_this_thread(vars(module), "is_bw", lambda _original: False)

    def groups_that_ran(self) -> list[ParameterGroup]:
        """Under the patches of `new_forward_order`, the groups that can get a gradient."""
        ran = {*self._root._comm_ctx.post_forward_order, *self._head_groups}
        return [view for view, group in zip(self.groups, self._groups, strict=True) if group in ran]

    def groups_with(self, modules: Iterable[nn.Module]) -> list[ParameterGroup]:
        """The root's groups, and those that have a parameter of one of these very modules."""
        is_wanted, of_root = partial(_is_in, set(modules)), _groups(self._root)
        return [
            view
            for view, group in zip(self.groups, self._groups, strict=True)
            if group in of_root or any(map(is_wanted, group.fsdp_params))
        ]

    def prepare_gradient_types(self) -> None:
        """Lets gradients keep their computed type until they are reduced, where torch can.

        FSDP2 arranges that in a unit's forward, and ends it in its backward. But our head has no
        such forward, and a child's backward may come after another's.
        """
        for group in self._groups:
            if hasattr(group, "_set_unsharded_grad_dtypes"):  # since torch 2.16
                group._set_unsharded_grad_dtypes()  # since torch 2.16

    def aliased(self, aliases: Mapping[int, nn.Parameter]) -> list[Patch]:
        """Patches that send the gradient of each parameter with one of these ids to its alias."""
        return [
            (vars(p), "sharded_param", aliases.get(id(p.sharded_param), p.sharded_param))
            for p in self._parameters
        ]

    def head_unhooked(self) -> list[Patch]:
        """Patches that take FSDP2's hooks off the head, which we call a few rows at a time."""
        patches: list[Patch] = []
        for module in filter(is_unit, self._head_modules):
            ids = _hook_ids(_state(module))
            for name in ("_forward_pre_hooks", "_forward_hooks"):
                others = {key: hook for key, hook in vars(module)[name].items() if key not in ids}
                patches.append((vars(module), name, others))
        return patches

    def only_casting(self) -> list[Patch]:
        """Patches under which FSDP2's hooks do nothing but cast each unit's inputs and outputs."""
        patches: list[Patch] = []
        for state in self._states:
            ids = _hook_ids(state)
            hooks = {
                "_forward_pre_hooks": partial(_cast_inputs, _input_dtype(state)),
                "_forward_hooks": partial(_cast_output, state._mp_policy.output_dtype),
            }
            for module in state._modules:
                for name, hook in hooks.items():
                    table = vars(module)[name]
                    patches += [(table, key, hook) for key in ids & table.keys()]
        return patches

    def dummy_head_weights(self) -> list[Patch]:
        """Patches that give the head meta parameters with its gathered shapes and types."""
        patches: list[Patch] = []
        for p in filter(self._is_in_head, self._parameters):
            sharded = p.sharded_param
            if type(local(sharded)) is torch.Tensor:
                empty = torch.empty(sharded.shape, dtype=_gathered_dtype(p), device="meta")
                dummy = nn.Parameter(empty, sharded.requires_grad)
                patches += [(module._parameters, name, dummy) for module, name in _places(p)]
        return patches

    def begin_head_backward(self) -> None:
        """Does what FSDP2 does when a backward reaches the model's logits, which ours bypasses."""
        for state in self._head_states:
            state._pre_backward(None)

    def begin_root_backward(self) -> None:
        """Has FSDP2 reduce every group that has gradients, in their order, when backward ends."""
        self._root._pre_backward(None)

    def reshard(self) -> None:
        """Shards every weight, and ends the forward of any unit that has only partly run."""
        for state in self._states:
            state._training_state = type(state._training_state).IDLE
            state._modules_to_run_forward.clear()
        for group in self._groups:
            group._training_state = type(group._training_state).IDLE
            ParameterGroup(group).reshard()

    def drop_gathered_gradients(self) -> None:
        for p in self._parameters:
            if hasattr(p, "_unsharded_param"):
                p._unsharded_param.grad = None

    def recover(self) -> None:
        """Makes FSDP2 usable again after an error in the middle of a forward or a backward.

        The public `reset_iter_state()` has the same purpose, but torch 2.11 and 2.12 lack it, and
        since 2.16 it drops the gradients of the items that were completed.
        """
        root = self._root
        if root._device.type == "cuda":  # other streams may still use what is freed here
            torch.cuda.synchronize(root._device)
        root._state_ctx.iter_forward_root = None
        root._state_ctx.post_backward_final_callback_queued = False
        root._state_ctx.manual_backward_finalization_active = None  # since torch 2.16
        root._comm_ctx.all_gather_state = None
        if hasattr(root._comm_ctx, "reduce_scatter_states"):  # since torch 2.12
            root._comm_ctx.reduce_scatter_states.clear()
        else:
            root._comm_ctx.reduce_scatter_state = None  # before torch 2.12
        for group in self._groups:
            group._all_gather_result = group._all_reduce_state = None
        self.reshard()
        for p in self._parameters:
            p.to_sharded()
        self.drop_gathered_gradients()

    def _is_in_head(self, parameter: Any) -> bool:
        return _is_in(self._head_modules, parameter)

    def _check_set_up(self) -> None:
        meshes = {group.mesh_info.mesh for group in self._groups}
        if any(p.is_dtensor for p in self._parameters) or len(meshes) > 1:
            raise unsupported("FSDP2 with tensor or expert parallelism, or on several meshes,")
        if not all(hasattr(group.mesh_info, "shard_mesh_size") for group in self._groups):
            raise unsupported("the composable replicate()")
        if "pp" in (meshes.pop()._get_root_mesh().mesh_dim_names or ()):
            raise unsupported("pipeline parallelism")
        if any(p.offload_to_cpu for p in self._parameters):
            raise unsupported("FSDP2 with CPUOffloadPolicy")
        kept = (vars(p).get("keep_unsharded_storage") for p in self._parameters)  # since torch 2.16
        if any(kept):
            raise unsupported("FSDP2 with set_keep_unsharded_storage(True)")

    def _check_no_gradient_is_unreduced(self) -> None:
        waiting = [group._partial_reduce_output for group in self._groups]
        for p in self._parameters:
            waiting.append(vars(p).get("unsharded_accumulated_grad"))  # before torch 2.16
            if hasattr(p, "_unsharded_param"):
                waiting.append(p._unsharded_param.grad)
        context = vars(self._root._state_ctx)
        is_unfinished = context.get("manual_backward_finalization_active")  # since torch 2.16
        if is_unfinished:
            raise TrainerRankRuntimeSupportError(
                "The model has a backward that FSDP2 has not finished. Call finalize_backward()."
            )
        if any(gradient is not None for gradient in waiting):
            raise TrainerRankRuntimeSupportError(
                "The model has gradients from a backward under set_requires_gradient_sync(False), "
                "which FSDP2 has not reduced yet. Run that backward with the reduction on."
            )


def _check_all_trained_are_sharded(root: nn.Module) -> None:
    for name, parameter in root.named_parameters():
        if parameter.requires_grad and not hasattr(parameter, "device_mesh"):
            raise TrainerRankRuntimeSupportError(
                f"{name} is trained, but FSDP2 does not manage it, so nothing would sum its "
                "gradient. Add adapters before fully_shard, and ignore only frozen parameters."
            )


def _state(unit: Any) -> Any:
    _require(unit, "_get_fsdp_state")
    return unit._get_fsdp_state()


def _states(modules: Sequence[nn.Module]) -> list[Any]:
    """One state for each unit among `modules`. The modules of one unit have the same state."""
    states = list(dict.fromkeys(map(_state, filter(is_unit, modules))))
    _require(states[0], _NAMES_IN_A_STATE)
    groups = [group for state in states for group in _groups(state)]
    if groups:
        _require(groups[0], _NAMES_IN_A_GROUP)
        _require(type(groups[0]), _NAMES_IN_A_GROUPS_CLASS)
        _require(groups[0].fsdp_params[0], _NAMES_IN_A_PARAMETER)
    return states


def _require(owner: object, names: str) -> None:
    require_names(Feature.FSDP2, owner, names)


def _groups(state: Any) -> list[Any]:
    """A unit has one parameter group, or none. Since torch 2.12 it may have several."""
    if hasattr(state, "_fsdp_param_groups"):  # since torch 2.12
        return list(state._fsdp_param_groups)
    _require(state, "_fsdp_param_group")  # before torch 2.12
    group = state._fsdp_param_group  # before torch 2.12
    return [] if group is None else [group]


def _hook_ids(state: Any) -> set[int]:
    """A unit of several modules has a handle of handles."""
    handles = state._pre_forward_hook_handle, state._post_forward_hook_handle
    return {inner.id for handle in handles for inner in getattr(handle, "handles", [handle])}


def _input_dtype(state: Any) -> torch.dtype | None:
    dtype: torch.dtype | None = state._mp_policy.param_dtype
    return dtype if state._mp_policy.cast_forward_inputs else None


def _cast_inputs(dtype: torch.dtype | None, _: nn.Module, args: object, kwargs: object) -> object:
    return _cast(dtype, (args, kwargs))


def _cast_output(dtype: torch.dtype | None, _: nn.Module, _args: object, output: object) -> object:
    return _cast(dtype, output)


def _cast(dtype: torch.dtype | None, nested: object) -> object:
    def cast(value: object) -> object:
        if isinstance(value, torch.Tensor) and value.dtype.is_floating_point:
            return value if value.dtype == dtype else value.to(dtype)
        return value

    return nested if dtype is None else map_leaves(cast, nested)


def _precision_policies(group: Any) -> list[object]:
    """The group's one policy, or else that of each of its parameters."""
    policies = [p.mp_policy for p in group.fsdp_params]
    return policies if len(set(policies)) > 1 else policies[:1]


def _gathered_dtype(parameter: Any) -> torch.dtype:
    dtype: torch.dtype = parameter.sharded_param.dtype
    if dtype.is_floating_point and parameter.mp_policy.param_dtype is not None:
        dtype = parameter.mp_policy.param_dtype
    return dtype


def _is_in(modules: Set[nn.Module], parameter: Any) -> bool:
    return any(module in modules for module, _ in _places(parameter))


def _places(parameter: Any) -> Iterator[tuple[nn.Module, str]]:
    """Each module that has the parameter, with its name there. A tied weight has several."""
    info = parameter._module_info
    yield info.module, info.param_name
    yield from zip(info.shared_modules, info.shared_param_names, strict=True)
