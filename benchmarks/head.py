"""The head beside its peers: forward and backward, with a random upstream gradient for each row.

Parts:
  frozen, trained  time and peak memory of every installed peer, and of the bare matmuls
  rows             what ten times the rows add to the peak
  outputs          what an entropy and a top-20 add to the forward
  error            the error in bfloat16 against float64, beside plain PyTorch's
"""

import argparse
import json
import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from common import describe_machine, seconds
from head_peers import PEERS, Method, eager
from torch import Tensor

from trainer_rank import PeakTracker, project_head
from trainer_rank.head.kernels import status

MIB = 2**20
OURS, BARE = "trainer_rank", "bare matmuls"
PARTS = ("frozen", "trained", "rows", "outputs", "error")
SIZES = {"cpu": (2048, 576, 49_152, "float32"), "cuda": (8192, 4096, 151_936, "bfloat16")}


@dataclass(frozen=True)
class Case:
    device: torch.device
    dtype: torch.dtype
    rows: int
    width: int
    vocabulary: int
    rounds: int

    def operands(self, *, trained: bool) -> tuple[Tensor, ...]:
        """Hidden, weight, targets, and the upstream gradient."""
        torch.manual_seed(0)
        with self.device:
            hidden = torch.randn(self.rows, self.width, dtype=self.dtype)
            weight = torch.randn(self.vocabulary, self.width, dtype=self.dtype)
            weight.mul_(self.width**-0.5).requires_grad_(trained)
            targets = torch.randint(self.vocabulary, (self.rows,))
            return hidden.requires_grad_(), weight, targets, torch.randn(self.rows)

    def seconds(self, function: Callable[[], object]) -> float:
        def finished(function: Callable[[], object]) -> None:
            function()
            if self.device.type == "cuda":
                torch.cuda.synchronize(self.device)

        finished(lambda: None)
        return seconds(partial(finished, function))


def ours(hidden: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return project_head(hidden, weight, target_tokens=targets).target_logprobs


def step(method: Method, operands: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The logprobs and the gradients."""
    logprobs = method(*operands[:3])
    leaves = [tensor for tensor in operands[:2] if tensor.requires_grad]
    return logprobs.detach(), *torch.autograd.grad(logprobs, leaves, operands[3].to(logprobs.dtype))


def measure(case: Case, run: Callable[[], tuple[Tensor, ...]]) -> tuple[float, float]:
    """Seconds, and the peak in MiB beyond the outputs and gradients."""
    results: list[Tensor] = []
    # Autograd's thread for a GPU may still hold the last run's gradients. It would free them inside
    # this measurement, and so lower it.
    torch.ones((), device=case.device, requires_grad=True).neg().backward()
    with PeakTracker(case.device) as tracker:
        took = case.seconds(lambda: results.extend(run()))
    return took, (tracker.peak_bytes - sum(result.nbytes for result in results)) / MIB


def bare_matmuls(hidden: Tensor, weight: Tensor) -> Callable[[], tuple[Tensor, ...]]:
    """The fewest that any method needs, whole, into memory that is already there."""
    hidden, trained, weight = hidden.detach(), weight.requires_grad, weight.detach()
    logits = hidden.new_zeros(len(hidden), len(weight))
    matmuls = [(hidden, weight.T, logits), (logits, weight, torch.zeros_like(hidden))]
    if trained:
        matmuls.append((logits.T, hidden, torch.zeros_like(weight)))

    def run() -> tuple[Tensor, ...]:
        for left, right, out in matmuls:
            torch.mm(left, right, out=out)
        return ()

    return run


def relative_errors(found: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> list[float]:
    pairs = zip(found, expected, strict=True)
    return [float((a.to(b.dtype) - b).norm() / b.norm()) for a, b in pairs]


def against_peers(case: Case, peers: list[str], *, trained: bool) -> dict[str, Any]:
    operands = case.operands(trained=trained)
    runs = {OURS: partial(step, ours, operands), BARE: bare_matmuls(*operands[:2])}
    expected, left_out = runs[OURS](), {}
    for name in peers:
        try:
            method = PEERS[name]()
            run = partial(step, method, operands)
            # A first call compiles or imports, and shows a peer that ignores the upstream gradient.
            if case.device.type == "cuda" or name == "compiled":
                errors = relative_errors(run(), expected)
            else:
                small = replace(case, rows=16, vocabulary=256).operands(trained=trained)
                errors = relative_errors(step(method, small), step(ours, small))
            if not all(error < 0.1 for error in errors):
                raise ValueError("its results differ")
            runs[name] = run
        except Exception as error:
            left_out[name] = f"{type(error).__name__}: {error}".partition("\n")[0][:120]
    del expected

    # The methods take turns. On the CPU, a peer far behind the best is timed only once.
    samples = {name: [measure(case, run)] for name, run in runs.items()}
    rivals = [name for name in runs if name not in (OURS, BARE)]
    behind = 1.5 * min((samples[name][0][0] for name in rivals), default=float("inf"))
    for _ in range(case.rounds - 1):
        for name, run in runs.items():
            if case.device.type == "cuda" or name not in rivals or samples[name][0][0] < behind:
                samples[name].append(measure(case, run))

    times = {name: statistics.median(took for took, _ in some) for name, some in samples.items()}
    methods = {
        name: {"seconds": times[name], "extra_mib": some[-1][1], "rounds": len(some)}
        for name, some in samples.items()
    }
    for name, took in times.items():
        memory = "" if name == BARE else f"{methods[name]['extra_mib']:8.1f} MiB"
        print(f"  {name:25} {took:8.4f} s {took / times[OURS]:6.2f}x {memory}")
    for name, reason in left_out.items():
        print(f"  {name:25} left out: {reason}")
    summary = {"over_bare_matmuls": times[OURS] / times[BARE]}
    print(f"  {OURS} / {3 if trained else 2} {BARE}: {summary['over_bare_matmuls']:.2f}")
    if rivals:
        best = min(rivals, key=times.__getitem__)
        summary |= {"best_peer": best, "speedup": times[best] / times[OURS]}
        print(f"  best peer ({best}) / {OURS}: {summary['speedup']:.2f}")
    return {"methods": methods, "left_out": left_out, **summary}


def more_rows(case: Case) -> dict[str, Any]:
    found = {}
    for name, trained in (("frozen", False), ("trained", True)):
        few, many = (
            measure(case, partial(step, ours, sized.operands(trained=trained)))[1]
            for sized in (case, replace(case, rows=10 * case.rows))
        )
        per_row = (many - few) * MIB / (9 * case.rows)
        found[name] = {"extra_mib": few, "extra_mib_at_ten_times": many, "bytes_per_row": per_row}
        print(
            f"  {name:8} {few:.1f} MiB, then {many:.1f} MiB: {per_row:.0f} bytes a row, "
            f"or {per_row / case.width:.2f} for each hidden unit"
        )
    return found


@torch.no_grad()
def more_outputs(case: Case) -> dict[str, Any]:
    hidden, weight, targets, _ = case.operands(trained=False)
    plain = partial(project_head, hidden, weight, target_tokens=targets)
    runs = plain, partial(plain, entropy=True, top_k=20)
    rounds = [[case.seconds(run) for run in runs] for _ in range(case.rounds + 1)][1:]
    without, both = (statistics.median(times) for times in zip(*rounds, strict=True))
    print(f"  targets {without:.4f} s, with entropy and top-20 {both:.4f} s: {both / without:.2f}x")
    return {"targets_seconds": without, "all_seconds": both, "ratio": both / without}


def bfloat16_error(case: Case) -> dict[str, Any]:
    """Few rows, as 16-bit matmuls are slow on most CPUs. Half the targets are the likeliest."""
    case = replace(case, dtype=torch.bfloat16, rows=32 if case.device.type == "cpu" else 256)
    found = {}
    for name, trained in (("frozen", False), ("trained", True)):
        hidden, weight, targets, upstream = case.operands(trained=trained)
        hidden.detach().mul_(4)
        wide = [t.detach().double().requires_grad_(t.requires_grad) for t in (hidden, weight)]
        targets[::2] = (wide[0] @ wide[1].T).argmax(1)[::2]
        expected = step(
            lambda h, w, t: (h @ w.T).log_softmax(1).gather(1, t[:, None])[:, 0],
            (*wide, targets, upstream),
        )
        for label, method in ((OURS, ours), ("eager", eager)):
            errors = relative_errors(step(method, (hidden, weight, targets, upstream)), expected)
            named = dict(zip(("logprobs", "hidden", "weight"), errors, strict=False))
            found[f"{name} {label}"] = named
            print(f"  {name:8} {label:13}", *(f"{k} {v:.2e} " for k, v in named.items()))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--device", type=torch.device, default=torch.device("cpu"))
    for index, name in enumerate(("--rows", "--width", "--vocabulary", "--dtype")):
        defaults = f"{SIZES['cpu'][index]} on the CPU, {SIZES['cuda'][index]} on a GPU"
        parser.add_argument(name, type=type(SIZES["cpu"][index]), help=defaults)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--peers", nargs="*", choices=PEERS, default=list(PEERS))
    parser.add_argument("--json", type=Path, help="also write the figures to this file")
    args = parser.parse_args()
    given = args.rows, args.width, args.vocabulary, args.dtype
    *sizes, dtype = (a or b for a, b in zip(given, SIZES[args.device.type], strict=True))
    case = Case(args.device, getattr(torch, dtype), *sizes, args.rounds)

    machine = describe_machine(str(case.device)).rpartition(",")[0]  # without its dtype
    report = {"machine": machine, "kernels": status(case.device), "dtype": dtype}
    report |= dict(zip(("rows", "width", "vocabulary"), sizes, strict=True))
    print(f"{machine}; {report['kernels']}")
    print("{} rows, hidden size {}, vocabulary {},".format(*sizes), dtype)
    print("Memory is the peak beyond outputs and gradients.")
    parts = {
        "frozen": partial(against_peers, peers=args.peers, trained=False),
        "trained": partial(against_peers, peers=args.peers, trained=True),
        "rows": more_rows,
        "outputs": more_outputs,
        "error": bfloat16_error,
    }
    report["parts"] = {}
    for name in args.parts:
        print(name, flush=True)
        report["parts"][name] = parts[name](case)
        if args.json:
            args.json.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
