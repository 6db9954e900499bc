"""Sums the gradients of DDP's replicas."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn

from trainer_rank.distributed.rendezvous import Rendezvous
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.utils.digest import digest
from trainer_rank.utils.sizes import format_bytes

_BUCKET_BYTES = 25 * 2**20  # DDP's own default
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """Of the bits, so that it does not depend on the order of the additions."""
    sums = []
    for tensor in tensors.values():
        integers = _INTEGERS[tensor.element_size()]
        sums.append(tensor.detach().to_dense().view(integers).sum(dtype=integers).long())
    return digest((list(tensors), torch.stack(sums).tolist() if sums else []))


class Gradients:
    def __init__(
        self, parameters: Mapping[str, nn.Parameter], rendezvous: Rendezvous, group: object
    ) -> None:
        self._parameters, self._rendezvous, self._group = parameters, rendezvous, group

    @torch.no_grad()
    def keep_earlier_ones_once(self, unsummed: bool) -> None:
        """Gradients that are the same everywhere have been summed: one rank carries them into the
        next sum. Ones that differ are still its terms if they are `unsummed` ones of ours. The
        caller's own, from `no_sync`, are averaged as DDP's next backward would average them."""
        earlier = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        checksums = self._rendezvous.exchange("the start of the gradients", checksum(earlier))
        same, ranks = len(set(checksums)) == 1, self._rendezvous.ranks
        for gradient in earlier.values():
            if same and self._rendezvous.rank != ranks[0]:
                gradient.zero_()
            elif not same and not unsummed:
                gradient.div_(len(ranks))

    @torch.no_grad()
    def sum(self, room_bytes: int) -> None:
        """A parameter that no rank has a gradient for keeps none, as in one process."""
        parameters = list(self._parameters.values())
        present = sum(1 << index for index, p in enumerate(parameters) if p.grad is not None)
        for theirs in self._rendezvous.exchange("the sum of the gradients", hex(present)):
            present |= int(theirs, 16)
        parameters = [p for index, p in enumerate(parameters) if present >> index & 1]
        missing_bytes = sum(p.nbytes for p in parameters if p.grad is None)
        if missing_bytes > room_bytes:
            raise TrainerRankMemoryError(
                f"The other ranks' gradients need {format_bytes(missing_bytes)} here, and "
                f"{format_bytes(room_bytes)} is left.",
                predicted_peak_bytes=missing_bytes,
                usable_limit_bytes=room_bytes,
                suggestion="Raise memory_budget, or train fewer parameters, as with LoRA.",
            )
        gradients = []
        for p in parameters:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            gradients.append(p.grad)
        # Everything is allocated before the last round, so that nothing can fail after it.
        total_bytes = sum(gradient.nbytes for gradient in gradients)
        size = min(_BUCKET_BYTES, total_bytes, (room_bytes - missing_bytes) // 2)
        buffer = torch.empty(size, dtype=torch.uint8, device=gradients[0].device if size else None)
        size = min(self._rendezvous.exchange("the buckets", size))
        for bucket in _buckets(gradients, size):
            self._sum_bucket(bucket, buffer)

    def _sum_bucket(self, bucket: Sequence[torch.Tensor], buffer: torch.Tensor) -> None:
        if len(bucket) == 1:
            dense = bucket[0].contiguous()
            dist.all_reduce(dense, group=self._group)
            bucket[0].copy_(dense)
            return
        flat = buffer[: sum(one.nbytes for one in bucket)].view(bucket[0].dtype)
        pieces = flat.split([one.numel() for one in bucket])
        views = [piece.view(one.shape) for piece, one in zip(pieces, bucket, strict=True)]
        torch._foreach_copy_(views, list(bucket))
        dist.all_reduce(flat, group=self._group)
        torch._foreach_copy_(list(bucket), views)


def _buckets(gradients: Sequence[torch.Tensor], size: int) -> Iterator[list[torch.Tensor]]:
    """Small gradients of one type go together. A large one is summed where it lies."""
    bucket: list[torch.Tensor] = []
    filled = 0
    for gradient in sorted(gradients, key=lambda one: (str(one.dtype), one.nbytes)):
        if bucket and (gradient.dtype != bucket[0].dtype or filled + gradient.nbytes > size):
            yield bucket
            bucket, filled = [], 0
        bucket.append(gradient)
        filled += gradient.nbytes
    if bucket:
        yield bucket
