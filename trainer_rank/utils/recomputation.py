"""Runs a forward again in backward, in place of keeping what it saved, and checks that it repeated.

A `Recomputation` leaves a `Placeholder` in the graph for each tensor that its forward saves. When
backward reads an empty one, the forward runs again, with its first run's random numbers and
autocast, and fills them all. A `Sweep` empties them again as backward passes. A `Comparison` tells
whether the results were the same, and `PendingChecks` reads its answer without holding a GPU up.

    what runs again                                  placeholders       compared
    a replayed child (`execution/replay.py`)         `Recomputation`    yes
    a tile of `map_logits` (`logit_map/tiles.py`)    `Recomputation`    yes
    a plan's layer (`model/checkpointing.py`)        PyTorch's, swept   yes
    a layer that the model itself checkpoints        PyTorch's, swept   no
    a tile of a module head (`head/module.py`)       PyTorch's          no

The last three run inside a child, whose replay must be able to free their inputs. They stay with
`torch.utils.checkpoint`, which saves its inputs through autograd. That would not do for the first
two: it cannot make another forward free its tensors, and holds all that backward has not read.
"""

import functools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer_rank.utils.checking import Tolerances
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.device import Download
from trainer_rank.utils.precision import autocast_dtype, gradient_mode, no_autocast
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import (
    SavedTensorHooks,
    call_after_backward,
    current_backward_id,
    inner_saved_tensor_hooks,
    newest_sequence_number,
    running_node,
    sequence_number,
    version_counter,
)


class Placeholder:
    """Stands in the graph for one saved tensor. It dies when autograd releases that tensor."""

    __slots__ = ("__weakref__", "number")

    def __init__(self) -> None:
        self.number = newest_sequence_number()  # never lower than that of the node that saves it

    def release(self) -> None:
        """Frees the tensor, if it is there."""
        raise NotImplementedError

    def newest_needed(self) -> int:
        """The highest `number` that a backward which is reading this one has not passed.

        A checkpoint's inputs are read by the last node of its layer, which is far newer than they.
        And an operator that works in place makes one more node, for a copy that it then saves.
        """
        node = running_node()
        return self.number if node is None else max(self.number, sequence_number(node) + 1)


class SavedTensor(Placeholder):
    """The placeholder of a `Recomputation`."""

    __slots__ = ("form", "held", "place")

    def __init__(self, tensor: Tensor, place: int) -> None:
        super().__init__()
        self.place = place  # among the tensors that its forward saves
        self.form = tensor.shape, tensor.dtype
        self.held: tuple[Any] | None = None

    def release(self) -> None:
        self.held = None


class Refusals(NamedTuple):
    """The errors of one kind of `Recomputation`, in words that its user can act on."""

    error: type[RuntimeError]
    saved_other_tensors: str
    ran_a_backward: str
    changed_in_place: str  # with `{shape}` for the tensor's

    def hooks(self) -> SavedTensorHooks:
        """Hooks that hold a tensor as it is, and refuse it if it is written to meanwhile. Autograd
        makes that check itself only where there are no hooks."""
        return _with_version, functools.partial(_unless_changed, self.changed_in_place)


class Recomputation:
    """The placeholders of one forward, and all that is needed to run it again.

    Make it just before the forward, and run that inside `recording()`. It then lives as long as the
    graph does. A tensor is freed as soon as backward has read it or passed it.

    Args:
        again: Repeats the forward, and returns its results.
        check: Is given those results, to compare them with the first forward's.
    """

    def __init__(
        self,
        again: Callable[[], object],
        device: torch.device,
        refusals: Refusals,
        check: Callable[[Any], None],
    ) -> None:
        self._again, self._device, self._refusals, self._check = again, device, refusals, check
        self._random, self._autocast = RandomState(device), autocast_dtype(device)
        self._saved: list[weakref.ref[SavedTensor]] = []
        self._hold, self._take = refusals.hooks()

    def recording(self) -> AbstractContextManager[object]:
        return inner_saved_tensor_hooks(self._pack, self._unpack)

    def refill(self, is_needed: Callable[[SavedTensor], bool] = lambda _: True) -> None:
        """Runs the forward again, and fills those of its placeholders that are needed."""
        try:
            self._run_again(is_needed)
        except BaseException:
            self.release()
            raise

    def release(self) -> None:
        for reference in self._saved:
            if (saved := reference()) is not None:
                saved.release()

    def _pack(self, tensor: Tensor) -> SavedTensor:
        saved = SavedTensor(tensor, len(self._saved))
        self._saved.append(weakref.ref(saved))
        return saved

    def _unpack(self, saved: SavedTensor) -> Tensor:
        sweep = Sweep.of_this_backward()
        sweep.reach(saved)
        if saved.held is None:
            self.refill()
            sweep.follow(self._saved)
        assert saved.held is not None
        tensor = self._take(*saved.held)
        saved.release()
        return tensor

    @interruptible
    def _run_again(self, is_needed: Callable[[SavedTensor], bool]) -> None:
        remaining, refusals = self._saved[::-1], self._refusals

        def fill(tensor: Tensor) -> None:
            if not remaining:
                raise refusals.error(refusals.saved_other_tensors)
            saved = remaining.pop()()
            if saved is not None and saved.form != (tensor.shape, tensor.dtype):
                raise refusals.error(refusals.saved_other_tensors)
            if saved is not None and is_needed(saved):
                saved.held = (self._hold(tensor),)

        def refuse_backward(_: None) -> Tensor:
            raise refusals.error(refusals.ran_a_backward)

        with (
            self._random.restored(),
            torch.autocast(self._device.type, self._autocast, self._autocast is not None),
            gradient_mode(True),
            inner_saved_tensor_hooks(fill, refuse_backward),
        ):
            results = self._again()
        if remaining:
            raise refusals.error(refusals.saved_other_tensors)
        self._check(results)


def _with_version(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), version_counter(tensor)


def _unless_changed(message: str, held: tuple[Tensor, int]) -> Tensor:
    tensor, version = held
    if version_counter(tensor) != version:
        raise RuntimeError(message.format(shape=list(tensor.shape)))
    return tensor


class Sweep:
    """Frees the saved tensors that one backward has passed, where they can be made again.

    Autograd frees a saved tensor only when its node has run, and not even then under
    `retain_graph`. Many nodes never run: those of outputs that the loss ignores, and those that
    `inputs=` leaves out. A plan counts on all that memory coming back.

    Backward runs the newest node first. So when it reads a saved tensor, it has finished with those
    of all newer nodes, whether or not they ran. Each read therefore frees them, and the end of the
    backward frees the rest. One that is needed after all, as by a second backward, is made again.
    """

    def __init__(self) -> None:
        self._stacks: list[list[tuple[int, weakref.ref[Any]]]] = []  # one for each forward

    @classmethod
    def of_this_backward(cls) -> "Sweep":
        """The running backward's sweep. Outside a backward it is a new one, which frees nothing."""
        backward = current_backward_id()
        sweep = _sweeps.get(backward)
        if sweep is None:
            sweep = cls()
            if backward >= 0:
                _sweeps[backward] = sweep
                however_backward_ends(sweep._end)  # which keeps it alive for just that long
        return sweep

    def follow(self, references: Iterable[weakref.ref[Any]]) -> None:
        """Takes on the placeholders of one forward, which come oldest first."""
        stack = []
        for reference in references:
            if (placeholder := reference()) is not None:
                stack.append((placeholder.number, reference))
        self._stacks.append(stack)

    def reach(self, read: Placeholder) -> None:
        """Frees all that a backward has passed when it reads this placeholder."""
        self._release_after(read.newest_needed())

    def _end(self) -> None:
        self._release_after(-math.inf)

    def _release_after(self, number: float) -> None:
        for stack in self._stacks:
            while stack and stack[-1][0] > number:
                _, reference = stack.pop()
                if (placeholder := reference()) is not None:
                    placeholder.release()
        if not all(self._stacks):
            self._stacks = [stack for stack in self._stacks if stack]


_sweeps: weakref.WeakValueDictionary[int, Sweep] = weakref.WeakValueDictionary()


def however_backward_ends(clean_up: Callable[[], None]) -> None:
    """From inside a backward, has `clean_up` called once when that has succeeded or raised.

    A backward that raises calls none of its callbacks, but it does let go of them.
    """

    def callback() -> None:
        once()

    once = weakref.finalize(callback, clean_up)
    call_after_backward(callback)


class PendingChecks:
    """Checks of values that are on their way from the device. On the CPU they have always arrived.

    Each runs once its values are here, and at the latest when the backward ends. So `backward()`
    raises before any optimizer's step that follows it. If it has to wait, the rest of the backward
    is queued by then, and keeps the device busy.
    """

    def __init__(self) -> None:
        self._waiting: deque[tuple[Download, Callable[[Download], None]]] = deque()

    def add(self, values: Download, check: Callable[[Download], None]) -> None:
        """Has `check(values)` called, which raises if they are wrong."""
        self._waiting.append((values, check))
        while self._waiting and self._waiting[0][0].has_arrived():
            self._run_oldest()
        if current_backward_id() < 0:  # no backward is running, so none will end
            self.finish()
        elif self._waiting:
            call_after_backward(self.finish)

    def finish(self) -> None:
        """Runs all the checks now. That waits for their values, but for no work after those."""
        while self._waiting:
            self._run_oldest()

    def _run_oldest(self) -> None:
        values, check = self._waiting.popleft()
        check(values)


class Comparison:
    """Raises `error()` unless a forward gives the same results when it runs again.

    Gradients are right only if it does. Comparing the results finds any cause of a difference: a
    write through `.data`, a changed buffer, attribute or variable, or a forward that keeps state.
    Only a checksum of each row is kept, on the host.
    """

    def __init__(
        self, checks: PendingChecks, device: torch.device, error: Callable[[], Exception]
    ) -> None:
        self._checks, self._device, self._error = checks, device, error
        self._expected: Download | None = None

    @property
    def is_ready(self) -> bool:
        """Whether the first forward has ended."""
        return self._expected is not None

    def expect(self, results: Iterable[Tensor]) -> None:
        self._expected = self._checksums(results)

    def compare(self, results: Iterable[Tensor], tolerance: float | None = None) -> None:
        """The `tolerance` is a part of the checksums' norm. The default suits a model's layers."""
        if self._expected is None:
            return
        if tolerance is None:
            on_cuda = self._device.type == "cuda"
            tolerance = Tolerances.REPLAY_ON_CUDA if on_cuda else Tolerances.REPLAY_ON_CPU
        check = functools.partial(_require_close, self._expected, tolerance, self._error)
        self._checks.add(self._checksums(results), check)

    @torch.no_grad()
    def _checksums(self, results: Iterable[Tensor]) -> Download:
        with no_autocast(self._device):
            rows = (_row_checksums(tensor.detach()).float() for tensor in results)
            return Download(rows, self._device)


def _row_checksums(tensor: Tensor) -> Tensor:
    """The weights are irregular, because a plain sum is the same for every normalised row."""
    if tensor.ndim == 1:
        return tensor
    tensor = tensor.flatten(1)
    weights = torch.arange(tensor.shape[1], dtype=torch.float32, device=tensor.device).cos_()
    return tensor @ weights.to(tensor.dtype)


def _require_close(
    expected: Download, tolerance: float, error: Callable[[], Exception], found: Download
) -> None:
    new_checksums, old_checksums = found.arrays(), expected.arrays()
    if len(new_checksums) != len(old_checksums):
        raise error()
    for new, old in zip(new_checksums, old_checksums, strict=True):
        finite = np.isfinite(old)
        if new.shape != old.shape or not np.array_equal(finite, np.isfinite(new)):
            raise error()
        new, old = new[finite].astype(np.float64), old[finite].astype(np.float64)
        if np.square(new - old).sum() > tolerance**2 * np.square(old).sum():
            raise error()
