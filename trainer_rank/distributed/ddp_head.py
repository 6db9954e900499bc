"""Sums the gradients that `map_logits` gives to a head under DDP."""

from collections.abc import Callable

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from trainer_rank.distributed.ddp import DDPForward
from trainer_rank.distributed.ddp_gradients import checksum
from trainer_rank.sharding.steps import Step
from trainer_rank.sharding.wrappers import unwrap


def before_head_backward(
    model: nn.Module, replicated: bool, hidden: Tensor, forward_scale: float | None
) -> Callable[[], float] | None:
    """What to call when backward reaches the head's logits of `hidden`. None without DDP.

    The call returns the factor for the head's gradients. `forward_scale` is the `gradient_scale` of
    the `forward()` that made `hidden`, if that had gradients.
    """
    ddp = unwrap(model).ddp
    return None if ddp is None else _DDPHead(ddp, replicated, hidden, forward_scale).on_backward


class _DDPHead(DDPForward):
    """In a loop's body there is nothing to do, because the loop sums whatever backward adds.

    After `forward()`, backward reaches the head before it reaches that call's outputs, so the sum
    has to begin here. Inputs that all the ranks repeat must also count only once in the head's
    gradient, as they do in the rest of the model's.
    """

    def __init__(
        self,
        ddp: DistributedDataParallel,
        replicated: bool,
        hidden: Tensor,
        forward_scale: float | None,
    ) -> None:
        super().__init__(ddp, replicated, True)
        self._head_scale = 1.0
        self._checksum: str | None = None
        if replicated and not self._open_loops():
            if forward_scale is not None:
                self._head_scale = forward_scale
            else:  # the ranks have not compared their inputs, so they compare the hidden states
                self._checksum = checksum({"hidden_states": hidden.contiguous()})

    def on_backward(self) -> float:
        self._on_output_gradient(None)
        if self._checksum is None:
            return self._head_scale
        with self.propagating_errors():
            return self._gradient_scale(self._exchange(Step.MAP_LOGITS, self._checksum))
