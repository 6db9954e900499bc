"""Ragged GRPO steps that fill the simulated card, at the sizes of Qwen3, Qwen3.5 and Qwen3-VL.

    scripts/simulate-gpu benchmarks/simulated_steps.py                   # every set-up
    scripts/simulate-gpu benchmarks/simulated_steps.py --only 0.6B-lora-20 --steps 10

PyTorch's allocator is real there, so running out of memory is too. Nothing is timed. The status is
1 if an allocation fails, or if a prediction is off by more than 5%, or 10% with images. Qwen3.5
needs the `kernels` extra: see `simulated_card/triton_launches.py` for how much of
flash-linear-attention runs.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

import simulated_card
from trainer_rank import ForwardInput, TrainerRank, TrainerRankWarning

GIB = 2**30
MOST_ERROR, MOST_ERROR_WITH_IMAGES = 0.05, 0.1
IMAGE_TOKEN = 151_655  # Qwen3-VL's placeholder
ALLOCATORS = {"default": "", "expandable": "expandable_segments:True"}


class SetUp(NamedTuple):
    size: str
    training: (
        str  # "lora", "qlora" or "full". With images, "lora" or "tower", which adapts that too
    )
    free_gib: int  # before the model is loaded
    groups: int  # of eight completions, in a step of the mean size: about three micro-batches
    checkpointing: bool = False
    adam: bool = True  # or plain SGD, which has no state
    sleeping_gib: int = 0  # the pool of a vLLM that is asleep in the same process

    @property
    def name(self) -> str:
        name = f"{self.size}-{self.training}-{self.free_gib}"
        name += "-checkpointed" if self.checkpointing else ""
        return name + ("-vllm" if self.sleeping_gib else "")

    @property
    def has_images(self) -> bool:
        return self.size == "VL-8B"

    @property
    def most_error(self) -> float:
        return MOST_ERROR_WITH_IMAGES if self.has_images else MOST_ERROR


# An 8B's weights and gradients take 30.5 GiB, so 20 GiB cannot train all of it. With LoRA they
# leave 4 GiB, which holds no request of this length unless the layers are checkpointed.
SET_UPS = [
    SetUp("0.6B", "lora", 20, 6),
    SetUp("0.6B", "lora", 77, 24),
    SetUp("0.6B", "full", 20, 9),
    SetUp("0.6B", "full", 77, 40),
    SetUp("8B", "lora", 20, 4, checkpointing=True),
    SetUp("8B", "lora", 77, 3),
    SetUp("8B", "full", 77, 5, adam=False),
    SetUp("8B", "full", 77, 24, checkpointing=True),
    SetUp("8B", "qlora", 20, 14, checkpointing=True),
    SetUp("0.6B", "lora", 77, 24, sleeping_gib=60),
    SetUp("3.5-0.8B", "lora", 77, 24),
    SetUp("3.5-0.8B", "full", 20, 6),
    SetUp("3.5-9B", "lora", 77, 3, sleeping_gib=45),
    SetUp("VL-8B", "lora", 77, 2),
    SetUp("VL-8B", "tower", 77, 2),
]


class Result(NamedTuple):
    micro_batches: int
    split: int  # how many of them
    out_of_memory: int
    releases: int  # micro-batches in which memory went back to the driver
    peak_bytes: int  # the highest
    fill: float  # the highest peak, as a fraction of the memory that was free
    error: float  # the worst of a prediction, after the first step


def with_images(rng: np.random.Generator) -> dict[str, torch.Tensor]:
    """What Qwen3-VL's processor gives for a prompt with one to three images. Their sides have 224
    to 1,280 pixels, and each square of 32 pixels has four patches and one placeholder."""
    squares = rng.integers(7, 41, (rng.choice([1, 1, 1, 2, 3]), 2))
    parts = [rng.integers(10, 150_000, rng.integers(16, 128))]
    for count in squares.prod(1):
        parts += [np.full(count, IMAGE_TOKEN), rng.integers(10, 150_000, rng.integers(2, 128))]
    ids = torch.from_numpy(np.concatenate(parts))[None]
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == IMAGE_TOKEN).long(),
        "pixel_values": torch.tensor(float(rng.random())).expand(4 * squares.prod(1).sum(), 1536),
        "image_grid_thw": torch.tensor([[1, *(2 * sides)] for sides in squares]),
    }


def ragged_step(
    rng: np.random.Generator, groups: int, *, has_images: bool = False
) -> Iterator[list[ForwardInput]]:
    for _ in range(rng.integers(groups // 2 + 1, groups * 3 // 2 + 1)):
        media = with_images(rng) if has_images else None
        prompt = media["input_ids"] if media else rng.integers(10, 150_000, rng.integers(256, 768))
        completions = (rng.integers(10, 150_000, rng.integers(64, 448)) for _ in range(8))
        yield [ForwardInput.from_completion(prompt, tokens, media=media) for tokens in completions]


def train(set_up: SetUp, steps: int, seed: int = 0, **sizes: int) -> Result:
    """A slower path, or a forward that is tried again, is an error here. `sizes` change the
    model."""
    from simulated_card.integers import integer_values
    from simulated_card.models import qwen3, qwen3_vl
    from simulated_card.triton_launches import triton_launches

    simulated_card.set_free_bytes(set_up.free_gib * GIB)
    training = set_up.training
    if set_up.has_images:
        model = qwen3_vl(trains_tower=training == "tower", **sizes)
    else:
        model = qwen3(set_up.size, lora=training != "full", four_bits=training == "qlora", **sizes)
    if set_up.checkpointing:
        with warnings.catch_warnings(action="ignore", category=FutureWarning):
            model.gradient_checkpointing_enable()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = (torch.optim.AdamW if set_up.adam else torch.optim.SGD)(trained, fused=True)

    rng, frees, first_step_count = np.random.default_rng(seed), [], 0
    sleeping_bytes = set_up.sleeping_gib * GIB
    with (
        simulated_card.sleeping_pool(sleeping_bytes) if sleeping_bytes else nullcontext(),
        triton_launches(),
        integer_values() if set_up.has_images else nullcontext(),
        tempfile.TemporaryDirectory() as folder,
        warnings.catch_warnings(action="error", category=TrainerRankWarning),
        simulated_card.counting() as counts,
    ):
        log = Path(folder, "log.jsonl")
        rank = TrainerRank(model, log=log)
        for _ in range(steps):
            groups = list(ragged_step(rng, set_up.groups, has_images=set_up.has_images))
            for batch in rank.forward_micro_batches(groups):
                logprobs = torch.cat([o.target_logprobs for group in batch.outputs for o in group])
                ratio = (logprobs - logprobs.detach()).exp()
                torch.minimum(ratio, ratio.clamp(0.8, 1.2)).sum().backward()
                frees.append(simulated_card.counts_so_far().frees)
            optimizer.step()
            optimizer.zero_grad()
            first_step_count = first_step_count or len(frees)
        records = [json.loads(line) for line in log.read_text().splitlines()]

    errors = [r["predicted_bytes"] / r["peak_bytes"] - 1 for r in records[first_step_count:]]
    return Result(
        micro_batches=len(records),
        split=sum(record["split"] for record in records),
        out_of_memory=counts.out_of_memory,
        releases=int(np.count_nonzero(np.diff(frees))),
        peak_bytes=max(record["peak_bytes"] for record in records),
        fill=max(record["peak_bytes"] / record["available_bytes"] for record in records),
        error=max(errors, key=abs, default=0.0),
    )


def main() -> int:
    set_ups = {set_up.name: set_up for set_up in SET_UPS}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", nargs="+", choices=set_ups, default=list(set_ups))
    parser.add_argument("--allocators", nargs="+", choices=ALLOCATORS, default=list(ALLOCATORS))
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()

    if options.here:
        [name], [allocator] = options.only, options.allocators
        found = train(set_ups[name], options.steps, options.seed)
        print(
            f"| {name} | {allocator} | {found.micro_batches} | {found.split} "
            f"| {found.out_of_memory} | {found.releases} | {found.fill:.0%} | {found.error:+.1%} |"
        )
        return int(found.out_of_memory > 0 or abs(found.error) > set_ups[name].most_error)

    print(f"Simulated H100, torch {torch.__version__}, {options.steps} steps\n")
    print("| Set-up | Allocator | Micro-batches | Split | Failures | Releases | Fill | Error |")
    print("|---|---|---|---|---|---|---|---|", flush=True)
    failed = False
    for name in options.only:
        for allocator in options.allocators:  # its settings are read when a process starts
            command = [sys.executable, __file__, "--here", f"--only={name}"]
            command += [f"--allocators={allocator}", f"--steps={options.steps}"]
            command += [f"--seed={options.seed}"]
            variables = os.environ | {"PYTORCH_CUDA_ALLOC_CONF": ALLOCATORS[allocator]}
            if subprocess.run(command, env=variables).returncode:
                print(f"{name} missed its target with the {allocator} allocator", file=sys.stderr)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
