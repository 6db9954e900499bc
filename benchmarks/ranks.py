"""How evenly replicated items are divided among ranks: the planner alone, with simulated ranks.

Target: the busiest of 8 and of 64 ranks within 10% of the mean, on ragged RL batches. The load is
counted here, apart from the planner's own measure: the floating-point operations of a 7B model on
each rank's prefix tree. The peer is a DistributedSampler, which assigns the items in turn.
"""

import argparse
import statistics
import time

import numpy as np

from trainer_rank.planning.balance import assign_to_ranks
from trainer_rank.planning.plan import TimeModel
from trainer_rank.requests import OutputSpec, Request

Items = list[list[Request]]

ROW_FLOPS = 2 * 7e9
KEY_FLOPS = 4 * 28 * 3584  # two matmuls, in 28 layers of this width
SYSTEM_TOKENS, COMPLETIONS = 64, 8


def rollouts(rng: np.random.Generator, prompts: int, grouped: bool) -> Items:
    """Log-normal prompts (median 400) and completions (600, cut at 8,192). A hard prompt makes all
    its completions long. Items are whole groups, or single requests, shuffled."""
    system, groups = rng.integers(50_000, size=SYSTEM_TOKENS), []
    for _ in range(prompts):
        prompt = rng.integers(50_000, size=int(rng.lognormal(np.log(400), 0.6)))
        lengths = rng.lognormal(rng.normal(np.log(600), 0.6), 0.6, COMPLETIONS).clip(8, 8192)
        completions = (rng.integers(50_000, size=int(length)) for length in lengths)
        groups.append([np.concatenate([system, prompt, completion]) for completion in completions])
    items = groups if grouped else [[tokens] for group in groups for tokens in group]
    return [
        [
            Request(i, (j,), tokens, OutputSpec(len(tokens)), "", True)
            for j, tokens in enumerate(items[index])
        ]
        for i, index in enumerate(rng.permutation(len(items)).tolist())
    ]


def flops(items: Items, assigned: list[int]) -> float:
    """The work of one rank, which computes each distinct prefix of its items once."""
    total, previous = 0.0, np.arange(0)
    sequences = (request.tokens for index in assigned for request in items[index])
    for tokens in sorted(sequences, key=lambda ids: ids.tobytes()):
        both = min(len(tokens), len(previous))
        shared = int(np.append(tokens[:both] != previous[:both], True).argmax())
        total += float((ROW_FLOPS + KEY_FLOPS * np.arange(shared, len(tokens))).sum())
        previous = tokens
    return total


def measure(items: Items, ranks: int) -> tuple[float, float, float, float, float]:
    started = time.perf_counter()
    assignments = assign_to_ranks(items, ranks, True, TimeModel())
    took = time.perf_counter() - started
    ours = [flops(items, assigned) for assigned in assignments]
    in_turn = [flops(items, list(range(rank, len(items), ranks))) for rank in range(ranks)]
    mean = statistics.mean(ours)
    largest = max(flops(items, [index]) for index in range(len(items)))
    over_in_turn = max(in_turn) / statistics.mean(in_turn)
    return max(ours) / mean, largest / mean, over_in_turn, max(in_turn) / max(ours), took


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--batches", type=int, default=10)
    args = parser.parse_args()
    print("ranks prompts items    | busiest/mean: median worst | largest item/mean | in turn | "
          "step speed-up | seconds")  # fmt: skip
    for ranks, prompts in ((8, 32), (8, 128), (64, 256), (64, 512)):
        for grouped in (True, False):
            batches = (
                rollouts(np.random.default_rng(seed), prompts, grouped)
                for seed in range(args.batches)
            )
            ours, largest, in_turn, gain, took = np.array([measure(b, ranks) for b in batches]).T
            print(
                f"{ranks:5} {prompts:7} {'groups' if grouped else 'requests':8} | "
                f"{np.median(ours):20.3f} {ours.max():.3f} | {largest.max():17.2f} | "
                f"{np.median(in_turn):7.2f} | {np.median(gain):13.2f} | {np.median(took):.3f}",
                flush=True,
            )


if __name__ == "__main__":
    main()
