"""The page: one file, with no script, and a policy that forbids it to load anything."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from datetime import UTC, datetime

from trainer_rank.cli.report.charts import Timeline, limit_class, place_in_step
from trainer_rank.cli.report.markup import (
    NOTHING,
    STYLE,
    Markup,
    clipped,
    counted,
    duration,
    join,
    number,
    size,
    table,
    tag,
)
from trainer_rank.cli.report.records import CLOSE, Record, Summary, Trouble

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
    whole = Summary(records)
    by_writer = defaultdict(list)
    for record in records:
        by_writer[_writer(record)].append(record)
    writers = {writer: Summary(own) for writer, own in by_writer.items()}
    body = tag(
        "main",
        _header(name, records, len(writers)),
        (tag("p", f"Warning: {warning}.", class_="warning") for warning in warnings),
        tag("div", _tiles(whole), class_="tiles"),
        _charts(whole),
        _troubles(whole),
        _passes(whole),
        _limits(whole),
        _savings(whole.ran),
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
    peak = whole.step_peak
    if peak is not None:
        note = place_in_step(peak)
        if peak.budget_bytes is not None:
            note += f"; budget {size(peak.budget_bytes)}"
        yield tile("Peak of a step", size(peak.step_peak_bytes), note, peak.step_is_over_budget)
    fullest = whole.fullest
    if fullest is not None:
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
    if summary.step_peak is not None:
        keys["step"] = "whole step"
    if timeline.limit_is_off_scale:
        least = min(record.available_bytes for record in summary.records)
        title += f" (far below the limit, {size(least)} or more)"
    else:
        keys["available"] = "available"
        budgets = {record.budget_bytes for record in summary.records} - {None}
        if budgets:
            keys["budget"] = f"budget {size(budgets.pop())}" if len(budgets) == 1 else "budget"
    kinds = {kind for kind, _ in summary.troubles}
    mild = sorted(kind.label.lower() for kind in kinds if kind.is_mild)
    if mild:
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
    if kind is Trouble.STEP_OVER_BUDGET:
        return f"The whole step peaked at {size(record.step_peak_bytes)}: {place_in_step(record)}."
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


def _passes(whole: Summary) -> Markup:
    """A row for each pass of a trainer's steps, in the order in which they first ran."""
    by_name = defaultdict(list)
    for record in whole.ran:
        if record.pass_name is not None:
            by_name[record.pass_name].append(record)
    if not by_name:
        return join()
    rows = []
    for name, records in list(by_name.items())[:_MOST_TROUBLES]:
        summary = Summary(records)
        rows.append(
            [
                clipped(name),
                number(len(records)),
                duration(sum(record.seconds for record in records)),
                size(max(record.peak_bytes or 0 for record in records)),
                size(summary.step_peak_bytes),
                number(summary.sharing, ".2f"),
                number(summary.tokens_per_second),
            ]
        )
    headings = ["Pass", "Micro-batches", "Time", "Own peak", "Step's peak", "Sharing", "Tokens/s"]
    note = (
        "The step's peak also has what the step held then, such as the gradients of its earlier "
        "batches, and what ran just before the pass, such as a reward function."
    )
    return _section(
        "The passes of a step",
        table(headings, rows, range(1, 7)),
        tag("p", note, class_="note"),
        shown=_MOST_TROUBLES,
        of=len(by_name),
        which="first",
    )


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


def _savings(ran: Sequence[Record]) -> Markup:
    """A row for each way of spending time to save memory that any of these micro-batches took."""
    rows = []

    def add(label: str, amounts: list[int], words: Callable[[int], str], price: str) -> None:
        count = len(amounts) - amounts.count(0)
        if count:
            share = f"{count / len(ran):.0%}"
            rows.append([label, number(count), share, words(max(amounts)), price])

    add(
        "Recomputed",
        [record.recomputed_layers for record in ran],
        lambda count: counted(count, "layer"),
        "Those layers ran their forward again in backward.",
    )
    add(
        "Replayed",
        [record.replayed_count for record in ran],
        lambda count: counted(count, "child", "children"),
        "Those children ran their whole forward again in backward.",
    )
    add(
        "Chunked",
        [record.chunk_count for record in ran],
        lambda count: counted(count, "chunk"),
        "A request or a group ran in parts, each from the state of the earlier ones.",
    )
    add(
        "Offloaded",
        [record.offloaded_bytes for record in ran],
        size,
        "The chunks' state waited in host memory or in files.",
    )
    headings = ["", "Micro-batches", "Share", "Most in one", ""]
    return _section("What it took to fit", table(headings, rows, range(1, 4))) if rows else join()


def _writers(writers: dict[str, Summary]) -> Markup:
    def fullness(writer: str) -> float:
        fullest = writers[writer].fullest
        return fullest.fullness if fullest else 0

    ranked = sorted(writers, key=lambda w: (bool(writers[w].troubles), fullness(w)), reverse=True)
    listed, drawn = set(ranked[:_MOST_WRITERS]), set(ranked[:_MOST_WRITER_CHARTS])
    ordered = sorted(writers.items(), key=lambda pair: pair[1].records[0].rank or 0)
    rows, charts = [], []
    for writer, summary in ordered:
        if writer in listed:
            rows.append(
                [
                    writer,
                    *map(number, (len(summary.records), len(summary.troubles))),
                    _split_count(summary),
                    number(summary.replay_count),
                    number(fullness(writer) if summary.fullest else None, ".0%"),
                    number(summary.sharing, ".2f"),
                    number(summary.tokens_per_second),
                ]
            )
        if writer in drawn:
            timeline = Timeline(summary.records)
            charts.append(_memory(summary, timeline, writer, _WRITER_CHART_HEIGHT))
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
            _writer(r) if r.pass_name is None else f"{_writer(r)}, {place_in_step(r)}",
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
