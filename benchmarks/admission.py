"""Random workloads on the tiny architectures, each on a device that is the size of its budget.

Each draws one of ten losses, and makes six calls with new lengths, the first from cold.

Targets: none runs out of memory when each item and its own loss fit; none is refused that needs at
most 75% of its budget; with the light loss, 95% of predictions are within 5%, and with many small
items the largest micro-batch uses 80% of the budget.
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
from tests.losses import LOSSES
from tests.workloads import Outcome, Workload, fill, run


def report_promise(name: str, outcomes: list[Outcome]) -> None:
    """Calls are grouped by what they need, as a fraction of their budget."""
    print(name)
    for label, low, high in (("at most 75%", 0, 0.75), ("75% to 100%", 0.75, 1), ("more", 1, 9)):
        group = [one for one in outcomes if low < one.needed_bytes / one.budget_bytes <= high]
        print(
            f"  {len(group):5} calls need {label:12} ran out of memory: "
            f"{sum(one.ran_out for one in group)}, refused: {sum(one.refused for one in group)} "
            f"({sum(one.refused_late for one in group)} after a micro-batch had run)"
        )
    for one in outcomes:
        if one.broke_the_promise or one.wrongly_refused:
            print(f"    {'ran out' if one.ran_out else 'refused'}: {one.workload}")


def report_predictions(name: str, batches: list[dict[str, Any]]) -> None:
    if not batches:
        return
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
    parser.add_argument("--calls", type=int, default=6)
    parser.add_argument("--loss", choices=LOSSES, help="this one for every workload")
    parser.add_argument(
        "--heavy-loss", dest="loss", action="store_const", const="Jensen-Shannon", help="that one"
    )
    args = parser.parse_args()
    workloads = [Workload.draw(args.first_seed + index) for index in range(args.count)]
    workloads = [replace(one, loss=args.loss or one.loss) for one in workloads]
    print(describe_machine())

    # Bytes do not depend on what else runs, so each core takes workloads of its own.
    context = multiprocessing.get_context("spawn")
    with context.Pool(torch.get_num_threads(), torch.set_num_threads, [1]) as pool:
        runs, faults = [], []
        for calls in pool.imap_unordered(partial(run, calls=args.calls), workloads):
            runs.append(calls)
            if any(one.broke_the_promise or one.wrongly_refused for one in calls):
                faults.append(calls[0].workload.seed)
            print(f"{len(runs)} workloads, faults in seeds {faults}", end="\r", file=sys.stderr)
        filled = workloads[: max(1, args.count // 5)]
        fills = pool.map(fill, filled, 1)

    cold, later = [calls[0] for calls in runs], [one for calls in runs for one in calls[1:]]
    report_promise("From cold", cold)
    report_promise("Later calls, with other lengths", later)
    print("Predictions before the margin")
    for name, outcomes in (("the first call", cold), ("later calls", later)):
        report_predictions(name, [batch for one in outcomes for batch in one.batches])
    for loss in LOSSES:
        with_it = (one for one in cold + later if one.workload.loss == loss)
        report_predictions(loss, [batch for one in with_it for batch in one.batches])
    print("The largest micro-batch's share of the budget, with many small items, from cold")
    print(f"  {len(fills)} workloads: lowest {min(fills):.1%}, median {np.median(fills):.1%}")
    for workload, share in zip(filled, fills, strict=True):
        if share < 0.8:
            print(f"    {share:.1%}: {workload}")


if __name__ == "__main__":
    main()
