"""What the hook and an open tracker add to a training step. Target: under 2%.

One process swaps PyTorch's own CPU allocator back in for every other step: two processes differ by
more than the effect. A second unhooked step in each round shows the noise. The cost of one
allocation is timed as well, and multiplied by the allocations in a step.
"""

import ctypes
import random
import statistics
from collections.abc import Callable

import torch
from common import describe_machine, load_lora_model, seconds

from trainer_rank import PeakTracker

ROUNDS = 60
ALLOCATIONS = 50_000

c10 = ctypes.CDLL("libc10.so")
get_allocator = c10._ZN3c1015GetCPUAllocatorEv
get_default_allocator = c10._ZN3c1022GetDefaultCPUAllocatorEv
set_allocator = c10._ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh
get_allocator.restype = get_default_allocator.restype = ctypes.c_void_p
set_allocator.argtypes = ctypes.c_void_p, ctypes.c_uint8


def tracked(work: Callable[[], None]) -> float:
    with PeakTracker("cpu"):
        return seconds(work)


def unhooked(work: Callable[[], None]) -> float:
    with PeakTracker("cpu") as tracker:
        hook = get_allocator()
        set_allocator(get_default_allocator(), 0)
        took = seconds(work)
        set_allocator(hook, 0)
    assert tracker.peak_bytes == 0
    return took


def rounds(work: Callable[[], None]) -> list[dict[str, float]]:
    ways = [("unhooked", unhooked), ("tracked", tracked), ("unhooked again", unhooked)]
    return [{name: way(work) for name, way in random.sample(ways, 3)} for _ in range(ROUNDS)]


def allocate_many() -> None:
    for _ in range(ALLOCATIONS):
        torch.empty(16)


def main() -> None:
    print(describe_machine())
    random.seed(0)
    model, ids = load_lora_model(), torch.randint(40_000, (1, 128))

    def step() -> None:
        model(ids, labels=ids).loss.backward()

    step()
    steps = rounds(step)
    baseline = statistics.median(times["unhooked"] for times in steps)
    print(f"unhooked step: {baseline:.3f} s (SmolLM2-135M, LoRA, 128 tokens)")
    for name in ("tracked", "unhooked again"):
        low, middle, high = statistics.quantiles(
            [times[name] / times["unhooked"] for times in steps]
        )
        print(f"{name} / unhooked: {middle:.3f} (quartiles {low:.3f} to {high:.3f})")

    extra = [times["tracked"] - times["unhooked"] for times in rounds(allocate_many)]
    each = statistics.median(extra) / ALLOCATIONS
    with torch.profiler.profile(profile_memory=True) as profiler:
        step()
    events = profiler.profiler.kineto_results.events()
    count = sum(event.name() == "[memory]" and event.nbytes() > 0 for event in events)
    fraction = count * each / baseline
    print(f"{count:,} allocations at {each * 1e9:.0f} ns more each: {fraction:.2%} of the step")


if __name__ == "__main__":
    main()
