"""TRL's trainers and ours, on the same tiny model and data, and what each of them did."""

import atexit
import copy
import json
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple
from unittest import mock

import datasets
import pytest
import torch
import transformers
import trl
from peft import LoraConfig
from tokenizers import pre_tokenizers
from trl.trainer import utils

from tests.architectures import build
from tests.integrations.trainers import KeepGradients, tokenizer
from tests.reference import assert_same_gradients, tokens
from trainer_rank.integrations import trl as ours

NAMES = ["SFT", "DPO", "KTO", "GRPO", "RLOO", "Reward"]
ONLINE = {"GRPO", "RLOO"}
SAMPLING = {*ONLINE, "Distillation"}
OUR_FIGURES = {"memory_peak_mib", "memory_predicted_mib", "micro_batches"}
SCRATCH = "TRAINER_RANK_TRL_TESTS"
TIMES = ("runtime", "_per_second", "step_time", "preparation_time")


def plain_head(hidden, weight, bias, labels, temperature, _chunk, softcap, scale, _outputs):
    """For the stock trainers of TRL 1.15, whose own head runs only on a GPU, with Triton."""
    logits = scale * torch.nn.functional.linear(hidden, weight, bias)
    if softcap is not None:
        logits = softcap * (logits / softcap).tanh()
    logits = logits / temperature
    logprobs = logits.log_softmax(-1)
    return (
        logprobs.gather(1, labels[:, None])[:, 0],
        -(logprobs.exp() * logprobs).sum(-1),
        (2 * logprobs.detach()).logsumexp(-1),
        logits.detach().mean(-1),
        logits.argmax(-1) == labels,
    )


if trl.__version__.startswith("1.15."):
    utils._ChunkedLogProbFunction = SimpleNamespace(apply=plain_head)
datasets.disable_progress_bars()
transformers.logging.disable_progress_bar()


class Trained(NamedTuple):
    gradients: list  # at each step of the optimizer
    logs: list
    all_records: list  # of our log, one for each pass or micro-batch
    trainer: object
    turns: list  # that were sampled, each with the random state after it

    @property
    def completions(self):
        return [turn[0] if isinstance(turn, tuple) else turn for turn, _ in self.turns]

    @property
    def required_mib(self):
        """What the step was predicted to need. If it samples, this is for its update alone."""
        if not self.turns:
            return self.highest("memory_predicted_mib")
        return max(record["estimated_required_bytes"] for record in self.records) / 2**20

    @property
    def records(self):
        return self.passes("update")

    def passes(self, name):
        return [record for record in self.all_records if record["pass"] == name]

    def highest(self, figure):
        return max(log.get(figure, 0) for log in self.logs)

    def total(self, figure):
        return sum(record[figure] for record in self.records)

    @property
    def computed_twice(self):
        return self.total("replayed_count") + self.total("recomputed_layers") > 0


def scratch():
    """This session's folder. The ranks that a test starts are given their parent's."""
    if SCRATCH not in os.environ:
        os.environ[SCRATCH] = tempfile.mkdtemp()
        atexit.register(shutil.rmtree, os.environ[SCRATCH], ignore_errors=True)
    return Path(os.environ[SCRATCH])


def saved(architecture, seed=0):
    """A folder, because TRL loads a reference model from where the policy came from."""
    folder = scratch() / f"{architecture}-{seed}"
    if not folder.exists():
        build(architecture, seed=seed).save_pretrained(folder)
    return str(folder)


def load(architecture="llama", seed=0, kind=transformers.AutoModelForCausalLM, **options):
    torch.manual_seed(seed)  # for a classifier's new head
    return kind.from_pretrained(saved(architecture, seed), **{"dtype": torch.float32, **options})


def words():
    made = tokenizer()
    made.backend_tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return made


def text(length, seed):
    return "".join(f" {token}" for token in tokens(length, seed).tolist())


def dataset(name, count=16):
    """Ragged rows, which share nothing but a pair's prompt."""

    def row(i):
        prompt = text(14 + 7 * i % 23, i)
        good, bad = text(5 + 5 * i % 19, 100 + i), text(4 + 3 * i % 17, 200 + i)
        if name in SAMPLING:
            return {"prompt": prompt}
        if name in ("DPO", "Reward"):
            return {"prompt": prompt, "chosen": good, "rejected": bad}
        label = {"label": i % 2 == 0} if name == "KTO" else {}
        return {"prompt": prompt, "completion": good, **label}

    return datasets.Dataset.from_list([row(i) for i in range(count)])


def reward(completion_ids, **_):
    return [sum(ids) % 7 + len(ids) / 5 for ids in completion_ids]


def lora(**options):
    """Its B matrices are not zero, so the policy differs from the base model from the start."""
    defaults = dict(r=4, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    return LoraConfig(**defaults | options)


def config(name, **settings):
    """Two steps of SGD, in float32 and without checkpointing."""
    defaults = {
        "output_dir": str(scratch() / "output"),
        "per_device_train_batch_size": 8,
        "per_device_eval_batch_size": 8,
        "max_steps": 2,
        "optim": "sgd",
        "learning_rate": 0.01,
        "max_grad_norm": 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": [],
    }
    if name in ONLINE:
        defaults["num_generations"] = 4
    if name in SAMPLING:  # the bias towards EOS makes the completions ragged
        defaults |= dict(max_completion_length=20, temperature=0.8, beta=0.1)
        defaults["generation_kwargs"] = {"sequence_bias": [[[2], 2.5]]}
    return getattr(trl, f"{name}Config")(**defaults | settings)


def make(kind, settings=None, architecture="llama", peft=False, **options):
    """`kind` is a trainer's class. Without `peft`, the reference is a separate model."""
    name = kind._name
    if "model" not in options:
        classifier = dict(kind=transformers.AutoModelForSequenceClassification, num_labels=1)
        options["model"] = load(architecture, **classifier if name == "Reward" else {})
    if peft:
        options["peft_config"] = lora(task_type="SEQ_CLS" if name == "Reward" else "CAUSAL_LM")
    elif name in ("DPO", "KTO"):
        options.setdefault("ref_model", load(architecture, seed=1))
    if name in ONLINE:
        options.setdefault("reward_funcs", reward)
    if name == "Distillation" and "teacher_model" not in options:
        options["teacher_model"] = load(architecture, seed=1)
    options = {"train_dataset": dataset(name), "processing_class": words(), **options}
    torch.manual_seed(0)
    with mock.patch.dict(os.environ, CI="true"):  # or TRL would report the run to its makers
        return kind(args=config(name, **settings or {}), **options)


def keep_turns(trainer, given):
    """Returns a list that gets each turn. After sampling, any `given` turn takes its place."""
    kept, sample = [], trainer._generate_single_turn

    def keep(*args, **kwargs):
        turn = sample(*args, **kwargs)
        if given:
            turn, state = copy.deepcopy(given[len(kept)])
            torch.set_rng_state(torch.from_numpy(state))
        kept.append((copy.deepcopy(turn), torch.get_rng_state().numpy().copy()))
        return turn

    trainer._generate_single_turn = keep
    return kept


def train(kind, *setup, prepare=None, resume=None, rank_options=None, turns=(), **options):
    """Waves change the draws. So a run under a tight budget is given another run's `turns`."""
    log = Path(tempfile.mkdtemp(dir=scratch())) / "log.jsonl"
    if issubclass(kind, getattr(ours, f"{kind._name}Trainer")):
        options["rank_options"] = {"log": log, **(rank_options or {})}
    trainer = make(kind, *setup, **options)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.add_callback(kept := KeepGradients())
    if prepare is not None:
        prepare(trainer)
    turns = keep_turns(trainer, turns) if kind._name in SAMPLING else []
    trainer.train(resume_from_checkpoint=resume)
    lines = [line for path in log.parent.iterdir() for line in path.read_text().splitlines()]
    records = list(map(json.loads, lines))
    return Trained(kept.steps, trainer.state.log_history, records, trainer, turns)


def both(name, extend=None):
    """The stock class and ours, each under `extend` if that is given."""
    kinds = [getattr(module, f"{name}Trainer") for module in (trl, ours)]
    if extend is None:
        return kinds
    return [type(kind.__name__, (extend, kind), {}) for kind in kinds]


def assert_same_logs(found, expected, tolerance=1e-4):
    def comparable(log):
        return {k: v for k, v in log.items() if k not in OUR_FIGURES and not k.endswith(TIMES)}

    assert expected
    for log, wanted in zip(found, expected, strict=True):
        assert comparable(log) == pytest.approx(comparable(wanted), rel=tolerance, abs=tolerance)


def assert_same_training(found, expected, tolerance=1e-4):
    assert any(gradient.any() for gradient in expected.gradients[0].values())
    assert found.completions == expected.completions
    for pair in zip(found.gradients, expected.gradients, strict=True):
        assert_same_gradients(*pair, tolerance)
    assert_same_logs(found.logs, expected.logs, tolerance)


def assert_matches_stock(name, *setup, extend=None, tolerance=1e-4, fraction=0.6, **options):
    """Trains with no budget, and with a `fraction` of what that needed. Returns the last run.

    The second has to cut the batch up, or to compute some of it twice.
    """
    stock, budgeted = both(name, extend)
    expected, found = train(stock, *setup, **options), train(budgeted, *setup, **options)
    assert_same_training(found, expected, tolerance)
    assert found.records
    assert not found.computed_twice
    if fraction is None:
        return found

    budget_mib = fraction * found.required_mib
    options |= {"memory_budget": budget_mib * 2**20, "turns": expected.turns}
    found = train(budgeted, *setup, **options)
    assert_same_training(found, expected, tolerance)
    assert found.highest("memory_peak_mib") <= budget_mib
    assert found.highest("micro_batches") > 1 or found.computed_twice
    return found


def assert_runs_once_as_stock(name, *setup, **options):
    """As `assert_matches_stock`, for a loss that treats rows apart."""
    found = assert_matches_stock(name, *setup, **options)
    assert not found.total("replayed_count")
    args = found.trainer.args
    rows = len(found.gradients) * args.train_batch_size * args.gradient_accumulation_steps
    assert found.total("items") >= rows
    return found


def assert_replays_as_stock(name, *setup, **options):
    """As `assert_matches_stock`, with a budget under which some of the batch has to be replayed."""
    found = assert_matches_stock(name, *setup, **options)
    assert found.total("replayed_count")
    return found


def assert_resumes_as_stock(name, parent):
    def resumed(kind):
        folder = parent / kind.__module__
        settings = dict(output_dir=str(folder), optim="adamw_torch", save_strategy="steps")
        settings |= dict(save_steps=1, adam_epsilon=1e-3)
        whole = train(kind, settings, peft=True)
        rest = train(kind, settings, peft=True, resume=str(folder / "checkpoint-1"))
        assert_same_gradients(*rest.gradients, whole.gradients[1])
        return rest

    expected, found = map(resumed, both(name))
    assert_same_training(found, expected)
    assert {record["cold_start"] for record in found.records} == {False}


class OwnLoss:
    """A subclass's loss, which couples all the rows."""

    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs).square() / 4
