"""Seeded random workloads on the tiny architectures, and what really happens when one runs."""

import json
import math
import random
import tempfile
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers

from tests.architectures import ARCHITECTURES, VOCAB, build
from tests.reference import request, tokens, with_lora
from trainer_rank import (
    ForwardInput,
    ForwardOutput,
    PeakTracker,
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
    mix: str  # one of MIXES, or "varied": another for each request
    longest: int
    budget_ratio: float  # to what the largest request needs
    head_adapter: bool  # with LoRA
    heavy_loss: bool = False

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
        )

    def model(self) -> Any:
        positions = _LEARNED_POSITIONS.get(self.architecture)
        overrides = {positions: self.longest} if positions else {}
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

    def items(self, call: int) -> list[list[ForwardInput]]:
        """Single requests, pairs and groups, with lengths that vary 100-fold."""
        rng = random.Random(f"items {self.seed} {call}")

        def one_request(prompt: torch.Tensor, length: int) -> ForwardInput:
            fields = MIXES[rng.choice(list(MIXES)) if self.mix == "varied" else self.mix]
            completion = tokens(length + 1 - len(prompt), rng.getrandbits(31), VOCAB)
            return ForwardInput.from_completion(prompt, completion, **fields)

        def item(length: int) -> list[ForwardInput]:
            shared = rng.choice([1, 1, rng.randint(1, length)])
            prompt = tokens(shared, rng.getrandbits(31))
            others = [rng.randint(shared, length) for _ in range(rng.choice([0, 0, 0, 1, 3, 7]))]
            return [one_request(prompt, one) for one in (length, *others)]

        shortest = self.longest / 100
        between = (_log_uniform(rng, shortest, self.longest) for _ in range(rng.randint(2, 14)))
        items = [item(round(length)) for length in (self.longest, shortest, *between)]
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
    ran_out: bool = False  # an allocation failed, whether or not the call recovered
    batches: list[dict[str, Any]] = field(default_factory=list)  # as they were logged

    @property
    def wrongly_refused(self) -> bool:
        return self.refused and self.needed_bytes <= 0.75 * self.budget_bytes


def loss_of(item: list[ForwardOutput], heavy: bool) -> torch.Tensor:
    """Uses every output, gives each a dense gradient, and couples the item's requests. The heavy
    one also has temporaries: three copies of a request's outputs."""

    def score(values: torch.Tensor) -> torch.Tensor:
        return values.square().mean() if heavy else values.flatten()[::64].mean()

    scores = [sum(score(t).float() for t in floating_tensors(one)) for one in item]
    return torch.stack(scores).logsumexp(0)


def needed_bytes(
    workload: Workload, model: Any, rank: TrainerRank, items: list[list[ForwardInput]]
) -> int:
    """For the item that needs most: the measured peak of its largest request alone, with no limit,
    plus its other outputs and their gradients, plus the parameter gradients needed."""
    most = 0
    grad = workload.training != "no_grad"
    gradients = grad * sum(p.nbytes for p in model.parameters() if p.requires_grad)
    with workload.fresh(model):
        rank.forward(items[0][-1])
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        # Leaving short items out can only lower the figure, which makes refusal less excusable.
        for item in items:
            if 2 * sum(len(one.input_tokens) for one in item) < workload.longest:
                continue
            outputs = [_output_bytes(one, grad) for one in rank.forward(item, no_grad=True)]
            # Where outputs differ, the longest request need not be the largest.
            for index in range(len(item) if workload.mix == "varied" else 1):
                with PeakTracker("cpu") as tracker:
                    _step(rank.forward([[item[index]]]), workload.heavy_loss)
                # Several children hold a second copy of the gradients until the last is done.
                copies = (not workload.gradients_exist) + (len(item) > 1)
                others = sum(outputs) - outputs[index]
                most = max(most, tracker.peak_bytes + others + copies * gradients)
    return most


def run(workload: Workload, calls: int = 1) -> list[Outcome]:
    """Calls with other lengths each, the first from cold."""
    with _cold(workload) as (model, call):
        unlimited = TrainerRank(model, share_prefixes=False)
        outcomes = []
        for items in map(workload.items, range(calls)):
            needed = needed_bytes(workload, model, unlimited, items)
            outcomes.append(call(items, needed, math.ceil(workload.budget_ratio * needed)))
        return outcomes


def fill(workload: Workload) -> float:
    """The largest micro-batch's peak as a share of the budget, with many short requests."""
    rng = random.Random(workload.seed)
    workload = replace(workload, longest=64)
    fields = MIXES.get(workload.mix, {})
    items = [[request(rng.randint(24, 40), seed, **fields)] for seed in range(250)]
    with _cold(workload) as (model, call):
        needed = needed_bytes(workload, model, TrainerRank(model), [[request(40, 0, **fields)]])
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
        outcome.batches = [one for one in records if one["outcome"] == "completed"]
        return outcome

    with warnings.catch_warnings(), tempfile.NamedTemporaryFile() as log:
        warnings.simplefilter("ignore", TrainerRankWarning)
        warnings.filterwarnings("ignore", module="peft|transformers")
        transformers.logging.set_verbosity_error()
        torch.manual_seed(workload.seed)
        model = workload.model()
        rank = TrainerRank(model, oom_retries=0, log=log.name)
        yield model, call


def _call(rank: TrainerRank, items: list[list[ForwardInput]], outcome: Outcome) -> None:
    rank.memory_budget = outcome.budget_bytes
    with cpu_memory_limit(outcome.budget_bytes), PeakTracker("cpu") as tracker:
        try:
            for batch in rank.forward_micro_batches(items):
                _step(batch.outputs, outcome.workload.heavy_loss)
        except TrainerRankMemoryError as error:
            outcome.ran_out = error.__cause__ is not None and "Measuring" not in str(error)
            outcome.refused = not outcome.ran_out
        except torch.OutOfMemoryError:
            outcome.ran_out = True
    outcome.peak_bytes = tracker.peak_bytes


def _step(outputs: list[list[ForwardOutput]], heavy: bool) -> None:
    loss = sum(loss_of(item, heavy) for item in outputs)
    if loss.requires_grad:
        with torch.autocast("cpu", enabled=False):
            loss.backward()


def _output_bytes(output: ForwardOutput, with_gradients: bool) -> int:
    floating = sum(tensor.nbytes for tensor in floating_tensors(output))
    return floating * (1 + with_gradients) + (output.top_k.tokens.nbytes if output.top_k else 0)


def _adaptable(module: torch.nn.Module) -> bool:
    return type(module).__name__ in ("Linear", "Conv1D")


def _log_uniform(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()
