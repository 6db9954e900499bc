"""Runs a `RowFunction` one chunk at a time, and computes each chunk again in backward."""

import weakref
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from trainer_rank.head.module import write_rows
from trainer_rank.logit_map.function import RowFunction
from trainer_rank.logit_map.verdict import Verdict
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.precision import split
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import version_counter

# Kernels that are not deterministic may leave two runs this many roundings apart.
_ROUNDINGS, _LEAST_TOLERANCE = 4, 1e-4


def map_chunks(function: RowFunction, operands: Sequence[Tensor], most_rows: int) -> Tensor:
    """`function(operands)`, from chunks of nearly equal size. No rows make one empty chunk."""
    rows = len(operands[0])
    count = max(1, -(-rows // most_rows))
    sizes = [(rows + index) // count for index in range(count)]
    backward, result, start = _Backward(), None, 0
    for parts in zip(*(split(one, sizes) for one in operands), strict=True):
        if function.grad:
            values = _Chunk(function, parts, backward, is_first=start == 0).forward()
        else:
            values = function(parts)
        if result is None:
            result = values.new_empty(rows, *values.shape[1:])
        check_same_kind(values, result)
        result = write_rows(result, slice(start, start + len(values)), values)
        start += len(values)
        del values  # it may be a view of the chunk's logits
    assert result is not None
    if result.requires_grad:
        function.prepare_backward(result)
    return result


def check_same_kind(values: Tensor, others: Tensor) -> None:
    if (values.shape[1:], values.dtype) != (others.shape[1:], others.dtype):
        raise ValueError(
            f"fn must return the same shape and type for every row; found {others.dtype} "
            f"{list(others.shape[1:])} for some, and {values.dtype} {list(values.shape[1:])} for "
            "others. Check that it does not broadcast one row against another."
        )


class Saved:
    """Stands for one saved tensor in the graph, and dies when autograd releases that."""

    def __init__(self, tensor: Tensor | None = None) -> None:
        self.hold(tensor)

    def hold(self, tensor: Tensor | None) -> None:
        self.tensor = None if tensor is None else tensor.detach()
        self._version = None if tensor is None else version_counter(tensor)

    def checked(self) -> Tensor:
        """Makes autograd's own check for writes in place, which it skips under hooks."""
        assert self.tensor is not None
        if version_counter(self.tensor) != self._version:
            raise RuntimeError(
                f"A tensor of shape {list(self.tensor.shape)} that backward needs was changed by "
                "an in-place operation in fn."
            )
        return self.tensor


class _Backward:
    """What the chunks of one call share in backward."""

    def __init__(self) -> None:
        self.holding: list[weakref.ref[Saved]] = []  # the tensors of the latest chunk
        self.changed: Tensor | None = None  # whether any chunk gave other values, on the device


class _Chunk:
    """One chunk, whose graph is kept without the tensors that it saved.

    When backward first needs one of them, the chunk runs again with the same random numbers. This
    differs from `torch.utils.checkpoint` in two ways. A chunk first drops whatever the one before
    it still holds, so a backward that skips part of `fn` cannot pile up logits. And the new values
    are compared with the forward's, which catches anything that changed in between: a weight, a
    variable that `fn` closes over, or a random generator that is not PyTorch's default.
    """

    def __init__(
        self, function: RowFunction, operands: Sequence[Tensor], shared: _Backward, is_first: bool
    ) -> None:
        self._function, self._operands, self._shared = function, operands, shared
        self._is_first, self._random = is_first, RandomState(function.device)
        self._saved: list[weakref.ref[Saved]] = []
        self._shapes: list[torch.Size] = []

    def forward(self) -> Tensor:
        with saved_tensors_hooks(self._pack, self._unpack):
            values = self._function(self._operands)
        self._checksum = _checksum(values)
        return values

    def _pack(self, tensor: Tensor) -> Saved:
        saved = Saved()
        self._saved.append(weakref.ref(saved))
        self._shapes.append(tensor.shape)
        return saved

    def _unpack(self, saved: Saved) -> Tensor:
        if saved.tensor is None:
            self._recompute()
        tensor = saved.checked()
        saved.hold(None)
        return tensor

    @interruptible
    def _recompute(self) -> None:
        shared, shapes = self._shared, list[torch.Size]()
        for reference in shared.holding:
            if (stale := reference()) is not None:
                stale.hold(None)
        shared.holding, references = self._saved, iter(self._saved)

        def refill(tensor: Tensor) -> None:
            shapes.append(tensor.shape)
            if (reference := next(references, None)) and (saved := reference()):
                saved.hold(tensor)

        with self._random.restored(), saved_tensors_hooks(refill, _never_unpacked):
            values = self._function(self._operands)
        if shapes != self._shapes:
            raise _unrepeatable()
        changed = _differs(_checksum(values), self._checksum, values.dtype)
        shared.changed = changed if shared.changed is None else shared.changed | changed
        if self._is_first:  # backward comes here last, so one verdict covers all the chunks
            changed, shared.changed = shared.changed, None
            Verdict(changed, _unrepeatable).confirm_by_the_end_of_backward()


def _checksum(values: Tensor) -> Tensor:
    """The sum of each row's values and the sum of their magnitudes, as [2, rows]."""
    rows = values.detach()[..., None].flatten(1).float().nan_to_num(0, 0, 0)
    return torch.stack([rows.sum(1), rows.abs_().sum(1)])


def _differs(found: Tensor, expected: Tensor, dtype: torch.dtype) -> Tensor:
    tolerance = max(_LEAST_TOLERANCE, _ROUNDINGS * torch.finfo(dtype).eps)
    return (found - expected).abs().sum() > tolerance * expected[1].sum()


def _unrepeatable() -> RuntimeError:
    return RuntimeError(
        "map_logits ran fn again in backward and got another result, so the gradient would be "
        "wrong. Run backward before changing the head's weights, the inputs, or any variable that "
        "fn uses, and draw random numbers only from PyTorch's default generator."
    )


def _never_unpacked(_: None) -> Tensor:
    raise RuntimeError("fn must not run a backward of its own.")
