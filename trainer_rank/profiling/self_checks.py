"""Runs the self-check when it is due, and makes the `Runner` that follows from it."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial

from trainer_rank.carry.carry import StateSize
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.execution.runner import Runner
from trainer_rank.inputs import Unset
from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.backward import (
    MOST_BACKWARD_ROWS,
    check_gradients_by_row,
    check_linearity,
)
from trainer_rank.model.checks.self_check import check_chunks, self_check
from trainer_rank.model.checks.size import Work, check_at_size
from trainer_rank.model.checks.traits import ModelTraits
from trainer_rank.model.checks.users_code import fingerprint
from trainer_rank.model.neftune import no_noise
from trainer_rank.model.no_trace import restoring_state
from trainer_rank.profiling.probe import SECOND_PROBE
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.device import is_out_of_memory

_REMEMBERED = 16  # set-ups. A user may register new hooks in every step


@dataclass(frozen=True)
class _Checked:
    """What has been found out about one set-up of the model, and for how much work."""

    traits: ModelTraits
    covered: Work
    trained: frozenset[str]  # the parameters that were, for the check of the backward
    # If some size could not be tried for lack of memory, how much there was.
    too_few_bytes: int | None = None
    # What `check_chunks` has found, by the adapter that was active.
    carried_sizes: dict[str, tuple[StateSize, ...] | None] = field(default_factory=dict)


class SelfChecks:
    """The results of one `TrainerRank`'s self-checks, by the model settings that they depend on.

    They are never stored in a profile, so that no output or gradient depends on a file.
    """

    def __init__(self, warn_once: Callable[[str], None]) -> None:
        self._warn_once = warn_once
        self._by_set_up: dict[Hashable, _Checked] = {}

    @interruptible
    def runner(self, model: CausalLM, limit_bytes: int, work: Work | None = None) -> Runner:
        """A runner whose plans are right for `work`, on the model as it is now."""
        _check_positions(model)
        key, work = set_up_of(model), work or Work()
        checked = self._run_if_due(model, self._by_set_up.get(key), work, limit_bytes)
        checked = self._run_at_size_if_due(model, checked, work, limit_bytes)
        self._remember(key, checked)

        self._warn_of_downgrades(model, checked.traits)
        if model.compiled.is_ignored:
            self._warn_once(
                f"{model.name} runs uncompiled, because it was compiled as a whole. Call "
                "compile() on each of its layers instead, and they stay compiled."
            )
        for name in model.adapters.penalised:
            self._warn_once(
                f"The orthogonality penalty of AdaLoRA adapter {name!r} is in none of the outputs, "
                "so the adapter trains without it. Add it to your loss once for each step, from "
                "the lora_A and lora_B weights. Setting orth_reg_weight=0 silences this warning."
            )
        try_chunks = partial(self._try_chunks, model, checked, limit_bytes)
        return Runner(model, checked.traits, limit_bytes, try_chunks)

    @interruptible
    def in_advance(self, model: CausalLM, *, grad: bool) -> ModelTraits | None:
        """Runs the self-check that a later call would, so that its result serves that call too.

        No other rank need do the same. So a refusal gives None, and is left to that call to raise.
        """
        key = set_up_of(model)
        known = self._by_set_up.get(key)
        if known is not None and (known.covered.grad or not grad):
            return known.traits
        try:
            _check_positions(model)
            with restoring_state(model):
                traits = self_check(model, grad, chunks=False)
        except TrainerRankRuntimeSupportError:
            return None
        if not (grad and traits.runs_users_code):  # whose backward must be checked within a budget
            self._remember(key, _Checked(traits, Work(grad), frozenset()))
        return traits

    @interruptible
    def _try_chunks(
        self, model: CausalLM, checked: _Checked, limit_bytes: int
    ) -> tuple[StateSize, ...] | None:
        adapter = model.adapters.label(Unset)
        if adapter not in checked.carried_sizes:
            try:
                with leaving_no_trace(model, limit_bytes):
                    traits = check_chunks(model, checked.traits, checked.covered.grad)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                return None  # no real chunk would fit either
            self._warn_of_downgrades(model, traits)
            checked.carried_sizes[adapter] = traits.carried_sizes
        return checked.carried_sizes[adapter]

    def _warn_of_downgrades(self, model: CausalLM, traits: ModelTraits) -> None:
        for downgrade in traits.downgrades():
            self._warn_once(f"{model.name} {downgrade}")

    def _remember(self, key: Hashable, checked: _Checked) -> None:
        self._by_set_up.pop(key, None)
        self._by_set_up[key] = checked
        if len(self._by_set_up) > _REMEMBERED:
            del self._by_set_up[next(iter(self._by_set_up))]

    def _run_if_due(
        self, model: CausalLM, known: _Checked | None, work: Work, limit_bytes: int
    ) -> _Checked:
        """A check with gradients also serves calls without. FSDP2's ranks run it together."""
        is_due = known is None
        if known is not None and work.grad:
            # A hook may look at a gradient only now that there is one.
            trains_more = known.traits.runs_users_code and not _trained(model) <= known.trained
            is_due = trains_more or not known.covered.grad
        if not model.sharding.on_any_rank(is_due):
            assert known is not None
            return known
        grad = work.grad or (known is not None and known.covered.grad)
        grad = model.sharding.on_any_rank(grad)
        with leaving_no_trace(model, limit_bytes):
            # One of FSDP2's ranks could not try chunks later, without the others.
            traits = self_check(model, grad, chunks=model.under_fsdp2)
            if grad and traits.runs_users_code:
                traits = check_linearity(model, traits)
        return _Checked(traits, Work(grad), _trained(model))

    def _run_at_size_if_due(
        self, model: CausalLM, known: _Checked, work: Work, limit_bytes: int
    ) -> _Checked:
        covered = known.covered
        if known.too_few_bytes is not None and limit_bytes > 2 * known.too_few_bytes:
            covered = Work(covered.grad)
        has_more_rows = work.rows > covered.rows
        if not (known.traits.runs_users_code and (has_more_rows or work.longest > covered.longest)):
            return known
        covered = Work(
            covered.grad, max(work.longest, covered.longest), max(work.rows, covered.rows)
        )
        due = covered if has_more_rows else replace(covered, rows=0)
        with leaving_no_trace(model, limit_bytes):
            traits, is_complete = check_at_size(model, known.traits, due, limit_bytes)
            if covered.grad and has_more_rows and known.covered.rows < MOST_BACKWARD_ROWS:
                traits = check_gradients_by_row(model, traits, covered, limit_bytes)
        too_few_bytes = None if is_complete else limit_bytes
        return replace(known, traits=traits, covered=covered, too_few_bytes=too_few_bytes)


def can_run_in_advance(model: CausalLM) -> bool:
    """FSDP2's ranks check only together, and NEFTune's noise is set up only for a call."""
    return not model.under_fsdp2 and not no_noise(model.embeddings)


def _trained(model: CausalLM) -> frozenset[str]:
    return frozenset(name for name, p in model.parameters.items() if p.requires_grad)


def _check_positions(model: CausalLM) -> None:
    if model.max_positions is not None and model.max_positions < SECOND_PROBE.length:
        raise TrainerRankRuntimeSupportError(
            f"{model.name} has {model.max_positions} positions, and measuring it takes "
            f"{SECOND_PROBE.length}."
        )


def set_up_of(model: CausalLM) -> Hashable:
    """Everything that a self-check's result is taken to depend on."""
    return repr(model.numerics()), model.train_modes(), fingerprint(model.modules)


@contextmanager
def leaving_no_trace(model: CausalLM, limit_bytes: int) -> Iterator[None]:
    with ledgers.held_to(model.device, limit_bytes), restoring_state(model):
        yield
