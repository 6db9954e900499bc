"""Counts the rows of one GRPO or DPO update, however its batch is cut, and times it.

    python benchmarks/trl_accumulation.py [grpo] [dpo]

The model is SmolLM2-135M in float32, with LoRA. GRPO is given its completions, so nothing is
sampled. `1 x 64` is a batch of 1 with 64 accumulation steps. The peer in a budget is our trainer
with a loss that it has to take for one that couples rows, so that its batch is one item.

Targets: at most 1.15 times the distinct rows; 1.25 times the peer's speed; the stock gradient.
"""

import argparse
import json
import tempfile
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
import transformers
import trl
from common import describe_machine, now
from trl_workloads import Words, Workload, batches_of, give_completions, make_trainer, quieten

from trainer_rank.integrations import trl as ours

ROWS, GROUP = 64, 8
MOST_ROWS, LEAST_SPEED, MOST_ERROR = 1.15, 1.25, 1e-3


class OwnLoss:
    def compute_loss(self, *args: Any, **kwargs: Any) -> Any:
        return super().compute_loss(*args, **kwargs)  # type: ignore[misc]


ONE_ITEM = SimpleNamespace(
    GRPOTrainer=type("GRPOTrainer", (OwnLoss, ours.GRPOTrainer), {}),
    DPOTrainer=type("DPOTrainer", (OwnLoss, ours.DPOTrainer), {}),
)


class Run(NamedTuple):
    seconds: float
    gradient: torch.Tensor
    records: list[dict[str, Any]]  # of the update
    peak_mib: float


class Watch(transformers.TrainerCallback):
    def on_step_begin(self, *_: object, **__: object) -> None:
        self._start = now()

    def on_pre_optimizer_step(self, *_: object, model: Any, **__: object) -> None:
        self.seconds = now() - self._start
        self.gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def workloads(shrink: int) -> dict[str, tuple[Workload, int]]:
    """Each with its distinct rows. A completion's last token is a row too, as it is for TRL."""
    text, prompt, completion = Words("cpu"), 256 // shrink, 32 // shrink
    prompts = [{"prompt": text(prompt)} for _ in range(ROWS // GROUP)]
    title = f"GRPO: 8 groups of 8, with prompts of {prompt} tokens and completions of {completion}"
    grpo = Workload(title, "GRPO", {}, prompts, ROWS, {}, sampled_tokens=completion)
    grpo_rows = len(prompts) * prompt + ROWS * completion

    prompt, completion = prompt // 4, completion // 2  # TRL adds an EOS to each completion
    pairs = [
        {"prompt": shared, "chosen": text(completion - 1), "rejected": text(completion - 1)}
        for shared in map(text, [prompt] * (ROWS // GROUP))
        for _ in range(GROUP)
    ]
    title = f"DPO: 8 prompts of {prompt} tokens, each with 8 pairs of completions of {completion}"
    dpo_rows = len(prompts) * prompt + 2 * ROWS * completion
    return {
        "grpo": (grpo, grpo_rows),
        "dpo": (Workload(title, "DPO", {}, pairs, ROWS, {}), dpo_rows),
    }


def run(library: Any, work: Workload, size: int, **options: Any) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        settings = batches_of(size, ROWS) | {"output_dir": folder, "max_steps": 1}
        settings |= {"max_grad_norm": 0, "gradient_checkpointing": library is not trl}
        log = Path(folder, "log.jsonl")
        log.touch()
        if library is not trl:
            options["rank_options"] = {"log": log}
        trainer = make_trainer(library, work, "cpu", settings, **options)
        if work.sampled_tokens:
            give_completions(trainer, work.sampled_tokens)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.add_callback(watch := Watch())
        trainer.train()
        records = map(json.loads, log.read_text().splitlines())
        updates = [record for record in records if record["pass"] == "update"]
    peak_mib = trainer.state.log_history[0].get("memory_peak_mib", 0)
    return Run(watch.seconds, watch.gradient, updates, peak_mib)


def compare(work: Workload, distinct_rows: int) -> bool:
    """Returns whether all the targets are met."""
    stock, verdicts = run(trl, work, 2), []
    print(f"{work.title}\n  {'TRL, as 2 x 32':44}{stock.seconds:6.1f} s", flush=True)

    def report(label: str, found: Run, *, has_target: bool = True) -> None:
        rows = sum(record["packed_tokens"] for record in found.records) / distinct_rows
        replayed = sum(record["replayed_count"] for record in found.records)
        layers = max(record["recomputed_layers"] for record in found.records)
        error = float((found.gradient - stock.gradient).norm() / stock.gradient.norm())
        print(
            f"  {label:44}{found.seconds:6.1f} s{found.peak_mib:6.0f} MiB  {rows:.2f} times its "
            f"distinct rows, {replayed} children replayed, {layers} layers recomputed, gradient "
            f"within {error:.0e}",
            flush=True,
        )
        verdicts.append(error <= MOST_ERROR)
        if has_target:
            verdicts.append(rows <= MOST_ROWS and not replayed and not layers)

    accumulated = run(ours, work, 1)
    report("Ours, as 1 x 64", accumulated)
    largest = max(accumulated.records, key=lambda record: record["packed_tokens"])
    budget = largest["peak_bytes"] * distinct_rows // largest["packed_tokens"] // 6
    limited = run(ours, work, ROWS, memory_budget=budget)
    report(f"Ours, as 64 x 1, in a sixth ({budget / 2**20:.0f} MiB)", limited)
    peer = run(ONE_ITEM, work, ROWS, memory_budget=budget)
    report("The same, as one item", peer, has_target=False)
    print(f"  Speed over one item: {peer.seconds / limited.seconds:.2f}")
    return all(verdicts) and peer.seconds / limited.seconds >= LEAST_SPEED


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("workloads", nargs="*", help="grpo or dpo; both by default")
    parser.add_argument("--shrink", type=int, default=1, help="divides every length, for a trial")
    args = parser.parse_args()
    quieten()
    known = workloads(args.shrink)
    if unknown := set(args.workloads) - known.keys():
        parser.error(f"expected workloads among {list(known)}; found {sorted(unknown)}")
    print(f"{describe_machine()}, TRL {trl.__version__}")
    for name in args.workloads or known:
        print(f"  Targets {'met' if compare(*known[name]) else 'MISSED'}")


if __name__ == "__main__":
    main()
