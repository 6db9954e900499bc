"""Seeded random workloads on the tiny architectures, and what really happens when one runs."""

import json
import math
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import transformers

from tests.architectures import ARCHITECTURES, VOCAB, build
from tests.losses import LOSSES, WIDE_VOCABULARY, Body, teacher_model
from tests.reference import flatten, request, tokens, with_lora
from trainer_rank import (
    ForwardInput,
    ForwardOutput,
    PeakTracker,
    TopK,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankWarning,
)
from trainer_rank.outputs import floating_tensors
from trainer_rank.testing import cpu_memory_limit

MAX_LENGTH = 3350  # 50 times the long probe
MIXES: dict[str, dict[str, Any]] = {
    "targets": {},
    "entropy": {"entropy": True},
    "top-k": {"top_k": 20},
    "hidden": {"hidden_states": True},
    "logits": {"logits": True},
    "all": {"entropy": True, "top_k": 5, "hidden_states": True, "logits": True},
}
_ONLY_EAGER = {"gemma2", "gpt_oss", "mamba2", "bloom"}
_LEARNED_POSITIONS = {"gpt2": "n_positions", "opt": "max_position_embeddings"}


@dataclass(frozen=True)
class Workload:
    seed: int
    architecture: str
    attention: str
    training: str  # "full", "lora" or "no_grad"
    precision: str
    dropout: bool
    checkpointing: bool
    gradients_exist: bool
    mix: str  # for a loss that takes any outputs: one of MIXES, or "varied" for each request
    longest: int
    budget_ratio: float  # to what the largest request needs
    head_adapter: bool  # with LoRA
    loss: str  # one of LOSSES

    @classmethod
    def draw(cls, seed: int, longest: int = MAX_LENGTH) -> "Workload":
        rng = random.Random(seed)
        architecture = list(ARCHITECTURES)[seed % len(ARCHITECTURES)]
        training = rng.choice(["full", "full", "lora", "lora", "no_grad"])
        return cls(
            seed=seed,
            architecture=architecture,
            attention="eager" if architecture in _ONLY_EAGER else rng.choice(["eager", "sdpa"]),
            training=training,
            precision=rng.choice(["float32", "float32", "bfloat16", "autocast"]),
            dropout=rng.random() < 0.2,
            checkpointing=training != "no_grad" and rng.random() < 0.4,
            gradients_exist=rng.random() < 0.5,
            mix=rng.choice(["targets", "targets", *MIXES, "varied"]),
            longest=round(_log_uniform(rng, 100, longest)),
            # A third are at or just above the line of 75%, and some are too small.
            budget_ratio=rng.choice(
                [rng.uniform(4 / 3, 1.4), _log_uniform(rng, 0.7, 3), _log_uniform(rng, 1.4, 10)]
            ),
            head_adapter=rng.random() < 0.2,
            loss=list(LOSSES)[seed % len(LOSSES)],
        )

    def model(self) -> Any:
        positions = _LEARNED_POSITIONS.get(self.architecture)
        overrides = {positions: self.longest} if positions else {}
        if LOSSES[self.loss].needs_logits:
            overrides["vocab_size"] = WIDE_VOCABULARY
        if self.dropout:
            overrides["attention_dropout"] = 0.1
        model = build(self.architecture, attention=self.attention, **overrides)
        if self.precision == "bfloat16":
            model = model.to(torch.bfloat16)
        if self.training == "lora":
            linear = {n.rpartition(".")[2] for n, m in model.named_modules() if _adaptable(m)}
            heads = set() if self.head_adapter else {"lm_head", "embed_out"}
            targets = sorted(linear - heads - {"out_proj", "router"})
            # PEFT may adapt fused experts too, which take no dropout.
            fused = any(parameter.ndim == 3 for parameter in model.parameters())
            dropout = 0.1 * (self.dropout and not fused)
            model = with_lora(model, target_modules=targets, lora_dropout=dropout)
        model.train(self.dropout or self.checkpointing)
        if self.checkpointing:
            model.gradient_checkpointing_enable()
        return model

    def items(self, call: int, longest: int | None = None) -> list[list[ForwardInput]]:
        """Single requests, pairs and groups, with lengths that vary 100-fold."""
        rng, longest = random.Random(f"items {self.seed} {call}"), longest or self.longest

        def one_request(prompt: torch.Tensor, length: int) -> ForwardInput:
            fields = MIXES[rng.choice(list(MIXES)) if self.mix == "varied" else self.mix]
            if LOSSES[self.loss].fields is not None:
                fields = LOSSES[self.loss].fields
            completion = tokens(length + 1 - len(prompt), rng.getrandbits(31), VOCAB)
            return ForwardInput.from_completion(prompt, completion, **fields)

        def item(length: int) -> list[ForwardInput]:
            shared = rng.choice([1, 1, rng.randint(1, length)])
            prompt = tokens(shared, rng.getrandbits(31))
            others = [rng.randint(shared, length) for _ in range(rng.choice([0, 0, 0, 1, 3, 7]))]
            return [one_request(prompt, size) for size in (length, *others)]

        shortest = max(1, longest / 100)
        between = (_log_uniform(rng, shortest, longest) for _ in range(rng.randint(2, 14)))
        items = [item(round(length)) for length in (longest, shortest, *between)]
        rng.shuffle(items)
        return items

    @contextmanager
    def fresh(self, model: Any) -> Iterator[None]:
        """The state that a call starts in."""
        for parameter in model.parameters():
            exists = self.gradients_exist and self.training != "no_grad" and parameter.requires_grad
            parameter.grad = torch.zeros_like(parameter) if exists else None
        with (
            torch.autocast("cpu", torch.bfloat16, enabled=self.precision == "autocast"),
            torch.set_grad_enabled(self.training != "no_grad"),
        ):
            yield


@dataclass
class Outcome:
    workload: Workload
    needed_bytes: int
    budget_bytes: int
    peak_bytes: int = 0
    refused: bool = False
    refused_late: bool = False  # after some micro-batch had run
    ran_out: bool = False  # an allocation failed, whether or not the call recovered
    batches: list[dict[str, Any]] = field(default_factory=list)  # as they were logged

    @property
    def broke_the_promise(self) -> bool:
        """Each item and its own loss fit, and yet the call ran out of memory."""
        return self.ran_out and self.needed_bytes <= self.budget_bytes

    @property
    def wrongly_refused(self) -> bool:
        return self.refused and self.needed_bytes <= 0.75 * self.budget_bytes


class _ItemBytes(NamedTuple):
    outputs: list[int]  # of each request
    output_gradients: int
    loss: int  # the peak of the loss and its backward
    variables: int  # what the loop body holds through the model's backward


class Needs:
    """Measures what a call needs, with no limit: the most that any of its items does.

    An item needs the measured peak of its largest request alone, its other outputs and their
    gradients, the loop body's variables, and the parameter gradients.
    Or, if that is more, it needs what that request retains,
    all its outputs, and the measured peak of its own loss.
    """

    def __init__(self, workload: Workload, model: Any) -> None:
        self._workload, self._model = workload, model
        self._rank = TrainerRank(model, share_prefixes=False)
        self._grad = workload.training != "no_grad"
        trained = (p for p in model.parameters() if p.requires_grad and self._grad)
        self._gradient_bytes = sum(p.nbytes for p in trained)

    def of(self, items: list[list[ForwardInput]]) -> int:
        with self._workload.fresh(self._model):
            [sample] = self._rank.forward([request(2, 0, **MIXES["all"])], no_grad=True)
            self._rank.forward(min(flatten(items), key=_length))
            for parameter in self._model.parameters():
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
            width = max(map(_length, flatten(items)))
            outputs = [self._outputs_and_loss(item, sample, width) for item in items]

            # No request takes more than the longest with the same outputs, so few have to be run.
            longest = self._alone(max(flatten(items), key=_length))
            bounds = [self._need(item_bytes, 0, longest) for item_bytes in outputs]
            varied = self._workload.mix == "varied" and LOSSES[self._workload.loss].fields is None
            most = 0
            for index in sorted(range(len(items)), key=bounds.__getitem__, reverse=True):
                if bounds[index] <= most and not varied:
                    break
                for place, asked in enumerate(items[index] if varied else items[index][:1]):
                    alone = (
                        longest if _length(asked) == width and not varied else self._alone(asked)
                    )
                    most = max(most, self._need(outputs[index], place, alone))
            return most

    def _need(self, item: _ItemBytes, place: int, alone: tuple[int, int]) -> int:
        """If the request at `place` takes what `alone` says."""
        peak_bytes, retained_bytes = alone
        others = sum(item.outputs) - item.outputs[place]
        their_gradients = item.output_gradients * others // sum(item.outputs)
        in_model = peak_bytes + others + their_gradients + item.variables
        new_gradients = 0 if self._workload.gradients_exist else self._gradient_bytes
        return max(in_model, retained_bytes + others + item.loss) + new_gradients

    def _alone(self, asked: ForwardInput) -> tuple[int, int]:
        """A request's peak with a light loss, and what its forward retains."""
        with PeakTracker("cpu") as tracker:
            outputs = self._rank.forward([[asked]])
            retained_bytes = tracker.current_bytes
            _step("light", Body(0), [[asked]], outputs)
        return tracker.peak_bytes, retained_bytes

    def _outputs_and_loss(
        self, item: list[ForwardInput], sample: ForwardOutput, width: int
    ) -> _ItemBytes:
        outputs = [_made_up_output(asked, sample, self._grad) for asked in item]
        body = Body(width)
        with PeakTracker("cpu") as tracker:
            _step(self._workload.loss, body, [item], [outputs])
        floating = [sum(tensor.nbytes for tensor in floating_tensors(output)) for output in outputs]
        tokens = [output.top_k.tokens.nbytes if output.top_k else 0 for output in outputs]
        gradient_bytes = sum(floating) if self._grad else 0
        each = list(map(int.__add__, floating, tokens))
        variables = sum(tensor.nbytes for tensor in body.variables.values())
        return _ItemBytes(each, gradient_bytes, tracker.peak_bytes, variables)


def run(workload: Workload, calls: int = 1) -> list[Outcome]:
    """Calls with other lengths each, the first from cold. One of them has the workload's longest
    request, and the others' longest are up to four times shorter."""
    rng = random.Random(f"calls {workload.seed}")
    shorter = (_log_uniform(rng, workload.longest / 4, workload.longest) for _ in range(calls - 1))
    lengths = rng.sample([workload.longest, *map(round, shorter)], calls)
    with _cold(workload) as (model, call):
        needs, outcomes = Needs(workload, model), []
        for items in map(workload.items, range(calls), lengths):
            needed = needs.of(items)
            outcomes.append(call(items, needed, math.ceil(workload.budget_ratio * needed)))
        return outcomes


def fill(workload: Workload) -> float:
    """The largest micro-batch's peak as a share of the budget, with many short requests."""
    rng = random.Random(workload.seed)
    workload = replace(workload, longest=64)
    fields = LOSSES[workload.loss].fields
    fields = MIXES.get(workload.mix, {}) if fields is None else fields
    items = [[request(rng.randint(24, 40), seed, **fields)] for seed in range(250)]
    with _cold(workload) as (model, call):
        needed = Needs(workload, model).of([[request(40, 0, **fields)]])
        outcome = call(items, needed, 25 * needed)
    assert not outcome.ran_out and not outcome.refused, workload
    return max(batch["peak_bytes"] for batch in outcome.batches) / outcome.budget_bytes


@contextmanager
def _cold(workload: Workload) -> Iterator[tuple[Any, Callable[..., Outcome]]]:
    """A model, and a function that calls its one `TrainerRank` on a device the size of a budget."""

    def call(items: list[list[ForwardInput]], needed: int, budget_bytes: int) -> Outcome:
        outcome = Outcome(workload, needed, budget_bytes)
        with workload.fresh(model):
            _call(rank, items, outcome)
        records = map(json.loads, log.read().splitlines())
        outcome.batches = [record for record in records if record["outcome"] == "completed"]
        return outcome

    with warnings.catch_warnings(), tempfile.NamedTemporaryFile() as log:
        warnings.simplefilter("ignore", TrainerRankWarning)
        warnings.filterwarnings("ignore", module="peft|transformers")
        transformers.logging.set_verbosity_error()
        teacher_model()
        torch.manual_seed(workload.seed)
        model = workload.model()
        rank = TrainerRank(model, oom_retries=0, log=log.name)
        yield model, call


def _call(rank: TrainerRank, items: list[list[ForwardInput]], outcome: Outcome) -> None:
    rank.memory_budget = outcome.budget_bytes
    body = Body(width=max(map(_length, flatten(items))))
    with cpu_memory_limit(outcome.budget_bytes), PeakTracker("cpu") as tracker:
        try:
            for batch in rank.forward_micro_batches(items):
                _step(outcome.workload.loss, body, batch.inputs, batch.outputs)
        except TrainerRankMemoryError as error:
            outcome.ran_out = error.__cause__ is not None and "Measuring" not in str(error)
            outcome.refused = not outcome.ran_out
            outcome.refused_late = outcome.refused and bool(error.completed_indices)
        except torch.OutOfMemoryError:
            outcome.ran_out = True
    outcome.peak_bytes = tracker.peak_bytes


def _step(name: str, body: Body, inputs: list[Any], outputs: list[Any]) -> None:
    loss = LOSSES[name].function(body, inputs, outputs)
    if loss.requires_grad:
        with torch.autocast("cpu", enabled=False):
            loss.backward()


def _made_up_output(asked: ForwardInput, sample: ForwardOutput, grad: bool) -> ForwardOutput:
    """Zeros in the shapes and types of the outputs of `one`. `sample` has every kind of output."""

    def like(tensor: torch.Tensor, *width: int) -> torch.Tensor:
        zeros = tensor.new_zeros(_length(asked), *(width or tensor.shape[1:]))
        return zeros.requires_grad_(grad and zeros.is_floating_point())

    names = [name for name in ("logits", "hidden_states", "entropy") if getattr(asked, name)]
    fields = {name: like(getattr(sample, name)) for name in ("target_logprobs", *names)}
    if asked.top_k:
        fields["top_k"] = TopK(*(like(part, asked.top_k) for part in sample.top_k))
    return ForwardOutput(**fields)


def _length(asked: ForwardInput) -> int:
    return len(asked.input_tokens)


def _adaptable(module: torch.nn.Module) -> bool:
    return type(module).__name__ in ("Linear", "Conv1D")


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()
