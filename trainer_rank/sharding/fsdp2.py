"""Runs a child under FSDP2 as one ordinary forward and backward, from sharded weights to sharded.

A rank that fails between two collectives would leave the others in the second for ever. So the
ranks `meet` before each one, with everything allocated, and a failure is raised there.
"""

import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from trainer_rank.cost.child_memory import UnshardedBytes
from trainer_rank.sharding.fsdp2_comm import Collective
from trainer_rank.sharding.fsdp2_state import Units, gathered_bytes, groups_of
from trainer_rank.utils.digest import digest
from trainer_rank.utils.patching import Patch, patched, shadow

Meet = Callable[[str, Any], list[Any]]  # from a step's name and this rank's value, every rank's
Order = Sequence[Patch]  # in which a forward ran the units: its backward prefetches by it


class Unsharded:
    """What the rest of `execution` asks about sharding, answered for a model that has none."""

    gathered: UnshardedBytes | None = None
    signature: tuple[object, ...] = ()
    head_unhooked: Sequence[Patch] = ()
    head_outline: Sequence[Patch] = ()  # under which the head looks as it does when it runs
    interrupted = False  # an error has come from the other ranks

    def on_any_rank(self, step: str, value: bool) -> bool:
        return value

    def gradient_bytes(self, parameter: torch.Tensor) -> int:
        """Of this rank's part."""
        return parameter.nbytes

    def forward(self) -> AbstractContextManager[Order]:
        """Around the model's forward and all that uses its head."""
        return nullcontext(())

    def enter_head(self, hidden: torch.Tensor) -> torch.Tensor:
        return hidden

    def backward(self, loss: torch.Tensor, order: Order, *, counts: bool = True) -> None:
        """A backward that `counts` for nothing only keeps the other ranks company."""
        loss.backward()

    def probing(self, aliases: Mapping[int, nn.Parameter]) -> AbstractContextManager[None]:
        """`aliases` take the gradients of the parameters with those ids."""
        return nullcontext()


class Sharding(Unsharded):
    def __init__(
        self, modules: Sequence[nn.Module], head: nn.Module, embeddings: nn.Module
    ) -> None:
        self._units = units = Units(modules, head)
        self.meet: Meet | None = None  # None in a probe, which no other rank takes part in
        self.signature = (digest(units.signature()),)
        self.head_unhooked = units.head_unhooked()
        self.head_outline = [*self.head_unhooked, *units.head_stand_ins()]
        policies = (state._mp_policy for state in units.head_states if head in state._modules)
        self._head_dtype = next((p.param_dtype for p in policies if p.cast_forward_inputs), None)

        first = [group for state in units.head_states for group in groups_of(state)]
        rest = (g for g in units.groups if g not in first and embeddings not in g.modules)
        prefetched, sizes = max(map(gathered_bytes, rest), default=0), [*map(gathered_bytes, first)]
        self.gathered = UnshardedBytes(
            head_forward=sum(map(gathered_bytes, units.head_groups)),
            head_backward=sum(sizes) + prefetched,
            all_gather_peak=sum(sizes) + max(*sizes, 2 * prefetched),
        )

    def on_any_rank(self, step: str, value: bool) -> bool:
        return any(self._meet(step, value))

    def gradient_bytes(self, parameter: torch.Tensor) -> int:
        found = next(p for p in self._units.parameters if p.sharded_param is parameter)
        return int(found.padded_sharded_param_size.numel() * parameter.itemsize)

    @contextmanager
    def forward(self) -> Iterator[Order]:
        units, grad = self._units, torch.is_grad_enabled()
        # FSDP2 keeps the tensors that it first gathers into, so they must suit training.
        with torch.inference_mode(False), torch.set_grad_enabled(grad):
            units.states[0]._lazy_init()
            order: list[Patch] = [(vars(units.states[0]._comm_ctx), "post_forward_order", [])]
            order += [(vars(group), "_post_forward_indices", []) for group in units.groups]
            # It would take a replay for a layer's recomputation, and leave every unit gathered.
            with self._in_force([*order, (_library("param_group"), "is_bw", lambda: False)], True):
                yield order

    def enter_head(self, hidden: torch.Tensor) -> torch.Tensor:
        for group in self._units.head_groups:  # a unit inside the head has not run
            group.unshard()
            group.wait_for_unshard()
        return hidden.to(self._head_dtype or hidden.dtype)

    def backward(self, loss: torch.Tensor, order: Order, *, counts: bool = True) -> None:
        def begin(_: object) -> None:
            for state in self._units.head_states:
                state._pre_backward(None)

        with self._in_force(order, counts), loss.register_hook(begin):
            loss.backward()

    @contextmanager
    def probing(self, aliases: Mapping[int, nn.Parameter]) -> Iterator[None]:
        """Collectives only allocate here, so each rank probes when and what it likes."""
        # Among a hybrid mesh's replicas, FSDP2 calls `dist.all_reduce` itself.
        silent = SimpleNamespace(**vars(dist) | {"all_reduce": lambda *_, **__: None})
        patches: list[Patch] = [
            (vars(self), "meet", None),
            (_library("collectives"), "dist", silent),
        ]
        patches += [(vars(group), "_all_reduce_hook", None) for group in self._units.groups]
        for p in self._units.parameters:
            patches.append(
                (vars(p), "sharded_param", aliases.get(id(p.sharded_param), p.sharded_param))
            )
        with patched(patches):
            try:
                yield
            finally:
                self._units.drop_gathered_gradients()

    def _meet(self, step: str, value: Any = None) -> list[Any]:
        try:
            return [value] if self.meet is None else self.meet(step, value)
        except Exception:
            self.interrupted = True
            raise

    @contextmanager
    def _in_force(self, more: Sequence[Patch], counts: bool) -> Iterator[None]:
        units = self._units
        patches = [*more, (vars(units.states[0]._state_ctx), "is_last_backward", True)]

        def meeting(verb: str, name: str) -> Callable[[], object] | None:
            return self.meet and functools.partial(self._meet, f"{verb} {name}")

        for group in units.groups:
            name = group._module_fqn or "the root"
            values = {
                "post_forward_mesh_info": None if group in units.head_groups else group.mesh_info,
                "gradient_divide_factor": 1.0,
                "force_sum_reduction_for_comms": True,
                "reduce_grads": True,
                "all_reduce_grads": True,
                "unshard_in_backward": True,
                "reshard_after_backward": True,
                "_all_gather_comm": Collective(group._all_gather_comm, meeting("gathering", name)),
                "_reduce_scatter_comm": Collective(
                    group._reduce_scatter_comm, meeting("scattering", name)
                ),
            }
            patches += [(vars(group), key, value) for key, value in values.items()]
            reduce = functools.partial(self._reduce, group, name, counts)
            patches.append(shadow(group, "post_backward", reduce))
        with patched(patches):
            try:
                units.reshard()
                yield
                units.reshard()
            except BaseException:
                units.recover()
                raise

    def _reduce(self, group: Any, name: str, counts: bool) -> None:
        """FSDP2 packs whichever gradients a rank has, and those may differ: an expert without
        tokens, or a head whose outputs were ignored. Each rank adds zeros for the others'."""
        # A unit that has never run, such as a vision tower, has no gathered parameters.
        gathered = (p for p in group.fsdp_params if hasattr(p, "_unsharded_param"))
        trained = [p._unsharded_param for p in gathered if p.sharded_param.requires_grad]
        if trained:
            own = [counts and p.grad is not None for p in trained]
            everyone = self._meet(f"the gradients of {name}", "".join("01"[one] for one in own))
            for index, p in enumerate(trained):
                if not own[index]:
                    p.grad = None
                    if any(theirs[index] == "1" for theirs in everyone):
                        p.grad = torch.zeros_like(p)
        type(group).post_backward(group)


def _library(part: str) -> dict[str, Any]:
    return vars(sys.modules[f"torch.distributed.fsdp._fully_shard._fsdp_{part}"])
