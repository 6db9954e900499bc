"""One `generate` under way: measure the model, plan the waves, run them, and log each."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import torch

from trainer_rank.distributed.coordinator import Coordinator
from trainer_rank.errors import TrainerRankMemoryError, TrainerRankRuntimeSupportError
from trainer_rank.inputs import UnsetType
from trainer_rank.loop import explain
from trainer_rank.loop.budget import Budget, loop_bodies
from trainer_rank.loop.log import MicroBatchRecord, Miss, Outcome
from trainer_rank.loop.scheduler import Context
from trainer_rank.memory.free import free_bytes, heap_ceiling, make_room
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.trials import sample_tokens
from trainer_rank.model.generation import Options, result_of_no_rows, run_generate
from trainer_rank.planning.plan import MARGIN_PERCENT, Estimate, Plan, with_margin
from trainer_rank.requests import Ints, Request
from trainer_rank.sampling.admission import WaveAdmission
from trainer_rank.sampling.forking import Forker, KeptPrompt
from trainer_rank.sampling.measuring import Measurements, Trials
from trainer_rank.sampling.media import PromptMedia
from trainer_rank.sampling.memory import WaveMemory
from trainer_rank.sampling.prompts import Prompts
from trainer_rank.sampling.waves import Abilities, Wave, WavePlanner
from trainer_rank.utils.checking import describe_error
from trainer_rank.utils.cleanup import interruptible, release_frames
from trainer_rank.utils.device import is_out_of_memory, upload
from trainer_rank.utils.diverting import Diverted
from trainer_rank.utils.messages import first_line, warn
from trainer_rank.utils.patching import patched, preserved, shadow
from trainer_rank.utils.rng import watching_draws
from trainer_rank.utils.sizes import format_bytes
from trainer_rank.utils.stopwatch import reporting_measurements
from trainer_rank.utils.torch_internals import buffer_table

_DUMMY_TOKENS = 2
# A wave that needs more of the free memory than this could fail among the allocator's fragments.
_TIGHT_FRACTION = 0.4


class Sampler:
    """Runs one call of `TrainerRank.generate`.

    1. `Prompts` reads the arguments, and asks `generate` which config they come to.
    2. `Measurements` says what may be done with the model's cache, and predicts a wave's memory.
       `PromptMedia` adds that of any images, video or audio.
    3. `WaveAdmission` says what a wave may take, and `WavePlanner` divides the rows into waves.
    4. Each wave is one call of the model's own `generate`, whose forwards a `Forker` answers. If
       one runs out of memory or passes the limit, the rest of the rows are planned again.

    Under FSDP2 each forward needs every rank. So the ranks meet before each, whatever it is for,
    and one that has no more runs dummies until the others have finished. Apart from that each
    measures and plans alone. Before the first forward, they encode all their media together.
    """

    def __init__(
        self,
        model: CausalLM,
        coordinator: Coordinator,
        context: Context,
        measurements: Measurements,
        budget: Budget,
    ) -> None:
        self._model, self._coordinator, self._context = model, coordinator, context
        self._measurements, self._budget = measurements, budget
        self._call_number = context.log.begin_call()
        self._forwards = self._tokens = 0  # of the wave under way
        self._kept: KeptPrompt | None = None

    @interruptible
    def generate(self, given: Options, adapter: str | UnsetType | None) -> Any:
        model, label = self._model, self._model.adapters.label(adapter)
        # A layer that checkpoints itself in train mode may drop the cache. A compiled one would be
        # compiled again for each layer's part of the cache.
        patches = [*model.adapters.patches(label), *model.without_checkpointing()]
        if hasattr(model.module, "generation_config"):  # the waves choose their own chunks
            patches.append(shadow(model.module.generation_config, "prefill_chunk_size", None))
        ceiling = heap_ceiling(
            self._budget.device, self._budget.heap_bytes(), above_unused=bool(loop_bodies())
        )
        try:
            with torch.no_grad(), patched([*patches, *model.compiled.uncompiled]):
                result = self._generate(given, label)
                self._join_other_ranks()
        finally:
            self._kept = None
            if ceiling is not None:
                ceiling.close()
        excess_bytes = self._budget.take_excess_peak()
        if excess_bytes is not None:
            warn(
                f"Sampling peaked at {format_bytes(excess_bytes)}, which is over the "
                f"memory_budget of {format_bytes(self._budget.total_bytes or 0)}."
            )
        return result

    def _generate(self, given: Options, adapter: str) -> Any:
        prompts = Prompts(self._model, given, share_prompts=self._context.packing.share_prefixes)
        ahead = self._encode_with_other_ranks(prompts, adapter)
        if not prompts.count:
            return result_of_no_rows(self._model, given)
        planner = prompts.why_not_planned or self._measure(prompts, adapter, ahead)
        if isinstance(planner, WavePlanner):
            return self._run_waves(prompts, planner)
        if self._model.under_fsdp2 and prompts.has_media:  # whose tower only some ranks would run
            if prompts.media_fault is not None:
                raise ValueError(prompts.media_fault)
            raise TrainerRankRuntimeSupportError(
                f"Under FSDP2, generate() takes media only where it can plan the call, and it "
                f"cannot with {planner}."
            )
        given = {**given, **prompts.media_for_one_call(self._model.device)}
        try:
            result = run_generate(self._model, given, self._forward_if_sharded())
        except (IndexError, RuntimeError, StopIteration, ValueError) as error:
            if prompts.media_fault is None or is_out_of_memory(error):
                raise
            raise ValueError(
                f"{prompts.media_fault}. {self._model.name} fails on them too "
                f"({describe_error(error)}). All must come from one call of its processor"
            ) from error
        self._context.warn_once(
            f"generate() cannot predict its memory with {planner}. The call is the model's own: "
            "the batch size sets its memory, and memory_budget does not."
        )
        return result

    def _encode_with_other_ranks(self, prompts: Prompts, adapter: str) -> PromptMedia | None:
        """This rank's media with their encodings, if any of FSDP2's ranks has some."""
        model, limit_bytes = self._model, self._budget.limit_bytes()
        if not (model.under_fsdp2 and model.placeholder_ids):
            return None
        is_planned = prompts.count and prompts.why_not_planned is None
        requests = prompts.requests(adapter) if is_planned else {}
        if not model.sharding.on_any_rank(bool(requests)):
            return None
        with self._measuring(limit_bytes, "the media"):
            media = self._measured_media(requests, prompts.width, limit_bytes)
            required_bytes = with_margin(media.ahead_bytes())
            if required_bytes <= limit_bytes:
                return media.encoded_ahead()
        error = TrainerRankMemoryError(
            f"Gathering the encoders and running them needs {format_bytes(required_bytes)}, and "
            f"{format_bytes(limit_bytes)} is available.",
            predicted_peak_bytes=required_bytes,
            usable_limit_bytes=limit_bytes,
            suggestion="Give the call more memory, or make the media smaller.",
        )
        raise self._noted(error)

    def _run_waves(self, prompts: Prompts, planner: WavePlanner) -> Any:
        admission = WaveAdmission(prompts, planner, self._budget, self._model.vocabulary)
        run = partial(self._run, prompts, admission, planner)
        done: list[tuple[Ints, Any]] = []
        misses: list[Miss] = []
        aim_bytes, waves = None, self._admit(admission, np.arange(prompts.count), None)
        while waves:
            wave, limit_bytes = waves[0], self._budget.limit_bytes()
            try:
                result, peak_bytes = run(waves, misses)
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    raise
                misses.append(self._miss(prompts, wave, error, len(misses)))
                aim_bytes, plans_again = wave.required_bytes // 2, True
            else:
                done.append((wave.rows, result))
                waves, misses, plans_again = waves[1:], [], peak_bytes > limit_bytes
                planner.memory.learn(peak_bytes / wave.peak_bytes, was_too_high=plans_again)
            if plans_again and waves:
                self._kept, rows = None, np.sort(np.concatenate([left.rows for left in waves]))
                waves = self._admit(admission, rows, aim_bytes)
        return prompts.joined(done)

    def _admit(self, admission: WaveAdmission, rows: Ints, aim_bytes: int | None) -> list[Wave]:
        try:
            return admission.waves(rows, aim_bytes)
        except TrainerRankMemoryError as error:
            self._noted(error)
            raise

    def _noted(self, error: TrainerRankMemoryError) -> TrainerRankMemoryError:
        """Logs a refusal, and returns it."""
        peak_bytes = error.predicted_peak_bytes * 100 // (100 + MARGIN_PERCENT)
        plan = Plan((0,), (), Estimate(peak_bytes))
        self._log(MicroBatchRecord(plan, error.usable_limit_bytes), "refused")
        for body in loop_bodies():  # a smaller micro-batch would have left this call more
            body.monitor.note_refusal()
        return error

    @reporting_measurements()
    def _measure(
        self, prompts: Prompts, adapter: str, ahead: PromptMedia | None
    ) -> WavePlanner | str:
        """A planner for these prompts, or what keeps their memory from being measured."""
        model, limit_bytes = self._model, self._budget.limit_bytes()
        trials, length = Trials(model, adapter, prompts, self._forward), prompts.config.max_length
        # Past this length, a row's positions depend on the longest row that is in the forward.
        rescales = model.rope_length_limit is not None and length > model.rope_length_limit
        abilities, media = Abilities(), None
        if prompts.allows_forking and not rescales:
            with self._measuring(limit_bytes):
                abilities = self._measurements.abilities(trials, limit_bytes)
        if requests := prompts.requests(adapter):
            with self._measuring(limit_bytes, "the media"):
                found = self._measure_media(trials, requests, ahead, abilities, limit_bytes)
            if isinstance(found, str):
                return found
            abilities, media = found
        with self._measuring(limit_bytes):
            memory = self._measurements.memory(trials, abilities, limit_bytes)
        if not isinstance(memory, WaveMemory):
            return f"a model that fails on made-up prompts ({memory})"
        # Such a model may also compute the whole sequence again, when it reaches that length.
        longest_forward = length if rescales else prompts.width
        numbers, padding, width = prompts.numbers, prompts.padding, prompts.width
        if media is not None:
            prompts.add_positions(model)
        return WavePlanner(
            memory, abilities, numbers, padding, width, length, longest_forward, media
        )

    def _measure_media(
        self,
        trials: Trials,
        requests: dict[int, Request],
        ahead: PromptMedia | None,
        abilities: Abilities,
        limit_bytes: int,
    ) -> tuple[Abilities, PromptMedia] | str:
        """Which of the `abilities` hold with these media, or what keeps them from being planned."""
        if not abilities.forks:
            return "media, and a cache that cannot be forked"
        try:
            media = ahead or self._measured_media(requests, trials.prompts.width, limit_bytes)
        except TrainerRankRuntimeSupportError as error:
            return f"media ({first_line(error).rstrip('.')})"
        found = self._measurements.abilities_with_media(trials, media, abilities, limit_bytes)
        return f"media, because {found}" if isinstance(found, str) else (found, media)

    def _measured_media(
        self, requests: dict[int, Request], width: int, limit_bytes: int
    ) -> PromptMedia:
        memory, divisible = self._context.media.for_sampling(
            self._model, list(requests.values()), limit_bytes, _naming_the_row
        )
        media = PromptMedia(self._model, requests, width, memory, divisible)
        media.measure()
        return media

    @contextmanager
    def _measuring(self, limit_bytes: int, *what: str) -> Iterator[None]:
        try:
            with watching_draws():
                yield
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            release_frames(error)
            raise explain.probe_error(self._budget, limit_bytes, (), (), *what) from error

    def _run(
        self,
        prompts: Prompts,
        admission: WaveAdmission,
        planner: WavePlanner,
        waves: list[Wave],
        misses: list[Miss],
    ) -> tuple[Any, int]:
        """Samples and logs the first of the waves, and returns its result and its peak."""
        wave, is_last, forks = waves[0], len(waves) == 1, planner.abilities.forks
        device, config = self._budget.device, prompts.config
        is_tight = wave.required_bytes > _TIGHT_FRACTION * free_bytes(device)
        forker = Forker(
            self._forward,
            prompts.numbers[wave.rows],
            wave.cuts,
            drops_rows=prompts.rows_can_end and not config.return_dict_in_generate,
            # Beam search copies the cache at every step.
            length=admission.length if config.num_beams == 1 else None,
            earlier=self._kept,
            keep=wave.keep,
            tight_bytes=wave.required_bytes if is_tight else 0,
            media=planner.media,
            later=() if planner.media is None else _computed_later(prompts, waves),
        )
        self._kept, self._forwards, self._tokens = None, 0, 0
        record = self._record(wave, self._budget.limit_bytes(), is_last=is_last)
        record.misses = misses

        def fork(call: Diverted) -> Any:
            if prompts.width + forker.steps >= admission.length < config.max_length:
                raise self._noted(admission.outgrown(wave, record.stats.available_bytes))
            return forker.answer(call)

        make_room(device, wave.required_bytes)
        answer = fork if forks else self._forward_if_sharded()
        on_step = forker.on_step if forks else None
        # A dynamic RoPE remembers the longest sequence, and no wave may start from another's.
        ropes = [] if is_last else self._model.dynamic_ropes
        with (
            preserved([*map(vars, ropes), *map(buffer_table, ropes)]),
            closing(record.start(device, lambda: None)) as monitor,
            monitor.child(),
        ):
            result = run_generate(self._model, prompts.options(wave.rows), answer, on_step=on_step)
            if len(wave.rows) < prompts.count and not isinstance(result, torch.Tensor):
                result = type(result)(**_without_cache(result))  # to free it for the next wave
        self._kept = forker.kept

        sequences = getattr(result, "sequences", result)
        sampled = len(sequences) * (sequences.shape[1] - prompts.width)
        prompt_tokens = int((prompts.width - prompts.padding[wave.rows]).sum())
        record.stats = replace(
            record.stats,
            logical_tokens=prompt_tokens + sampled,
            packed_tokens=self._tokens or len(wave.rows) * prompts.width + sampled,
            subforward_count=self._forwards or sequences.shape[1] - prompts.width,
        )
        self._log(record, "completed", sampled)
        return result, monitor.forwards[0].peak_bytes

    def _miss(self, prompts: Prompts, wave: Wave, error: RuntimeError, earlier_misses: int) -> Miss:
        """After a wave ran out of memory, raises unless a smaller one can be tried."""
        release_frames(error)
        miss = Miss(wave.required_bytes, self._tokens, self._forwards, first_line(error))
        # Neither a streamer nor FSDP2's other ranks, which were in that forward, can take it back.
        can_repeat = "streamer" not in prompts.given and not self._model.under_fsdp2
        if can_repeat and earlier_misses < self._context.oom_retries:
            self._context.warn_once(
                "Sampling ran out of memory though it was predicted to fit. The rest of the call "
                "is planned smaller."
            )
            return miss
        limit_bytes = self._budget.limit_bytes()
        record = self._record(wave, limit_bytes, is_last=False)
        record.misses = [miss]
        self._log(record, "out_of_memory")
        raise TrainerRankMemoryError(
            f"Sampling ran out of memory, though its wave was predicted to need "
            f"{format_bytes(wave.required_bytes)} of {format_bytes(limit_bytes)}.",
            predicted_peak_bytes=wave.required_bytes,
            usable_limit_bytes=limit_bytes,
            suggestion="Lower memory_budget, if something else takes memory on the device.",
        ) from error

    def _forward(self, call: Diverted) -> Any:
        """Makes one call of the model."""
        self._forwards += 1
        self._tokens += call.keywords["input_ids"].numel() if "input_ids" in call.keywords else 0
        if not self._model.under_fsdp2:
            return call.pass_on()
        self._coordinator.loop_goes_on(True)
        with self._model.sharding.forward():  # with PEFT, `generate` goes around FSDP2's root
            return self._model.module(*call.args, **call.kwargs)

    def _forward_if_sharded(self) -> Any:
        """Forwards that we do not change are left alone, since `generate` may compile them."""
        return self._forward if self._model.under_fsdp2 else None

    def _join_other_ranks(self) -> None:
        model = self._model
        while self._coordinator.loop_goes_on(False):
            tokens = upload(sample_tokens(model, _DUMMY_TOKENS)[None], model.device)
            with model.sharding.forward():
                model.module(input_ids=tokens, use_cache=False)

    def _record(self, wave: Wave, available_bytes: int, *, is_last: bool) -> MicroBatchRecord:
        """A wave is logged as a micro-batch whose items are its rows."""
        rows, estimate = tuple(wave.rows.tolist()), Estimate(wave.peak_bytes)
        plan = Plan(rows, (), estimate, limited_by="items" if is_last else "memory")
        record = MicroBatchRecord(plan, available_bytes)
        if len(wave.cuts) > 1:
            record.stats = replace(record.stats, chunk_count=len(wave.cuts))
        return record

    def _log(self, record: MicroBatchRecord, outcome: Outcome, sampled_tokens: int = 0) -> None:
        call = {"call": self._call_number, "budget_bytes": self._budget.total_bytes}
        if self._coordinator.rank is not None:
            call["rank"] = self._coordinator.rank
        fields = record.log_fields(outcome)
        self._context.log.write(call | fields | {"sampled_tokens": sampled_tokens})


@contextmanager
def _naming_the_row(request: Request) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"input_ids[{request.item}]: {error}") from None


def _computed_later(prompts: Prompts, waves: list[Wave]) -> set[int]:
    """The numbers of the prompts that the waves after the first compute."""
    return {
        number
        for before, wave in pairwise(waves)
        for number in prompts.numbers[wave.rows].tolist()
        if number != before.keep
    }


def _without_cache(result: Any) -> dict[str, Any]:
    return {name: value for name, value in result.items() if not hasattr(value, "reorder_cache")}
