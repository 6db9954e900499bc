"""Clean-up that a Ctrl-C cannot leave half done.

A `with` block is not enough. `KeyboardInterrupt` can arrive at the end of `__enter__` or anywhere
in `__exit__`, and the clean-up is then skipped or cut short. So a block first records on a stack
how to undo its change. When a block ends, it also runs whatever the blocks inside it left on that
stack. The functions through which the library is entered do the same for the outermost blocks.
"""

import functools
import gc
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch

from trainer_rank.utils.torch_internals import ThreadState

P = ParamSpec("P")
T = TypeVar("T")


class _UndoStack(threading.local):
    def __init__(self) -> None:
        self.stack: list[Undo] = []


_pending = _UndoStack()


class Undo:
    """A context manager that calls `undo` when its block ends. Make the change inside the block.

    `undo` must be right if the change was only partly made, and if it is called twice. The block
    must not span a `yield` to the user's code.
    """

    def __init__(self, undo: Callable[[], object]) -> None:
        self.undo = undo

    def __enter__(self) -> None:
        _pending.stack.append(self)

    def __exit__(self, *_: object) -> None:
        if self in _pending.stack:  # or an outer block has already undone it
            _unwind(_pending.stack.index(self))


def interruptible(function: Callable[P, T]) -> Callable[P, T]:
    """Makes sure that an error or an interrupt in `function` leaves nothing behind.

    That covers every `Undo` block inside it, and PyTorch's own state for this thread, whose context
    managers (such as `no_grad`) can be interrupted too.
    """

    @functools.wraps(function)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> T:
        depth, state, handled = len(_pending.stack), ThreadState(), sys.exception()
        try:
            return function(*args, **kwargs)
        except BaseException as error:
            interrupt = _interrupt_behind(error, handled)
            if interrupt is not None:
                # The traceback keeps context managers alive that were never exited. They would
                # clean up whenever it is dropped, which in a notebook may be hours later.
                traceback.clear_frames(interrupt.__traceback__)
            _unwind(depth)
            state.restore()
            if interrupt is None or interrupt is error:
                raise
            raise interrupt from None

    return wrapped


@contextmanager
def pausing_the_collector() -> Iterator[None]:
    """For code that makes very many short-lived objects, and no cycles. They would set off full
    garbage collections, each of which takes a third of a second with torch and transformers loaded.
    """
    if not gc.isenabled():  # another thread may be about to enable it, and that must last
        yield
        return
    with Undo(gc.enable):
        gc.disable()
        yield


def release_frames(error: BaseException | None) -> None:
    """Frees the tensors that an error's frames hold, and keeps their trace as a note.

    The frames also refer to their callers', so a caller that kept the error would otherwise leave
    its own tensors to the garbage collector.
    """
    while error is not None:
        error.add_note("".join(traceback.format_tb(error.__traceback__)).rstrip())
        traceback.clear_frames(error.__traceback__)  # a `with` that is ending still has the trace
        error.__traceback__ = None
        error = error.__cause__


def release_failed_backward() -> None:
    """Frees the graph of a backward that has raised.

    Its tasks stay in autograd's queue for the CPU, and hold the whole graph. Only another backward
    empties that queue, so this runs one that takes no memory.
    """
    with torch.inference_mode(False):
        leaf = torch.empty(0, device="cpu", requires_grad=True)
        leaf.backward(leaf.detach())


def _interrupt_behind(
    error: BaseException | None, handled: BaseException | None
) -> BaseException | None:
    """An interrupt can make another library's clean-up fail, with an error that then hides it.

    `handled` is what the caller was already handling, and is none of our business.
    """
    while error is not None and error is not handled:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            return error
        error = error.__context__
    return None


def _unwind(depth: int) -> None:
    stack = _pending.stack
    while len(stack) > depth:
        try:
            stack[-1].undo()
        except BaseException:
            stack[-1].undo()
            raise
        finally:
            stack.pop()
