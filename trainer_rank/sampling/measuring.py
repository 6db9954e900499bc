"""Finds what may be done with a model's cache, and how much memory its `generate` takes.

Both run the model's own `generate` on made-up prompts, for a few tokens. They are repeated when the
model or the decoding settings change, and no profile keeps them: every process finds the same. The
check also runs on one real prompt for each kind of media.
"""

import copy
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from trainer_rank.model.cache import cache_in
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.self_check import USUAL_BLOCK_ROWS, BlockPadding
from trainer_rank.model.checks.trials import layer_tolerance, sample_tokens
from trainer_rank.model.draws import without_randomness
from trainer_rank.model.generation import Options, positions_with, run_generate
from trainer_rank.model.media.front_end import content_arguments
from trainer_rank.profiling.allocation_trace import AllocationTrace
from trainer_rank.profiling.self_checks import leaving_no_trace, set_up_of
from trainer_rank.requests import Ints, Request
from trainer_rank.sampling.forking import Forker, Forward
from trainer_rank.sampling.media import PromptMedia
from trainer_rank.sampling.memory import Span, Step, StepMemory, WaveMemory
from trainer_rank.sampling.prompts import TOKEN_TYPES, Prompts
from trainer_rank.sampling.waves import Abilities
from trainer_rank.utils.checking import Tolerances, agree, attempt, describe_error
from trainer_rank.utils.device import upload
from trainer_rank.utils.diverting import Diverted
from trainer_rank.utils.patching import first_pre_hook, patched, preserved

T = TypeVar("T")

_REMEMBERED = 16  # results of each kind

# The check has three prompts. The first chunk of one is all padding, as is a part of its second.
# The last chunk is short, so a state that it did not get from the others changes the logits much.
_CHECKED_PADDING = (2, 11, 4)
_CHECKED_WIDTH, _CHECKED_CUTS, _CHECKED_STEPS = 22, (2, 9, 20), 3
_CHECKED_SAMPLES = 3
_CHECKED_WAVES = ((1, 0, 1), (2, 0))  # each row's prompt. The first wave keeps prompt 0


class _Reference(NamedTuple):
    """The plain `generate`'s logits for one sample of prompts, and what rounding may change."""

    sample: int
    logits: np.ndarray  # [steps, prompts, vocabulary]
    tolerance: float


class _ProbeSize(NamedTuple):
    rows: int
    first_chunk: int
    width: int


# No two of the terms in `memory.py` have the same ratio between these. The last chunks have 57 and
# 58 tokens, so a kernel that is chosen by their number is the same in both.
_PROBES = (_ProbeSize(3, 18, 37), _ProbeSize(2, 14, 43))
# The second token's step is recorded, which holds none of the prefill. It ends where the forward of
# the last step would begin.
_PROBED_STEPS = 4
_LENGTHS = {"max_length", "min_length", "max_new_tokens", "min_new_tokens", "max_time"}


class _Recorded(Exception):
    """Ends a probe's `generate` before its last forward."""


class Measurements:
    """What one `TrainerRank` has found out, by the settings that it depends on."""

    def __init__(self, warn_once: Callable[[str], None]) -> None:
        self._warn_once = warn_once
        self._abilities: dict[Hashable, Abilities] = {}
        self._with_media: dict[Hashable, Abilities | str] = {}
        self._memory: dict[Hashable, WaveMemory | str] = {}

    def reset(self) -> None:
        self._memory.clear()

    def abilities(self, trials: "Trials", limit_bytes: int) -> Abilities:
        def check() -> Abilities:
            with leaving_no_trace(trials.model, limit_bytes):
                found, problem = trials.check()
            if not found.chunks:
                lost = "in one forward" if found.forks else "for each row, in one forward"
                self._warn_once(
                    f"When {trials.model.name} samples, a prompt is computed {lost}, because "
                    f"{problem}."
                )
            return found

        return _remembered(self._abilities, trials.set_up, check)

    def abilities_with_media(
        self, trials: "Trials", media: PromptMedia, of_text: Abilities, limit_bytes: int
    ) -> Abilities | str:
        """Those `of_text` that hold with the call's media, or why not even forking does."""

        def check(request: Request) -> Abilities | str:
            with leaving_no_trace(trials.model, limit_bytes):
                found, problem = trials.check_media(media, request, of_text)
            if found.forks and found.chunks != of_text.chunks:
                self._warn_once(
                    f"When {trials.model.name} samples, a prompt with media is computed in one "
                    f"forward, because {problem}."
                )
            return found if found.forks else problem

        abilities = of_text
        for kind, request in media.shortest_of_each_kind().items():
            key = trials.set_up, kind, of_text
            found = _remembered(self._with_media, key, partial(check, request))
            if isinstance(found, str):
                return found
            abilities = Abilities(*map(min, abilities, found))
        return abilities

    def memory(self, trials: "Trials", abilities: Abilities, limit_bytes: int) -> WaveMemory | str:
        """The memory of the call's waves, or why it cannot be measured."""

        def probe() -> WaveMemory | str:
            with leaving_no_trace(trials.model, limit_bytes):
                found = trials.attempt(partial(trials.probe, abilities))
            return describe_error(found) if isinstance(found, Exception) else found

        key = trials.set_up, trials.model.mode(), abilities, _memory_settings(trials.prompts)
        return _remembered(self._memory, key, probe)


def _remembered(table: dict[Hashable, T], key: Hashable, find: Callable[[], T]) -> T:
    table[key] = table.pop(key) if key in table else find()
    if len(table) > _REMEMBERED:
        del table[next(iter(table))]
    return table[key]


def _memory_settings(prompts: Prompts) -> Hashable:
    """Of a fraction such as the temperature, it only matters whether it has any effect."""
    config = prompts.config
    settings = {
        name: value in (0, 1) if isinstance(value, float) else value
        for name, value in vars(config).items()
        if name not in _LENGTHS and name[0] != "_"
    }
    return repr(settings), config.min_length > prompts.width, prompts.users_processors


@dataclass(frozen=True)
class Trials:
    """Runs the check and the probes for one call. `adapter` is the label of the active one."""

    model: CausalLM
    adapter: str
    prompts: Prompts
    forward: Forward

    @property
    def set_up(self) -> Hashable:
        names = tuple(name for name in (*TOKEN_TYPES, "adapter_names") if name in self._given)
        return set_up_of(self.model), self.adapter, names, self._device

    @property
    def _device(self) -> torch.device:
        device: torch.device = self._given["input_ids"].device
        return device

    @property
    def _given(self) -> dict[str, Any]:
        return self.prompts.given

    def attempt(self, trial: Callable[[], T]) -> T | Exception:
        return attempt(trial, unless=lambda: self.model.sharding.interrupted)

    def check(self) -> tuple[Abilities, str]:
        """The most that gives the plain `generate`'s logits, and what was wrong with more."""

        def plain(sample: int) -> np.ndarray:
            inputs = self._made_up(sample, np.arange(len(_CHECKED_PADDING)))
            return self._forced_logits(sample, inputs, None)

        return self._most(Abilities(True, True, True), plain, self._gives)

    def check_media(
        self, media: PromptMedia, request: Request, of_text: Abilities
    ) -> tuple[Abilities, str]:
        """The same for one prompt, up to the end of its media. The two `generate`s share their
        encoding. There is only one row, so that this needs no more room than it must."""
        assert request.media is not None
        model, prompt, padding = self.model, request.media.up_to_its_end(), _CHECKED_CUTS[0]
        request = replace(request, tokens=prompt.tokens, media=prompt)
        media = replace(media, requests={0: request}, width=padding + len(prompt.tokens))
        rows = {"input_ids": prompt.tokens, "attention_mask": np.ones_like(prompt.tokens)}
        inputs = {n: np.pad(x, (padding, 0))[None] for n, x in {**rows, **prompt.per_token}.items()}
        numbers, block = np.array([0]), prompt.blocks[0]
        inside = [block.start, block.stop] if media.is_two_way else [block[len(block) // 2]]
        cuts = [padding + cut for cut in inside if 0 < cut < len(prompt.tokens)]
        config = type(self.prompts.config)(max_new_tokens=1, pad_token_id=0)
        positions: dict[str, torch.Tensor | None] = {}

        def plain(sample: int) -> np.ndarray:
            encoding = media.encode(numbers, [0])[0]
            entries = content_arguments(prompt, self._device, encoding.read_outside)
            # What this leaves on the modules, such as Qwen's `rope_deltas`, no wave would have.
            with preserved(map(vars, model.front_end.wrappers)):
                options = self._options(inputs, config)
                positions["position_ids"] = positions_with(model, options, entries)
                with patched(encoding.patches(model.front_end)):
                    return self._forced_logits(sample, inputs, None, entries)

        def gives(expected: _Reference, abilities: Abilities) -> bool:
            chosen = [padding if abilities.rearranges else 0, *(cuts if abilities.chunks else ())]
            forker = Forker(self.forward, numbers, chosen, media=media, later=[0])
            logits = self._forced_logits(expected.sample, inputs, forker, positions)
            pair = torch.from_numpy(logits), torch.from_numpy(expected.logits)
            return agree(*pair, expected.tolerance)

        return self._most(of_text, plain, gives)

    def _most(
        self,
        allowed: Abilities,
        plain: Callable[[int], np.ndarray],
        gives: Callable[[_Reference, Abilities], bool],
    ) -> tuple[Abilities, str]:
        """The most of the `allowed` abilities with which a trial `gives` the `plain` logits of some
        sample. A fault shows on any, while rounding only now and then changes an expert."""
        problem, reference = "", cache(partial(self._reference, plain))

        def ever_gives(abilities: Abilities) -> bool:
            return any(gives(reference(sample), abilities) for sample in range(_CHECKED_SAMPLES))

        with without_randomness(self.model.modules):
            first = self.attempt(partial(reference, 0))
            if isinstance(first, Exception):
                return Abilities(), f"a trial of its own generate fails ({describe_error(first)})"
            for chunks, rearranges in ((True, True), (True, False), (False, True), (False, False)):
                if chunks > allowed.chunks or rearranges > allowed.rearranges:
                    continue
                abilities = Abilities(True, chunks, rearranges)
                found = self.attempt(partial(ever_gives, abilities))
                if isinstance(found, Exception):
                    problem = f"anything else fails ({describe_error(found)})"
                elif found:
                    return abilities, problem
                else:
                    problem = "anything else changes its logits"
        return Abilities(), problem

    def _reference(self, plain: Callable[[int], np.ndarray], sample: int) -> _Reference:
        tolerances = [Tolerances.SAMPLING]

        def note_types(_head: object, args: tuple[torch.Tensor, ...]) -> None:
            # An autocast or FSDP2's mixed precision is in force only inside the forward.
            tolerances.append(Tolerances.LOGITS_PER_LAYER * layer_tolerance(self.model, args[0]))

        with patched([first_pre_hook(self.model.head, note_types)]):
            logits = plain(sample)
        return _Reference(sample, logits, max(tolerances))

    def _gives(self, expected: _Reference, abilities: Abilities) -> bool:
        """Whether two waves that use all these abilities give the `expected` logits."""
        start = _CHECKED_CUTS[0] if abilities.rearranges else 0
        cuts = [start, *_CHECKED_CUTS[1:]] if abilities.chunks else [start]
        length = _CHECKED_WIDTH + _CHECKED_STEPS
        kept, keep = None, 0 if abilities.rearranges else None
        for numbers in map(np.array, _CHECKED_WAVES):
            forker = Forker(
                self.forward, numbers, cuts, drops_rows=True, length=length, earlier=kept, keep=keep
            )
            inputs = self._made_up(expected.sample, numbers)
            logits = self._forced_logits(expected.sample, inputs, forker)
            kept, keep, wanted = forker.kept, None, expected.logits[:, numbers]
            logits[1:, 0] = wanted[1:, 0]  # the first row has been dropped
            for row in range(len(numbers)):
                pair = torch.from_numpy(logits[:, row]), torch.from_numpy(wanted[:, row])
                if not agree(*pair, expected.tolerance):
                    return False
        return True

    def _tokens(self, sample: int) -> Ints:
        """Those of the made-up prompts, then the one that is forced, and one that ends a row."""
        count = len(_CHECKED_PADDING) * _CHECKED_WIDTH + 2
        return sample_tokens(self.model, (sample + 1) * count)[-count:]

    def _made_up(self, sample: int, numbers: Ints) -> dict[str, Ints]:
        ids = self._tokens(sample)[:-2].reshape(-1, _CHECKED_WIDTH)
        mask = np.arange(_CHECKED_WIDTH) >= np.array(_CHECKED_PADDING)[:, None]
        return {"input_ids": ids[numbers], "attention_mask": mask[numbers].astype(np.int64)}

    def _forced_logits(
        self,
        sample: int,
        inputs: Mapping[str, Ints],
        forker: Forker | None,
        more: Options | None = None,
    ) -> np.ndarray:
        """The centred logits of each step, while all the rows are given the same tokens. With a
        `forker`, the first of several rows ends after one step."""
        token, end = (int(token) % self.model.vocabulary for token in self._tokens(sample)[-2:])
        steps = []

        def force(_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            logits = scores.cpu().numpy()
            logits = np.where(logits == -np.inf, 0, logits)  # as for a suppressed token
            steps.append(logits - logits.mean(axis=1, keepdims=True))
            scores.fill_(-torch.inf)[:, token] = 0
            if forker is not None and len(scores) > 1:
                scores[0, token], scores[0, end] = -torch.inf, 0
            return scores

        config = type(self.prompts.config)(
            max_new_tokens=_CHECKED_STEPS,
            do_sample=True,
            num_beams=1,
            num_return_sequences=1,
            eos_token_id=end,
            pad_token_id=end,
            use_cache=True,
            cache_implementation="dynamic",
        )
        options = {**self._options(inputs, config), **(more or {}), "logits_processor": [force]}
        if forker is None:
            run_generate(self.model, options, self.forward)
        else:
            run_generate(self.model, options, forker.answer, on_step=forker.on_step)
        return np.stack(steps)

    def probe(self, abilities: Abilities) -> WaveMemory:
        if self.model.device.type == "cuda":  # kernels are tuned, and libraries take workspaces
            for size in _PROBES:
                self._record(size, abilities)
        # The larger probe comes last, because its allocations are the ones that are counted.
        other, probe = (self._record(size, abilities) for size in reversed(_PROBES))
        block_rows = probe.block_rows or (USUAL_BLOCK_ROWS if self.model.mixers else None)
        return WaveMemory(
            prefill=StepMemory(probe.prefill, other.prefill, block_rows),
            decode=StepMemory(probe.decode, other.decode, block_rows),
            block_rows=block_rows,
            windows=probe.windows,
            logits_bytes=probe.logits_bytes if abilities.forks else 0,
        )

    def _record(self, size: _ProbeSize, abilities: Abilities) -> "_Probe":
        """Runs the call's own decoding on prompts of this size, and records its allocations."""
        ids = sample_tokens(self.model, size.rows * size.width).reshape(size.rows, -1)
        mask = np.ones_like(ids)
        mask[0, 0] = 0  # without padding, there may be no masks to see
        config = copy.copy(self.prompts.config)
        has_minimum = config.min_length > self.prompts.width
        vars(config).update(dict.fromkeys(_LENGTHS), disable_compile=True, prefill_chunk_size=None)
        config.max_new_tokens, config.min_new_tokens = _PROBED_STEPS, int(has_minimum)
        config.num_return_sequences = min(config.num_return_sequences, config.num_beams)
        options = self._options({"input_ids": ids, "attention_mask": mask}, config)

        cuts = [0, size.first_chunk] if abilities.chunks else [0]
        padding = BlockPadding(size.width - cuts[-1])
        forwards: list[tuple[int, int, int]] = []  # each one's queries, first event and last
        windows: list[tuple[int, int]] = []
        logits_bytes = 0

        def forward(call: Diverted) -> Any:
            nonlocal logits_bytes
            begin = trace.meter.event_count()
            if len(forwards) == len(cuts) + _PROBED_STEPS - 2:
                forwards.append((0, begin, begin))
                raise _Recorded
            with padding if len(forwards) == len(cuts) - 1 else nullcontext():
                output = self.forward(call)
            forwards.append((call.keywords["input_ids"].shape[1], begin, trace.meter.event_count()))
            windows[:] = _windows_beyond(cache_in(output), size)
            logits_bytes = output.logits[0, -1].nbytes
            return output

        def stop_only_at_the_end(_config: Any, criteria: list[Any]) -> None:
            criteria[:] = [criterion for criterion in criteria if hasattr(criterion, "max_length")]

        # The cache is concatenated here, which at every step takes the copy that growing it takes.
        answer = Forker(forward, np.arange(size.rows), cuts).answer if abilities.forks else forward
        # Inside the caller's autocast, a call also holds the casts of all the trained weights.
        torch.clear_autocast_cache()
        with AllocationTrace.on(self.model.device) as trace:
            with suppress(_Recorded):
                run_generate(self.model, options, answer, stop_only_at_the_end)
            events = trace.events()
        torch.clear_autocast_cache()
        length = size.width + _PROBED_STEPS
        (chunk, *prefill), _, (queries, begin, _), (_, end, _) = forwards[-_PROBED_STEPS:]
        return _Probe(
            Span(Step(size.rows, chunk, size.width, length), events, *prefill),
            Span(Step(size.rows, queries, size.width + 2, length), events, begin, end),
            padding.block_rows,
            windows,
            logits_bytes,
        )

    def _options(self, inputs: Mapping[str, Ints], config: Any) -> dict[str, Any]:
        """The arguments for a trial's prompts, which have the same kinds of input as the call."""
        ids, device = inputs["input_ids"], self._device
        arrays = {name: np.zeros_like(ids) for name in TOKEN_TYPES if name in self._given}
        arrays |= inputs
        options: dict[str, Any] = {name: upload(array, device) for name, array in arrays.items()}
        if "adapter_names" in self._given:
            options["adapter_names"] = [self._given["adapter_names"][0]] * len(ids)
        return options | {"generation_config": config, "tokenizer": self._given.get("tokenizer")}


class _Probe(NamedTuple):
    prefill: Span
    decode: Span
    block_rows: int  # 0 if the model pads nothing
    windows: list[tuple[int, int]]
    logits_bytes: int  # of one row


def _windows_beyond(states: Any, size: _ProbeSize) -> list[tuple[int, int]]:
    """The window of each layer that no probe fills, and its bytes for each token of a row."""
    longest = max(probe.width for probe in _PROBES) + _PROBED_STEPS
    windows = []
    for layer in getattr(states, "layers", ()):
        window, keys = getattr(layer, "sliding_window", 0), getattr(layer, "keys", None)
        if window > longest and keys is not None and keys.numel():
            nbytes = keys.nbytes + layer.values.nbytes
            windows.append((window, nbytes // (size.rows * keys.shape[-2])))
    return windows
