"""SmolLM2-135M: what the probes cost, and a group of 16 in a quarter of its memory.

Targets: probes in under 2 s; with LoRA and one coupled loss, at most 1.6 times the unsplit time.
"""

import argparse
import statistics
from functools import partial
from typing import Any

import torch
from common import describe_machine, load_lora_model, median_seconds, seconds

from trainer_rank import ForwardInput, MicroBatchStats, PeakTracker, TrainerRank
from trainer_rank.testing import cpu_memory_limit


def probe_seconds(model: Any, rounds: int) -> float:
    """How much longer a first call takes than a second, for its probes and its self-check."""
    call = partial(TrainerRank.forward, inputs=ForwardInput.from_completion([5, 6], [7]))
    ranks = [TrainerRank(model) for _ in range(rounds)]
    return statistics.median(seconds(partial(call, r)) - seconds(partial(call, r)) for r in ranks)


def step(rank: TrainerRank, group: list[ForwardInput], limit_bytes: int) -> MicroBatchStats:
    with cpu_memory_limit(limit_bytes):
        for batch in rank.forward_micro_batches([group]):
            scores = torch.stack([output.target_logprobs.mean() for output in batch.outputs[0]])
            (scores.logcumsumexp(0) - scores).sum().backward()  # a listwise ranking loss
    return batch.stats


def compare(model: Any, prompt_length: int, completion_length: int, rounds: int) -> None:
    prompt = torch.randint(40_000, (prompt_length,))
    completions = torch.randint(40_000, (16, completion_length))
    group = [ForwardInput.from_completion(prompt, completion) for completion in completions]
    limit_bytes, methods, gradients = 2**62, {}, []
    for name in ("unsplit", "in a quarter"):
        model.zero_grad()
        methods[name] = partial(step, TrainerRank(model, oom_retries=0), group, limit_bytes)
        with PeakTracker("cpu") as tracker:
            stats = methods[name]()
        print(
            f"  {name:13} peak {tracker.peak_bytes / 2**20:5.0f} MiB, predicted "
            f"{stats.estimated_required_bytes / 1.1 / 2**20:5.0f} MiB, "
            f"{stats.subforward_count} children, {stats.replayed_count} replayed, "
            f"{stats.chunk_count} chunks, {stats.recomputed_layers} layers recomputed"
        )
        gradients.append(
            torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
        )
        limit_bytes = tracker.peak_bytes // 4
    error = (gradients[1] - gradients[0]).norm() / gradients[0].norm()
    print(f"  gradient's relative error {error:.1e}")
    whole, quarter = median_seconds(methods, rounds).values()
    print(f"  {whole:.2f} s and {quarter:.2f} s: {quarter / whole:.2f}x", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    print(describe_machine())
    model = load_lora_model()
    for prompt_length, completion_length in ((1, 128), (32, 96), (512, 64)):
        print(f"16 completions of {completion_length} tokens after a prompt of {prompt_length}")
        compare(model, prompt_length, completion_length, args.rounds)

    print("Probes")
    print(f"  LoRA                   {probe_seconds(model, args.rounds):.2f} s")
    model = model.unload().requires_grad_(True)
    print(f"  all weights trained    {probe_seconds(model, args.rounds):.2f} s")
    model.train().gradient_checkpointing_enable()
    print(f"  and with checkpointing {probe_seconds(model, args.rounds):.2f} s")


if __name__ == "__main__":
    main()
