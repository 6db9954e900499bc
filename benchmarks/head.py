"""The head's forward and backward beside plain PyTorch: time, and peak memory from the tracker."""

import argparse
from collections.abc import Callable
from functools import partial

import torch
from common import describe_machine, median_seconds
from torch.utils.checkpoint import checkpoint

from trainer_rank import PeakTracker, project_head

Tensor = torch.Tensor


def ours(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return project_head(hidden, weight, target_tokens=targets).target_logprobs


def eager(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return -torch.nn.functional.cross_entropy(hidden @ weight.T, targets, reduction="none")


def chunks(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    parts = zip(hidden.split(512), targets.split(512), strict=True)
    return torch.cat([checkpoint(eager, h, weight, t, use_reentrant=False) for h, t in parts])


METHODS = {"trainer_rank": ours, "full logits": eager, "checkpointed 512-row chunks": chunks}


def compare(rows: int, width: int, vocabulary: int, trained: bool) -> None:
    hidden = torch.randn(rows, width, requires_grad=True)
    weight = (torch.randn(vocabulary, width) * width**-0.5).requires_grad_(trained)
    targets, upstream = torch.randint(vocabulary, (rows,)), torch.randn(rows)

    def step(method: Callable[..., Tensor]) -> None:
        method(hidden, weight, targets).backward(upstream)
        hidden.grad = weight.grad = None

    peaks = {}
    for name, method in METHODS.items():
        with PeakTracker("cpu") as tracker:
            step(method)
        peaks[name] = tracker.peak_bytes
    times = median_seconds({name: partial(step, method) for name, method in METHODS.items()}, 3)
    print("trained head" if trained else "frozen head")
    for name, took in times.items():
        ratio = took / times["trainer_rank"]
        print(f"  {name:28} {took:6.2f} s  {ratio:5.2f}x  {peaks[name] / 2**20:7.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=2048)
    parser.add_argument("--width", type=int, default=576)
    parser.add_argument("--vocabulary", type=int, default=49_152)
    args = parser.parse_args()
    print(describe_machine())
    for trained in (False, True):
        compare(args.rows, args.width, args.vocabulary, trained)


if __name__ == "__main__":
    main()
