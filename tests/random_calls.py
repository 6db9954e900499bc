"""Seeded random calls, each compared with the plain model and measured against its budget.

A seed draws a model, what is trained, the items, what the loss ignores and how its backward runs.
It then calls under ever tighter budgets until one is refused, and ends with the smallest that is
admitted. `benchmarks/random_calls.py` runs as many of these as one likes.
"""

import itertools
import json
import random
import re
import tempfile
import traceback
import warnings
from collections import namedtuple
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.architectures import VOCAB, build, randomize
from tests.reference import assert_same_gradients, flatten, plain_output, with_lora
from trainer_rank import (
    ForwardInput,
    ForwardOutput,
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    Unset,
)
from trainer_rank.outputs import floating_tensors

DENSE = ["llama", "gemma2", "gpt2", "bloom"]
EXPERTS = ["qwen3_moe", "gpt_oss", "deepseek_v3", "mixtral"]
HYBRIDS = ["lfm2", "qwen3_5_text", "falcon_h1", "qwen3_next"]
SHARED_KEYS = "gemma3n_text"
# Neighbouring seeds get different kinds.
ARCHITECTURES = [SHARED_KEYS, *itertools.chain(*zip(DENSE, EXPERTS, HYBRIDS, strict=True))]
TRAINED = ["all", "all", "adapters", "some", "some", "one layer"]
IGNORED = ["nothing", "some requests", "some outputs", "all but one request"]
BACKWARDS = ["plain", "retain_graph", "twice", "inputs", "autograd.grad"]

Pair = namedtuple("Pair", "chosen rejected")


def draw_tokens(rng, count):
    return [rng.randrange(3, VOCAB) for _ in range(count)]


def draw_sequences(rng, count, scale):
    """Grows a prefix tree. Growing from the newest sequence makes it deep."""

    def some_tokens(fewest, most):
        return draw_tokens(rng, rng.randint(fewest, scale * most))

    sequences = [some_tokens(scale * 20, 40)]
    shapes = ["branch", "longer", "one token", "branch", "same", "prefix", "root"]
    for shape in itertools.islice(itertools.cycle(rng.sample(shapes, len(shapes))), count - 1):
        parent = sequences[-1] if rng.random() < 0.6 else rng.choice(sequences)
        stem = parent[: rng.randint(1, len(parent))]
        grown = {
            "branch": stem + some_tokens(10, 40),
            "longer": parent + some_tokens(1, 20),
            "one token": parent[:-1] + draw_tokens(rng, 1),
            "same": parent,
            "prefix": stem,
            "root": draw_tokens(rng, rng.choice([1, 30, 60 * scale])),
        }
        sequences.append(grown[shape][: 70 * scale])
    return sequences


def draw_request(rng, ids, adapters, has_routers):
    def some_positions():
        density = rng.choice([0.0, 0.3, 0.8, 1.0, 1.0])
        return torch.tensor([rng.random() < density for _ in ids])

    targets = torch.tensor([draw_tokens(rng, len(ids)) for _ in range(3)]).T
    for column in targets.T:
        column[~some_positions()] = -100
    targets = rng.choice([targets[:, 0], targets[:, 0], targets, None])
    return ForwardInput(
        input_tokens=torch.tensor(ids),
        target_tokens=targets,
        top_k=rng.choice([None, None, 1, 5]),
        logits=rng.random() < 0.15,
        hidden_states=rng.random() < 0.3,
        router_logits=has_routers and rng.random() < 0.3,
        entropy=targets is None or rng.random() < 0.3,
        temperature=rng.choice([1.0, 1.0, 0.7, 1.6]),
        output_mask=some_positions() if rng.random() < 0.5 else None,
        no_grad=rng.choice([None, None, None, None, False, True]),
        adapter=rng.choice(adapters),
    )


def draw_nesting(rng, requests):
    if len(requests) == 1 and rng.random() < 0.8:
        return requests[0]
    if len(requests) <= 1:
        return requests
    cut = rng.randint(0, len(requests))
    halves = draw_nesting(rng, requests[:cut]), draw_nesting(rng, requests[cut:])
    return rng.choice([list, tuple, Pair._make])(halves)


def without_tied_top_k(model, request):
    """Rounding decides the order of tied tokens, and with it the gradient, so neither is wrong."""
    if not request.top_k:
        return request
    one_more = replace(request, top_k=request.top_k + 1, no_grad=True)
    gaps = plain_output(model, one_more).top_k.logprobs.diff().abs()
    return replace(request, top_k=None) if (gaps < 1e-5).any() else request


def draw_texts(rng, _name):
    """Many short sequences or a few long ones, each with `None` for its media."""
    count, scale = rng.choice([(12, 1), (6, 1), (4, 2), (2, 3), (1, 4)])
    return [(ids, None) for ids in draw_sequences(rng, count, scale)]


def draw_items(rng, model, sequences, adapters, has_routers):
    """Their requests as one item, or as a large one and some small."""
    count = len(sequences)
    requests = [
        replace(draw_request(rng, ids, adapters, has_routers), media=media)
        for ids, media in sequences
    ]
    requests = [without_tied_top_k(model, request) for request in requests]
    rng.shuffle(requests)
    groups = [requests]
    if rng.random() < 0.5:
        rest = requests[count * 2 // 3 :]
        groups = [requests[: count * 2 // 3], rest[:3], rest[3:5], [], *([r] for r in rest[5:])]
        groups.append([rng.choice(requests)] * 2)  # the same object in several places
        rng.shuffle(groups)
    return [draw_nesting(rng, group) for group in groups]


def with_shared_keys(seed=0):
    """Gemma 3n, whose last two layers read the keys and values of the first two."""
    config = AutoConfig.for_model(
        SHARED_KEYS,
        vocab_size=VOCAB,
        vocab_size_per_layer_input=VOCAB,
        hidden_size=32,
        hidden_size_per_layer_input=8,
        intermediate_size=64,
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=8,
        laurel_rank=4,
        altup_num_inputs=2,
        sliding_window=8,
        layer_types=["sliding_attention", "full_attention"] * 2,
        activation_sparsity_pattern=[0.0] * 4,
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return randomize(model, seed).eval()


def draw_model(rng, name, seed):
    if name == SHARED_KEYS:
        return with_shared_keys(seed)
    model = build(name, seed)
    if rng.random() < 0.7:
        return model
    kinds = getattr(model.config, "layer_types", None)
    has_own_kinds = kinds is not None and len(set(kinds)) > 1
    depth = "n_layer" if name in ("gpt2", "bloom") else "num_hidden_layers"
    return build(name, seed, **{depth: 4}, **({"layer_types": kinds * 2} if has_own_kinds else {}))


def choose_trained(rng, model, trained):
    """Returns the model, and the adapters that a request may name."""
    adapters = [Unset]
    names = [name for name, _ in model.named_parameters()]
    if trained == "adapters":
        linear = (n for n, m in model.named_modules() if type(m).__name__ in ("Linear", "Conv1D"))
        # Some of these modules are never called, or PEFT refuses them.
        avoided = {"lm_head", "out_proj", "router", "correction_coefs", "prediction_coefs"}
        targets = [name for name in linear if name.rpartition(".")[2] not in avoided]
        for index, adapter in enumerate(["default", "other"]):
            model = with_lora(model, adapter, seed=index, target_modules=targets)
        adapters += ["default", "other", None]
        names = [name for name, _ in model.named_parameters() if "lora_" in name]
    elif trained == "some":
        names = rng.sample(names, rng.choice([1, 3, len(names) // 2]))
    elif trained == "one layer":
        layer = f".{rng.randrange(2)}."
        names = [name for name in names if layer in name]
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name in names)
    return model, adapters


def skeleton(nested):
    if isinstance(nested, ForwardInput | ForwardOutput):
        return None
    return type(nested), [skeleton(part) for part in nested]


def as_arrays(output):
    """Unlike tensors, what is computed from these does not count against a budget."""
    parts = {name: value for name, value in vars(output).items() if name != "top_k"}
    if output.top_k:
        parts |= {"top_k.logprobs": output.top_k.logprobs, "top_k.tokens": output.top_k.tokens}
    return {name: part.numpy(force=True) for name, part in parts.items() if part is not None}


@dataclass
class Call:
    """What became of one call."""

    description: str
    budget_bytes: int | None
    peak_bytes: int = 0
    refusal: str | None = None
    wrong: str | None = None
    records: list[dict] = field(default_factory=list)  # of its micro-batches, from the log

    @property
    def is_over_budget(self):
        return self.budget_bytes is not None and self.peak_bytes > self.budget_bytes


class Scenario:
    """All that one seed draws. `calls()` runs it."""

    architectures = ARCHITECTURES
    draw_model, draw_sequences = staticmethod(draw_model), staticmethod(draw_texts)

    def __init__(self, seed, device="cpu"):
        self.rng = rng = random.Random(seed)
        self.device = device
        name = self.architectures[seed % len(self.architectures)]
        self.backward = BACKWARDS[seed % len(BACKWARDS)]
        trained, ignored = rng.choice(TRAINED), rng.choice(IGNORED)
        self.model, adapters = choose_trained(rng, self.draw_model(rng, name, seed), trained)
        self.model.to(device)
        if experts := name in EXPERTS and rng.choice([None, "eager"]):  # one at a time
            self.model.set_experts_implementation(experts)
        sequences = self.draw_sequences(rng, name)
        has_routers = name in ("qwen3_moe", "mixtral")
        self.items = draw_items(rng, self.model, sequences, adapters, has_routers)
        self.options = {"max_child_tokens": rng.choice([None, None, None, 150])}
        if rng.random() < 0.15 and name != "gpt2":  # which has dropout in train mode
            self.options["recompute"] = "model"
        self.offloads = rng.random() < 0.3
        # What `autograd.grad` returns is the loop body's own memory, if there is a `.grad` too.
        self.gradients_exist = self.backward != "autograd.grad" and rng.random() < 0.5
        self.trained = {n: p for n, p in self.model.named_parameters() if p.requires_grad}
        self.wanted = self.trained
        if self.backward in ("inputs", "autograd.grad"):
            count = rng.choice([1, len(self.trained) // 2 + 1, len(self.trained)])
            self.wanted = dict(rng.sample(sorted(self.trained.items()), count))
        self.description = (
            f"seed {seed}: {name}, experts={experts or None}, trains {trained}, ignores {ignored}, "
            f"{self.backward}, {self.options}, offloads={self.offloads}, "
            f"gradients_exist={self.gradients_exist}"
        )
        self._run_the_plain_model(ignored)
        # Only now, or the plain model would recompute every request under the active adapter.
        if "recompute" in self.options:
            self.model.train().gradient_checkpointing_enable({"use_reentrant": False})

    def calls(self):
        """Yields each `Call`. The last is the one with the smallest budget that is admitted."""
        with tempfile.TemporaryDirectory() as folder:
            log = Path(folder) / "log.jsonl"
            offload = folder if self.offloads else False
            rank = TrainerRank(self.model, log=log, offload=offload, **self.options)
            yield (call := self._call(rank, log, None))
            budget_bytes = max(record["estimated_required_bytes"] for record in call.records)
            budget_bytes *= self.rng.uniform(1, 2)
            while not call.refusal:
                budget_bytes *= self.rng.uniform(0.6, 0.9)
                yield (call := self._call(rank, log, int(budget_bytes)))
            while call.refusal:
                asked = re.search(r"raise memory_budget to (\S+ \w+)", call.refusal)
                yield (
                    call := self._call(rank, log, asked[1] if asked else 1.2 * call.budget_bytes)
                )

    def _run_the_plain_model(self, ignored):
        outputs = [
            [plain_output(self.model, request) for request in flatten(item)] for item in self.items
        ]
        self.weights = [self._draw_weights(item, ignored) for item in outputs]
        self.outputs = [list(map(as_arrays, item)) for item in outputs]
        self.gradients = {name: torch.zeros_like(p) for name, p in self.trained.items()}
        if (loss := self._loss(outputs, self.weights)).requires_grad:
            self._add_gradients(loss, self.gradients)

    def _draw_weights(self, outputs, ignored):
        """For each request and each of its tensors, the loss's weights or None."""
        rng, kept = self.rng, self.rng.randrange(len(outputs) or 1)

        def weights(tensor):
            if ignored == "some outputs" and rng.random() < 0.5:
                return None
            return torch.arange(tensor.numel()).mul(1.7).sin().div(10).to(self.device)

        def is_used(index):
            if ignored == "all but one request":
                return index == kept
            return ignored != "some requests" or rng.random() < 0.5

        return [
            [weights(tensor) if used else None for tensor in floating_tensors(output)]
            for output, used in zip(outputs, map(is_used, range(len(outputs))), strict=True)
        ]

    @staticmethod
    def _loss(outputs, weights):
        """It couples an item's requests, and takes no memory but the outputs' gradients."""
        loss = torch.zeros(())
        for item, of_item in zip(outputs, weights, strict=True):
            scores = [
                tensor.flatten() @ weight.to(tensor.dtype)
                for output, of_output in zip(flatten(item), of_item, strict=True)
                for tensor, weight in zip(floating_tensors(output), of_output, strict=True)
                if weight is not None
            ]
            if scores:
                loss = loss + (torch.stack(scores) / 10).logsumexp(0)
        return loss

    def _add_gradients(self, loss, totals):
        parts = torch.autograd.grad(loss, list(self.wanted.values()), allow_unused=True)
        for name, part in zip(self.wanted, parts, strict=True):
            if part is not None:
                totals[name] += part

    def _step(self, batch, totals):
        loss = self._loss(batch.outputs, batch.select(self.weights))
        if not loss.requires_grad:
            return
        if self.backward == "autograd.grad":
            self._add_gradients(loss, totals)
        elif self.backward == "inputs":
            loss.backward(inputs=list(self.wanted.values()))
        elif self.backward == "twice":
            (0.25 * loss).backward(retain_graph=True)
            (0.75 * loss).backward()
        else:
            loss.backward(retain_graph=self.backward == "retain_graph")

    def _call(self, rank, log, budget):
        rank.memory_budget = budget
        if is_cold := self.rng.random() < 0.3:
            rank.reset_profile()
        call = Call(f"{self.description}, is_cold={is_cold}", rank.memory_budget)
        totals = {name: torch.zeros_like(p) for name, p in self.trained.items()}
        for parameter in self.trained.values():
            parameter.grad = torch.zeros_like(parameter) if self.gradients_exist else None
        logged_before = log.stat().st_size if log.exists() else 0
        try:
            with warnings.catch_warnings(action="ignore"), PeakTracker(self.device) as tracker:
                self._loop(rank, totals)
            self._assert_gradients_match(totals)
        except TrainerRankMemoryError as error:
            call.refusal = str(error)
        except (AssertionError, RuntimeError):
            call.wrong = traceback.format_exc()
        call.peak_bytes = tracker.peak_bytes
        if log.exists():
            call.records = list(map(json.loads, log.read_bytes()[logged_before:].splitlines()))
        return call

    def _loop(self, rank, totals):
        indices = []
        for batch in rank.forward_micro_batches(self.items):
            self._step(batch, totals)
            self._assert_outputs_match(batch)
            indices += batch.indices
        assert sorted(indices) == list(range(len(self.items)))

    def _assert_outputs_match(self, batch):
        inputs, outputs = batch.inputs, batch.outputs
        assert skeleton(outputs) == skeleton(inputs) == skeleton(batch.select(self.items))
        expected = itertools.chain(*batch.select(self.outputs))
        for request, output, plain in zip(flatten(inputs), flatten(outputs), expected, strict=True):
            assert not (request.no_grad and any(t.requires_grad for t in floating_tensors(output)))
            found = as_arrays(output)
            assert found.keys() == plain.keys()
            for name, values in found.items():
                np.testing.assert_allclose(values, plain[name], 0, 1e-4, err_msg=name)
                assert values.shape == plain[name].shape

    def _assert_gradients_match(self, totals):
        """A weight that the loss does not reach may get zeros, or no gradient at all."""
        for name, parameter in self.trained.items():
            if parameter.grad is not None:
                totals[name] += parameter.grad
        assert_same_gradients(totals, self.gradients)
