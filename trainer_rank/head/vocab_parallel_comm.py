"""A vocabulary that is cut across ranks, and the collectives that its head makes."""

import hashlib
from typing import TYPE_CHECKING, TypeGuard

import torch
import torch.distributed as dist
from torch import Tensor

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.utils.spans import spans

if TYPE_CHECKING:
    from torch.distributed.tensor import DTensor


def is_dtensor(value: object) -> TypeGuard["DTensor"]:
    """Tells without importing DTensor, because that import is slow."""
    return isinstance(value, Tensor) and hasattr(value, "device_mesh")


class VocabShards:
    """How a DTensor weight's vocabulary is divided, and the collectives among its ranks.

    Bad input raises on every rank, so that none is left waiting in a collective.
    """

    def __init__(self, weight: "DTensor") -> None:
        from torch.distributed.tensor import Replicate, Shard

        self._mesh, self._placements = weight.device_mesh, weight.placements
        cut = [axis for axis, one in enumerate(self._placements) if one != Replicate()]
        if len(cut) != 1 or type(one := self._placements[cut[0]]) is not Shard or one.dim != 0:
            raise TrainerRankRuntimeSupportError(
                "A DTensor weight must be sharded by vocabulary, as Shard(0) on one mesh "
                f"dimension; found {list(self._placements)}."
            )
        self._device, self._group = weight.device, self._mesh.get_group(cut[0])
        self.count, self.vocabulary = self._group.size(), len(weight)
        self.widest = max(1, -(-self.vocabulary // self.count))
        self.all_columns = list(spans(self.vocabulary, self.widest))
        if len(self.all_columns) < self.count:
            raise ValueError(
                f"weight has {self.vocabulary} rows, which leaves some of {self.count} ranks none"
            )
        self.columns = self.all_columns[self._mesh.get_local_rank(cut[0])]

    def local(self, parameter: Tensor) -> Tensor:
        """This rank's rows of the weight or the bias, differentiably. A bias may be unsharded."""
        from torch.distributed.tensor import DTensor

        whole = parameter if is_dtensor(parameter) else DTensor.from_local(parameter, self._mesh)
        return whole.redistribute(self._mesh, self._placements).to_local()

    def gather(self, part: Tensor) -> Tensor:
        """Stacks every rank's `part` along a new first dimension."""
        return _gather(part, self._group)

    def sum_(self, part: Tensor) -> Tensor:
        dist.all_reduce(part, group=self._group)
        return part

    def refuse(self) -> None:
        """Called in place of `agree` by a rank that is about to raise, so that the others do."""
        self._over_the_mesh(torch.zeros(1, dtype=torch.int64, device=self._device))

    def agree(self, arguments: bytes, hidden: Tensor) -> None:
        """Raises on every rank unless they all passed the same arguments and hidden states."""
        digest = int.from_bytes(hashlib.sha256(arguments).digest()[:7]) + 1
        digests = self._over_the_mesh(torch.tensor([digest], device=self._device)).flatten()
        if (refusing := digests.eq(0).nonzero().flatten().tolist()) != []:
            raise ValueError(f"project_head refused its arguments on mesh ranks {refusing}")
        rows = hidden.detach()
        # Each half of a row is summed apart, because a layer norm gives all rows the same sum.
        halves = [half.sum(1, dtype=torch.float32) for half in rows.tensor_split(2, 1)]
        marks = torch.stack([*halves, rows.norm(dim=1).float()])
        if digests.eq(digest).all():
            sums, norms = self._over_the_mesh(marks).split([2, 1], 1)
            # Kernels that are not deterministic may leave replicas a few roundings apart.
            tolerance = max(1e-4, 4 * torch.finfo(hidden.dtype).eps)
            if not ((sums - sums[0]).abs() > tolerance * norms[0]).any():
                return
        raise ValueError(
            "With a weight that is sharded by vocabulary, every rank must pass the same hidden "
            "states, targets and options; the ranks passed different ones. For each rank's own "
            "rows, as under FSDP2, use TrainerRank."
        )

    def _over_the_mesh(self, part: Tensor) -> Tensor:
        shape = part.shape
        for axis in reversed(range(self._mesh.ndim)):
            part = _gather(part, self._mesh.get_group(axis))
        return part.view(self._mesh.size(), *shape)


def _gather(part: Tensor, group: dist.ProcessGroup) -> Tensor:
    whole = part.new_empty(group.size(), *part.shape)
    dist.all_gather(list(whole.unbind()), part.contiguous(), group=group)
    return whole
