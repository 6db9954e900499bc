"""Tries every causal LM in the installed transformers, shrunk, against the plain model.

Run `python -m scripts.survey` in the repository's root. With `--media`, it tries the multimodal
ones on images and audio. It fails if a result is wrong, or if this library crashes on a model that
works without it. It downloads nothing.
"""

import argparse
import gc
import os
import sys
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

os.environ["HF_HUB_OFFLINE"] = "1"  # transformers reads this when it is imported

import torch
import transformers

from scripts.survey.finding import Finding, Verdict
from scripts.survey.page import write_page
from scripts.survey.process import in_own_process
from scripts.survey.shrink import model_types, tiny_model
from scripts.survey.trial import trial


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.survey", description=__doc__)
    parser.add_argument("types", nargs="*", help="such as llama; the default is all of them")
    parser.add_argument("--media", action="store_true", help="give them images and audio")
    parser.add_argument("--page", type=Path, help="write this mode's part of the manual's page")
    parser.add_argument("--seconds", type=int, default=120, help="the most for one type")
    parser.add_argument("--gib", type=int, default=4, help="the most memory for one type")
    arguments = parser.parse_args()
    if unknown := sorted(set(arguments.types) - set(model_types(media=arguments.media))):
        kind = "multimodal" if arguments.media else "causal"
        parser.error(f"transformers has no {kind} LM of the type {', '.join(unknown)}")
    if min(arguments.seconds, arguments.gib) < 1:
        parser.error("--seconds and --gib must be at least 1")
    return arguments


def trial_of(name: str, *, media: bool) -> Iterator[Finding]:
    return trial(partial(tiny_model, name, media=media), media=media)


def prepare_to_fork(*, media: bool) -> None:
    """Does once what every trial would otherwise do for itself."""
    torch.set_num_threads(1)  # a pool of threads does not survive a fork
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")
    # Much is imported and checked at its first use.
    list(trial_of("llava" if media else "llama", media=media))
    gc.freeze()


def main() -> int:
    arguments = parse_arguments()
    prepare_to_fork(media=arguments.media)
    findings: dict[str, Finding] = {}
    for name in arguments.types or model_types(media=arguments.media):
        steps = trial_of(name, media=arguments.media)
        findings[name] = in_own_process(steps, arguments.seconds, arguments.gib << 30)
        print(f"{name:<28} {findings[name]}", flush=True)
    counts = Counter(finding.verdict for finding in findings.values())
    verdicts = Verdict.possible(media=arguments.media)
    print(", ".join(f"{verdict.value}: {counts[verdict]}" for verdict in verdicts))
    if arguments.page:
        write_page(arguments.page, findings, media=arguments.media)
    return int(any(verdict.is_our_fault for verdict in counts))


if __name__ == "__main__":
    sys.exit(main())
