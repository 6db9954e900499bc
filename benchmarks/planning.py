"""All that a call does besides running the model: reading inputs, planning, admitting, learning.

Targets:

- step: under 1% of a training step.
- trees: a conversation of 1,000 turns is planned in under 2 s, at any budget and whatever is known
  of the loss. One of 100 turns computes at most 2.1 times its rows.
- refusals: under 1 s with the whole message, for one item or for 20.
- many: 10,000 unrelated requests in under 5 s, and a trainer's batch in under 2 s.

The model is probed for real, and the small items that show the loss really run. The forwards of
the timed calls are left out.
"""

import argparse
import random
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any
from unittest import mock

import torch
from common import describe_machine, load_lora_model, median_seconds, now, seconds
from step import ours, ragged, shared_prompt

from trainer_rank import ForwardInput, ForwardOutput, TrainerRank, TrainerRankMemoryError
from trainer_rank.carry.offload import Offload
from trainer_rank.execution.runner import Runner
from trainer_rank.planning.batching import QueueWork
from trainer_rank.planning.plan import Child, requests_of

AMPLE_BYTES = 2**50
LIGHT_LOSS_BYTES, HEAVY_LOSS_BYTES = 2**12, 2**26
PATIENCE = 3
Item = list[ForwardInput]


def run_nothing(_: Runner, children: Sequence[Any], monitor: Any) -> dict[Any, ForwardOutput]:
    for _child in children:
        with monitor.child():
            pass
    return {request: ForwardOutput() for request in requests_of(children)}


def plan(rank: TrainerRank, items: list[Any], loss_bytes: int = 0) -> int:
    """Goes through a whole call, and returns the count of its micro-batches."""
    count = 0
    with mock.patch.object(Runner, "run", run_nothing):
        for _ in rank.forward_micro_batches(items):
            torch.empty(loss_bytes, dtype=torch.uint8)
            count += 1
    return count


def plan_first(rank: TrainerRank, items: list[Item], budget: int) -> tuple[int, Sequence[Child]]:
    """The bytes and the children of the first micro-batch. Nothing is learned from it."""
    rank.memory_budget = budget
    with mock.patch.object(Runner, "run", autospec=True, side_effect=run_nothing) as run:
        stats = next(iter(rank.forward_micro_batches(items))).stats
    return stats.estimated_required_bytes, run.call_args.args[1]


def time_first(rank: TrainerRank, items: list[Item], budget: int) -> tuple[float, bool]:
    """How long the first micro-batch or the refusal takes, and whether it is a micro-batch."""
    start = now()
    try:
        plan_first(rank, items, budget)
    except TrainerRankMemoryError:
        return now() - start, False
    return now() - start, True


def group(count: int, prompt_length: int, completion_length: int) -> Item:
    """Completions of one prompt, of between half that length and all of it."""
    prompt = torch.randint(40_000, (prompt_length,))
    lengths = torch.randint(completion_length // 2, completion_length + 1, (count,)).tolist()
    return [ForwardInput.from_completion(prompt, torch.randint(40_000, (n,))) for n in lengths]


def rollouts(count: int, prompt_length: int) -> Item:
    """A shuffled flat list, with eight completions for each prompt."""
    prompts = torch.randint(40_000, (count // 8, prompt_length))
    completions = torch.randint(40_000, (count, 2001 - prompt_length))
    order = torch.randperm(count).tolist()
    return [ForwardInput.from_completion(prompts[i // 8], completions[i]) for i in order]


def conversation(turns: int) -> Item:
    """Each turn adds 10 tokens to the history, and has a branch of 8 that is scored."""
    history, branches = torch.randint(40_000, (10 * turns,)), torch.randint(40_000, (turns, 8))
    return [
        ForwardInput.from_completion(history[: 10 * turn], branch)
        for turn, branch in enumerate(branches, 1)
    ]


def report(name: str, took: float, target: float) -> None:
    verdict = "met" if took < target else "MISSED"
    print(f"  {name:96} {took:6.2f} s  under {target} s: {verdict}", flush=True)


def ranks(model: Any) -> Iterator[TrainerRank]:
    """One with the default settings, and one with every means of saving memory, as on a GPU."""
    print("The default settings")
    yield probed(TrainerRank(model))
    print("As on a GPU: gradient checkpointing, and room to offload")
    model.gradient_checkpointing_enable()
    room = mock.patch.object(Offload, "limit_bytes", return_value=AMPLE_BYTES)
    with tempfile.TemporaryDirectory() as folder, room:
        yield probed(TrainerRank(model, offload=folder))
    model.gradient_checkpointing_disable()


def probed(rank: TrainerRank) -> TrainerRank:
    """Takes the self-checks and the probes, which a process pays for once."""
    items = [conversation(100)]
    time_first(rank, items, plan_first(rank, items, AMPLE_BYTES)[0] // 2)
    return rank


def learn_from_small_items(rank: TrainerRank, loss_bytes: int) -> None:
    rank.memory_budget = AMPLE_BYTES
    for batch in rank.forward_micro_batches([conversation(1), conversation(2)]):
        loss = sum(output.target_logprobs.sum() for item in batch.outputs for output in item)
        torch.empty(loss_bytes, dtype=torch.uint8)
        loss.backward()


def sweep(rank: TrainerRank, item: Item, whole_bytes: int) -> dict[int, float]:
    """The seconds at budgets from the item's whole memory down to its refusal. They close in on
    the least that fits, where the chunks are smallest."""
    fitting, refused, times = whole_bytes, 0, {}
    budget = fitting * 19 // 20
    while refused < 0.8 * fitting:
        times[budget], fits = time_first(rank, [item], budget)
        fitting, refused = (budget, refused) if fits else (fitting, budget)
        budget = round((fitting * refused) ** 0.5) if refused else fitting // 3
    return times


def report_trees(rank: TrainerRank, turns: int) -> None:
    item = conversation(turns)
    whole_bytes = plan_first(rank, [item], AMPLE_BYTES)[0]

    def learn_from_the_item() -> None:
        """Its plan is split, so it leaves a floor too."""
        rank.memory_budget = whole_bytes // 2
        plan(rank, [item], HEAVY_LOSS_BYTES)

    lessons: dict[str, Callable[[], None]] = {
        "nothing": lambda: None,
        "small items": partial(learn_from_small_items, rank, LIGHT_LOSS_BYTES),
        "a heavy loss": partial(learn_from_small_items, rank, HEAVY_LOSS_BYTES),
        "this very item": learn_from_the_item,
    }
    for known, learn in lessons.items():
        learn()
        times = sweep(rank, item, whole_bytes)
        slowest = max(times, key=times.__getitem__)
        name = f"{turns:,} turns, knowing {known}: the slowest of {len(times)} budgets"
        report(f"{name}, {slowest / 2**20:,.0f} MiB", times[slowest], 2)


def report_rows(rank: TrainerRank, turns: int) -> None:
    items = [conversation(turns)]
    whole_bytes, (whole,) = plan_first(rank, items, AMPLE_BYTES)
    budget, most = whole_bytes, 0
    with suppress(TrainerRankMemoryError):
        while True:
            _, children = plan_first(rank, items, budget * 9 // 10)
            most = max(most, sum(child.tree.rows * (1 + child.replayed) for child in children))
            budget = budget * 9 // 10
    print(
        f"  {turns:,} turns compute at most {most / whole.tree.rows:.2f} times their rows, in "
        f"steps of 10% down to {budget / whole_bytes:.1%} of their memory"
    )


def report_refusals(rank: TrainerRank) -> None:
    """Each budget is a little less than the least that the first item needs, and then far less.
    The 20 items all differ, and the first has the shortest prompt."""
    rank._context.store.profile.losses.clear()  # unlike `reset_profile`, this keeps the probes
    learn_from_small_items(rank, LIGHT_LOSS_BYTES)
    kinds: dict[str, Callable[[int], Item]] = {
        "a request of 32,000 tokens": lambda index: group(1, 31_000 + 50 * index, 200),
        "a group of 8 with 8,000 + 4,000": lambda index: group(8, 8_000 + 50 * index, 4_000),
        "a conversation of 250 turns": lambda index: conversation(250 + index),
        "a conversation of 1,000 turns": lambda index: conversation(1_000),
    }
    for name, make in kinds.items():
        items = [make(index) for index in range(1 if "1,000" in name else 20)]
        least_bytes = needed_bytes(rank, items[0])
        for some, percent in product([items[:1], items][: len(items)], (95, 50)):
            took, fits = time_first(rank, some, least_bytes * percent // 100)
            assert not fits
            report(f"refusing {len(some):2} x {name}, in {percent}% of the least", took, 1)


def needed_bytes(rank: TrainerRank, item: Item) -> int:
    try:
        plan_first(rank, [item], 2**22)
    except TrainerRankMemoryError as error:
        return error.predicted_peak_bytes
    raise AssertionError("the item was not refused")


def many_items() -> dict[str, tuple[list[Any], int]]:
    """Calls by name, each with its target in seconds."""
    short = [request for _ in range(10_000) for request in group(1, 1, 64)]
    groups = [group(8, 512, 256) for _ in range(128)]
    rows = [request for item in groups for request in item]
    return {
        "10,000 unrelated requests of 2,000 tokens": (rollouts(10_000, 1), 5),
        "10,000 requests of 2,000 tokens that share 1,500": (rollouts(10_000, 1_500), 5),
        "10,000 unrelated requests of 50 tokens": (short, 5),
        "128 groups of 8, each group an item": (groups, 2),
        "128 groups of 8, each request an item": (random.sample(rows, len(rows)), 2),
        "32 groups of 8 in one item": ([groups[:32]], 2),
    }


def report_many(model: Any, budget: str) -> None:
    calls = many_items()

    def report_all(title: str, rank: TrainerRank) -> None:
        print(title)
        probed(rank).memory_budget = budget
        plan(rank, rollouts(8, 1), LIGHT_LOSS_BYTES)
        for name, (items, target) in calls.items():
            took, count = time_call(rank, items)
            report(f"{name}: {count}", took, target)

    report_all("Micro-batches of the size for a CPU", TrainerRank(model))
    model.gradient_checkpointing_enable()
    with mock.patch.object(QueueWork, "is_ample", lambda *_: False):  # noqa: PT008
        for recompute in ("auto", "model"):
            rank = TrainerRank(model, recompute=recompute)
            report_all(f"As many as fit, as on a GPU; checkpointing is on, and {recompute=}", rank)
    model.gradient_checkpointing_disable()


def time_call(rank: TrainerRank, items: list[Any]) -> tuple[float, str]:
    """The seconds of a whole call, and its micro-batches in words. If it runs for `PATIENCE`
    seconds after the first, the remaining items are taken to go at the same rate."""
    start, first, count, done = now(), None, 0, 0
    with mock.patch.object(Runner, "run", run_nothing):
        for count, batch in enumerate(rank.forward_micro_batches(items), 1):
            torch.empty(LIGHT_LOSS_BYTES, dtype=torch.uint8)
            first, done = first or now(), done + len(batch.indices)
            if now() - first > PATIENCE and done < len(items):
                took = first - start + (now() - first) * len(items) / done
                return took, f"about {count * len(items) // done:,} micro-batches, from {count:,}"
    return now() - start, f"{count:,} micro-batches"


def report_step(rank: TrainerRank) -> None:
    for workload in (shared_prompt, ragged):
        requests = workload()
        plan(rank, requests)
        step = seconds(partial(ours, rank, requests))
        took = median_seconds({"": partial(plan, rank, requests)}, 9)[""]
        verdict = "met" if took < step / 100 else "MISSED"
        print(
            f"  {workload.__name__:14} {took * 1e3:.1f} ms of {step:.2f} s: {took / step:.2%}, "
            f"under 1%: {verdict}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--budget", default="16GiB", help="for the part `many`")
    parts = "step", "trees", "refusals", "many"
    parser.add_argument("--only", choices=parts, nargs="+", default=parts)
    parser.add_argument("--turns", type=int, default=1_000, help="for the part `trees`")
    args = parser.parse_args()
    print(describe_machine())
    model = load_lora_model().train()
    if "step" in args.only:
        report_step(TrainerRank(model))
    with mock.patch("trainer_rank.loop.budget.free_bytes", return_value=AMPLE_BYTES):
        if "trees" in args.only:
            report_rows(TrainerRank(model), 100)
        for rank in ranks(model) if {"trees", "refusals"} & set(args.only) else ():
            if "trees" in args.only:
                report_trees(rank, args.turns)
            if "refusals" in args.only:
                report_refusals(rank)
        if "many" in args.only:
            report_many(model, args.budget)


if __name__ == "__main__":
    main()
