"""Prints the plans, gradients and log records of seeded workloads, to compare two versions.

    OMP_NUM_THREADS=1 PYTHONHASHSEED=0 python -m scripts.record > before.txt

A change that only moves code leaves the output the same to the byte, on one machine.
"""

import gc
import hashlib
import json
import re
import tempfile
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
import transformers

from tests import workloads
from tests.architectures import build
from tests.random_calls import Scenario
from tests.reference import group, train
from trainer_rank import TrainerRank, TrainerRankMemoryError
from trainer_rank.testing import cpu_memory_limit

# These differ from run to run. Without a budget, so does the available memory.
UNSTABLE_FIELDS = {"seconds", "time", "writer", "available_bytes"}


def digest(tensors: Iterable[torch.Tensor | None]) -> str:
    total = hashlib.sha256()
    for tensor in tensors:
        if tensor is not None:
            total.update(tensor.detach().float().numpy().tobytes())
    return total.hexdigest()[:16]


def print_records(records: Iterable[dict[str, Any]]) -> None:
    for record in records:
        stable = {name: value for name, value in record.items() if name not in UNSTABLE_FIELDS}
        print("  ", json.dumps(stable))


def print_refusal(refusal: object) -> None:
    print("   refused:", re.sub(rf"{tempfile.gettempdir()}/\w+", "FOLDER", str(refusal)))


class RecordedScenario(Scenario):
    def _assert_gradients_match(self, totals: dict[str, torch.Tensor]) -> None:
        super()._assert_gradients_match(totals)
        print("   gradients:", digest(totals.values()))


def record_every_kind_of_plan() -> None:
    """Each seed runs under ever tighter budgets: whole, recomputed, split, in chunks, offloaded."""
    for seed in range(20):
        gc.collect()
        for call in RecordedScenario(seed).calls():
            print(f"{call.description}, budget {call.budget_bytes}: peak {call.peak_bytes}")
            print_records(call.records)
            if call.refusal:
                print_refusal(call.refusal)
            assert not call.wrong, call.wrong


def record_every_loss() -> None:
    for seed in range(len(workloads.LOSSES)):
        gc.collect()
        for outcome in workloads.run(workloads.Workload.draw(seed, longest=300), calls=2):
            print(f"{outcome.workload}: peak {outcome.peak_bytes}, refused {outcome.refused}")
            print_records(outcome.batches)


def record_retries_and_the_profile(folder: Path) -> None:
    """The device holds less than the budget, so forwards run out of memory and are tried again."""
    model, log, profile = build("llama"), folder / "log.jsonl", folder / "profile.json"
    items = [group(40, [30, 50, 70], seed) for seed in range(8)]
    for limit_bytes in (4_000_000, 1_500_000, 700_000, 400_000):
        model.zero_grad()
        rank = TrainerRank(model, memory_budget=8_000_000, log=log, profile=profile)
        try:
            with cpu_memory_limit(limit_bytes):
                train(rank, items)
        except (TrainerRankMemoryError, torch.OutOfMemoryError) as error:
            print_refusal(error)
        print(f"limit {limit_bytes}:", digest(parameter.grad for parameter in model.parameters()))
    print_records(map(json.loads, log.read_text().splitlines()))
    print(json.dumps(json.loads(profile.read_text()), indent=1))


def main() -> None:
    gc.disable()  # garbage that is collected in the middle of a call lowers its peak
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        record_retries_and_the_profile(Path(folder))
    record_every_loss()
    record_every_kind_of_plan()


if __name__ == "__main__":
    main()
