"""The page: one file, with no script, and a policy that forbids it to load anything."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

from trainer_rank.cli.report.charts import (
    NOTHING,
    Markup,
    Timeline,
    clipped,
    counted,
    duration,
    join,
    limit_class,
    number,
    size,
    table,
    tag,
)
from trainer_rank.cli.report.records import CLOSE, Record, Summary, Trouble

# MERGED The page's style sheet. A series has one class, for its shapes and for its key in a legend.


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
.tiles { display: grid; gap: 14px; grid-template-columns: repeat(auto-fit, minmax(160px, 1fr)); }
.tile { padding: 12px 14px; }
.tile h2 { font-size: 12px; font-weight: 500; color: var(--soft); }
.tile b { font-size: 26px; font-weight: 620; letter-spacing: -.02em; }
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
.asked, .by-speed { --color: var(--pale); }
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


# MERGED The ways in which a plan spends time to save memory, and how often a run took each.


class Saving(NamedTuple):
    label: str
    amount: Callable[[Record], int]
    words: Callable[[int], str]
    price: str


_SAVINGS = (
    Saving(
        "Recomputed",
        lambda record: record.recomputed_layers,
        lambda count: counted(count, "layer"),
        "Those layers ran their forward again in backward.",
    ),
    Saving(
        "Replayed",
        lambda record: record.replayed_count,
        lambda count: counted(count, "child", "children"),
        "Those children ran their whole forward again in backward.",
    ),
    Saving(
        "Chunked",
        lambda record: record.chunk_count,
        lambda count: counted(count, "chunk"),
        "A request or a group ran in parts, each from the state of the earlier ones.",
    ),
    Saving(
        "Offloaded",
        lambda record: record.offloaded_bytes,
        size,
        "The chunks' state waited in host memory or in files.",
    ),
)


def savings_table(ran: Sequence[Record]) -> Markup | None:
    """A row for each way that any of these micro-batches took, or None if they took none."""
    rows = []
    for saving in _SAVINGS:
        if amounts := [amount for amount in map(saving.amount, ran) if amount]:
            share, most = f"{len(amounts) / len(ran):.0%}", saving.words(max(amounts))
            rows.append([saving.label, number(len(amounts)), share, most, saving.price])
    headings = ["", "Micro-batches", "Share", "Most in one", ""]
    return table(headings, rows, range(1, 4)) if rows else None


_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    '<meta http-equiv="Content-Security-Policy" '
    "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)
_LIMITS = {
    "memory": "No further item would have fitted.",
    "items": "The call had no item left: more items in a call would fill it.",
    "max_child_tokens": "A child had reached the cap that you set.",
    "padding": "A further item would have made it mostly padding.",
    "speed": "A larger one would have been no faster, as is usual on a CPU.",
    "loss_unknown": "Your loss had not been measured yet. With profile=, a restart "
    "keeps what was measured.",
}
# These keep the page small however long the log is. A table that was cut short says so.
_MOST_ROWS, _MOST_TROUBLES, _MOST_WRITERS, _MOST_WRITER_CHARTS = 500, 50, 256, 16
_MAIN_CHART_HEIGHT, _WRITER_CHART_HEIGHT = 210, 90


def render(name: str, records: Sequence[Record], warnings: Sequence[str]) -> str:
    """The HTML for the log called `name`, with the `warnings` from reading it at the top."""
    whole = Summary.of(records)
    by_writer = defaultdict(list)
    for record in records:
        by_writer[_writer(record)].append(record)
    writers = {writer: Summary.of(own) for writer, own in by_writer.items()}
    body = tag(
        "main",
        _header(name, records, len(writers)),
        (tag("p", f"Warning: {warning}.", class_="warning") for warning in warnings),
        tag("div", _tiles(whole), class_="tiles"),
        _charts(whole),
        _troubles(whole),
        _limits(whole),
        _section("What it took to fit", savings) if (savings := savings_table(whole.ran)) else (),
        _writers(writers) if len(writers) > 1 else (),
        _micro_batches(records),
    )
    head = tag("head", _HEAD, tag("title", f"{name}: memory report"), tag("style", Markup(STYLE)))
    return "<!doctype html>\n" + tag("html", head, tag("body", body), lang="en") + "\n"


def _header(name: str, records: Sequence[Record], writer_count: int) -> Markup:
    began = max(0, records[0].time - records[0].seconds)
    facts = [
        f"{datetime.fromtimestamp(began, UTC):%Y-%m-%d %H:%M} UTC",
        duration(records[-1].time - began),
        counted(len({(record.writer, record.rank, record.call) for record in records}), "call"),
    ]
    if writer_count > 1:
        facts.append(counted(writer_count, "writer"))
    title = tag("h1", "Memory report ", tag("span", name))
    return tag("header", title, tag("p", " \N{MIDDLE DOT} ".join(facts)))


def _tiles(whole: Summary) -> Iterator[Markup]:
    def tile(label: str, value: str, note: str, bad: bool = False) -> Markup:
        parts = tag("h2", label), tag("b", value), tag("p", note)
        return tag("div", parts, class_="tile alarm" if bad else "tile")

    kinds = Counter(kind for kind, _ in whole.troubles)
    note = ", ".join(f"{count:,} {kind.label.lower()}" for kind, count in kinds.most_common())
    yield tile("Micro-batches", f"{len(whole.records):,}", note or "all fitted", bool(kinds))
    if fullest := whole.fullest:
        note = f"{size(fullest.peak_bytes)} of {size(fullest.available_bytes)}"
        yield tile("Fullest", f"{fullest.fullness:.0%}", note, fullest.fullness > 1)
    close = NOTHING if whole.close_percent is None else f"{whole.close_percent}%"
    yield tile("Predictions", close, f"within {CLOSE:.0%} of the peak")
    note = f"{whole.replay_count:,} with replays"
    if whole.doubtful_split_count:
        note += "; this older log cannot tell a split from mixed adapters"
    yield tile("Split", _split_count(whole), note)
    times = "\N{MULTIPLICATION SIGN}" if whole.sharing else ""
    yield tile("Sharing", number(whole.sharing, ".2f") + times, "tokens per row run")
    yield tile("Speed", number(whole.tokens_per_second), "tokens/s in each process")


def _split_count(summary: Summary) -> str:
    certain, doubtful = summary.split_count, summary.doubtful_split_count
    return f"{certain:,} to {certain + doubtful:,}" if doubtful else f"{certain:,}"


def _heading(title: str, keys: dict[str, str]) -> Markup:
    """A chart's title and legend. `keys` maps the CSS class of each series to its label."""
    legend = (_key(kind, label) for kind, label in keys.items())
    return tag("div", tag("h2", title), tag("p", legend), class_="heading")


def _key(kind: str, label: str) -> Markup:
    return tag("span", tag("i", class_=kind), label, class_="key")


def _memory(summary: Summary, timeline: Timeline, title: str, height: int) -> Markup:
    keys = {"measured": "measured", "predicted": "predicted"}
    if timeline.limit_is_off_scale:
        least = min(record.available_bytes for record in summary.records)
        title += f" (far below the limit, {size(least)} or more)"
    else:
        keys["available"] = "available"
        if budgets := {record.budget_bytes for record in summary.records} - {None}:
            keys["budget"] = f"budget {size(budgets.pop())}" if len(budgets) == 1 else "budget"
    kinds = {kind for kind, _ in summary.troubles}
    if mild := sorted(kind.label.lower() for kind in kinds if kind.is_mild):
        keys["marker retried"] = " or ".join(mild)
    if not all(kind.is_mild for kind in kinds):
        keys["marker bad"] = "did not fit"
    return join(_heading(title, keys), timeline.memory(height))


def _charts(whole: Summary) -> Markup:
    timeline = Timeline(whole.records)
    limits = {f"by-{limit_class(why)}": limit_class(why) for why, _ in whole.limits.most_common()}
    note = (
        "Available is what was left of the budget, or of the device, when the micro-batch began: "
        "new gradients and kept outputs lower it. A micro-batch has several children when it is "
        "split or chunked, and also when it mixes adapters or gradient modes."
    )
    if timeline.per_column > 1:
        note += (
            f" A column holds {timeline.per_column:,} micro-batches, and shows the memory of the "
            "fullest and the mean of the rest."
        )
    recomputed = []
    if any(record.recomputed_layers for record in whole.ran):
        heading = _heading("Recomputation", {"recomputed": "most layers in a child"})
        recomputed = [heading, timeline.recomputed_layers()]
    return tag(
        "section",
        _memory(whole, timeline, "Peak memory", _MAIN_CHART_HEIGHT),
        _heading("Limited by", limits),
        timeline.limits(),
        _heading("Children and replays", {"children": "kept", "replayed": "replayed"}),
        timeline.children(),
        recomputed,
        _heading("Sharing", {"asked": "tokens asked for", "computed": "rows computed"}),
        timeline.tokens(),
        _heading("Speed", {"speed": "tokens/s"}),
        timeline.speed(),
        tag("p", note, class_="note"),
    )


def _section(title: str, *content: Markup, shown: int = 0, of: int = 0, which: str = "") -> Markup:
    """A card. If it has only `shown` rows `of` all, a note says `which` those are."""
    parts = [tag("h2", title), *content]
    if of > shown:
        parts.append(tag("p", f"The {which} {shown:,} of {of:,}.", class_="note"))
    return tag("section", parts)


def _troubles(whole: Summary) -> Markup:
    troubles = whole.troubles
    if not troubles:
        return join()
    rows = (
        [
            tag("b", kind.label),
            _writer(r),
            *map(number, (r.line, r.call, r.logical_tokens)),
            *map(size, (r.estimated_required_bytes, r.available_bytes, r.peak_bytes)),
            _explanation(kind, r),
        ]
        for kind, r in troubles[-_MOST_TROUBLES:]
    )
    headings = ["", "Writer", "Line", "Call", "Tokens", "Required", "Available", "Measured", ""]
    listed = table(headings, rows, range(2, 8))
    return _section(
        "What did not fit or finish", listed, shown=_MOST_TROUBLES, of=len(troubles), which="last"
    )


def _explanation(kind: Trouble, record: Record) -> str:
    if kind is Trouble.ABANDONED:
        return "Left by a break or an error in the loop body."
    if record.loop_body_ran_out:
        return "Your loss or backward ran out of memory. It needed more than was measured."
    if record.misses and kind is not Trouble.OVER_ITS_LIMIT:
        misses = counted(len(record.misses), "forward")
        return clipped(f"{misses} ran out of memory: {record.misses[-1]}")
    if kind is not Trouble.REFUSED:
        return f"{size(record.predicted_bytes)} was predicted."
    if record.floor_bytes > record.predicted_bytes:
        return f"A floor decided: this split was seen to peak at {size(record.floor_bytes)}."
    return f"Its smallest plan was predicted at {size(record.predicted_bytes)}, before the margin."


def _limits(whole: Summary) -> Markup:
    rows = (
        [
            _key(f"by-{limit_class(why)}", clipped(why)),
            number(count),
            f"{count / len(whole.ran):.0%}",
            _LIMITS.get(why, NOTHING),
        ]
        for why, count in whole.limits.most_common(_MOST_TROUBLES)
    )
    listed = table(["Limited by", "Micro-batches", "Share", ""], rows, range(1, 3))
    return _section("Why a micro-batch took no more", listed) if whole.ran else join()


def _writers(writers: dict[str, Summary]) -> Markup:
    def fullness(writer: str) -> float:
        fullest = writers[writer].fullest
        return fullest.fullness if fullest else 0

    ranked = sorted(writers, key=lambda w: (bool(writers[w].troubles), fullness(w)), reverse=True)
    listed, drawn = set(ranked[:_MOST_WRITERS]), set(ranked[:_MOST_WRITER_CHARTS])
    ordered = sorted(writers.items(), key=lambda pair: pair[1].records[0].rank or 0)
    rows = (
        [
            writer,
            *map(number, (len(one.records), len(one.troubles))),
            _split_count(one),
            number(one.replay_count),
            number(fullness(writer) if one.fullest else None, ".0%"),
            number(one.sharing, ".2f"),
            number(one.tokens_per_second),
        ]
        for writer, one in ordered
        if writer in listed
    )
    charts = (
        _memory(one, Timeline(one.records), w, _WRITER_CHART_HEIGHT)
        for w, one in ordered
        if w in drawn
    )
    label = "each" if len(drawn) == len(writers) else f"the {len(drawn)} fullest"
    headings = ["Writer", "Micro-batches", "Troubles", "Split", "With replays", "Fullest"]
    return _section(
        "Writers: one for each process and each restart",
        table([*headings, "Sharing", "Tokens/s"], rows, range(1, 8)),
        tag("details", tag("summary", f"Peak memory of {label}"), charts),
        shown=_MOST_WRITERS,
        of=len(writers),
        which="fullest",
    )


def _micro_batches(records: Sequence[Record]) -> Markup:
    fullest = heapq.nlargest(_MOST_ROWS, records, key=lambda record: record.fullness)
    rows = (
        [
            _writer(r),
            clipped(r.outcome),
            clipped(r.limited_by),
            *map(number, (r.line, r.call, r.items, r.logical_tokens, r.packed_tokens)),
            *map(number, (r.subforward_count, r.replayed_count, r.chunk_count)),
            number(r.recomputed_layers),
            *map(size, (r.offloaded_bytes, r.predicted_bytes, r.peak_bytes, r.available_bytes)),
            number(r.seconds, ",.3f"),
        ]
        for r in sorted(fullest, key=lambda record: record.time)
    )
    headings = ["Writer", "Outcome", "Limited by", "Line", "Call", "Items", "Tokens", "Rows"]
    headings += ["Children", "Replayed", "Chunks", "Recomputed layers", "Offloaded"]
    headings += ["Predicted", "Measured", "Available", "Seconds"]
    title = "Every micro-batch"
    if len(records) > _MOST_ROWS:
        title = f"The {_MOST_ROWS} fullest micro-batches"
    return tag(
        "section", tag("details", tag("summary", title), table(headings, rows, range(3, 17)))
    )


def _writer(record: Record) -> str:
    name = clipped(record.writer)
    return name if record.rank is None else f"rank {record.rank}, {name}"
