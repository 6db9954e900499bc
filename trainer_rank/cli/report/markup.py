"""Builds HTML and SVG, and formats numbers for them.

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
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_value(value)}"'
        for key, value in attributes.items()
    )
    return Markup(f"<{name}{written}>{join(*children)}</{name}>")


def join(*children: str | Iterable[str]) -> Markup:
    parts = (p for child in children for p in ([child] if isinstance(child, str) else child))
    return Markup("".join(p if isinstance(p, Markup) else html.escape(p) for p in parts))


def table(headings: Sequence[str], rows: Iterable[Sequence[str]], numeric: range) -> Markup:
    """A table whose `numeric` columns are aligned to the right."""

    def row(kind: str, cells: Sequence[str]) -> Markup:
        aligned = ({"class_": "n"} if index in numeric else {} for index in range(len(cells)))
        return tag("tr", (tag(kind, cell, **a) for cell, a in zip(cells, aligned, strict=True)))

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


def counted(count: int, one: str, many: str = "") -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f} s"
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def _value(value: str | float) -> str:
    return html.escape(value) if isinstance(value, str) else f"{round(value, 1):g}"
