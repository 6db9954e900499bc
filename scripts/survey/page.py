"""Writes the survey's findings as a page of the manual."""

import re
import textwrap
from collections import defaultdict

import torch
import transformers

from scripts.survey.finding import Finding, Verdict

_INTRODUCTION = """\
# Architectures

`python -m scripts.survey --page docs/architectures.md` wrote this page, on a CPU with
torch {torch} and transformers {transformers}. The library does not read it: the
[self-check](models.md) decides for each model that it is given. To try only some types, name them,
as in `python -m scripts.survey llama qwen3_5`. That also prints the details of each verdict.

The survey shrinks the default configuration of each causal and multimodal LM by one rule, and gives
it random weights. It trains that model on a prefix tree with no budget and with a tight one, whole
and in chunks. Logprobs and gradients must be the plain model's within 1e-4, in float32. A few tiny
models amplify rounding beyond that. They may differ by four times what a change in the last bit of
their weights does to the plain model, and by 1e-2 at most. A checkpoint whose options differ from
the defaults may get another verdict.

Vision-language and audio models work on text alone. Images and audio are not supported.
"""
_HEADINGS = {
    Verdict.SHARES: "Share prefixes",
    Verdict.PADDED: "Run as padded rows",
    Verdict.REFUSED: "Refused",
    Verdict.NOT_TRIED: "Not tried",
    Verdict.WRONG: "Wrong",
    Verdict.CRASH: "Crash in this library",
}


def page(findings: dict[str, Finding]) -> str:
    groups: dict[Verdict, dict[str, list[str]]] = {one: defaultdict(list) for one in Verdict}
    for name, finding in findings.items():
        groups[finding.verdict][_label(finding)].append(name)
    counts = {verdict: sum(map(len, group.values())) for verdict, group in groups.items()}
    versions = {"torch": torch.__version__.split("+")[0], "transformers": transformers.__version__}
    lines = [_INTRODUCTION.format(**versions), "| Verdict | Types |", "|---|---|"]
    lines += [f"| {heading} | {counts[verdict]} |" for verdict, heading in _HEADINGS.items()]
    for verdict, heading in _HEADINGS.items():
        if groups[verdict]:
            lines += ["", f"## {heading}"]
        for label, names in sorted(groups[verdict].items(), key=lambda group: -len(group[1])):
            listed = textwrap.fill(
                ", ".join(f"`{one}`" for one in names), break_on_hyphens=False, width=110
            )
            lines += ["", f"**{label}** ({len(names)}):", listed]
    return "\n".join(lines) + "\n"


def _label(finding: Finding) -> str:
    """What the types in one paragraph have in common. The details in brackets are left out."""
    if finding.verdict is Verdict.SHARES:
        return "A long request runs in chunks" if finding.chunked else "A request is never chunked"
    if finding.verdict.is_our_fault:
        return "Run the survey on these for the details"
    reason = re.sub(r" \((\w*Error|\w*Exception|over |exit ).*", "", finding.reason)
    return reason[0].upper() + reason[1:]
