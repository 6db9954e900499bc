"""The SVG charts. All have the same horizontal axis: the micro-batches, in order of time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from statistics import fmean

from trainer_rank.cli.report.markup import Markup, clipped, counted, duration, number, size, tag
from trainer_rank.cli.report.records import Record, Summary

_LIMITS = ("memory", "items", "max_child_tokens", "padding", "speed", "loss_unknown")

# Sizes in the SVG's own units, which are about a pixel on a wide screen.
_WIDTH, _LEFT, _RIGHT, _TOP = 1080, 64, 8, 14
_SMALL_HEIGHT, _STRIP_HEIGHT, _GAP = 62, 14, 6
_AXIS_HEIGHT, _AXIS_BASELINE, _AXIS_LABEL_HALF_WIDTH = 24, 17, 60
_THIN_COLUMN, _WIDEST_BAR = 7, 56
_MOST_COLUMNS, _MOST_AXIS_LABELS = 200, 7
_UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
# A limit this far above every peak is left out, or the peaks would be too flat to read.
_OFF_SCALE = 4

_Values = Sequence[float | None]


class Timeline:
    """Draws the charts of some records.

    The records are divided into columns, with several to a column in a long log. Each public
    method returns one chart, in which every series is a single path with a CSS class.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self.per_column = math.ceil(len(records) / _MOST_COLUMNS)
        starts = range(0, len(records), self.per_column)
        self._columns = [Summary(records[i : i + self.per_column]) for i in starts]
        self._began = records[0].time - records[0].seconds
        self._step = (_WIDTH - _LEFT - _RIGHT) / len(self._columns)
        # A column shows the memory of its fullest micro-batch, so no near miss is averaged away.
        self._shown = [column.fullest or column.records[0] for column in self._columns]
        self._step_peaks = [column.step_peak_bytes for column in self._columns]
        highest = max(
            (max(r.peak_bytes or 0, r.predicted_bytes) for r in self._shown if r.ran),
            default=max(r.available_bytes for r in self._shown),
        )
        self._highest = max(highest, *(peak or 0 for peak in self._step_peaks))

    @property
    def limit_is_off_scale(self) -> bool:
        return not any(self._on_scale(record.available_bytes) for record in self._shown)

    def memory(self, height: int) -> Markup:
        peaks = [r.peak_bytes if r.ran else None for r in self._shown]
        predicted = [r.predicted_bytes if r.ran else None for r in self._shown]
        available = [self._on_scale(r.available_bytes) for r in self._shown]
        budget = [self._on_scale(r.budget_bytes) for r in self._shown]
        top = max(self._highest, *(value or 0 for value in (*available, *budget)), 1)
        power = min(len(_UNITS) - 1, int(math.log(top, 1024)))
        unit = _UNITS[power]
        scale = _Scale(top, height, ticks=4, unit=1024**power)
        over = [
            peak if r.fullness > 1 or r.loop_body_ran_out else None
            for peak, r in zip(peaks, self._shown, strict=True)
        ]
        shapes = [
            self._steps(available, scale, "free", filled=True),
            scale.grid(lambda value: f"{value:,g} {unit}"),
            self._bars(self._step_peaks, scale, "step"),
            self._bars(peaks, scale, "measured"),
            self._bars(over, scale, "bad"),
            self._dashes(predicted, scale),
            self._steps(available, scale, "available"),
            self._steps(budget, scale, "budget"),
            *self._markers(),
        ]
        return self._chart("Memory", height, shapes, self._memory_note, axis=True)

    def limits(self) -> Markup:
        """A strip in which each column is divided among the reasons that limited its records."""
        scale, shapes = _Scale(1, _STRIP_HEIGHT, ticks=1, top=_GAP), []
        left = [1.0 if column.ran else 0.0 for column in self._columns]
        for name in ("other", *reversed(_LIMITS)):
            shapes.append(self._bars(left, scale, f"by-{name}"))
            for index, column in enumerate(self._columns):
                count = sum(n for why, n in column.limits.items() if limit_class(why) == name)
                left[index] -= count / max(1, len(column.ran))

        def note(column: Summary) -> str:
            return ", ".join(f"{why[:40]}: {n:,}" for why, n in column.limits.most_common(5))

        return self._chart("What limited each micro-batch", _STRIP_HEIGHT, shapes, note, top=_GAP)

    def children(self) -> Markup:
        series = {
            "children": self._means(lambda record: record.subforward_count),
            "replayed": self._means(lambda record: record.replayed_count),
        }
        return self._small("Children", series, ",.3g")

    def recomputed_layers(self) -> Markup:
        series = {"recomputed": self._means(lambda record: record.recomputed_layers)}
        return self._small("Recomputed layers", series, ",.3g")

    def tokens(self) -> Markup:
        series = {
            "asked": self._means(lambda record: record.logical_tokens),
            "computed": self._means(lambda record: record.packed_tokens),
        }
        return self._small("Tokens", series, ",.0f")

    def speed(self) -> Markup:
        series = {"speed": [column.tokens_per_second for column in self._columns]}
        return self._small("Tokens a second", series, ",.0f", axis=True)

    def _small(
        self, title: str, series: Mapping[str, _Values], form: str, axis: bool = False
    ) -> Markup:
        top = max(1, *(value or 0 for values in series.values() for value in values))
        scale = _Scale(top, _SMALL_HEIGHT, ticks=2)
        shapes = [scale.grid(lambda value: f"{value:,.0f}")]
        for name, values in series.items():
            # Rows are drawn narrower, or padding would make them cover the tokens behind them.
            shapes.append(self._bars(values, scale, name, 0.6 if name == "computed" else 1))
        notes = iter(zip(*series.values(), strict=True))

        def note(_: Summary) -> str:
            pairs = zip(series, next(notes), strict=True)
            return ", ".join(f"{name} {number(value, form)}" for name, value in pairs)

        return self._chart(title, _SMALL_HEIGHT, shapes, note, axis=axis)

    def _chart(
        self,
        title: str,
        height: int,
        shapes: Iterable[Markup],
        note: Callable[[Summary], str],
        axis: bool = False,
        top: int = _TOP,
    ) -> Markup:
        hovers = (
            tag(
                "rect",
                tag("title", f"{self._name(index)}\n{note(column)}"),
                x=self._x(index),
                width=self._step,
                height=top + height,
            )
            for index, column in enumerate(self._columns)
        )
        svg = tag(
            "svg",
            shapes,
            tag("g", hovers, class_="hover"),
            self._axis(top + height + _AXIS_BASELINE) if axis else (),
            viewBox=f"0 0 {_WIDTH} {top + height + (_AXIS_HEIGHT if axis else _GAP)}",
            role="img",
            aria_label=title,
        )
        # On a phone it scrolls sideways. Scaled to fit, its labels would be too small to read.
        return tag("div", svg, class_="scroll")

    def _memory_note(self, column: Summary) -> str:
        record = column.fullest or column.records[0]
        troubles = sorted({kind.label for kind, _ in column.troubles})
        in_step = []
        if column.step_peak is not None:
            peak = column.step_peak
            in_step = [f"whole step {size(peak.step_peak_bytes)}, {place_in_step(peak)}"]
        return "\n".join(
            [
                f"measured {size(record.peak_bytes)}, predicted {size(record.predicted_bytes)}, "
                f"available {size(record.available_bytes)}",
                f"line {record.line:,}, call {record.call:,}, {counted(record.items, 'item')}",
                *in_step,
                *troubles,
            ]
        )

    def _name(self, index: int) -> str:
        first, count = index * self.per_column + 1, len(self._columns[index].records)
        if count == 1:
            return f"Micro-batch {first:,}"
        return f"Micro-batches {first:,} to {first + count - 1:,}"

    def _axis(self, y: int) -> Iterator[Markup]:
        every = math.ceil(len(self._columns) / _MOST_AXIS_LABELS)
        for index in range(0, len(self._columns), every):
            x = self._x(index + 0.5)
            if x < _WIDTH - _AXIS_LABEL_HALF_WIDTH:
                elapsed = duration(self._columns[index].records[0].time - self._began)
                label = tag("tspan", f"#{index * self.per_column + 1:,}", class_="strong")
                yield tag("path", d=f"M{x:.1f} {y - _AXIS_BASELINE}v4", class_="tick")
                yield tag("text", label, f" at {elapsed}", x=x, y=y, text_anchor="middle")

    def _markers(self) -> Iterator[Markup]:
        for index, column in enumerate(self._columns):
            if column.troubles:
                grave = not all(kind.is_mild for kind, _ in column.troubles)
                shape = f"M{self._x(index + 0.5) - 5:.1f} 1h10l-5 9z"
                yield tag("path", d=shape, class_="bad" if grave else "retried")

    def _means(self, value: Callable[[Record], int]) -> _Values:
        return [fmean(map(value, column.ran)) if column.ran else None for column in self._columns]

    def _on_scale(self, nbytes: int | None) -> int | None:
        return nbytes if nbytes is not None and nbytes <= _OFF_SCALE * self._highest else None

    def _x(self, index: float) -> float:
        return _LEFT + index * self._step

    def _spans(self, values: _Values, fraction: float = 1) -> Iterator[tuple[float, float, float]]:
        """The left edge, the width and the value of each bar."""
        if self._step < _THIN_COLUMN:  # thin bars overlap a little, since gaps would only shimmer
            width = fraction * (self._step + 0.4)
        else:
            width = fraction * min(0.76 * self._step, _WIDEST_BAR)
        for index, value in enumerate(values):
            if value is not None and value > 1e-9:
                yield self._x(index + 0.5) - width / 2, width, value

    def _bars(self, values: _Values, scale: "_Scale", kind: str, fraction: float = 1) -> Markup:
        bars = (
            f"M{x:.1f} {scale.y(0):.1f}V{scale.y(value):.1f}h{width:.1f}V{scale.y(0):.1f}z"
            for x, width, value in self._spans(values, fraction)
        )
        return tag("path", d="".join(bars), class_=kind)

    def _dashes(self, values: _Values, scale: "_Scale") -> Markup:
        dashes = (f"M{x:.1f} {scale.y(v):.1f}h{width:.1f}" for x, width, v in self._spans(values))
        return tag("path", d="".join(dashes), class_="predicted")

    def _steps(self, values: _Values, scale: "_Scale", kind: str, filled: bool = False) -> Markup:
        path = ""
        for absent, run in itertools.groupby(enumerate(values), lambda pair: pair[1] is None):
            if not absent:
                points = [(index, scale.y(value or 0)) for index, value in run]
                path += f"M{self._x(points[0][0]):.1f} {scale.y(0) if filled else points[0][1]:.1f}"
                path += "".join(f"V{y:.1f}H{self._x(index + 1):.1f}" for index, y in points)
                if filled:
                    path += f"V{scale.y(0):.1f}z"
        return tag("path", d=path, class_=kind)


class _Scale:
    """A vertical axis from 0 to `most`, with about `ticks` lines at round numbers of `unit`."""

    def __init__(
        self, most: float, height: int, ticks: int, unit: int = 1, top: int = _TOP
    ) -> None:
        self._most, self._height, self._unit, self._top = most, height, unit, top
        rough = max(most / (ticks + 1), 1) / unit
        power = 10.0 ** math.floor(math.log10(rough))
        self._tick = next(power * factor for factor in (1, 2, 5, 10) if power * factor >= rough)

    def y(self, value: float) -> float:
        return self._top + self._height * (1 - value / self._most)

    def grid(self, label: Callable[[float], str]) -> Markup:
        shapes = []
        for count in range(int(self._most / self._unit / self._tick) + 1):
            y = self.y(count * self._tick * self._unit)
            text = label(count * self._tick) if count else "0"
            shapes.append(tag("path", d=f"M{_LEFT} {y:.1f}H{_WIDTH - _RIGHT}", class_="grid"))
            shapes.append(tag("text", text, x=_LEFT - 8, y=y + 4, text_anchor="end"))
        return tag("g", shapes)


def place_in_step(record: Record) -> str:
    """For example "step 3, sampling"."""
    return f"step {number(record.step)}, {clipped(record.pass_name or '')}"


def limit_class(limited_by: str) -> str:
    return limited_by if limited_by in _LIMITS else "other"
