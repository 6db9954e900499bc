"""Runs a reward model in `reward_funcs` within the budget, for the stock rewards."""

import sys
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from types import FrameType
from typing import Any

import torch
from torch import nn

from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.integrations.batch import REFUSALS
from trainer_rank.integrations.rows import Rows, RowSlicer, rows_of, select
from trainer_rank.integrations.step_log import StepLog
from trainer_rank.integrations.trl.calls import ClassifierCall
from trainer_rank.loop.budget import Budget
from trainer_rank.loop.log import MicroBatchRecord
from trainer_rank.model import discovery
from trainer_rank.model.checks.users_code import has_users_forward
from trainer_rank.model.discovery import without_peft
from trainer_rank.planning.plan import Estimate, Plan
from trainer_rank.rank import TrainerRank
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.checking import attempt
from trainer_rank.utils.diverting import Diverted
from trainer_rank.utils.messages import WarnOnce
from trainer_rank.utils.precision import concatenate
from trainer_rank.utils.sizes import format_bytes


class RewardModel:
    """Answers TRL's calls of one sequence classifier, each for a whole padded batch.

    It takes the first of these ways that gives the stock scores:

    1. A causal classifier of transformers' own runs through a `TrainerRank`. Padding is left out, a
       group's prompt is computed once, and a long row runs in chunks.
    2. Any other, such as an encoder or one with a hook of the user's, runs its own forward on as
       many rows at a time as fit.

    Args:
        model: With any wrappers.
        rank: Gives the model's `TrainerRank`, or raises its refusal.
        budget_bytes: The trainer's `memory_budget`.
    """

    def __init__(
        self,
        model: nn.Module,
        rank: Callable[[], TrainerRank],
        budget_bytes: int | None,
        log: StepLog,
        warn_once: WarnOnce,
    ) -> None:
        self._module, ddp = unwrap(model)
        self._rank, self._budget_bytes = rank, budget_bytes
        self._log, self._warn_once = log, warn_once
        # Its ranks would have to agree on the way, and the second one always works.
        self._is_wrapped = ddp is not None or any(map(is_unit, self._module.modules()))
        self._tries_the_rank = _pools_as_transformers_does(self._module) and not self._is_wrapped

    def answer(self, diverted: Diverted, peers: TrainerRank) -> Any:
        """`peers` is a rank of all the processes, each of which makes this call."""
        from transformers.modeling_outputs import SequenceClassifierOutput

        if not _is_called_by_trl():  # a reward function may read more than the scores
            return diverted.pass_on()
        try:
            rows = rows_of(diverted.keywords)
        except REFUSALS as error:
            self._warn_once(
                f"{discovery.name_of(self._module)} gives its rewards for a whole batch at once, "
                f"which memory_budget does not cover. {error}"
            )
            return diverted.pass_on()
        by_requests = self._tries_the_rank and not has_users_forward([*diverted.called.modules()])
        scores = self._by_requests(rows) if by_requests else None
        if scores is None:
            scores = self._by_rows(diverted, rows, peers if self._is_wrapped else None)
        return SequenceClassifierOutput(logits=scores)

    def _by_requests(self, rows: Rows) -> torch.Tensor | None:
        """Returns `None` if the rank cannot run this model, or these rows."""
        call = attempt(lambda: ClassifierCall(self._module, rows))
        rope_length_limit, _ = discovery.find_length_dependence(list(self._module.modules()))
        # Past that limit, the batch's width sets the RoPE of every row.
        if isinstance(call, Exception) or call.width > (rope_length_limit or call.width):
            return None
        outputs = attempt(lambda: self._rank().forward(call.requests, no_grad=True))
        if isinstance(outputs, Exception):
            self._tries_the_rank = isinstance(outputs, TrainerRankMemoryError)
            return None
        scores: torch.Tensor = call.answer(outputs).logits
        return scores

    def _by_rows(self, diverted: Diverted, rows: Rows, peers: TrainerRank | None) -> torch.Tensor:
        """Runs the slices, and logs them as the children of one micro-batch."""

        def forward(part: Rows) -> Any:
            return diverted.usual(**part).logits.clone()  # a view may keep the hidden states

        ids, call = rows["input_ids"], self._log.begin_call()
        slicer = RowSlicer()  # a batch is cut by its own width, whatever came before it
        with closing(Budget(ids.device, self._budget_bytes)) as budget:
            spans = slicer.slices(forward, rows, budget, peers)
            most_rows = max(span.stop - span.start for span in spans)
            estimate = Estimate(most_rows * slicer.row_bytes)
            is_split = len(spans) > 1
            plan = Plan((0,), (), estimate, is_split, "memory" if is_split else "items")
            record = MicroBatchRecord(plan, budget.limit_bytes())
            tokens = ids.numel()
            record.stats = replace(
                record.stats,
                logical_tokens=tokens,
                packed_tokens=tokens,
                subforward_count=len(spans),
            )
            with closing(record.start(ids.device, on_backward=lambda: None)):
                scores = concatenate([forward(select(rows, span)) for span in spans])
            fields = {"call": call, "budget_bytes": self._budget_bytes}
            self._log.write(fields | record.log_fields("returned"))
            peak_bytes = budget.take_excess_peak()
        if peak_bytes is not None:
            name = discovery.name_of(self._module)
            self._warn_once(
                f"The reward model {name} took {format_bytes(peak_bytes)}, which memory_budget "
                "does not cover. Its own forward ran on as few rows as it could.",
                subject=f"the memory of {name}",
            )
        return scores


def _is_called_by_trl() -> bool:
    """Whether the nearest caller outside torch and this library is TRL."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if package not in ("torch", "trainer_rank"):
            return package == "trl"
        frame = frame.f_back
    return False


def _pools_as_transformers_does(model: Any) -> bool:
    """Whether it is known which token is scored. A forward of the user's may choose another."""
    base = without_peft(model)
    return bool(type(base).forward.__module__.startswith("transformers."))
