"""One call of `map_logits`: its checks, the model's head, and the memory that a tile may take.

`tiles.py` then sizes the tiles and runs them, and `gradient_sums.py` adds up their gradients of the
head's own weights.
"""

import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from weakref import WeakSet

import torch
from torch import Tensor, nn

from trainer_rank.distributed.ddp import before_head_backward
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.head.protocol import Head
from trainer_rank.inputs import UnsetType
from trainer_rank.logit_map import tiles
from trainer_rank.logit_map.gradient_sums import GradientSums
from trainer_rank.logit_map.tiles import BoundHead, RowFunction
from trainer_rank.loop.budget import Budget
from trainer_rank.loop.request_batch import RequestBatch
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.size import Work
from trainer_rank.model.logit_transform import RecordedTransform
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.device import Download
from trainer_rank.utils.precision import gradient_mode
from trainer_rank.utils.recomputation import PendingChecks
from trainer_rank.utils.rng import watching_draws
from trainer_rank.utils.torch_internals import leaves_of

# A tile's memory is learned as part of the caller's loss. If it grew to fill what is free, every
# later micro-batch would have to leave that much. So it takes a small, steady amount.
_CPU_WORKSPACE_BYTES = 32 * 2**20
_WORKSPACES_IN_A_GPU = 64
_WORKSPACES_IN_A_BUDGET = 8


class LogitMapper:
    """Runs the `map_logits` calls of one `TrainerRank`.

    A tensor does not say which request it came from, so the mapper is told of every call that asks
    for hidden states. It needs their adapters if the head has one, and under DDP it needs to know
    whether all the ranks ran the same inputs.
    """

    def __init__(self, model: nn.Module, self_checks: SelfChecks, replicated: bool) -> None:
        self._model, self._self_checks, self._replicated = model, self_checks, replicated
        self._adapters: dict[str, str] = {}  # the description of each label
        # The `gradient_scale` of the latest call that had one, and whether no call has followed it.
        self._scale: float | None = None
        self._scale_is_latest = False
        self._passed: WeakSet[object] = WeakSet()  # the code of each `fn` that treated rows apart

    def note_adapters(self, requests: RequestBatch) -> None:
        for label in _hidden_state_adapters(requests):
            self._adapters[label] = requests.model.adapters.describe(label)
            self._scale_is_latest = False

    def note_gradient_scale(self, requests: RequestBatch, scale: float | None) -> None:
        if scale is not None and _hidden_state_adapters(requests):
            self._scale, self._scale_is_latest = scale, True

    @interruptible
    def map(
        self,
        fn: Callable[..., Tensor],
        hidden: Tensor,
        per_row: Sequence[Tensor],
        adapter: str | UnsetType | None,
        budget_bytes: int | None,
        loop_budget: Budget | None,
    ) -> Tensor:
        """`loop_budget` belongs to the loop whose body made this call, if one did."""
        _check_arguments(fn, hidden, per_row)
        rows = hidden.shape[:-1]
        if loop_budget is not None:
            budget_bytes = loop_budget.total_bytes

        def limit_bytes() -> int:
            budget = Budget(hidden.device, budget_bytes, loop_budget)
            try:
                return budget.limit_bytes()
            finally:
                budget.close()

        def bind() -> BoundHead:
            return self._bind(hidden, adapter, limit_bytes)

        if tiles.running.function is not None:  # this call is inside another's `fn`
            head = tiles.running.function.inner_head((self, adapter), bind)
            values = fn(head.logits(hidden), *per_row)
            tiles.check_values(values, rows)
            return values

        function = RowFunction(fn, bind(), len(rows), hidden.device)
        operands = [tensor.flatten(0, len(rows) - 1) for tensor in (hidden, *per_row)]
        total_bytes = budget_bytes
        if loop_budget is not None:  # a device with little free acts as the loop's budget
            total_bytes = loop_budget.limit_bytes() + max(0, loop_budget.used_bytes)
        most_bytes = workspace_bytes(hidden.device, total_bytes)
        with watching_draws():
            free_bytes = limit_bytes()
            most_rows, coupling = tiles.size_tiles(function, operands, most_bytes, free_bytes)
            values = tiles.map_tiles(function, operands, most_rows)
        if coupling is not None:
            self._check_coupling(coupling, fn, values)
        return values.reshape(*rows, *values.shape[1:]) if len(rows) > 1 else values

    def _check_coupling(
        self, coupling: Download, fn: Callable[..., Tensor], values: Tensor
    ) -> None:
        """Waits for the trials, unless the code of `fn` has passed before and a backward can read
        their answer later. The tiles are queued behind the trials, so a GPU stays busy."""
        fn = inspect.unwrap(fn.func if isinstance(fn, functools.partial) else fn)
        code = getattr(fn, "__code__", type(fn))
        if code not in self._passed or not values.requires_grad or coupling.has_arrived():
            tiles.refuse_coupling(coupling)
            self._passed.add(code)
        else:
            values.register_hook(lambda _: PendingChecks().add(coupling, tiles.refuse_coupling))

    def _bind(
        self, hidden: Tensor, adapter: str | UnsetType | None, limit_bytes: Callable[[], int]
    ) -> BoundHead:
        model = CausalLM(self._model)
        if model.under_fsdp2:
            raise TrainerRankRuntimeSupportError(
                "map_logits is not supported under FSDP2, where the head's weights are gathered "
                "only during a forward. Ask for logits=True, with an output_mask if only some rows "
                "are needed, or use DDP."
            )
        _check_hidden_states(hidden, model)
        head = self._head(model, self._label(model, adapter), limit_bytes())
        tensors: list[object] = [*model.head.parameters()]
        if isinstance(head.transform, RecordedTransform):
            tensors += leaves_of([step.arguments for step in head.transform.steps])
        trained = [leaf for leaf in tensors if isinstance(leaf, Tensor) and leaf.requires_grad]
        on_backward = None
        if trained and torch.is_grad_enabled():
            # Hidden states without a graph may be from a later call, which had no gradients.
            scale = self._scale if hidden.requires_grad or self._scale_is_latest else None
            on_backward = before_head_backward(self._model, self._replicated, hidden, scale)
        return BoundHead(head, model.precision, GradientSums(trained), on_backward)

    def _head(self, model: CausalLM, label: str, limit_bytes: int) -> Head:
        # What these forwards save is no part of a tile that this call may be inside.
        with model.precision(), tiles.saving_as_usual(), watching_draws():
            runner = self._self_checks.runner(model, limit_bytes, Work(torch.is_grad_enabled()))
            patches = model.snapshot(label, packed=runner.packed)
            with gradient_mode(torch.is_grad_enabled()):  # the transform may be trained
                return runner.head(patches)

    def _label(self, model: CausalLM, adapter: str | UnsetType | None) -> str:
        """Refuses to guess the adapter, where a wrong guess would give wrong logits."""
        label = model.adapters.label(adapter)
        others = [name for other, name in self._adapters.items() if other != label]
        in_head = {id(vars(module)) for module in model.head.modules()}
        adapts_head = any(id(space) in in_head for space, _, _ in model.adapters.patches(label))
        if isinstance(adapter, UnsetType) and others and adapts_head:
            raise ValueError(
                "The head has an adapter, and map_logits cannot tell which one these hidden states "
                f"need: {model.adapters.describe(label)} is active, but some were computed with "
                f"{others[0]}. Pass map_logits the adapter= of their request."
            )
        return label


def _hidden_state_adapters(requests: RequestBatch) -> set[str]:
    flat = itertools.chain.from_iterable(requests.items)
    return {request.adapter for request in flat if request.spec.hidden_states}


def workspace_bytes(device: torch.device, budget_bytes: int | None) -> int:
    """The most that a tile of a loss may take."""
    nbytes = _CPU_WORKSPACE_BYTES
    if device.type == "cuda":
        nbytes = torch.cuda.get_device_properties(device).total_memory // _WORKSPACES_IN_A_GPU
    return nbytes if budget_bytes is None else min(nbytes, budget_bytes // _WORKSPACES_IN_A_BUDGET)


def _check_arguments(fn: object, hidden: object, per_row: Sequence[object]) -> None:
    if not callable(fn):
        raise TypeError(f"fn must be callable; found {type(fn).__name__}")
    if not isinstance(hidden, Tensor) or not hidden.is_floating_point():
        raise TypeError(
            "hidden_states must be a floating-point tensor, from a request with "
            f"hidden_states=True; found {getattr(hidden, 'dtype', type(hidden).__name__)}"
        )
    rows = hidden.shape[:-1]
    if not rows:
        raise ValueError(f"hidden_states must be [rows, H] or [B, T, H]; found {[*hidden.shape]}")
    for index, tensor in enumerate(per_row):
        if not isinstance(tensor, Tensor):
            raise TypeError(
                f"per_row[{index}] must be a tensor; found {type(tensor).__name__}. Let fn close "
                "over anything that is the same for all rows."
            )
        if tensor.shape[: len(rows)] != rows:
            raise ValueError(
                f"per_row[{index}] must have an entry for each row of hidden_states, so its shape "
                f"must begin with {list(rows)}; found {list(tensor.shape)}"
            )


def _check_hidden_states(hidden: Tensor, model: CausalLM) -> None:
    if hidden.device != model.device:
        raise ValueError(
            f"hidden_states must be on {model.device}, as the model is; found {hidden.device}"
        )
    width = getattr(model.head, "in_features", None)
    if isinstance(width, int) and hidden.shape[-1] != width:
        raise ValueError(
            f"hidden_states must have width {width}, which the head of {model.name} takes; found "
            f"{list(hidden.shape)}"
        )
