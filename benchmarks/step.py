"""A training step with LoRA, beside the loops that people tune by hand.

On the CPU the model is SmolLM2-135M, and the peers pad. Targets: 3.5 times the best peer when a
prompt is shared, and 1.1 times on ragged sequences that share nothing.

On a GPU the model has Qwen3-0.6B's sizes and random weights, and there is more data. The peers are
padding-free or sorted by length, and the best is tried again with each installed head. Targets: 2
times the best padding-free loop on groups, and level with it when nothing is shared.

With `--hybrid`, the CPU's model has Qwen3.5's recurrent layers and random weights. Targets: 3 times
the best peer when a prompt is shared, and level with our own padded rows when nothing is.
"""

import argparse
import gc
import statistics
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
from common import (
    describe_machine,
    load_lora_model,
    median_seconds,
    random_hybrid_lora_model,
    random_lora_model,
    seconds,
)
from head_peers import PEERS, eager
from step_peers import by_packing, by_token_budget, padded, padding_free

from trainer_rank import (
    ForwardInput,
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    count_targets,
)
from trainer_rank.model.checks.packing import PackingCheck
from trainer_rank.utils.device import has_values

Loop = Callable[..., None]

CPU_TOKEN_BUDGETS = (256, 512, 1024, 2048)
GPU_TOKEN_BUDGETS = (8192, 16_384)
GPU_HEADS = {
    "compiled": lambda: torch.compile(eager, dynamic=True),
    "liger": PEERS["liger"],
    "trl": PEERS["trl"],
}


def shared_prompt(stretch: int = 1) -> list[ForwardInput]:
    prompt = torch.randint(40_000, (512 * stretch,))
    lengths = (torch.linspace(16, 112, 8).int() * stretch).tolist()
    return [ForwardInput.from_completion(prompt, torch.randint(40_000, (n,))) for n in lengths]


def ragged(stretch: int = 1) -> list[ForwardInput]:
    """Log-uniform from 32 to 512 tokens, the second half of each scored."""
    halves = (16 * 16 ** torch.linspace(0, 1, 16)).int()[torch.randperm(16)] * stretch
    return [ForwardInput.from_completion(*torch.randint(40_000, (2, n))) for n in halves.tolist()]


def group() -> list[ForwardInput]:
    prompt = torch.randint(40_000, (512,))
    return [ForwardInput.from_completion(prompt, ids) for ids in torch.randint(40_000, (8, 256))]


def short() -> list[ForwardInput]:
    """One request of 16 to 64 tokens."""
    half = int(torch.randint(8, 33, ()))
    return [ForwardInput.from_completion(*torch.randint(40_000, (2, half)))]


class Workload(NamedTuple):
    make: Callable[[], list[ForwardInput]]
    copies: int = 1  # with other tokens
    target: float | None = None  # of our speed, relative to the best padding-free loop's

    def requests(self) -> list[ForwardInput]:
        torch.manual_seed(0)
        return [request for _ in range(self.copies) for request in self.make()]


WORKLOADS = {
    "cpu": {"shared": Workload(shared_prompt), "ragged": Workload(ragged)},
    "cuda": {
        "groups": Workload(group, 16, target=2.0),
        "ragged": Workload(partial(ragged, 4), 4, target=1.0),
        "short": Workload(short, 1000, target=1.0),
        "shared": Workload(partial(shared_prompt, 4), 2),
    },
}


def ours(rank: TrainerRank, requests: list[ForwardInput]) -> None:
    total = count_targets(requests)
    for batch in rank.forward_micro_batches(requests):
        (-sum(output.target_logprobs.sum() for output in batch.outputs) / total).backward()


def gradient(model: Any, loop: Loop) -> torch.Tensor:
    model.zero_grad()
    loop()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])


def compare_on_cpu(model: Any, requests: list[ForwardInput], rounds: int) -> None:
    batchings = {
        "one sequence at a time": by_token_budget(requests, 1),
        "padded batches of 4": [requests[i : i + 4] for i in range(0, len(requests), 4)],
    }
    for budget in CPU_TOKEN_BUDGETS:
        if (batches := by_token_budget(requests, budget)) not in batchings.values():
            batchings[f"sorted, {budget}-token budget"] = batches
    peers = {name: partial(padded, model, batches) for name, batches in batchings.items()}
    methods = {"trainer_rank": partial(ours, TrainerRank(model), requests), **peers}

    found = gradient(model, methods["trainer_rank"])
    expected = gradient(model, methods["one sequence at a time"])
    print(f"  gradient's relative error {(found - expected).norm() / expected.norm():.1e}")
    print_times(median_seconds(methods, rounds))


def print_times(times: dict[str, float]) -> None:
    for name, took in times.items():
        print(f"  {name:42} {took:6.2f} s  {took / times['trainer_rank']:5.2f}x", flush=True)


def compare_hybrid(model: Any, rounds: int) -> None:
    """Padded batches of the shared prompt are slow, so each peer runs once, and is timed then."""
    tiny = [ForwardInput.from_completion([5, 6], [7, 8])]
    rank, padding_rank = TrainerRank(model), TrainerRank(model)
    ours(rank, tiny)  # measures the model and the loss
    why = "the benchmark asks for it"
    with (
        mock.patch.object(PackingCheck, "why_not_packed", return_value=why),
        warnings.catch_warnings(action="ignore"),
    ):
        ours(padding_rank, tiny)

    print("shared")
    requests = Workload(shared_prompt).requests()
    # The first step of this size pages the heap in, which the peers after it would not have to.
    found = gradient(model, partial(ours, rank, requests))
    times = median_seconds({"trainer_rank": partial(ours, rank, requests)}, rounds)
    for name, budget in {"one sequence at a time": 1, "sorted, 2048-token budget": 2048}.items():
        model.zero_grad()
        times[name] = seconds(partial(padded, model, by_token_budget(requests, budget)))
    expected = torch.cat([p.grad.flatten() for p in model.parameters() if p.requires_grad])
    print(f"  gradient's relative error {(found - expected).norm() / expected.norm():.1e}")
    print_times(times)

    for name, lengths in {"ragged": (30, 70, 150, 390), "of one length": (160,) * 4}.items():
        print(f"nothing shared, {name}")
        halves = (torch.randint(40_000, (2, length // 2)) for length in lengths)
        requests = [ForwardInput.from_completion(*both) for both in halves]
        ranks = {"trainer_rank": rank, "trainer_rank, as padded rows": padding_rank}
        methods = {name: partial(ours, timed, requests) for name, timed in ranks.items()}
        print_times(median_seconds(methods, rounds))


class GpuComparison:
    """Times loops one after another, and prints each at once.

    They do not take turns, because each would find the allocator's cache cut up for another's
    sizes. A loop starts from an empty cache, and its first run is not timed.
    """

    def __init__(self, model: Any, loop: Loop, rounds: int) -> None:
        self._model, self._rounds = model, rounds
        self._gradient = gradient(model, loop)  # which also measures the model and the loss
        self.loops: dict[str, Loop] = {}
        self.times: dict[str, float] = {}
        self._time("trainer_rank", loop)

    def add(self, name: str, make: Callable[[], Loop]) -> None:
        """A peer may not be installed, or may not fit on the card."""
        try:
            self._time(name, make())
        except Exception as error:
            print(f"  {name:44} left out: {f'{type(error).__name__}: {error}'.splitlines()[0]:.80}")

    def best(self, prefix: str) -> str:
        names = [name for name in self.times if name.startswith(prefix)]
        if not names:
            raise SystemExit(f"No {prefix} loop could run.")
        return min(names, key=self.times.__getitem__)

    def _time(self, name: str, loop: Loop) -> None:
        gc.collect()
        torch.cuda.empty_cache()
        with PeakTracker(self._gradient.device) as tracker:
            error = (gradient(self._model, loop) - self._gradient).norm() / self._gradient.norm()
        took = statistics.median(seconds(loop) for _ in range(self._rounds))
        self.loops[name], self.times[name] = loop, took
        print(
            f"  {name:44} {took:6.2f} s  {took / self.times['trainer_rank']:5.2f}x  "
            f"{tracker.peak_bytes / 2**30:4.1f} GiB  gradient differs by {error:.1e}",
            flush=True,
        )


def compare_on_gpu(model: Any, requests: list[ForwardInput], rounds: int) -> float:
    """Returns our speed, relative to the best padding-free loop's."""

    def peer(name: str, loop: Loop, batching: Callable[..., Any], budget: int) -> None:
        batches = batching(requests, budget)
        comparison.add(f"{name}, {budget} tokens", lambda: partial(loop, model, batches))

    comparison = GpuComparison(model, partial(ours, TrainerRank(model), requests), rounds)
    peer("sorted and padded", padded, by_token_budget, GPU_TOKEN_BUDGETS[0])
    for budget in GPU_TOKEN_BUDGETS:
        peer("padding-free", padding_free, by_packing, budget)
    best = comparison.best("padding-free")
    for name, head in GPU_HEADS.items():
        comparison.add(f"{best}, {name} head", lambda h=head: partial(comparison.loops[best], h()))
    return comparison.times[comparison.best("padding-free")] / comparison.times["trainer_rank"]


def report_on_gpu(model: Any, name: str, workload: Workload, rounds: int) -> bool:
    """Returns whether it ran. Running out of memory does not keep later workloads from running."""
    requests = workload.requests()
    tokens = sum(len(request.input_tokens) for request in requests)
    print(f"{name}: {len(requests)} requests, {tokens:,} tokens")
    try:
        speed = compare_on_gpu(model, requests, rounds)
    except (torch.OutOfMemoryError, TrainerRankMemoryError) as error:
        print(f"FAILED {name}: {error}")
        return False
    if workload.target is not None and has_values(model.device):  # simulated kernels take no time
        verdict = "met" if speed >= workload.target else "MISSED"
        print(
            f"Target for {name}: {workload.target:.1f} times the best padding-free loop; "
            f"found {speed:.3f}, {verdict}"
        )
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", choices=WORKLOADS["cuda"], help="the CPU has shared and ragged")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", choices=WORKLOADS, default="cpu")
    parser.add_argument("--hybrid", action="store_true", help="a recurrent model, on the CPU")
    args = parser.parse_args()
    if args.hybrid:
        if args.only or args.device != "cpu":
            parser.error("--hybrid has its own workloads, and runs on the CPU")
        print(describe_machine())
        compare_hybrid(random_hybrid_lora_model(), args.rounds)
        return
    chosen = {
        name: workload
        for name, workload in WORKLOADS[args.device].items()
        if args.only in (None, name)
    }
    if not chosen:
        parser.error(f"--only {args.only} needs --device cuda")
    if args.device == "cuda":
        print(describe_machine("cuda"))
        model = random_lora_model("cuda")
        ran = [
            report_on_gpu(model, name, workload, args.rounds) for name, workload in chosen.items()
        ]
        sys.exit(not all(ran))
    print(describe_machine())
    model = load_lora_model()
    for name, workload in chosen.items():
        print(name)
        compare_on_cpu(model, workload.requests(), args.rounds)


if __name__ == "__main__":
    main()
