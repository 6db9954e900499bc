"""Sums the gradients of DDP's replicas."""

from collections.abc import Iterator, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.distributed.data_parallel import Dummy
from trainer_rank.distributed.rendezvous import Rendezvous, Step
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.sharding.fsdp2_comm import until_gloo_releases
from trainer_rank.utils import interrupts
from trainer_rank.utils.keys import digest
from trainer_rank.utils.sizes import format_bytes
from trainer_rank.utils.torch_internals import copy_each

# MERGED Gives every replica the first rank's buffers, as DDP does before a forward with gradients.


def broadcast_buffers(
    ddp: DistributedDataParallel, rendezvous: Rendezvous, device: torch.device
) -> None:
    """Every rank must call this. A buffer whose shape or type differs among them is left alone."""
    if not ddp.broadcast_buffers:
        return
    buffers = {
        f"{name} {list(buffer.shape)} {buffer.dtype}": buffer
        for name, buffer in ddp.module.named_buffers()
        if name not in ddp.parameters_to_ignore and buffer.numel()
    }
    with interrupts.held():
        first, *others = rendezvous.exchange(Step.BUFFERS, list(buffers))
        common = set(first).intersection(*others)
        for description in filter(common.__contains__, first):
            # Writing to `.data` leaves the version alone, which an earlier graph may have saved.
            values = buffers[description].data
            dense = values.to(device).contiguous()
            _broadcast(dense.view(-1).view(torch.uint8), ddp.process_group)
            if dense is not values:
                values.copy_(dense)


def broadcast_dummy(group: dist.ProcessGroup, device: torch.device) -> Dummy:
    def dummy(elements: int) -> None:
        _broadcast(torch.zeros(elements, dtype=torch.float32, device=device), group)

    return dummy


def _broadcast(tensor: torch.Tensor, group: dist.ProcessGroup) -> None:
    dist.broadcast(tensor, group=group, group_src=0)


_LARGEST_BUCKET_BYTES = 25 * 2**20  # DDP's own default
_INTEGER_OF_SIZE = {one.itemsize: one for one in (torch.int8, torch.int16, torch.int32, torch.long)}


def checksum(tensors: Mapping[str, torch.Tensor]) -> str:
    """Sums each tensor's bits as integers, so the order of the additions does not matter."""
    sums = []
    for tensor in tensors.values():
        integer = _INTEGER_OF_SIZE[tensor.element_size()]
        sums.append(tensor.detach().to_dense().view(integer).sum(dtype=integer).long())
    return digest((list(tensors), torch.stack(sums).tolist() if sums else []))


class GradientSum:
    """One sum over the ranks of the gradients that they add between `begin` and `finish`.

    It works in place on `.grad`, and so needs no second copy of the gradients.
    """

    def __init__(
        self,
        parameters: Mapping[str, nn.Parameter],
        rendezvous: Rendezvous,
        group: dist.ProcessGroup,
    ) -> None:
        self._parameters, self._rendezvous, self._group = parameters, rendezvous, group

    @torch.no_grad()
    def begin(self, was_left_unsummed: bool) -> None:
        """Changes the gradients that are already there, so that the sum counts them once.

        - If they are equal on all ranks, they have been reduced before. Only the first rank keeps
          them.
        - If they differ because an earlier sum was never finished, they are its terms, and stay.
        - Otherwise they come from the caller's own backward under `no_sync`. They are divided by
          the number of ranks, so that the sum averages them as DDP's next backward would have.
        """
        rendezvous = self._rendezvous
        earlier = {name: p.grad for name, p in self._parameters.items() if p.grad is not None}
        are_equal = len(set(rendezvous.exchange(Step.EARLIER_GRADIENTS, checksum(earlier)))) == 1
        for gradient in earlier.values():
            if are_equal and rendezvous.rank != rendezvous.ranks[0]:
                gradient.zero_()
            elif not are_equal and not was_left_unsummed:
                gradient.div_(len(rendezvous.ranks))

    @torch.no_grad()
    def finish(self, available_bytes: int) -> None:
        """All-reduces the gradients. A parameter that no rank used gets none, as in one process."""
        parameters = self._used_on_any_rank()
        missing_bytes = sum(p.nbytes for p in parameters if p.grad is None)
        if missing_bytes > available_bytes:
            raise TrainerRankMemoryError(
                f"The other ranks' gradients need {format_bytes(missing_bytes)} here, and "
                f"{format_bytes(available_bytes)} is left.",
                predicted_peak_bytes=missing_bytes,
                usable_limit_bytes=available_bytes,
                suggestion="Raise memory_budget, or train fewer parameters, as with LoRA.",
            )
        gradients = []
        for p in parameters:
            p.grad = torch.zeros_like(p) if p.grad is None else p.grad.to_dense()
            gradients.append(p.grad)
        # The buffer takes at most half of what is left, in case the backend makes a copy of it.
        total_bytes = sum(gradient.nbytes for gradient in gradients)
        own_bytes = min(_LARGEST_BUCKET_BYTES, total_bytes, (available_bytes - missing_bytes) // 2)
        device = gradients[0].device if gradients else None
        buffer = torch.empty(own_bytes, dtype=torch.uint8, device=device)
        # This is the last chance to report a failure, so everything has been allocated before it.
        with interrupts.held():
            bucket_bytes = min(self._rendezvous.exchange(Step.BUCKET_SIZE, own_bytes))
            for bucket in _buckets(gradients, bucket_bytes):
                self._all_reduce(bucket, buffer)

    def _used_on_any_rank(self) -> list[nn.Parameter]:
        """The parameters that have a gradient somewhere. Each rank sends its own as a bit mask."""
        parameters = list(self._parameters.values())
        mask = sum(1 << index for index, p in enumerate(parameters) if p.grad is not None)
        for theirs in self._rendezvous.exchange(Step.SUM_GRADIENTS, hex(mask)):
            mask |= int(theirs, base=16)
        return [p for index, p in enumerate(parameters) if mask >> index & 1]

    def _all_reduce(self, bucket: Sequence[torch.Tensor], buffer: torch.Tensor) -> None:
        if len(bucket) == 1:
            dense = bucket[0].contiguous()
            self._sum_in_place(dense)
            bucket[0].copy_(dense)
            return
        flat = buffer[: sum(one.nbytes for one in bucket)].view(bucket[0].dtype)
        pieces = flat.split([one.numel() for one in bucket])
        views = [piece.view(one.shape) for piece, one in zip(pieces, bucket, strict=True)]
        copy_each(views, bucket)
        self._sum_in_place(flat)
        copy_each(bucket, views)

    def _sum_in_place(self, dense: torch.Tensor) -> None:
        with until_gloo_releases(dense):
            dist.all_reduce(dense.detach(), group=self._group)  # an alias, so that its end shows


def _buckets(gradients: Sequence[torch.Tensor], bucket_bytes: int) -> Iterator[list[torch.Tensor]]:
    """Groups small gradients of one type. A large one is alone, and is summed without a copy."""
    bucket: list[torch.Tensor] = []
    filled_bytes = 0
    for gradient in sorted(gradients, key=lambda one: (str(one.dtype), one.nbytes)):
        overflows = filled_bytes + gradient.nbytes > bucket_bytes
        if bucket and (overflows or gradient.dtype != bucket[0].dtype):
            yield bucket
            bucket, filled_bytes = [], 0
        bucket.append(gradient)
        filled_bytes += gradient.nbytes
    if bucket:
        yield bucket
