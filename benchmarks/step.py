"""A training step with LoRA, beside the loops that people tune by hand.

On the CPU the model is SmolLM2-135M. On a GPU it has Qwen3-0.6B's sizes and random weights, there
is more data, and the best loop is tried again with each installed head. Every peer projects only
the rows that have targets. Targets: 3.5 times the best peer when a prompt is shared, and 1.1 times
on ragged sequences that share nothing.
"""

import argparse
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from common import describe_machine, load_lora_model, median_seconds, random_lora_model, seconds
from head_peers import PEERS, Method, eager
from torch.nn.utils.rnn import pad_sequence

from trainer_rank import ForwardInput, TrainerRank, count_targets

Batches = list[list[ForwardInput]]


class Size(NamedTuple):
    stretch: int  # of every length
    copies: int  # of the workload, with other tokens
    token_budgets: tuple[int, ...]
    heads: tuple[str, ...]


SIZES = {
    "cpu": Size(1, 1, (256, 512, 1024, 2048), ()),
    "cuda": Size(4, 2, (4096, 8192, 16_384), ("compiled", "liger", "trl")),
}
HEADS = PEERS | {"compiled": lambda: torch.compile(eager, dynamic=True)}


def shared_prompt(stretch: int = 1) -> list[ForwardInput]:
    prompt = torch.randint(40_000, (512 * stretch,))
    lengths = (torch.linspace(16, 112, 8).int() * stretch).tolist()
    return [ForwardInput.from_completion(prompt, torch.randint(40_000, (n,))) for n in lengths]


def ragged(stretch: int = 1) -> list[ForwardInput]:
    """Log-uniform from 32 to 512 tokens, the second half of each scored."""
    halves = (16 * 16 ** torch.linspace(0, 1, 16)).int()[torch.randperm(16)] * stretch
    return [ForwardInput.from_completion(*torch.randint(40_000, (2, n))) for n in halves.tolist()]


def ours(rank: TrainerRank, requests: list[ForwardInput]) -> None:
    total = count_targets(requests)
    for batch in rank.forward_micro_batches(requests):
        (-sum(output.target_logprobs.sum() for output in batch.outputs) / total).backward()


def padded(model: Any, batches: Batches, head: Method = eager) -> None:
    base, total = model.get_base_model(), count_targets(batches)
    for batch in batches:
        ids = pad_sequence([one.input_tokens for one in batch], batch_first=True).to(base.device)
        targets = pad_sequence([one.target_tokens for one in batch], True, -100).flatten()
        scored = (targets != -100).nonzero()[:, 0]
        targets, scored = targets[scored].to(base.device), scored.to(base.device)
        hidden = base.model(ids, use_cache=False).last_hidden_state  # right padding needs no mask
        (-head(hidden.flatten(0, 1)[scored], base.lm_head.weight, targets).sum() / total).backward()


def by_token_budget(requests: list[ForwardInput], budget: int) -> Batches:
    batches: Batches = []
    for one in sorted(requests, key=lambda one: len(one.input_tokens)):
        if not batches or (len(batches[-1]) + 1) * len(one.input_tokens) > budget:
            batches.append([])
        batches[-1].append(one)
    return batches


def compare(model: Any, requests: list[ForwardInput], size: Size, rounds: int) -> None:
    def gradient(method: Callable[[], None]) -> torch.Tensor:
        model.zero_grad()
        method()
        return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])

    batchings = {
        "one sequence at a time": by_token_budget(requests, 1),
        "padded batches of 4": [requests[i : i + 4] for i in range(0, len(requests), 4)],
    }
    for budget in size.token_budgets:
        if (batches := by_token_budget(requests, budget)) not in batchings.values():
            batchings[f"sorted, {budget}-token budget"] = batches
    peers = {name: partial(padded, model, batches) for name, batches in batchings.items()}
    if size.heads:
        peers = with_other_heads(peers, size.heads)
    methods = {"trainer_rank": partial(ours, TrainerRank(model), requests), **peers}

    found, expected = gradient(methods["trainer_rank"]), gradient(methods["one sequence at a time"])
    print(f"  gradient's relative error {(found - expected).norm() / expected.norm():.1e}")
    times = median_seconds(methods, rounds)
    for name, took in times.items():
        print(f"  {name:42} {took:6.2f} s  {took / times['trainer_rank']:5.2f}x", flush=True)


def with_other_heads(peers: dict[str, Any], heads: tuple[str, ...]) -> dict[str, Any]:
    """Runs each peer once, and drops those that cannot run: a loop may not fit on the card."""

    def trial(name: str, make: Callable[[], Any]) -> None:
        try:
            times[name] = seconds(method := make())
            working[name] = method
        except Exception as error:
            print(f"  {name:42} left out: {f'{type(error).__name__}: {error}'.splitlines()[0]:.80}")

    times: dict[str, float] = {}
    working: dict[str, Any] = {}
    for name in peers:
        trial(name, partial(peers.get, name))
    best = min(times, key=times.__getitem__)
    for head in heads:
        trial(f"{best}, {head} head", lambda head=head: partial(peers[best], HEADS[head]()))
    return working


def main() -> None:
    workloads = {"shared": shared_prompt, "ragged": ragged}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=workloads)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=SIZES, default="cpu")
    args = parser.parse_args()
    size, on_gpu = SIZES[args.device], args.device == "cuda"
    print(f"{torch.cuda.get_device_name()}, bfloat16" if on_gpu else describe_machine())
    model = random_lora_model("cuda") if on_gpu else load_lora_model()
    for name, workload in workloads.items():
        if args.only in (None, name):
            print(name)
            torch.manual_seed(0)
            requests = [one for _ in range(size.copies) for one in workload(size.stretch)]
            compare(model, requests, size, args.rounds)


if __name__ == "__main__":
    main()
