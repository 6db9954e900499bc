"""Times one step of TRL's trainers beside ours, on SmolLM2-135M with LoRA, in float32.

    python benchmarks/trl_trainers.py [grpo] [grpo-ragged] [dpo] [sft]

A step is one optimizer step of `trainer.train()`, with GRPO's sampling and DPO's reference pass.
Its update is all of it but the sampling. Each of TRL's settings runs one step. The fastest then
takes turns with ours, and with itself under the head that TRL uses on a GPU: that one projects only
the rows that have a label, whereas on a CPU TRL projects them all.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # it is read on import

import datasets
import torch
import transformers
import trl
from common import MODEL, ProcessGrowth, describe_machine
from peft import LoraConfig

from trainer_rank import PeakTracker
from trainer_rank.integrations import trl as ours

Settings = dict[str, Any]

UNCHECKPOINTED = {"gradient_checkpointing": False}
TRL_DEFAULT_BATCH = 8
BUDGET = "400MiB"


class Workload(NamedTuple):
    title: str
    name: str  # of the trainer
    targets: dict[str, float]  # our speed over that of TRL's best setting, for a step or its update
    rows: list[dict[str, str]]  # the dataset, which one step covers
    batch_rows: int  # what `per_device_train_batch_size` counts, in one step
    candidates: dict[str, Settings]  # for TRL's best setting
    sampled_tokens: int = 0  # in each completion, or in the longest possible
    is_ragged: bool = False


class Words:
    """Random text in which each word is one token."""

    def __init__(self, tokenizer: Any) -> None:
        words = (word for word in tokenizer.get_vocab() if word[0] == "Ġ" and word[1:].isalpha())
        texts = sorted(f" {word[1:]}" for word in words if word[1:].isascii())
        self._words = [text for text in texts if len(tokenizer.encode(text)) == 1]
        self.random = random.Random(0)

    def __call__(self, count: int) -> str:
        return "".join(self.random.choices(self._words, k=count))


def batches_of(size: int, rows: int) -> Settings:
    return {"per_device_train_batch_size": size, "gradient_accumulation_steps": rows // size}


def workloads(tokenizer: Any, shrink: int) -> dict[str, Workload]:
    text, prompt, completion = Words(tokenizer), 512 // shrink, 64 // shrink

    def by_size(rows: int, *sizes: int) -> dict[str, Settings]:
        return {f"batches of {size}": batches_of(size, rows) for size in sizes}

    # TRL adds an EOS to the texts of DPO and SFT.
    sides = "chosen", "rejected"
    pairs = [{"prompt": text(prompt)} | {s: text(completion - 1) for s in sides} for _ in range(2)]
    halves = [int(16 * 16 ** (step / 15)) // shrink for step in range(16)]  # as in step.py
    ragged = [{"prompt": text(half), "completion": text(half - 1)} for half in halves]
    unpadded = {
        f"{label}, padding-free": settings | {"padding_free": True, "max_length": None}
        for label, settings in by_size(16, 2, 4).items()
    }
    unpadded["packing"] = batches_of(1, 16) | {"packing": True, "max_length": 2 * max(halves)}
    return {
        "grpo": Workload(
            f"GRPO: a prompt of {prompt} tokens, and 8 completions of {completion // 2}",
            *("GRPO", {"step": 4.0, "update": 4.0}, [{"prompt": text(prompt)}], 8),
            by_size(8, 1, 2),
            sampled_tokens=completion // 2,
        ),
        "grpo-ragged": Workload(
            f"GRPO: 4 prompts of {completion} tokens, each with 8 completions of up to "
            f"{2 * completion}",
            *("GRPO", {"step": 2.0}, [{"prompt": text(completion)} for _ in range(4)], 32),
            by_size(32, 1, 2, 4),
            sampled_tokens=2 * completion,
            is_ragged=True,
        ),
        "dpo": Workload(
            f"DPO: 2 pairs, with prompts of {prompt} tokens and completions of {completion}",
            *("DPO", {"update": 1.6}, pairs, 2, by_size(2, 1, 2)),
        ),
        "sft": Workload(
            f"SFT: 16 sequences of {2 * halves[0]} to {2 * halves[-1]} tokens, half of each scored",
            *("SFT", {"update": 1.1}, ragged, 16, by_size(16, 1) | unpadded),
        ),
    }


class Steps(transformers.TrainerCallback):
    """One trainer, and the measurements of its steps. Memory is the peak above the step's start."""

    def __init__(self, trainer: Any, head: AbstractContextManager[object] | None = None) -> None:
        self._trainer, self._head = trainer, head or nullcontext()
        self._step_times: list[float] = []
        self._update_times: list[float] = []
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)
        if hasattr(trainer, "_generate_single_turn"):
            trainer._generate_single_turn = partial(self._sample, trainer._generate_single_turn)

    def run(self) -> "Steps":
        with self._head:
            self._trainer.train()
        self.gradient_norm = self._trainer.state.log_history[0]["grad_norm"]
        return self

    def warm_up(self) -> "Steps":
        """Our first step also measures the model and the loss."""
        self.run()
        self._step_times.clear()
        self._update_times.clear()
        return self

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._process, self._tracker = ProcessGrowth(), PeakTracker("cpu")
        self._start, self._sampling_seconds = time.perf_counter(), 0.0

    def _sample(self, generate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        torch.manual_seed(0)  # so that all the trainers learn from the same completions
        start = time.perf_counter()
        completions = generate(*arguments, **keywords)
        self._sampling_seconds += time.perf_counter() - start
        return completions

    def on_step_end(self, *_: object, **__: object) -> None:
        step_seconds = time.perf_counter() - self._start
        self._step_times.append(step_seconds)
        self._update_times.append(step_seconds - self._sampling_seconds)
        self._process_bytes = self._process.peak_bytes
        with self._tracker:
            self._tensor_bytes = self._tracker.peak_bytes

    @property
    def step_seconds(self) -> float:
        return statistics.median(self._step_times)

    @property
    def update_seconds(self) -> float:
        return statistics.median(self._update_times)

    def line(self, label: str) -> str:
        return (
            f"  {label:<50}{self.step_seconds:5.1f} s{self.update_seconds:6.1f} s"
            f"{self._tensor_bytes / 2**20:6.0f} MiB{self._process_bytes / 2**20:6.0f} MiB"
        )


def end_at_ragged_lengths(model: Any, longest: int) -> None:
    """Random text never ends, so each completion is ended at a length that its first two tokens
    choose, evenly from 3 to `longest`."""
    make_processors, end = model._get_logits_processor, model.generation_config.eos_token_id

    def with_ends(*arguments: Any, input_ids_seq_length: int, **keywords: Any) -> Any:
        def process(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            completions = ids[:, input_ids_seq_length:]
            lengths = 3 + completions[:, :2].sum(1) % (longest - 2)
            ends = completions.shape[1] + 1 >= lengths
            scores[ends] = -torch.inf
            scores[ends, end] = 0
            return scores

        keywords["input_ids_seq_length"] = input_ids_seq_length
        processors = make_processors(*arguments, **keywords)
        processors.append(process)
        return processors

    model._get_logits_processor = with_ends


def make_trainer(
    library: Any, work: Workload, settings: Settings, folder: str, **options: Any
) -> Any:
    """The learning rate is 0, so that every step of every trainer has the same gradient."""
    if work.sampled_tokens:
        options["reward_funcs"] = lambda completion_ids, **_: [ids[0] % 5 for ids in completion_ids]
        settings = settings | {
            "max_completion_length": work.sampled_tokens,
            "generation_kwargs": {"min_new_tokens": work.sampled_tokens},
        }
    config = getattr(trl, f"{work.name}Config")(
        output_dir=folder,
        max_steps=1,
        learning_rate=0.0,
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to=[],
        **settings,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    if work.is_ragged:
        end_at_ragged_lengths(model, work.sampled_tokens)
    torch.manual_seed(0)
    lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, lora_alpha=0.1)
    return getattr(library, f"{work.name}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(work.rows),
        peft_config=lora,
        **options,
    )


def compare(work: Workload, rounds: int, folder: str) -> Iterator[str]:
    def steps(library: Any, settings: Settings, **options: Any) -> Steps:
        return Steps(make_trainer(library, work, settings, folder, **options))

    whole = batches_of(work.batch_rows, work.batch_rows)
    unlimited = steps(ours, whole).warm_up()
    yield f"{work.title}\n{'step':>59}{'update':>8}{'tensors':>10}{'process':>10}"
    size = min(TRL_DEFAULT_BATCH, work.batch_rows)
    defaults = steps(trl, batches_of(size, work.batch_rows)).run()
    yield defaults.line(f"TRL's defaults: batches of {size}, checkpointing")
    times = {}
    for label, settings in work.candidates.items():
        tried = steps(trl, settings | UNCHECKPOINTED).run()
        times[label] = tried.step_seconds
        yield tried.line(f"TRL: {label}")
    limited = steps(ours, whole, memory_budget=BUDGET).warm_up().run()
    yield limited.line(f"Ours: one batch, in a budget of {BUDGET}")

    label = min(times, key=times.__getitem__)
    settings = work.candidates[label] | UNCHECKPOINTED
    gpus_head = mock.patch("trl.trainer.utils._use_triton", return_value=True)
    best = steps(trl, settings)
    skipping = Steps(make_trainer(trl, work, settings, folder), gpus_head)
    for _ in range(rounds):
        for contender in (best, skipping, unlimited):
            contender.run()
    yield best.line(f"TRL's best: {label}")
    yield skipping.line("The same, projecting only rows with a label")
    yield unlimited.line("Ours: one batch")

    peers = {"TRL's defaults": defaults, "its best": best, "its best without those rows": skipping}
    for name, peer in peers.items():
        step_ratio = peer.step_seconds / unlimited.step_seconds
        update_ratio = peer.update_seconds / unlimited.update_seconds
        yield f"  Speed relative to {name}: step {step_ratio:.2f}, update {update_ratio:.2f}"
    for part, target in work.targets.items():
        theirs, own = (getattr(run, f"{part}_seconds") for run in (best, unlimited))
        verdict = "met" if theirs / own >= target else "MISSED"
        yield f"  Target for the {part}: {target} times its best, {verdict}"
    # On random text, rounding alone moves this norm by up to 1%, between TRL's own settings too.
    for run in (unlimited, limited):
        if abs(run.gradient_norm / defaults.gradient_norm - 1) > 0.03:
            raise SystemExit(f"Gradients differ: {run.gradient_norm}, {defaults.gradient_norm}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "workloads", nargs="*", help="grpo, grpo-ragged, dpo or sft; all by default"
    )
    parser.add_argument("--rounds", type=int, default=2, help="turns that the fastest three take")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length, for a trial")
    args = parser.parse_args()
    datasets.disable_progress_bars()
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    known = workloads(transformers.AutoTokenizer.from_pretrained(MODEL), args.shrink)
    if unknown := set(args.workloads) - known.keys():
        parser.error(f"expected workloads among {list(known)}; found {sorted(unknown)}")

    print(f"{describe_machine()}, TRL {trl.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.workloads or known:
            for line in compare(known[name], args.rounds, folder):
                print(line, flush=True)


if __name__ == "__main__":
    main()
