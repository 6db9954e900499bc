"""All that a call does besides running the model: reading inputs, planning, admitting, learning.

Targets: under 1% of a training step; 10,000 requests of 2,000 tokens in under 5 s, about linearly;
a tree of 1,000 turns in under 2 s; one of 100 in at most 2.1 times its rows, at any budget.
"""

import argparse
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
from common import describe_machine, load_lora_model, median_seconds, seconds
from step import ours, ragged, shared_prompt

from trainer_rank import (
    ForwardInput,
    ForwardOutput,
    MicroBatchStats,
    TrainerRank,
    TrainerRankMemoryError,
)
from trainer_rank.execution.runner import Runner
from trainer_rank.planning.batching import QueueWork
from trainer_rank.planning.plan import requests_of


def run_nothing(_: Runner, children: Sequence[Any], monitor: Any) -> dict[Any, ForwardOutput]:
    for _child in children:
        with monitor.child():
            pass
    return {request: ForwardOutput() for request in requests_of(children)}


def plan(rank: TrainerRank, items: list[Any]) -> int:
    with mock.patch.object(Runner, "run", run_nothing):
        return sum(1 for _ in rank.forward_micro_batches(items))


def rollouts(count: int, prompt_length: int) -> list[ForwardInput]:
    """A shuffled flat list, with eight completions for each prompt."""
    prompts = torch.randint(40_000, (count // 8, prompt_length))
    completions = torch.randint(40_000, (count, 2001 - prompt_length))
    order = torch.randperm(count).tolist()
    return [ForwardInput.from_completion(prompts[i // 8], completions[i]) for i in order]


def conversation(turns: int) -> list[ForwardInput]:
    """Each turn adds 10 tokens to the history, and has a branch of 8 that is scored."""
    history, branches = torch.randint(40_000, (10 * turns,)), torch.randint(40_000, (turns, 8))
    return [
        ForwardInput.from_completion(history[: 10 * turn], branch)
        for turn, branch in enumerate(branches, 1)
    ]


def plan_tree(
    rank: TrainerRank, item: list[ForwardInput], budget: int
) -> tuple[MicroBatchStats, int]:
    """The item's stats, and the rows of its forwards and replays. Nothing is learned from it."""
    rank.memory_budget = budget
    with mock.patch.object(Runner, "run", autospec=True, side_effect=run_nothing) as run:
        stats = next(iter(rank.forward_micro_batches([item]))).stats
    return stats, sum(child.tree.rows * (1 + child.replayed) for child in run.call_args.args[1])


def report_trees(model: Any, turns: int, many_turns: int) -> None:
    rank, item = TrainerRank(model), conversation(turns)
    with mock.patch("trainer_rank.loop.budget.free_bytes", return_value=2**50):
        whole, rows = plan_tree(rank, item, 2**50)
        budget, most = whole.estimated_required_bytes, rows
        with suppress(TrainerRankMemoryError):
            while True:
                most = max(most, plan_tree(rank, item, budget * 19 // 20)[1])
                budget = budget * 19 // 20
        print(
            f"{turns:,} turns, {rows:,} rows: at most {most / rows:.2f} times as many, in steps of "
            f"5% down to {budget / whole.estimated_required_bytes:.1%} of its memory"
        )

        item = conversation(many_turns)
        whole_bytes = plan_tree(rank, item, 2**50)[0].estimated_required_bytes
        for percent in (95, 50, 25, 10):
            took = seconds(partial(plan_tree, rank, item, whole_bytes * percent // 100))
            print(f"{many_turns:,} turns in {percent}% of its memory: {took:.2f} s", flush=True)


def report_many(rank: TrainerRank, counts: Sequence[int]) -> None:
    plan(rank, rollouts(8, 1))
    for prompt_length, count in product((1500, 1), counts):
        items, batches = rollouts(count, prompt_length), []
        took = seconds(lambda: batches.append(plan(rank, items)))  # noqa: B023
        print(
            f"  {count:6,} requests that share {prompt_length:5,} tokens, "
            f"{batches[0]:6,} micro-batches: {took:5.2f} s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", default="16GiB")
    parser.add_argument("--only", choices=("step", "trees", "many"))
    args = parser.parse_args()
    print(describe_machine())
    model = load_lora_model()
    if args.only in (None, "step"):
        rank = TrainerRank(model)
        for workload in (shared_prompt, ragged):
            requests = workload()
            plan(rank, requests)
            step = seconds(partial(ours, rank, requests))
            took = median_seconds({"": partial(plan, rank, requests)}, 9)[""]
            print(f"{workload.__name__:14} {took * 1e3:.1f} ms of {step:.2f} s: {took / step:.2%}")
    if args.only in (None, "trees"):
        report_trees(model, 100, 1000)
    if args.only in (None, "many"):
        print("Requests of 2,000 tokens, in micro-batches of the size that is fastest on a CPU")
        report_many(TrainerRank(model, memory_budget=args.budget), (2_496,))
        model.train().gradient_checkpointing_enable()
        with mock.patch.object(QueueWork, "is_ample", lambda *_: False):  # noqa: PT008
            for recompute in ("auto", "model"):
                print(f"As many as fit, as on a GPU; checkpointing is on, and {recompute=}")
                rank = TrainerRank(model, memory_budget=args.budget, recompute=recompute)
                report_many(rank, (2_496, 10_000))


if __name__ == "__main__":
    main()
