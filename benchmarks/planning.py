"""All that a call does besides running the model: reading inputs, planning, admitting, learning.

Targets: under 1% of a training step; 10,000 requests of 2,000 tokens in under 5 s, about linearly.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import Any
from unittest import mock

import torch
from common import describe_machine, load_lora_model, median_seconds, seconds
from step import ours, ragged, shared_prompt

from trainer_rank import ForwardInput, ForwardOutput, TrainerRank
from trainer_rank.execution.runner import Runner


def run_nothing(_: Runner, children: Sequence[Any], monitor: Any) -> dict[Any, ForwardOutput]:
    for _child in children:
        with monitor.child():
            pass
    return {request: ForwardOutput() for child in children for request in child.tree.requests}


def plan(rank: TrainerRank, items: list[Any]) -> int:
    with mock.patch.object(Runner, "run", run_nothing):
        return sum(1 for _ in rank.forward_micro_batches(items))


def rollouts(count: int, prompt_length: int) -> list[ForwardInput]:
    """A shuffled flat list, with eight completions for each prompt."""
    prompts = torch.randint(40_000, (count // 8, prompt_length))
    completions = torch.randint(40_000, (count, 2001 - prompt_length))
    order = torch.randperm(count).tolist()
    return [ForwardInput.from_completion(prompts[i // 8], completions[i]) for i in order]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", default="16GiB")
    args = parser.parse_args()
    print(describe_machine())
    model = load_lora_model()
    rank = TrainerRank(model)
    for workload in (shared_prompt, ragged):
        requests = workload()
        plan(rank, requests)
        step = seconds(partial(ours, rank, requests))
        planning = median_seconds({"": partial(plan, rank, requests)}, 9)[""]
        print(
            f"{workload.__name__:14} {planning * 1e3:.1f} ms of {step:.2f} s: {planning / step:.2%}"
        )

    rank.memory_budget = args.budget
    for checkpointing in (True, False):
        model.train(checkpointing).gradient_checkpointing_enable()
        plan(rank, rollouts(8, 1))
        for prompt_length in (1500, 1):
            print(f"2,000 tokens, {prompt_length} of them shared; checkpointing {checkpointing}")
            for count in (2_496, 10_000):
                items, batches = rollouts(count, prompt_length), []
                took = seconds(lambda: batches.append(plan(rank, items)))  # noqa: B023
                print(
                    f"  {count:6,} requests, {batches[0]:5,} micro-batches: {took:5.2f} s",
                    flush=True,
                )


if __name__ == "__main__":
    main()
