"""Repeats the self-check at the lengths and the numbers of rows that are really in use.

Code of the user's may act only past some size: a hook that steers the first 16 positions, or a RoPE
that stretches past the original context. So the check tries ever larger sizes, and asks two things
at each. Does a sequence give its prefix the results that the prefix has alone? And does it give the
same results among other sequences as it does alone?
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch

from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.packing import DEPENDS_ON_ROW
from trainer_rank.model.checks.traits import ModelTraits
from trainer_rank.model.checks.trials import TrialResult, Trials, sample_tokens, side_by_side
from trainer_rank.model.checks.users_code import UsersCalls
from trainer_rank.requests import Request
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.device import is_out_of_memory
from trainer_rank.utils.patching import Args, Function, Kwargs

_FIRST_LENGTH, _GROWTH = 4, 4
_UNUSUAL_LENGTH = 11  # no other axis is likely to be of this size
_OTHER_LENGTH = 4  # of the least that is put before a sequence
# Rows are checked up to this many, or twice the longest request. Past that the check would take
# longer than a step, and a threshold would be past any request's length too.
_MOST_ROWS = 2**14
_MARGIN = 1.25  # on a size's predicted memory. A size must also be this much above the last
_NONZERO = 0.1
# Reshaping multiplies sizes, and tests them for equality. A threshold needs one of these.
_JUDGING = ("lt", "le", "gt", "ge", "sub", "rsub", "truediv", "rtruediv", "pow")


@dataclass(frozen=True)
class Work:
    """What a call asks of a model, or what the self-check has covered."""

    grad: bool = False
    longest: int = 0  # request, in tokens
    rows: int = 0  # the most that a child could have

    @classmethod
    def of(cls, requests: Iterable[Request]) -> Self:
        grad, longest, tokens = False, 0, 0
        for request in requests:
            grad, longest = grad or request.grad, max(longest, len(request.tokens))
            tokens += len(request.tokens)
        return cls(grad, longest, min(tokens, max(_MOST_ROWS, 2 * longest)))


def check_at_size(
    model: CausalLM, traits: ModelTraits, work: Work, limit_bytes: int
) -> tuple[ModelTraits, bool]:
    """The traits that hold for `work`, and whether the memory was enough to try all its sizes."""
    # Under FSDP2, the ranks have other work, and so each checks by itself.
    with model.sharding.probing({}):
        while traits.why_alone is None:
            check = _SizeCheck(Trials(model, work.grad), traits, work, limit_bytes)
            check.run()
            traits = replace(
                traits, length_limit=check.length_limit, why_unchecked=check.why_unchecked
            )
            if not check.depends_on_others:
                return traits, check.is_complete
            if traits.packed:
                traits = replace(traits, why_not_packed=DEPENDS_ON_ROW)
            else:
                traits = replace(traits, why_alone="the sequences of a batch change each other")
    return traits, True


class _SizeCheck:
    """Tries one layout, packed or padded, at growing sizes for as long as the memory lasts."""

    def __init__(self, trials: Trials, traits: ModelTraits, work: Work, limit_bytes: int) -> None:
        self._trials, self._packed, self._limit_bytes = trials, traits.packed, limit_bytes
        model = trials.model
        # Where the model's config declares a limit, plans already keep to it.
        self._longest = min(work.longest, model.rope_length_limit or work.longest)
        self._rows = max(work.rows, self._longest)
        self._tokens = sample_tokens(model, max(self._longest, _OTHER_LENGTH))
        self._no_zeros = _NoTrainedZeros()
        self.length_limit = traits.length_limit
        self.why_unchecked: str | None = None
        self.depends_on_others = self.is_complete = False

    def run(self) -> None:
        length = rows = min(_FIRST_LENGTH, self._longest)
        alone = self._alone(length, None)
        most_rows = rows * _GROWTH
        while rows < self._rows:
            if most_rows < min(_MARGIN * rows, self._rows):
                self._look_further(length, alone)
                return
            rows = min(most_rows, self._rows)
            with ledgers.meter(self._trials.model.device) as meter:
                try:
                    length, alone = self._grow(length, alone, min(rows, self._longest))
                    self.depends_on_others = not self._same_among_others(length, alone, rows)
                except RuntimeError as error:
                    if not is_out_of_memory(error):
                        raise
                    most_rows = 0
                    continue
            if self.depends_on_others:
                return
            room = self._limit_bytes / (_MARGIN * max(1, meter.read().peak_bytes))
            # The model's own attention may take memory in the square of the length.
            most_rows = int(rows * min(_GROWTH, room if self._packed else room**0.5))
        self.is_complete = most_rows > 0 or length == self._longest

    def _grow(self, length: int, alone: TrialResult, longer: int) -> tuple[int, TrialResult]:
        if longer == length:
            return length, alone
        found = self._alone(longer, alone)
        if not self._trials.agree(found, alone):
            self._limit_length(length)
        return longer, found

    def _alone(self, length: int, like: TrialResult | None) -> TrialResult:
        layout = side_by_side([self._tokens[:length]], packed=self._packed)
        return self._trials.run(layout, layout.rows[0], like=like, observer=self._no_zeros)

    def _same_among_others(self, length: int, alone: TrialResult, rows: int) -> bool:
        sequence = self._tokens[:length]
        before = [sequence[::-1]] * (math.ceil(rows / length) - 1)
        if not before:
            before = [sequence[:_OTHER_LENGTH][::-1]]
        # In a tree it is then neither first nor last, and no even period of the rows can hide.
        ends = [sequence[:1]] if self._packed else []
        layout = side_by_side([*before, *ends, sequence, *ends], packed=self._packed)
        own_rows = layout.rows[len(before) + len(ends)]
        found = self._trials.attempt(
            lambda: self._trials.run(layout, own_rows, like=alone, observer=self._no_zeros)
        )
        return not isinstance(found, Exception) and self._trials.agree(found, alone)

    def _look_further(self, length: int, alone: TrialResult) -> None:
        """The longest request does not fit whole, and so would run in chunks. A short one whose
        last token stands at its last position still shows a result that follows that position. One
        that follows the number of rows cannot be shown, so code that could have one is enough."""
        if not self._packed or length == self._longest:
            return

        def move(_module: object, args: object, keywords: dict[str, Any]) -> None:
            keywords["position_ids"] = keywords["position_ids"].clone()
            keywords["position_ids"][..., -1] = self._longest - 1

        trials, layout = self._trials, side_by_side([self._tokens[:length]], packed=True)
        handle = trials.model.module.register_forward_pre_hook(move, with_kwargs=True)
        with Undo(handle.remove):
            found = trials.run(layout, np.arange(length - 1), like=alone, observer=self._no_zeros)
        if not trials.agree(found, alone):
            self._limit_length(length)

        layout = side_by_side([sample_tokens(trials.model, _UNUSUAL_LENGTH)], packed=True)
        thresholds = _RowThresholds(_UNUSUAL_LENGTH)
        trials.run(layout, layout.rows[0], observer=thresholds)
        if thresholds.may_have_one:
            self.why_unchecked = (
                "code of yours in it goes by the number of rows, and there is too little memory to "
                f"check that on {self._longest:,} tokens"
            )

    def _limit_length(self, length: int) -> None:
        """If even the first size differs, nothing has been shown for any length."""
        shown = length if length > _FIRST_LENGTH else 0
        if self.length_limit is None or shown < self.length_limit:
            self.length_limit = shown


class _NoTrainedZeros(UsersCalls):
    """Gives the user's code a constant in place of each trained tensor that is still all zeros.

    A steering vector starts so. It would show nothing now, and steer once it has been trained.
    """

    def __init__(self) -> None:
        super().__init__()
        self._is_zero: dict[torch.Tensor, bool] = {}

    def users_call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        if getattr(func, "__name__", "") == "__get__":  # a property
            return func(*args, **kwargs)
        return func(*map(self._nonzero, args), **kwargs)

    def _nonzero(self, value: Any) -> Any:
        if not (isinstance(value, torch.Tensor) and value.requires_grad and value.is_leaf):
            return value
        if value not in self._is_zero:
            self._is_zero[value] = not value.any()
        return value + _NONZERO if self._is_zero[value] else value


class _RowThresholds(UsersCalls):
    """Notices whether the user's code could act otherwise in a forward of more than these `rows`.

    It could if it compares or scales their number, counts them off, or slices past their end.
    """

    def __init__(self, rows: int) -> None:
        super().__init__()
        self._rows, self.may_have_one = rows, False

        def noting(name: str) -> Function:
            def method(*operands: Any) -> Any:
                self.may_have_one = True
                return getattr(int, name)(*operands)

            return method

        methods = {f"__{name}__": noting(f"__{name}__") for name in _JUDGING}
        self._marked_rows: int = type("Rows", (int,), methods)(rows)

    def users_call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        name, result = getattr(func, "__name__", ""), func(*args, **kwargs)
        if name == "arange":
            self.may_have_one |= any(value is self._marked_rows for value in args)
        elif name in ("__getitem__", "__setitem__") and self._rows in args[0].shape:
            parts = args[1] if isinstance(args[1], tuple) else (args[1],)
            ends = (end for p in parts if isinstance(p, slice) for end in (p.start, p.stop))
            longest_axis = max(args[0].shape)
            self.may_have_one |= any(type(end) is int and abs(end) > longest_axis for end in ends)
        elif isinstance(result, torch.Size):
            return torch.Size(map(self._marked, result))
        return self._marked(result) if name == "size" else result

    def _marked(self, size: int) -> int:
        return self._marked_rows if size == self._rows else size
