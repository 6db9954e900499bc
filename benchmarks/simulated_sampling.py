"""Qwen3-8B with LoRA on the simulated H100: sampling 64 rows, in 20 GiB beyond the weights.

    scripts/simulate-gpu benchmarks/simulated_sampling.py

The prompts have 4,096 tokens, and every row runs to its 1,024th new one. PyTorch's allocator is
real there, so running out of memory is too. Nothing is timed. The status is 1 if an allocation
fails.
"""

import argparse
import json
import sys
import tempfile
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

import simulated_card
from simulated_card.models import QWEN3_5_SIZES, QWEN3_SIZES, qwen3
from trainer_rank import PeakTracker, TrainerRank, TrainerRankWarning

GIB = 2**30


class Sampled(NamedTuple):
    shape: tuple[int, ...]
    waves: list[dict[str, Any]]  # the log's records
    peak_bytes: int
    counts: simulated_card.Counts


def sample(model: nn.Module, prompts: int, rows: int, width: int, new_tokens: int) -> Sampled:
    """With whatever is free on the card, and no budget."""
    ids = torch.randint(10, 150_000, (prompts, width)).cuda()
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.jsonl")
        with PeakTracker("cuda") as tracker, simulated_card.counting() as counts:
            sequences = TrainerRank(model, log=log).generate(
                ids,
                torch.ones_like(ids),
                num_return_sequences=rows // prompts,
                max_new_tokens=new_tokens,
                do_sample=True,
                top_k=0,
                top_p=0.95,
                eos_token_id=2,
                pad_token_id=0,
            )
        waves = list(map(json.loads, log.read_text().splitlines()))
    return Sampled(tuple(sequences.shape), waves, tracker.peak_bytes, counts)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.split("\n\n")[0])
    parser.add_argument("--size", choices=[*QWEN3_SIZES, *QWEN3_5_SIZES], default="8B")
    parser.add_argument("--four-bits", action="store_true")
    parser.add_argument("--free-gib", type=float, default=20)
    parser.add_argument("--prompts", type=int, default=8, help="distinct ones, among the rows")
    parser.add_argument("--rows", type=int, default=64)
    parser.add_argument("--width", type=int, default=4096)
    parser.add_argument("--new-tokens", type=int, default=1024)
    options = parser.parse_args()
    warnings.simplefilter("error", TrainerRankWarning)
    model = qwen3(options.size, lora=True, four_bits=options.four_bits)
    simulated_card.set_free_bytes(int(options.free_gib * GIB))
    print(f"Simulated H100, torch {torch.__version__}, Qwen3-{options.size} with LoRA in bfloat16")

    found = sample(model, options.prompts, options.rows, options.width, options.new_tokens)
    for wave in found.waves:
        print(
            f"  {wave['items']} rows, {wave['chunk_count'] or 1} chunks: peak "
            f"{wave['peak_bytes'] / GIB:.1f} GiB, predicted {wave['predicted_bytes'] / GIB:.1f}"
        )
    counts = found.counts
    print(
        f"{list(found.shape)} tokens in {len(found.waves)} waves, with a peak of "
        f"{found.peak_bytes / GIB:.1f} GiB of {options.free_gib:g}\n"
        f"  {counts.launches:,} launches, {counts.synchronizations:,} synchronisations, "
        f"{counts.frees:,} segments freed, {counts.retries} forced releases of the cache, "
        f"{counts.out_of_memory} failed allocations"
    )
    return int(counts.out_of_memory > 0)


if __name__ == "__main__":
    sys.exit(main())
