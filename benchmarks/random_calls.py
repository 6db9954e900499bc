"""The seeded property test, for as many calls as one likes.

Target: no call gives other outputs or gradients than the plain model, and none passes its budget.
"""

import argparse
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import torch
import transformers

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.random_calls import Scenario

WAYS = ("recomputed_layers", "replayed_count", "chunk_count", "offloaded_bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--calls", type=int, default=1000, help="refused ones do not count")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    args = parser.parse_args()
    torch.backends.cudnn.allow_tf32 = False  # or a hybrid's convolution would round to 10 bits
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()

    counts, highest = Counter[str](), 0.0
    seed, start = args.first_seed, time.process_time()
    while counts["admitted"] < args.calls:
        for call in Scenario(seed, args.device).calls():
            counts["refused" if call.refusal else "admitted"] += 1
            counts["wrong"] += bool(call.wrong)
            counts["over budget"] += call.is_over_budget
            counts.update(way for way in WAYS if any(record.get(way) for record in call.records))
            share = call.peak_bytes / call.budget_bytes if call.budget_bytes else 0
            highest = max(highest, share)
            if call.wrong or call.is_over_budget:
                fault = call.wrong or f"{share:.3f} times its budget of {call.budget_bytes}"
                print(f"{call.description}: {fault}", flush=True)
        progress = (
            f"{counts['admitted']} calls in {time.process_time() - start:.0f} s, to seed {seed}"
        )
        print(progress, end="\r", file=sys.stderr)
        seed += 1

    seconds = (time.process_time() - start) / counts["admitted"]
    print(f"Seeds {args.first_seed} to {seed - 1}, {seconds:.2f} CPU seconds an admitted call")
    print(f"Calls: {', '.join(f'{count} {name}' for name, count in counts.items())}")
    print(f"The highest peak was {highest:.3f} times its budget")
    sys.exit(bool(counts["wrong"] or counts["over budget"]))


if __name__ == "__main__":
    main()
