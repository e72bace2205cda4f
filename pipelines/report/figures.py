"""Draw a figure as a PNG.

A colour means one thing throughout: blue is a better score and red a worse one, grey is an amount that is neither, and
periods run from purple to green.
"""

from contextlib import suppress
from io import BytesIO
from itertools import cycle

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import CenteredNorm, ListedColormap, Normalize
from matplotlib.figure import Figure

from pipelines.experiments.findings import Curves, Heatmap, Points
from registry.errors import InputError
from registry.tasks.bootstrap import decimals
from registry.values.period import Period

_MOST_TICKS = 16
_MOST_NUMBERS = 80
_TIME = ListedColormap(colormaps["viridis"](np.linspace(0, 0.85, 256)))


def png(spec: Heatmap | Curves | Points) -> bytes:
    """A figure, small enough to be read on a phone."""
    # A dollar sign in a label is text, not mathematics.
    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        large = isinstance(spec, Heatmap) and (len(spec.rows) > 12 or max(map(len, spec.rows)) > 20)
        figure = Figure((6.5, 5.6) if large else (4.5, 3.4), dpi=150, layout="constrained")
        axes = figure.subplots()
        figure.suptitle(spec.title, fontsize=10)
        if isinstance(spec, Heatmap):
            _heatmap(figure, axes, spec)
        else:
            axes.set(xlabel=spec.x_label, ylabel=spec.y_label)
            axes.ticklabel_format(useOffset=False)
            if isinstance(spec, Curves):
                _curves(figure, axes, spec)
            else:
                _points(figure, axes, spec)
        image = BytesIO()
        figure.savefig(image, format="png", metadata={"Software": None})
    return image.getvalue()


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
        step = -(-len(names) // _MOST_TICKS)
        axis.set_ticks(range(0, len(names), step), names[::step])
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
            axes.plot(spec.x, values, next(strokes), color="black", linewidth=1, markersize=4, label=name)
    if spec.ticks:
        step = -(-len(spec.ticks) // 8)
        axes.set_xticks(spec.x[::step], spec.ticks[::step], rotation=45 if len(spec.ticks[0]) > 4 else 0)
    columns = 2 if max(map(len, spec.lines)) > 16 else 3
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
