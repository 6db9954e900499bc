"""Times one update of TRL's trainers beside ours, on SmolLM2-135M with LoRA, in float32.

    python benchmarks/trl_trainers.py [grpo] [dpo] [sft]

An update is one optimizer step of `trainer.train()`, with DPO's reference pass. GRPO's completions
are fixed, so sampling is left out. Each of TRL's settings runs one update. The fastest then takes
turns with ours, and with itself under the head that TRL uses on a GPU: that one projects only the
rows that have a label, whereas on a CPU TRL projects them all.
"""

import argparse
import os
import random
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest import mock

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # it is read on import

import datasets
import torch
import transformers
import trl
from common import MODEL, describe_machine
from peft import LoraConfig

from trainer_rank import PeakTracker
from trainer_rank.integrations import trl as ours

Settings = dict[str, Any]

UNCHECKPOINTED = {"gradient_checkpointing": False}
TRL_DEFAULT_BATCH = 8


class Workload(NamedTuple):
    title: str
    name: str  # of the trainer
    target: float  # our speed, over that of TRL's best setting
    rows: list[dict[str, str]]  # the dataset, which one update covers
    batch_rows: int  # what `per_device_train_batch_size` counts, in one update
    candidates: dict[str, Settings]  # for TRL's best setting
    completions: list[list[int]] | None = None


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
            f"GRPO: a prompt of {prompt} tokens, and 8 completions of {completion}",
            *("GRPO", 4.0, [{"prompt": text(prompt)}], 8, by_size(8, 1, 2, 8)),
            completions=[tokenizer.encode(text(completion)) for _ in range(8)],
        ),
        "dpo": Workload(
            f"DPO: 2 pairs, with prompts of {prompt} tokens and completions of {completion}",
            *("DPO", 1.6, pairs, 2, by_size(2, 1, 2)),
        ),
        "sft": Workload(
            f"SFT: 16 sequences of {2 * halves[0]} to {2 * halves[-1]} tokens, half of each scored",
            *("SFT", 1.1, ragged, 16, by_size(16, 1) | unpadded),
        ),
    }


@dataclass
class Updates(transformers.TrainerCallback):
    """One trainer, and the measurements of its updates."""

    trainer: Any
    head: AbstractContextManager[object] = field(default_factory=nullcontext)
    seconds: list[float] = field(default_factory=list)
    peak_bytes: int = 0
    gradient_norm: float = 0.0

    def __post_init__(self) -> None:
        self.trainer.remove_callback(transformers.PrinterCallback)
        self.trainer.add_callback(self)

    def run(self) -> "Updates":
        with self.head:
            self.trainer.train()
        self.gradient_norm = self.trainer.state.log_history[0]["grad_norm"]
        return self

    def warm_up(self) -> "Updates":
        """Our first update also measures the model and the loss."""
        self.run().seconds.clear()
        return self

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._tracker, self._start = PeakTracker("cpu"), time.perf_counter()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        with self._tracker:
            self.peak_bytes = self._tracker.peak_bytes

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


def make_trainer(library: Any, work: Workload, settings: Settings, folder: str) -> Any:
    """The learning rate is 0, so that every update of every trainer has the same gradient."""
    options: Settings = {}
    if work.completions is not None:
        options["reward_funcs"] = lambda completion_ids, **_: [ids[0] % 5 for ids in completion_ids]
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
    torch.manual_seed(0)
    lora = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False, lora_alpha=0.1)
    trainer = getattr(library, f"{work.name}Trainer")(
        model,
        args=config,
        train_dataset=datasets.Dataset.from_list(work.rows),
        peft_config=lora,
        **options,
    )
    if work.completions is not None:
        trainer._generate_single_turn = lambda *_, **__: (work.completions, None, None)
    return trainer


def compare(work: Workload, rounds: int, folder: str) -> Iterator[str]:
    def updates(library: Any, settings: Settings, **options: Any) -> Updates:
        return Updates(make_trainer(library, work, settings, folder), **options)

    def line(label: str, one: Updates) -> str:
        return f"  {label:<58}{one.median:7.2f} s{one.peak_bytes / 2**20:8.0f} MiB"

    whole = batches_of(work.batch_rows, work.batch_rows)
    fastest = updates(ours, whole | UNCHECKPOINTED).warm_up()
    yield work.title
    size = min(TRL_DEFAULT_BATCH, work.batch_rows)
    defaults = updates(trl, batches_of(size, work.batch_rows)).run()
    yield line(f"TRL's defaults: batches of {size}, checkpointing", defaults)
    times = {}
    for label, settings in work.candidates.items():
        times[label] = (tried := updates(trl, settings | UNCHECKPOINTED).run()).median
        yield line(f"TRL: {label}", tried)
    yield line("Ours: one batch, checkpointing", updates(ours, whole).warm_up().run())

    label = min(times, key=times.__getitem__)
    settings = work.candidates[label] | UNCHECKPOINTED
    gpus_head = mock.patch("trl.trainer.utils._use_triton", return_value=True)
    best, skipping = updates(trl, settings), updates(trl, settings, head=gpus_head)
    for _ in range(rounds):
        for one in (best, skipping, fastest):
            one.run()
    yield line(f"TRL's best: {label}", best)
    yield line("The same, projecting only rows with a label", skipping)
    yield line("Ours: one batch", fastest)

    ratio = best.median / fastest.median
    verdict = f"target {work.target}: {'met' if ratio >= work.target else 'MISSED'}"
    yield f"  Ours is {ratio:.2f} times as fast as TRL's best ({verdict}),"
    yield f"  and {defaults.median / fastest.median:.2f} times as fast as its defaults."
    if ratio > 1:
        share = (best.median - skipping.median) / (best.median - fastest.median)
        yield f"  Rows that a GPU would skip are {share:.0%} of the time saved on TRL's best."
        yield f"  Without them, ours is {skipping.median / fastest.median:.2f} times as fast."
    # On random text, rounding alone moves this norm by up to 1%, between TRL's own settings too.
    if abs(fastest.gradient_norm / defaults.gradient_norm - 1) > 0.03:
        raise SystemExit(f"Gradients differ: {fastest.gradient_norm}, {defaults.gradient_norm}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", help="grpo, dpo or sft; all three by default")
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
