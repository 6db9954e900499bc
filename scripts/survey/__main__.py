"""Tries every causal LM in the installed transformers, shrunk, against the plain model.

Run `python -m scripts.survey` in the repository's root. It fails if a result is wrong, or if this
library crashes on a model that works without it. It downloads nothing.
"""

import argparse
import gc
import os
import sys
import warnings
from collections import Counter
from functools import partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # transformers reads this when it is imported

import torch
import transformers

from scripts.survey.finding import Finding, Verdict
from scripts.survey.page import page
from scripts.survey.process import in_own_process
from scripts.survey.shrink import model_types, tiny_model
from scripts.survey.trial import trial


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.survey", description=__doc__)
    parser.add_argument("types", nargs="*", help="such as llama; the default is all of them")
    parser.add_argument("--page", type=Path, help="write the manual's page to this file")
    parser.add_argument("--seconds", type=int, default=120, help="the most for one type")
    parser.add_argument("--gib", type=int, default=4, help="the most memory for one type")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.types) - set(model_types())):
        parser.error(f"transformers has no causal LM of the type {', '.join(unknown)}")
    if min(arguments.seconds, arguments.gib) < 1:
        parser.error("--seconds and --gib must be at least 1")
    return arguments


def prepare_to_fork() -> None:
    """Does once what every trial would otherwise do for itself."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    list(trial(partial(tiny_model, "llama")))  # much is imported and checked at its first use
    gc.freeze()


def main() -> int:
    arguments = parse_arguments()
    prepare_to_fork()
    findings: dict[str, Finding] = {}
    for name in arguments.types or model_types():
        steps = trial(partial(tiny_model, name))
        findings[name] = in_own_process(steps, arguments.seconds, arguments.gib << 30)
        print(f"{name:<28} {findings[name]}", flush=True)
    counts = Counter(finding.verdict for finding in findings.values())
    print(", ".join(f"{verdict.value}: {counts[verdict]}" for verdict in Verdict))
    if arguments.page:
        arguments.page.write_text(page(findings))
    return int(any(verdict.is_our_fault for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
