"""Random workloads on the tiny architectures, each on a device that is the size of its budget.

Targets: none exceeds its budget; none is refused that needs at most 75% of it; 95% of predictions
are within 5%; with many small items, the largest micro-batch uses 80% of the budget.
"""

import argparse
import multiprocessing
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from common import describe_machine

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.workloads import Outcome, Workload, fill, run


def report_promise(outcomes: list[Outcome]) -> None:
    fitting = [one for one in outcomes if one.needed_bytes <= 0.75 * one.budget_bytes]
    print(f"  {len(outcomes)} calls, of which {len(fitting)} need at most 75% of their budget")
    print(f"  refused, of the others: {sum(o.refused and not o.wrongly_refused for o in outcomes)}")
    faults = {
        "exceeded the budget": [one for one in outcomes if one.ran_out],
        "refused, of those that need at most 75%": [one for one in fitting if one.refused],
    }
    for name, found in faults.items():
        print(f"  {name}: {len(found)}")
        for one in found:
            print(f"    {one.workload}")


def report_predictions(name: str, batches: list[dict[str, Any]]) -> None:
    ratios = np.array([one["predicted_bytes"] / one["peak_bytes"] for one in batches])
    low, median, high = np.quantile(ratios, [0, 0.5, 0.95])
    print(
        f"  {name:32} {len(ratios):5}  within 5%: {np.mean(abs(ratios - 1) <= 0.05):6.1%}  "
        f"predicted / measured: lowest {low:.3f}, median {median:.3f}, 95th centile {high:.3f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--heavy-loss", action="store_true", help="one with large temporaries")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + args.count)
    workloads = [replace(Workload.draw(seed), heavy_loss=args.heavy_loss) for seed in seeds]
    print(describe_machine())

    # Bytes do not depend on what else runs, so each core takes workloads of its own.
    context = multiprocessing.get_context("spawn")
    with context.Pool(torch.get_num_threads(), torch.set_num_threads, [1]) as pool:
        pairs = []
        for pair in pool.imap_unordered(partial(run, calls=2), workloads):
            pairs.append(pair)
            faults = sum(one.ran_out or one.wrongly_refused for done in pairs for one in done)
            print(f"{len(pairs)} workloads, {faults} faults", end="\r", file=sys.stderr)
        cold, warm = zip(*pairs, strict=True)
        fills = pool.map(fill, workloads[: max(1, args.count // 5)], 1)

    for name, outcomes in (("From cold", cold), ("A second call, with other lengths", warm)):
        print(name)
        report_promise(list(outcomes))
    print("Predictions before the margin")
    first, second = ([b for one in outcomes for b in one.batches] for outcomes in (cold, warm))
    report_predictions("all micro-batches", first + second)
    report_predictions("the first call", first)
    report_predictions("the second call", second)
    report_predictions("cold starts", [b for b in first + second if b["cold_start"]])
    report_predictions("the others", [b for b in first + second if not b["cold_start"]])
    report_predictions(
        "split or replayed", [b for b in first + second if b["subforward_count"] > 1]
    )
    report_predictions("over 2,000 rows", [b for b in first + second if b["packed_tokens"] > 2000])
    print("The largest micro-batch's share of the budget, with many small items")
    print(f"  {len(fills)} workloads: lowest {min(fills):.1%}, median {np.median(fills):.1%}")
    for workload, share in zip(workloads, fills, strict=False):
        if share < 0.8:
            print(f"    {share:.1%}: {workload}")


if __name__ == "__main__":
    main()
