"""Counts operator calls, launches, waits and the host's time on the simulated card.

    scripts/simulate-gpu benchmarks/operators.py

The peer is the plain model on one sequence with as many rows. A layer's counts are the difference
between a model of four layers and one of two, halved, for one forward and backward. The models have
Qwen3-0.6B's widths, and every weight is trained: LoRA would add the same calls to both sides.

The second table has whole GRPO steps of Qwen3-8B with LoRA, beside the plain model on the rows of
each micro-batch, with no head and nothing recomputed. No kernel runs, so the time is all the
host's. It is a mean, which includes Python's garbage collection.
"""

import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import simulated_card
from simulated_card.models import qwen3
from trainer_rank import ForwardInput, TrainerRank

TARGET = 1.15  # a layer's operator calls over the plain model's, for the first three workloads
FEW_LAYERS, MORE_LAYERS = 2, 4
TIMED_STEPS = 15


class Workload(NamedTuple):
    groups: int
    size: int
    prompt: int
    completion: int
    window: int | None = None

    def requests(self) -> list[ForwardInput]:
        rng = np.random.default_rng(0)
        prompts = rng.integers(10, 150_000, (self.groups, self.prompt))
        return [
            ForwardInput.from_completion(prompt, rng.integers(10, 150_000, self.completion))
            for prompt in prompts
            for _ in range(self.size)
        ]


WORKLOADS = {
    "16 groups of 8, 512 + 256": Workload(16, 8, 512, 256),
    "200 unrelated, 64 + 64": Workload(200, 1, 64, 64),
    "16 groups of 8, window of 512": Workload(16, 8, 512, 256, window=512),
    "16 groups of 8, 512 + 64": Workload(16, 8, 512, 64),
    "1 group of 16, 8,192 + 64": Workload(1, 16, 8192, 64),
    "the same, window of 4,096": Workload(1, 16, 8192, 64, window=4096),
}
STEPS = {
    "6 groups of 8, 512 + 256": Workload(6, 8, 512, 256),
    "1 group of 8, 512 + 256": Workload(1, 8, 512, 256),
}


class OperatorCounter(TorchDispatchMode):
    """Counts every call that reaches PyTorch's dispatcher below autograd, views included."""

    calls = 0

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.calls += 1
        return operator(*args, **kwargs or {})


def count(step: Callable[[], None]) -> np.ndarray:
    """The operator calls, launches and waits of a step that has run before."""
    step()
    with simulated_card.counting() as counts:
        step()
    with OperatorCounter() as operators:
        step()
    return np.array([operators.calls, counts.launches, counts.synchronizations])


def ours_and_plain(workload: Workload, layers: int) -> np.ndarray:
    kind = "sliding_attention" if workload.window else "full_attention"
    window = {"use_sliding_window": bool(workload.window), "sliding_window": workload.window}
    model = qwen3("0.6B", num_hidden_layers=layers, layer_types=[kind] * layers, **window)
    rank, item = TrainerRank(model), workload.requests()
    rows = 0

    def ours() -> None:
        nonlocal rows
        for batch in rank.forward_micro_batches([item]):
            assert batch.stats.subforward_count == 1
            rows = batch.stats.packed_tokens
            torch.cat([output.target_logprobs for output in batch.outputs[0]]).sum().backward()

    return np.stack([count(ours), count(lambda: plain(model, [rows]))])


def plain(model: Any, batches: list[int]) -> None:
    for rows in batches:
        tokens = torch.zeros(1, rows, dtype=torch.int64, device="cuda")
        model(tokens, use_cache=False, logits_to_keep=1).logits.sum().backward()


def host_cost(step: Callable[[], None]) -> np.ndarray:
    """A step's launches, waits and milliseconds."""
    with simulated_card.counting() as counts:
        start = time.process_time()
        step()
        took = time.process_time() - start
    return np.array([counts.launches, counts.synchronizations, 1000 * took])


def step_cells(model: Any, rank: TrainerRank, workload: Workload) -> list[str]:
    requests, size = workload.requests(), workload.size
    groups = [requests[start : start + size] for start in range(0, len(requests), size)]
    batches: list[int] = []

    def ours() -> None:
        batches.clear()
        for batch in rank.forward_micro_batches(groups):
            batches.append(batch.stats.packed_tokens)
            outputs = [output for group in batch.outputs for output in group]
            torch.cat([output.target_logprobs for output in outputs]).sum().backward()

    # They take turns, so that a slow spell of the machine falls on both. The first is not counted.
    steps = ours, lambda: plain(model, batches)
    turns = [[host_cost(step) for step in steps] for _ in range(1 + TIMED_STEPS)]
    pairs = np.mean(turns[1:], axis=0).T
    return [str(len(batches)), *(f"{found:.0f} / {limit:.0f}" for found, limit in pairs)]


def main() -> None:
    print(f"The {torch.cuda.get_device_name()}, torch {torch.__version__}, bfloat16")
    print(f"A layer's operator calls should be at most {TARGET} times the plain model's.\n")
    print("| Workload | A layer's operators | Its launches | The child's other operators | Waits |")
    print("|---|---|---|---|---|")
    for name, workload in WORKLOADS.items():
        few, more = (ours_and_plain(workload, layers) for layers in (FEW_LAYERS, MORE_LAYERS))
        ours, peer = (more - few) / (MORE_LAYERS - FEW_LAYERS)
        ratios = [f"{ours[i]:.0f} / {peer[i]:.0f} = {ours[i] / peer[i]:.2f}" for i in range(2)]
        others = few[0, 0] - FEW_LAYERS * ours[0]
        print(f"| {name} | {' | '.join(ratios)} | {others:.0f} | {more[0, 2]} |", flush=True)

    print("\n| Step, ours / plain | Micro-batches | Launches | Waits | The host's milliseconds |")
    print("|---|---|---|---|---|")
    model = qwen3("8B", lora=True)
    rank = TrainerRank(model)
    for name, workload in STEPS.items():
        print(f"| {name} | {' | '.join(step_cells(model, rank, workload))} |", flush=True)


if __name__ == "__main__":
    main()
