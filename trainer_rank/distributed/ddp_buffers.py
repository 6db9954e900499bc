"""Gives every replica the first rank's buffers, as DDP does before a forward with gradients."""

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.distributed.rendezvous import Rendezvous
from trainer_rank.distributed.warm_up import Dummy
from trainer_rank.sharding.steps import Step
from trainer_rank.utils import interrupts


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
