"""SmolLM2-135M with LoRA and checkpointing switched on: recompute="auto" beside "model".

Targets: with room to spare, "auto" is at least 1.3 times as fast. In three quarters of one long
request's peak, at most half of the layers are recomputed.
"""

import argparse
from functools import partial
from typing import Any

import torch
from common import describe_machine, load_lora_model, median_seconds

from trainer_rank import ForwardInput, MicroBatchStats, PeakTracker, TrainerRank


def random_request(length: int) -> ForwardInput:
    tokens = torch.randint(40_000, (length + 1,))
    return ForwardInput(input_tokens=tokens[:-1], target_tokens=tokens[1:])


def take_gradient(model: Any) -> torch.Tensor:
    gradient = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    model.zero_grad()
    return gradient


def plain_gradient(model: Any, requests: list[ForwardInput]) -> torch.Tensor:
    model.zero_grad()
    for request in requests:
        logits = model(request.input_tokens[None], use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits, request.target_tokens, reduction="sum").backward()
    return take_gradient(model)


def step(rank: TrainerRank, requests: list[ForwardInput]) -> MicroBatchStats:
    for batch in rank.forward_micro_batches([requests]):
        (-sum(output.target_logprobs.sum() for output in batch.outputs[0])).backward()
    return batch.stats


def report(
    name: str, model: Any, rank: TrainerRank, requests: list[ForwardInput], expected: torch.Tensor
) -> int:
    """Prints what one step ran and measured, and returns its peak."""
    model.zero_grad()
    with PeakTracker("cpu") as tracker:
        stats = step(rank, requests)
    error = (take_gradient(model) - expected).norm() / expected.norm()
    print(
        f"  {name:18} peak {tracker.peak_bytes / 2**20:5.0f} MiB, predicted "
        f"{stats.estimated_required_bytes / 1.1 / 2**20:5.0f} MiB; we recomputed "
        f"{stats.recomputed_layers} of {model.config.num_hidden_layers} layers and replayed "
        f"{stats.replayed_count} of {stats.subforward_count} children; "
        f"gradient's relative error {error:.1e}",
        flush=True,
    )
    return tracker.peak_bytes


def with_room_to_spare(model: Any, length: int, rounds: int) -> None:
    print(f"Four requests of {length} tokens, with room to spare")
    requests = [random_request(length) for _ in range(4)]
    expected = plain_gradient(model, requests)
    ranks = {name: TrainerRank(model, recompute=name) for name in ("model", "auto")}
    for name, rank in ranks.items():
        report(f'recompute="{name}"', model, rank, requests, expected)
    methods = {name: partial(step, rank, requests) for name, rank in ranks.items()}
    always, automatic = median_seconds(methods, rounds).values()
    print(f"  {always:.2f} s and {automatic:.2f} s: {always / automatic:.2f} times as fast")


def in_three_quarters(model: Any, length: int) -> None:
    print(f"One request of {length:,} tokens")
    requests = [random_request(length)]
    expected = plain_gradient(model, requests)
    rank = TrainerRank(model, oom_retries=0)
    rank.memory_budget = 0.75 * report("whole", model, rank, requests, expected)
    report("in three quarters", model, rank, requests, expected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--short", type=int, default=128, help="the length of each short request")
    parser.add_argument("--long", type=int, default=1536, help="the length of the long request")
    args = parser.parse_args()
    print(describe_machine())
    model = load_lora_model().train()
    model.gradient_checkpointing_enable()
    with_room_to_spare(model, args.short, args.rounds)
    in_three_quarters(model, args.long)


if __name__ == "__main__":
    main()
