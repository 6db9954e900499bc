"""Writes the survey's findings as a page of the manual."""

import re
import textwrap
from collections import defaultdict
from pathlib import Path

import torch
import transformers

from scripts.survey.finding import Finding, Verdict

_INTRODUCTION = """\
# Architectures

This page shows how each causal and multimodal LM in transformers {transformers} runs, on text.
Each was shrunk, given random weights, and trained on a CPU with torch {torch}: with no budget,
with a tight one and in chunks. Its logprobs and gradients had to be the plain model's within 1e-4,
or within 1e-2 at most where a tiny model amplifies rounding.
[The last part](#with-images-and-audio) has the verdicts with images and audio.

The library does not read this list. [The self-check](models.md#the-self-check) decides for each
model, so a checkpoint whose options differ from the defaults may get another verdict.

`python -m scripts.survey --page docs/architectures.md` writes this page, and
`python -m scripts.survey llama qwen3_5` prints the details for those types.
"""
_MEDIA_HEADING = "## With images and audio\n"
_MEDIA_INTRODUCTION = """
Each multimodal LM in transformers {transformers} was also given made-up images and audio: requests
with the same media, with other media under the same tokens, with larger media, and with none.
It trained with no budget and with a tight one, and was compared in the same way, with the gradients
of its encoders. Video was not tried, and nor were towers that need timm, such as Gemma 3n's.

`python -m scripts.survey --media --page docs/architectures.md` writes this part.
"""
_HEADINGS = {
    Verdict.SHARES: "Share prefixes",
    Verdict.PADDED: "Run as padded rows",
    Verdict.OWN_FORWARD: "Run each request in its own forward",
    Verdict.REFUSED: "Refused",
    Verdict.NOT_TRIED: "Not tried",
    Verdict.WRONG: "Wrong",
    Verdict.CRASH: "Crash in this library",
}


def write_page(path: Path, findings: dict[str, Finding], *, media: bool) -> None:
    """Replaces the page's part on text or that on media, and keeps the other."""
    old = path.read_text() if path.exists() else ""
    on_text, heading, on_media = old.partition(_MEDIA_HEADING)
    new = _part(findings, media=media)
    parts = (on_text, new) if media else (new, heading + on_media)
    path.write_text("\n\n".join(part.strip() for part in parts if part) + "\n")


def _part(findings: dict[str, Finding], *, media: bool) -> str:
    groups: dict[Verdict, dict[str, list[str]]] = {kind: defaultdict(list) for kind in Verdict}
    for name, finding in findings.items():
        groups[finding.verdict][_label(finding, media=media)].append(name)
    counts = {verdict: sum(map(len, group.values())) for verdict, group in groups.items()}
    versions = {"torch": torch.__version__.split("+")[0], "transformers": transformers.__version__}
    headings = {verdict: _HEADINGS[verdict] for verdict in Verdict.possible(media=media)}
    introduction = _MEDIA_HEADING + _MEDIA_INTRODUCTION if media else _INTRODUCTION
    lines = [introduction.format(**versions), "| Verdict | Types |", "|---|---|"]
    lines += [f"| {heading} | {counts[verdict]} |" for verdict, heading in headings.items()]
    for verdict, heading in headings.items():
        if groups[verdict]:
            lines += ["", f"{'###' if media else '##'} {heading}"]
        for label, names in sorted(groups[verdict].items(), key=lambda group: -len(group[1])):
            listed = textwrap.fill(
                ", ".join(f"`{name}`" for name in names), break_on_hyphens=False, width=110
            )
            lines += ["", f"**{label}** ({len(names)}):", listed]
    return "\n".join(lines) + "\n"


def _label(finding: Finding, *, media: bool) -> str:
    """What the types in one paragraph have in common. The details in brackets are left out."""
    if finding.verdict is Verdict.SHARES and media:
        return f"Tried with {finding.reason.replace('image', 'images')}"
    if finding.verdict is Verdict.SHARES:
        return "A long request runs in chunks" if finding.chunked else "A request is never chunked"
    if finding.verdict.is_our_fault:
        return "Run the survey on these for the details"
    reason = re.sub(r" \((\w*Error|\w*Exception|over |exit ).*", "", finding.reason)
    return reason[0].upper() + reason[1:]
