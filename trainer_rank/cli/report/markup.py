"""What the page is made of: HTML and SVG elements, figures as text, and the style sheet.

Every string is escaped unless `tag` made it, so nothing in a log can become code on the page.
"""

import html
from collections.abc import Iterable, Sequence

from trainer_rank.utils.sizes import format_bytes

NOTHING = "\N{EN DASH}"
_LONGEST_TEXT = 300


class Markup(str):
    """A string that is already HTML, and so is not escaped again."""


def tag(name: str, *children: str | Iterable[str], **attributes: str | float) -> Markup:
    """One element. Write the attribute `text-anchor` as `text_anchor`, and `class` as `class_`."""
    written = ""
    for key, value in attributes.items():
        text = html.escape(value) if isinstance(value, str) else f"{round(value, 1):g}"
        written += f' {key.rstrip("_").replace("_", "-")}="{text}"'
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def join(*children: str | Iterable[str]) -> Markup:
    """Strings, and iterables of them, one after another."""
    parts = []
    for child in children:
        for text in [child] if isinstance(child, str) else child:
            parts.append(text if isinstance(text, Markup) else html.escape(text))
    return Markup("".join(parts))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: range) -> Markup:
    """A table whose `numeric` columns are aligned to the right."""

    def row(kind: str, cells: Sequence[str]) -> Markup:
        tags = [
            tag(kind, cell, class_="n") if index in numeric else tag(kind, cell)
            for index, cell in enumerate(cells)
        ]
        return tag("tr", tags)

    body = tag("tbody", (row("td", cells) for cells in rows))
    return tag("div", tag("table", tag("thead", row("th", headings)), body), class_="scroll")


def clipped(text: str) -> str:
    """Text from a log, made printable and short enough for a table."""
    text = "".join(c if c.isprintable() else " " for c in text[: _LONGEST_TEXT + 1])
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "\N{HORIZONTAL ELLIPSIS}"


def size(nbytes: int | None) -> str:
    return NOTHING if nbytes is None else format_bytes(nbytes)


def number(value: float | None, form: str = ",.0f") -> str:
    return NOTHING if value is None else format(value, form)


def counted(count: int, singular: str, plural: str | None = None) -> str:
    if count == 1:
        return f"1 {singular}"
    return f"{count:,} {plural or singular + 's'}"


def duration(seconds: float) -> str:
    for limit, decimals in ((1, 2), (10, 1), (60, 0)):
        if seconds < limit:
            return f"{seconds:.{decimals}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


# Each series of a chart has one class, for its shapes and for its key in a legend.
STYLE = """
:root {
  color-scheme: light dark;
  --page: #f5f6f8; --card: #fff; --ink: #182230; --soft: #5d6b7e; --rule: #e2e6ec;
  --blue: #4c86dd; --pale: #c5d8f5; --free: #f0f4fb; --teal: #2a9d8f; --grey: #b7c0cc;
  --amber: #e8a020; --violet: #8a63d2; --red: #d1352b;
}
@media (prefers-color-scheme: dark) {
  :root {
    --page: #0f141b; --card: #171e28; --ink: #e8edf4; --soft: #97a4b6; --rule: #2b3543;
    --blue: #5590e8; --pale: #2d4568; --free: #1c2635; --grey: #5b6878; --red: #f4685e;
  }
}
* { box-sizing: border-box; margin: 0; }
body {
  background: var(--page); color: var(--ink);
  font: 14px/1.45 Inter, system-ui, -apple-system, "Segoe UI", sans-serif;
}
main { max-width: 1170px; margin: auto; padding: 24px; display: grid; gap: 14px; }
main > * { min-width: 0; }
header, .heading {
  display: flex; flex-wrap: wrap; gap: 2px 24px;
  justify-content: space-between; align-items: baseline;
}
h1 { font-size: 22px; font-weight: 650; letter-spacing: -.01em; }
h1, h2 { overflow-wrap: anywhere; }
h1 span { margin-left: 6px; font-weight: 400; color: var(--soft); }
h2, summary { font-size: 14px; font-weight: 600; }
summary { cursor: pointer; }
header p, .note, .tile p, .heading p { color: var(--soft); }
.note, .tile p, .heading p { font-size: 12px; }
.note { margin-top: 8px; }
section, .tile, .warning {
  background: var(--card); border: 1px solid var(--rule); border-radius: 10px; padding: 16px 20px;
}
.warning { border-color: var(--amber); border-left-width: 5px; padding: 8px 16px; }
.tiles { display: grid; gap: 14px; grid-template-columns: repeat(auto-fit, minmax(144px, 1fr)); }
.tile { padding: 12px 14px; }
.tile h2 { font-size: 12px; font-weight: 500; color: var(--soft); }
.tile b { font-size: 23px; font-weight: 620; letter-spacing: -.02em; }
.alarm p, td b { color: var(--red); font-weight: 550; }
.scroll + .heading, summary + *, .scroll + details { margin-top: 10px; }
svg { display: block; width: 100%; min-width: 960px; }
svg text { font-size: 11px; fill: var(--soft); }
svg .strong { fill: var(--ink); }
.hover rect { fill: transparent; }
.hover rect:hover { fill: var(--ink); opacity: .08; }
path { fill: var(--color); }
path.grid, path.tick, path.predicted, path.available, path.budget {
  fill: none; stroke: var(--color);
}
path.predicted { stroke-width: 2; }
path.budget { stroke-width: 1.4; stroke-dasharray: 6 4; }
.grid { --color: var(--rule); }
.free { --color: var(--free); }
.tick, .by-items, .children { --color: var(--grey); }
.available, .by-other { --color: var(--soft); }
.predicted, .budget { --color: var(--ink); }
.measured, .by-memory, .computed { --color: var(--blue); }
.asked, .by-speed, .step { --color: var(--pale); }
.speed, .by-padding { --color: var(--teal); }
.replayed, .retried, .by-loss_unknown { --color: var(--amber); }
.recomputed, .by-max_child_tokens { --color: var(--violet); }
.bad { --color: var(--red); }
.key { display: inline-block; }
.key + .key { margin-left: 16px; }
.key i {
  display: inline-block; width: 10px; height: 10px; margin-right: 6px; border-radius: 2px;
  background: var(--color);
}
.key .predicted, .key .available, .key .budget {
  width: 16px; height: 0; border-top: 2px solid var(--color); border-radius: 0;
  background: none; vertical-align: middle;
}
.key .available { border-top-width: 1px; }
.key .budget { border-top-style: dashed; }
.key .marker { clip-path: polygon(0 0, 100% 0, 50% 100%); border-radius: 0; }
.scroll { overflow-x: auto; }
table { width: 100%; border-collapse: collapse; font-size: 12.5px; margin-top: 6px; }
th { color: var(--soft); font-weight: 500; }
th, td { padding: 6px 16px 6px 0; text-align: left; vertical-align: top; white-space: nowrap; }
td { border-top: 1px solid var(--rule); }
td:last-child:not(.n) { white-space: normal; width: 100%; min-width: 240px; color: var(--soft); }
.n { text-align: right; font-variant-numeric: tabular-nums; }
@media (max-width: 600px) {
  main { padding: 12px; }
  section { padding: 12px; }
}
"""
