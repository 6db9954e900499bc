"""Our `GRPOTrainer` on the simulated card: Qwen3-8B with LoRA, and 16 groups of 8.

    scripts/simulate-gpu benchmarks/simulated_trl.py

The prompts have 512 tokens, and the completions, which are given, 256. The status is 1 if any row
is computed twice, or if an allocation fails.
"""

import json
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

from trl_workloads import Words, Workload, batches_of, give_completions, make_trainer, quieten

import simulated_card
from simulated_card.integers import integer_values
from simulated_card.models import qwen3
from trainer_rank.integrations import trl as ours

GROUP, PROMPT, COMPLETION = 8, 512, 256


class Result(NamedTuple):
    micro_batches: int
    rows: float  # over the distinct ones
    recomputed: int  # layers, and replayed children
    peak_gib: float
    out_of_memory: int


def train(model: Any, groups: int, batch_size: int, steps: int = 2) -> Result:
    from transformers import PrinterCallback

    text = Words("cuda")
    prompts = [{"prompt": text(PROMPT)} for _ in range(groups)]
    work = Workload("", "GRPO", {}, prompts, groups * GROUP, {}, sampled_tokens=COMPLETION)
    with tempfile.TemporaryDirectory() as folder, integer_values():
        log = Path(folder, "log.jsonl")
        settings = batches_of(batch_size, work.batch_rows)
        settings |= {"output_dir": folder, "max_steps": steps}
        trainer = make_trainer(ours, work, "cuda", settings, model, rank_options={"log": log})
        give_completions(trainer, COMPLETION)
        trainer.remove_callback(PrinterCallback)
        with simulated_card.counting() as counts:
            trainer.train()
        records = [json.loads(line) for line in log.read_text().splitlines()]
    distinct_rows = steps * groups * (PROMPT + GROUP * COMPLETION)
    return Result(
        micro_batches=len(records) // steps,
        rows=sum(record["packed_tokens"] for record in records) / distinct_rows,
        recomputed=sum(r["recomputed_layers"] + r["replayed_count"] for r in records),
        peak_gib=max(record["step_peak_bytes"] for record in records) / 2**30,
        out_of_memory=counts.out_of_memory,
    )


def main() -> int:
    quieten()
    print("| Batch | Micro-batches | Rows over distinct | Recomputed | Peak | Failures |")
    print("|---|---|---|---|---|---|", flush=True)
    failed = False
    for size in (128, 1):
        found = train(qwen3("8B"), 16, size)
        print(
            f"| {size} x {128 // size} | {found.micro_batches} | {found.rows:.3f} "
            f"| {found.recomputed} | {found.peak_gib:.1f} GiB | {found.out_of_memory} |",
            flush=True,
        )
        failed |= found.rows > 1 or found.recomputed > 0 or found.out_of_memory > 0
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
