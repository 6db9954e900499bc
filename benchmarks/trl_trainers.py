"""Times one step of TRL's trainers beside ours, with LoRA.

    python benchmarks/trl_trainers.py [grpo] [grpo-ragged] [dpo] [sft] [--device cuda]

On the CPU the model is SmolLM2-135M in float32. On a GPU it has Qwen3-0.6B's sizes and random
weights in bfloat16, and there is more data.

A step is one optimizer step of `trainer.train()`, with GRPO's sampling and DPO's reference pass.
Its update is all of it but the sampling. Each of TRL's settings runs one update, and the fastest
then takes turns with ours. On a CPU TRL projects every row, and on a GPU only those with a label.
So on the CPU the fastest also runs with the head of a GPU.
"""

import argparse
import copy
import statistics
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest import mock

import transformers
import trl
from common import ProcessGrowth, describe_machine, now
from trl_workloads import SIZES, Settings, Workload, batches_of, make_trainer, quieten, workloads

from trainer_rank import PeakTracker
from trainer_rank.integrations import trl as ours

UNCHECKPOINTED = {"gradient_checkpointing": False}
TRL_DEFAULT_BATCH = 8


class Steps(transformers.TrainerCallback):
    """One trainer, and the measurements of its steps. Memory is the peak above the step's start.

    All the trainers learn from the completions in `turns`, which the first of them samples. One
    that `samples` still takes the time to draw its own.
    """

    def __init__(self, trainer: Any, turns: list[Any], *, samples: bool = True) -> None:
        self._trainer, self._turns, self._samples = trainer, turns, samples
        self._device = trainer.args.device
        self._step_times: list[float] = []
        self._update_times: list[float] = []
        self._first_times: tuple[float, ...] = ()  # of its very first step, and that one's update
        self.head: AbstractContextManager[object] = nullcontext()
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(self)
        if hasattr(trainer, "_generate_single_turn"):
            trainer._generate_single_turn = partial(self._sample, trainer._generate_single_turn)

    def run(self, *, warms_up: bool = False) -> "Steps":
        """Our very first step measures the model and the loss. On a GPU the first step of each
        `train()` fills the allocator's cache, and may compile kernels. Neither is timed."""
        self._trainer.args.max_steps = 1 + (warms_up or self._device.type == "cuda")
        with self.head:
            self._trainer.train()
        self.gradient_norm = self._trainer.state.log_history[0]["grad_norm"]
        return self

    def on_step_begin(self, *_: object, **__: object) -> None:
        self._process, self._tracker = ProcessGrowth(), PeakTracker(self._device)
        self._start, self._sampling_seconds = now(), 0.0

    def _sample(self, generate: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
        start = now()
        if self._samples:
            # The timed step is the last, and has one seed in all the trainers.
            transformers.set_seed(self._trainer.args.max_steps - self._trainer.state.global_step)
            self._turns.append(generate(*arguments, **keywords))
        self._sampling_seconds += now() - start
        return copy.deepcopy(self._turns[0])

    def on_step_end(self, args: Any, state: Any, *_: object, **__: object) -> None:
        step_seconds = now() - self._start
        update_seconds = step_seconds - self._sampling_seconds
        if state.global_step == 1:
            self._first_times = self._first_times or (step_seconds, update_seconds)
        if state.global_step == args.max_steps:
            self._step_times.append(step_seconds)
            self._update_times.append(update_seconds)
        self._process_bytes = self._process.peak_bytes
        with self._tracker:
            self._tensor_bytes = self._tracker.peak_bytes

    @property
    def step_seconds(self) -> float:
        return statistics.median(self._step_times)

    @property
    def update_seconds(self) -> float:
        return statistics.median(self._update_times)

    @property
    def first_update_seconds(self) -> float:
        return self._first_times[1]

    def line(self, label: str) -> str:
        times = f"{self._first_times[0]:6.2f} s{self.step_seconds:7.2f} s" if self._samples else ""
        return (
            f"  {label:<50}{times:17}{self.update_seconds:7.2f} s"
            f"{self._tensor_bytes / 2**20:7.0f} MiB{self._process_bytes / 2**20:6.0f} MiB"
        )


def compare(work: Workload, device: str, rounds: int, folder: str) -> Iterator[str]:
    turns: list[Any] = []

    def steps(library: Any, settings: Settings, samples: bool = True, **options: Any) -> Steps:
        settings = settings | {"output_dir": folder, "max_steps": 1}
        trainer = make_trainer(library, work, device, settings, **options)
        return Steps(trainer, turns, samples=samples)

    yield f"{work.title}\n{'first':>60}{'step':>9}{'update':>9}{'tensors':>11}{'process':>10}"
    size = min(TRL_DEFAULT_BATCH, work.batch_rows)
    defaults = steps(trl, batches_of(size, work.batch_rows)).run()
    yield defaults.line(f"TRL's defaults: batches of {size}, checkpointing")
    times = {}
    for label, settings in work.candidates.items():
        tried = steps(trl, settings | UNCHECKPOINTED, samples=False).run()
        times[label] = tried.update_seconds
        yield tried.line(f"TRL: {label}")
    whole, budget = batches_of(work.batch_rows, work.batch_rows), SIZES[device].budget
    limited = steps(ours, whole, memory_budget=budget).run(warms_up=True)
    yield limited.line(f"Ours: one batch, in a budget of {budget}")

    label = min(times, key=times.__getitem__)
    settings = work.candidates[label] | UNCHECKPOINTED
    best, unlimited = steps(trl, settings), steps(ours, whole)
    peers = {f"TRL's best: {label}": best}
    if device == "cpu":
        skipping = peers["The same, projecting only rows with a label"] = steps(trl, settings)
        skipping.head = mock.patch("trl.trainer.utils._use_triton", return_value=True)
    for round_ in range(rounds):
        for peer in peers.values():
            peer.run()
        unlimited.run(warms_up=round_ == 0)
    for name, contender in (peers | {"Ours: one batch": unlimited}).items():
        yield contender.line(name)

    for name, peer in ({"TRL's defaults": defaults} | peers).items():
        step_ratio = peer.step_seconds / unlimited.step_seconds
        update_ratio = peer.update_seconds / unlimited.update_seconds
        yield f"  Our speed over [{name}]: step {step_ratio:.2f}, update {update_ratio:.2f}"
    for part, target in work.targets.items():
        theirs, own = (getattr(run, f"{part}_seconds") for run in (best, unlimited))
        verdict = "met" if theirs / own >= target else "MISSED"
        yield f"  {part}: {own:.2f} s, {theirs / own:.2f} times its best; {target} is {verdict}"
    # On random text, rounding alone moves this norm by up to 1%, between TRL's own settings too.
    for run in (unlimited, limited):
        if abs(run.gradient_norm / defaults.gradient_norm - 1) > 0.03:
            raise SystemExit(f"Gradients differ: {run.gradient_norm}, {defaults.gradient_norm}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument(
        "workloads", nargs="*", help="grpo, grpo-ragged, dpo or sft; all by default"
    )
    parser.add_argument("--device", choices=SIZES, default="cpu")
    parser.add_argument("--rounds", type=int, default=2, help="turns that the fastest take")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length, for a trial")
    args = parser.parse_args()
    quieten()
    known = workloads(args.device, args.shrink)
    if unknown := set(args.workloads) - known.keys():
        parser.error(f"expected workloads among {list(known)}; found {sorted(unknown)}")

    print(f"{describe_machine(args.device)}, TRL {trl.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        for name in args.workloads or known:
            for line in compare(known[name], args.device, args.rounds, folder):
                print(line, flush=True)


if __name__ == "__main__":
    main()
