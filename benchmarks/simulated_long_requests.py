"""Qwen3-8B with LoRA on the simulated H100: a request of 1,000,000 tokens, with its state in host
memory, and the longest request that trains without offloading.

    scripts/simulate-gpu benchmarks/simulated_long_requests.py

The parts are:

    offloaded  Trains one request of --length.
    longest    Asks the planner for the longest request that fits with offload=False.
    on_device  Trains that request or, without `longest`, one of --length. It runs only if asked
               for, because at the very limit the chunks are small and many.

PyTorch's allocator is real there, so running out of memory is too. Nothing is timed. The status is
1 if an allocation fails.
"""

import argparse
import sys
import warnings

import numpy as np
import torch
from torch import nn

import simulated_card
from simulated_card.models import QWEN3_SIZES, qwen3
from trainer_rank import (
    ForwardInput,
    MicroBatchStats,
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankWarning,
)

GIB = 2**30
PARTS = "offloaded", "longest", "on_device"
PRECISION = 1000  # of the longest length


def request(length: int) -> ForwardInput:
    tokens = np.random.default_rng(length).integers(10, 150_000, length + 1)
    return ForwardInput.from_completion(tokens[:1], tokens[1:])


def step(rank: TrainerRank, model: nn.Module, length: int) -> MicroBatchStats:
    for batch in rank.forward_micro_batches([request(length)]):
        batch.outputs[0].target_logprobs.mean().square().backward()
    assert all(p.grad is not None for p in model.parameters() if p.requires_grad)
    model.zero_grad()
    return batch.stats


def warm_up(rank: TrainerRank, model: nn.Module) -> None:
    """Runs the self-checks and the probes, whose waits for the device would be counted."""
    rank.memory_budget = step(rank, model, 4096).estimated_required_bytes // 12
    step(rank, model, 4096)
    rank.memory_budget = None


def train(rank: TrainerRank, model: nn.Module, length: int) -> None:
    with PeakTracker("cuda") as tracker, simulated_card.counting() as counts:
        stats = step(rank, model, length)
    print(
        f"{length:,} tokens: {stats.chunk_count} chunks, {stats.recomputed_layers} layers "
        f"recomputed, {stats.offloaded_bytes / GIB:.1f} GiB offloaded\n"
        f"  peak {tracker.peak_bytes / GIB:.1f} GiB of {stats.available_bytes / GIB:.1f}, "
        f"predicted {stats.estimated_required_bytes / 1.1 / GIB:.1f}\n"
        f"  {counts.bytes_to_host / GIB:,.1f} GiB moved to the host, and "
        f"{counts.bytes_to_device / GIB:,.1f} to the device\n"
        f"  {counts.launches:,} launches, {counts.synchronizations} synchronisations, "
        f"{counts.retries} releases of the cache, {counts.out_of_memory} failed allocations",
        flush=True,
    )


def longest(rank: TrainerRank, too_long: int) -> int:
    """Asks the planner alone: a call with one item that is too long runs nothing, and its error
    names every item that does not fit."""
    fits = 0
    while too_long - fits > PRECISION:
        middle = (fits + too_long) // 2 // PRECISION * PRECISION
        try:
            next(rank.forward_micro_batches([request(middle), request(too_long)]))
        except TrainerRankMemoryError as error:
            fits, too_long = (fits, middle) if 0 in error.refused_indices else (middle, too_long)
        else:
            raise SystemExit(f"{too_long:,} tokens fit without offloading. Raise --length.")
    return fits


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--length", type=int, default=1_000_000)
    parser.add_argument("--size", choices=QWEN3_SIZES, default="8B")
    parser.add_argument("--host-gib", type=int, default=512, help="the host's free memory")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS[:2])
    options = parser.parse_args()
    warnings.simplefilter("error", TrainerRankWarning)
    simulated_card.set_host_free_bytes(options.host_gib * GIB)
    model = qwen3(options.size, lora=True, max_position_embeddings=options.length)
    print(f"Simulated H100, torch {torch.__version__}, Qwen3-{options.size} with LoRA in bfloat16")

    length = options.length
    for part in (part for part in PARTS if part in options.parts):
        rank = TrainerRank(model, offload="auto" if part == "offloaded" else False)
        warm_up(rank, model)
        if part == "longest":
            length = longest(rank, length)
            print(f"The longest request without offloading has {length:,} tokens", flush=True)
        else:
            train(rank, model, length)
    return int(simulated_card.counts_so_far().out_of_memory > 0)


if __name__ == "__main__":
    sys.exit(main())
