"""What DDP and FSDP2 have in common: the inputs, their shares, and `reduce()`."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.distributed.rendezvous import Rendezvous
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.planning.balance import assign_to_ranks
from trainer_rank.planning.batching import Items


class DataParallelCoordinator(Coordinator):
    """`groups` are the process groups along each dimension of the mesh that `ranks` make up."""

    def __init__(
        self, ranks: Sequence[int], groups: Sequence[Any], device: torch.device, replicated: bool
    ) -> None:
        self.rendezvous = Rendezvous.of(ranks)
        self.rank = self.rendezvous.rank
        self._groups, self._device, self._replicated = groups, device, replicated
        self._completed: Sequence[int] = ()

    @property
    def is_first(self) -> bool:
        return self.rank == self.rendezvous.ranks[0]

    def propagating_errors(self) -> AbstractContextManager[None]:
        return self.rendezvous.propagating_errors()

    def exchange(self, step: str, value: Any = None, *, last: bool = False) -> list[Any]:
        return self.rendezvous.exchange(step, value, last=last)

    def read(self, model: CausalLM, items: Items, terms: Mapping[str, Any]) -> None:
        mine = {**terms, "inputs": self._describe(items)}
        first, *others = self.exchange("forward_micro_batches()", mine, last=True)
        for rank, theirs in zip(self.rendezvous.ranks[1:], others, strict=True):
            for name in (name for name in mine if theirs[name] != first[name]):
                found = f"rank {self.rendezvous.ranks[0]} has {first[name]!r}"
                found += f" and rank {rank} has {theirs[name]!r}"
                hint = ' If each rank brings its own, pass data="local".' * (name == "inputs")
                raise ValueError(f"{name} must be the same on every rank, but {found}.{hint}")

    def begin(
        self,
        items: Items,
        shares_prefixes: Callable[[], bool],
        completed: Sequence[int],
        room_bytes: Callable[[], int],
    ) -> list[int]:
        self._completed = completed
        mine = list(range(len(items)))
        if self._replicated and items:
            shared = all(self.exchange("the sharing out", any(items) and shares_prefixes()))
            shares = assign_to_ranks(items, len(self.rendezvous.ranks), shared)
            mine = shares[self.rendezvous.ranks.index(self.rendezvous.rank)]
        self.rendezvous.loops.append(self)
        return mine

    def finish(self) -> None:
        self.exchange("the end of the loop", last=True)
        self.rendezvous.loops.remove(self)

    def settle(self, error: Exception) -> None:
        if self._replicated:
            completed = self.rendezvous.exchange("a failure", list(self._completed), last=True)
            if isinstance(error, TrainerRankMemoryError):
                error.completed_indices = tuple(sorted(i for part in completed for i in part))

    def close(self) -> None:
        if self in self.rendezvous.loops:
            self.rendezvous.leave()

    def reduce(self, tensor: torch.Tensor, op: Any) -> None:
        # NCCL takes only dense tensors on its device, and Gloo has no average.
        averages = op == dist.ReduceOp.AVG
        if averages and not tensor.is_floating_point():
            raise TypeError(f"an average needs a floating tensor; found {tensor.dtype}")
        values = tensor.detach().to(self._device).contiguous()
        forms = self.exchange("reduce()", f"{tensor.dtype} of shape {list(tensor.shape)}")
        if len(set(forms)) > 1:
            raise ValueError(f"reduce() expects one type and shape on every rank; found {forms}")
        for group in self._groups:
            dist.all_reduce(values, dist.ReduceOp.SUM if averages else op, group)
        tensor.detach().copy_(values.div_(len(self.rendezvous.ranks)) if averages else values)

    def _check_still_open(self) -> None:
        if self not in self.rendezvous.loops:
            raise RuntimeError("This loop was ended by a failure on some rank. Start a new one.")

    def _describe(self, items: Items) -> str | None:
        return f"{len(items)} items with digest {_digest(items)}" if self._replicated else None

    def _weight(self, descriptions: Sequence[str | None]) -> float:
        """Of each rank's gradient after `forward()`. What all the ranks repeat counts once."""
        repeated = self._replicated and len(set(descriptions)) == 1
        return 1 / len(descriptions) if repeated else 1.0


def _digest(items: Items) -> str:
    digest = hashlib.blake2b(digest_size=8)
    for item in items:
        for one in item:
            spec = one.spec
            options = spec.kinds, spec.sizes, spec.temperature, one.adapter, one.grad
            digest.update(repr((one.item, one.place, options)).encode())
            for array in (one.tokens, spec.targets, spec.output_mask):
                digest.update(b"" if array is None else np.ascontiguousarray(array).tobytes())
    return digest.hexdigest()
