"""Draw a figure, and write its numbers.

A colour means one thing throughout: blue is a better score and red a worse one, grey is an amount that is neither, and
periods run from purple to green.
"""

from contextlib import suppress
from io import BytesIO
from itertools import cycle
from textwrap import fill
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm, ListedColormap, Normalize
from matplotlib.figure import Figure
from pandas import DataFrame

from pipelines.experiments.findings import Bars, Chart, Curves, Heatmap, Points
from registry.errors import InputError
from registry.tasks.bootstrap import decimals
from registry.values.period import Period

_MOST_TICKS = 16
_MOST_NAMES = 20
_MOST_NUMBERS = 80
_STYLE: Any = {
    "text.parse_math": False,  # A dollar sign in a label is text.
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # Journals refuse the default, Type 3.
    "svg.hashsalt": "",
}
_MARKS = ("|C0", "vC3", "xk")
_UNDATED = {"png": {"Software": None}, "svg": {"Date": None}, "pdf": {"CreationDate": None}}
"""The metadata with which the same figure is the same file."""
_TIME = ListedColormap(colormaps["viridis"](np.linspace(0, 0.85, 256)))


def files_of(spec: Chart, for_print: bool = True) -> dict[str, bytes]:
    """A figure as PNG, small enough to be read on a phone; for print also as SVG and PDF, with its numbers as CSV."""
    with rc_context(_STYLE):
        figure = Figure(_size(spec), dpi=150, layout="constrained")
        axes = figure.subplots()
        figure.suptitle(fill(spec.title, 60), fontsize=10)
        if isinstance(spec, Heatmap):
            _heatmap(figure, axes, spec)
        elif isinstance(spec, Bars):
            _bars(axes, spec)
        else:
            axes.set(xlabel=spec.x_label, ylabel=spec.y_label)
            axes.ticklabel_format(useOffset=False)
            if isinstance(spec, Curves):
                _curves(figure, axes, spec)
            else:
                _points(figure, axes, spec)
        files = {}
        for form, undated in _UNDATED.items():
            figure.savefig(image := BytesIO(), format=form, metadata=undated)
            figure.set_layout_engine("none")  # The first has placed everything.
            files[form] = image.getvalue()
            if not for_print:
                return files
    return files | {"csv": _numbers(spec).to_csv().encode()}


def _size(spec: Chart) -> tuple[float, float]:
    """The inches that leave room for every line of every label."""
    if isinstance(spec, Curves) and spec.marks:
        return 8, 3.2
    names = spec.rows if isinstance(spec, Heatmap) else list(spec.values) if isinstance(spec, Bars) else [""]
    large = len(names) > 12 or max(map(len, names)) > 20
    lines = max(_wrapped(name).count("\n") + 1 for name in names) * min(len(names), _MOST_NAMES)
    return (6.5, max(5.6, 1.2 + lines / 6)) if large else (4.5, 3.4)


def _wrapped(label: str) -> str:
    return fill(label, 36)


def _numbers(spec: Chart) -> DataFrame:
    if isinstance(spec, Heatmap):
        return DataFrame(spec.values, spec.rows, spec.columns).rename_axis(spec.row_label)
    if isinstance(spec, Bars):
        return DataFrame({spec.x_label: spec.values})
    if isinstance(spec, Curves):
        return DataFrame(spec.lines, spec.ticks or spec.x).rename_axis(spec.x_label)
    return DataFrame({spec.x_label or "x": spec.x, spec.y_label or "y": spec.y}, spec.names or None)


def _bars(axes: Axes, spec: Bars) -> None:
    """What belongs to the later date has its colour, and likewise the earlier."""
    names = sorted(spec.values, key=spec.values.__getitem__)
    values = [spec.values[name] for name in names]
    colours = [_TIME(float(value > 0)) for value in values]
    axes.barh(range(len(names)), values, color=colours, tick_label=list(map(_wrapped, names)))
    axes.axvline(0, color="black", linewidth=0.8)
    axes.set(xlabel=spec.x_label)


def _heatmap(figure: Figure, axes: Axes, spec: Heatmap) -> None:
    values = np.array(spec.values, dtype=float)
    known = values[~np.isnan(values)]
    norm = Normalize()
    if spec.centred and known.size:
        # In a large matrix the diagonal would take up the whole range of colours.
        norm = CenteredNorm(0, float(np.percentile(np.abs(known), 97 if known.size > _MOST_NUMBERS else 100)) or 1)
    colours = colormaps["RdBu" if spec.key else "Greys"]
    image = axes.imshow(values, colours if spec.higher_is_better else colours.reversed(), norm, aspect="auto")
    figure.colorbar(image, label=f"{spec.key}; blue is better" if spec.key else "darker is more")
    for axis, names in ((axes.xaxis, spec.columns), (axes.yaxis, spec.rows)):
        step = -(-len(names) // (_MOST_TICKS if _is_period(names[0]) else _MOST_NAMES))
        axis.set_ticks(range(0, len(names), step), list(map(_wrapped, names[::step])))
    axes.set(xlabel=spec.column_label, ylabel=spec.row_label)
    axes.tick_params("x", labelrotation=90 if len("".join(spec.columns)) > 28 else 0)
    digits = 1 if spec.key or np.abs(known).max(initial=0) >= 10 else 2
    for (row, column), value in np.ndenumerate(values if values.size <= _MOST_NUMBERS and values.shape[1] <= 9 else []):
        if not np.isnan(value):
            ink = "white" if np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.5 else "black"
            axes.text(column, row, decimals(value, digits), ha="center", va="center", color=ink, fontsize=8)


def _curves(figure: Figure, axes: Axes, spec: Curves) -> None:
    """Lines that are no periods are black, and told apart by their strokes."""
    periods = list(filter(_is_period, spec.lines))
    strokes = cycle(("--", "s-", "^:", "x-."))
    for name, line in spec.lines.items():
        values = np.array(line, dtype=float)
        if name in periods:
            number = periods.index(name)
            label = name if number % -(-len(periods) // 12) == 0 else None
            axes.plot(spec.x, values, ".-", color=_TIME(number / max(len(periods) - 1, 1)), label=label)
        else:
            axes.plot(spec.x, values, next(strokes), color="black", linewidth=1, markersize=4, label=_wrapped(name))
    for number, (name, places) in enumerate(spec.marks.items()):
        above: Any = {"transform": axes.get_xaxis_transform(), "clip_on": False, "in_layout": bool(places)}
        axes.plot(places, [1.02 + 0.05 * number] * len(places), _MARKS[number], label=name, markersize=5, **above)
    if spec.ticks:
        step = -(-len(spec.ticks) // 8)
        is_crowded = len(spec.ticks[0]) > 4 and not spec.marks
        axes.set_xticks(spec.x[::step], spec.ticks[::step], rotation=45 if is_crowded else 0)
    columns = 2 if max(map(len, spec.lines)) > 16 else 3 + len(spec.marks)
    figure.legend(loc="outside lower center", ncols=columns, frameon=False, fontsize=8)


def _points(figure: Figure, axes: Axes, spec: Points) -> None:
    if not spec.names:
        axes.scatter(spec.x, spec.y, s=12, color="black", alpha=0.7 if len(spec.x) < 200 else 0.2)
        return
    axes.plot(spec.x, spec.y, color="lightgrey", zorder=0)
    axes.scatter(spec.x, spec.y, c=range(len(spec.x)), cmap=_TIME)
    figure.colorbar(ScalarMappable(cmap=_TIME), ax=axes).set_ticks([0, 1], labels=[spec.names[0], spec.names[-1]])
    for name, x, y in list(zip(spec.names, spec.x, spec.y, strict=True))[:: -(-len(spec.x) // _MOST_TICKS)]:
        axes.annotate(name, (x, y), xytext=(4, 4), textcoords="offset points", fontsize=7)
    axes.set(xticks=[], yticks=[])


def _is_period(name: str) -> bool:
    with suppress(InputError):
        return bool(Period.parse(name))
    return False
