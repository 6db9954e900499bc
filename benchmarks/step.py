"""A training step of SmolLM2-135M with LoRA, beside the loops that people tune by hand.

Every peer projects only the rows that have targets. Targets: 3.5 times the best peer when a prompt
is shared, and 1.1 times on ragged sequences that share nothing.
"""

import argparse
from functools import partial
from typing import Any

import torch
from common import describe_machine, load_lora_model, median_seconds
from torch.nn.utils.rnn import pad_sequence

from trainer_rank import ForwardInput, TrainerRank, count_targets

TOKEN_BUDGETS = (256, 512, 1024, 2048)


def shared_prompt() -> list[ForwardInput]:
    prompt = torch.randint(40_000, (512,))
    lengths = torch.linspace(16, 112, 8).int().tolist()
    return [ForwardInput.from_completion(prompt, torch.randint(40_000, (n,))) for n in lengths]


def ragged() -> list[ForwardInput]:
    """Log-uniform from 32 to 512 tokens, the second half of each scored."""
    halves = (16 * 16 ** torch.linspace(0, 1, 16)).int()[torch.randperm(16)].tolist()
    return [ForwardInput.from_completion(*torch.randint(40_000, (2, n))) for n in halves]


def ours(rank: TrainerRank, requests: list[ForwardInput]) -> None:
    total = count_targets(requests)
    for batch in rank.forward_micro_batches(requests):
        (-sum(output.target_logprobs.sum() for output in batch.outputs) / total).backward()


def padded(model: Any, batches: list[list[ForwardInput]]) -> None:
    base, total = model.get_base_model(), count_targets(batches)
    for batch in batches:
        ids = pad_sequence([one.input_tokens for one in batch], batch_first=True)
        targets = pad_sequence([one.target_tokens for one in batch], True, -100)
        hidden = base.model(ids, use_cache=False).last_hidden_state  # right padding needs no mask
        scored = targets != -100
        logits = base.lm_head(hidden[scored])
        loss = torch.nn.functional.cross_entropy(logits, targets[scored], reduction="sum")
        (loss / total).backward()


def by_token_budget(requests: list[ForwardInput], budget: int) -> list[list[ForwardInput]]:
    batches: list[list[ForwardInput]] = []
    for one in sorted(requests, key=lambda one: len(one.input_tokens)):
        if not batches or (len(batches[-1]) + 1) * len(one.input_tokens) > budget:
            batches.append([])
        batches[-1].append(one)
    return batches


def compare(model: Any, requests: list[ForwardInput], rounds: int) -> None:
    def gradient(method: partial[None]) -> torch.Tensor:
        model.zero_grad()
        method()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    batchings = {
        "one sequence at a time": by_token_budget(requests, 1),
        "padded batches of 4": [requests[i : i + 4] for i in range(0, len(requests), 4)],
    }
    for budget in TOKEN_BUDGETS:
        if (batches := by_token_budget(requests, budget)) not in batchings.values():
            batchings[f"sorted, {budget}-token budget"] = batches
    methods = {"trainer_rank": partial(ours, TrainerRank(model), requests)}
    methods |= {name: partial(padded, model, batches) for name, batches in batchings.items()}

    found, expected = gradient(methods["trainer_rank"]), gradient(methods["one sequence at a time"])
    print(f"  gradient's relative error {(found - expected).norm() / expected.norm():.1e}")
    times = median_seconds(methods, rounds)
    for name, took in times.items():
        print(f"  {name:28} {took:6.2f} s  {took / times['trainer_rank']:5.2f}x", flush=True)


def main() -> None:
    workloads = {"shared": shared_prompt, "ragged": ragged}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=workloads)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    print(describe_machine())
    model = load_lora_model()
    for name, workload in workloads.items():
        if args.only in (None, name):
            print(name)
            torch.manual_seed(0)
            compare(model, workload(), args.rounds)


if __name__ == "__main__":
    main()
