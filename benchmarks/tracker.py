"""What the tracker adds to a training step. Target: under 2%.

A hook cannot be taken out, so one process never imports trainer_rank and another has a tracker
open. They take turns. A step's noise is larger than the effect, so the cost of one allocation is
also timed in both, and multiplied by the allocations that the profiler counts in a step.
"""

import contextlib
import multiprocessing
import statistics
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import cache

import torch
from common import describe_machine, load_lora_model, seconds

ROUNDS = 30
ALLOCATIONS = 200_000


@cache
def training_step() -> Callable[[], None]:
    model = load_lora_model()
    ids = torch.randint(40_000, (1, 128))
    return lambda: model(ids, labels=ids).loss.backward()


def allocate_many() -> None:
    for _ in range(ALLOCATIONS):
        torch.empty(16)


def time_once(what: str, tracked: bool) -> float:
    tracker = contextlib.nullcontext()
    if tracked:
        from trainer_rank import PeakTracker

        tracker = PeakTracker("cpu")
    with tracker:
        return seconds(training_step() if what == "step" else allocate_many)


def count_allocations() -> int:
    with torch.profiler.profile(profile_memory=True) as profiler:
        training_step()()
    events = profiler.profiler.kineto_results.events()
    return sum(event.name() == "[memory]" and event.nbytes() > 0 for event in events)


def main() -> None:
    print(describe_machine())
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context) as plain, ProcessPoolExecutor(1, context) as tracked:

        def pairs(what: str) -> list[tuple[float, float]]:
            found = []
            for turn in range(ROUNDS + 1):
                order = (False, True) if turn % 2 else (True, False)
                took = {
                    t: (tracked if t else plain).submit(time_once, what, t).result() for t in order
                }
                found.append((took[False], took[True]))
            return found[1:]  # the first warms up

        steps, allocations = pairs("step"), pairs("allocations")
        count = plain.submit(count_allocations).result()

    step = statistics.median(without for without, _ in steps)
    low, middle, high = statistics.quantiles([b / a for a, b in steps], n=4)
    each = statistics.median(b - a for a, b in allocations) / ALLOCATIONS
    print(f"step without the tracker   {step:.3f} s (SmolLM2-135M, LoRA, 128 tokens)")
    print(f"with / without             {middle:.3f} (quartiles {low:.3f} to {high:.3f})")
    print(f"one allocation and free    +{each * 1e9:.0f} ns, {count:,} in a step")
    print(f"which is                   {count * each / step:.2%} of the step")


if __name__ == "__main__":
    main()
