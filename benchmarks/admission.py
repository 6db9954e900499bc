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
        group = [
            outcome
            for outcome in outcomes
            if low < outcome.needed_bytes / outcome.budget_bytes <= high
        ]
        print(
            f"  {len(group):5} calls need {label:12} ran out of memory: "
            f"{sum(outcome.ran_out for outcome in group)}, "
            f"refused: {sum(outcome.refused for outcome in group)} "
            f"({sum(outcome.refused_late for outcome in group)} after a micro-batch had run)"
        )
    for outcome in outcomes:
        if outcome.broke_the_promise or outcome.wrongly_refused:
            print(f"    {'ran out' if outcome.ran_out else 'refused'}: {outcome.workload}")


def report_predictions(name: str, batches: list[dict[str, Any]]) -> None:
    if not batches:
        return
    ratios = np.array([batch["predicted_bytes"] / batch["peak_bytes"] for batch in batches])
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
    workloads = [replace(workload, loss=args.loss or workload.loss) for workload in workloads]
    print(describe_machine())

    # Bytes do not depend on what else runs, so each core takes workloads of its own.
    context = multiprocessing.get_context("spawn")
    with context.Pool(torch.get_num_threads(), torch.set_num_threads, [1]) as pool:
        runs, faults = [], []
        for calls in pool.imap_unordered(partial(run, calls=args.calls), workloads):
            runs.append(calls)
            if any(outcome.broke_the_promise or outcome.wrongly_refused for outcome in calls):
                faults.append(calls[0].workload.seed)
            print(f"{len(runs)} workloads, faults in seeds {faults}", end="\r", file=sys.stderr)
        filled = workloads[: max(1, args.count // 5)]
        fills = pool.map(fill, filled, 1)

    cold, later = [calls[0] for calls in runs], [outcome for calls in runs for outcome in calls[1:]]
    report_promise("From cold", cold)
    report_promise("Later calls, with other lengths", later)
    print("Predictions before the margin")
    for name, outcomes in (("the first call", cold), ("later calls", later)):
        report_predictions(name, [batch for outcome in outcomes for batch in outcome.batches])
    for loss in LOSSES:
        with_it = (outcome for outcome in cold + later if outcome.workload.loss == loss)
        report_predictions(loss, [batch for outcome in with_it for batch in outcome.batches])
    print("The largest micro-batch's share of the budget, with many small items, from cold")
    print(f"  {len(fills)} workloads: lowest {min(fills):.1%}, median {np.median(fills):.1%}")
    for workload, share in zip(filled, fills, strict=True):
        if share < 0.8:
            print(f"    {share:.1%}: {workload}")


if __name__ == "__main__":
    main()
