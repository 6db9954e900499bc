"""TRL's divergence between two models' distributions, on tiles of a size that fits.

TRL's loss calls one function of its trainer's module for each teacher, with both models' hidden
states and heads. That hands them to an autograd function, which never holds all the logits, but
takes the size of its tiles from two constants of its own module. Those come to over 1 GiB. Other
threads may be using them, so we run the same code with a copy of the module's variables.
"""

import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.protocol import Transform
from trainer_rank.logit_map.mapper import workspace_bytes
from trainer_rank.loop.budget import Budget, shared_room_bytes
from trainer_rank.utils.patching import on_this_thread, patched

_TRAINER, _LOSS = "trl.trainer.distillation_trainer", "_chunked_divergence_loss"
_KERNELS, _FUNCTION = "trl.kernels.chunked_divergence", "ChunkedDivergenceFunction"
_ROWS, _COLUMNS = "TOKEN_CHUNK_SIZE", "VOCAB_CHUNK_SIZE"

# The bytes for each place in a tile. Triton's kernels work in place on the two models' logits, and
# the plain PyTorch that stands in for them makes temporaries.
_BYTES_WITH_TRITON, _BYTES_WITHOUT_TRITON = 12, 64
_CONVERSION_BYTES = 6  # an operand of a tile's matmul may be copied to 16 bits, and from that to 32
_FEWEST_COLUMNS = 64
_COLUMNS_FOR_A_ROW = 8  # as in TRL's own tiles


def check_divergence() -> None:
    """Raises unless the installed TRL computes its divergence as this module expects."""
    for module, names in {_TRAINER: [_LOSS], _KERNELS: [_FUNCTION, _ROWS, _COLUMNS]}.items():
        for name in names:
            try:
                getattr(import_module(module), name)
            except (AttributeError, ImportError) as error:
                raise _too_new(f"has no {module}.{name} that can be imported") from error


@contextmanager
def answering_divergences(answer: Callable[[dict[str, Any]], Any]) -> Iterator[None]:
    """Inside the block, `answer` gets the arguments of this thread's divergences, by name.

    It returns what TRL's function does: the loss, the sum of the entropies and the count of tokens.
    """

    def stand_in(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return answer(dict(inspect.signature(function).bind(*args, **kwargs).arguments))

    with patched([on_this_thread(vars(import_module(_TRAINER)), _LOSS, stand_in)]):
        yield


class Divergence:
    """The divergence from one teacher, for any rows of hidden states.

    Args:
        arguments: Those of TRL's call, but for the hidden states, the mask and the count.
    """

    def __init__(self, arguments: dict[str, Any]) -> None:
        # The autograd function has the same names, without "lm_head".
        self._arguments = {name.replace("lm_head_", ""): value for name, value in arguments.items()}
        self._gathered: list[str] = []
        self._signature = inspect.signature(getattr(import_module(_KERNELS), _FUNCTION).forward)
        unknown = sorted(self._arguments.keys() - self._signature.parameters.keys())
        if unknown:
            raise _too_new(f"passes {', '.join(unknown)} to its divergence")
        for name, value in self._arguments.items():
            if name.startswith("teacher") and isinstance(value, Tensor):
                self._arguments[name] = value.detach()  # TRL does not freeze a teacher

    def use_transform(self, side: str, transform: Transform) -> None:
        """Replaces what TRL has read from the config of the "student" or the "teacher".

        Our hidden states are the head's input, which some models have scaled already.
        """
        self._arguments[f"{side}_logit_scale"] = transform.scale
        self._arguments[f"{side}_final_logit_softcapping"] = transform.softcap

    def gather_heads(self) -> None:
        """Makes FSDP2's shards whole, on every rank. Backward sums their gradients over those."""
        for name, value in self._arguments.items():
            if isinstance(value, DTensor):
                placements = [Partial()] * value.device_mesh.ndim
                self._arguments[name] = value.full_tensor(grad_placements=placements)
                self._gathered.append(name)

    @contextmanager
    def summing_gradients(self) -> Iterator[None]:
        """Makes a trained head's gradient, so that the planner does not take it for the loss's.

        That of a gathered head stays on this rank until the block ends, because the ranks may run
        different numbers of backwards inside it.
        """
        gathered = {}
        for name, value in self._arguments.items():
            if not isinstance(value, Tensor) or not value.requires_grad:
                continue
            if name in self._gathered:
                gathered[name] = value
                self._arguments[name] = value.detach().requires_grad_()
            summed = self._arguments[name]
            if summed.is_leaf and summed.grad is None:
                summed.grad = torch.zeros_like(summed)
        yield
        for name, whole in gathered.items():
            whole.backward(self._arguments.pop(name).grad)

    def sums(self, student: Tensor, teacher: Tensor, budget: Budget) -> tuple[Tensor, Tensor]:
        """The sums over the rows of the divergence, and of the student's entropy."""
        function = _with_tiles(*self._tile(student, teacher, budget))
        call = self._signature.bind(
            None, student_hidden=student, teacher_hidden=teacher, **self._arguments
        )
        call.apply_defaults()
        divergences, entropies = function.apply(*call.args[1:])
        return divergences.sum(), entropies.sum()

    def _tile(self, student: Tensor, teacher: Tensor, budget: Budget) -> tuple[int, int]:
        """The rows and columns of a tile. It takes a small, steady amount, as in `map_logits`."""
        from transformers.utils import is_triton_available

        weight, kernels = self._arguments["student_weight"], import_module(_KERNELS)
        free_bytes = budget.limit_bytes()
        free_bytes = min(free_bytes, shared_room_bytes(budget) or free_bytes)
        if torch.is_grad_enabled():  # backward makes its gradients whole, and in float32
            free_bytes -= sum(4 * part.numel() for part in (student, weight) if part.requires_grad)
        most_bytes = min(workspace_bytes(student.device, budget.total_bytes), free_bytes // 2)

        uses_triton = student.is_cuda and is_triton_available()
        place_bytes = _BYTES_WITH_TRITON if uses_triton else _BYTES_WITHOUT_TRITON
        operand_bytes = _CONVERSION_BYTES * max(student.shape[1], teacher.shape[1])
        rows = min(getattr(kernels, _ROWS), 2 ** (len(student) - 1).bit_length())
        columns = min(getattr(kernels, _COLUMNS), len(weight))
        while rows * columns * place_bytes + (rows + columns) * operand_bytes > most_bytes:
            if columns > max(_COLUMNS_FOR_A_ROW * rows, _FEWEST_COLUMNS):
                columns = -(-columns // 2)
            elif rows > 1:
                rows //= 2
            else:
                break
        return rows, columns


@functools.cache
def _with_tiles(rows: int, columns: int) -> Any:
    """TRL's autograd function, with tiles of this size."""
    stock = getattr(import_module(_KERNELS), _FUNCTION)

    def resized(method: Any) -> Any:
        variables = method.__globals__ | {_ROWS: rows, _COLUMNS: columns}
        return staticmethod(
            FunctionType(method.__code__, variables, None, method.__defaults__, method.__closure__)
        )

    methods = {"forward": resized(stock.forward), "backward": resized(stock.backward)}
    return type(_FUNCTION, (stock,), methods)


def _too_new(found: str) -> TrainerRankRuntimeSupportError:
    return TrainerRankRuntimeSupportError(
        f"This TRL {found}, so trainer_rank's DistillationTrainer cannot keep its loss within the "
        "budget. Use the stock trainer, an earlier TRL or a newer trainer_rank."
    )
