"""Draw a figure as a PNG."""

from io import BytesIO

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm, Normalize
from matplotlib.figure import Figure

from pipelines.experiments.findings import Curves, Heatmap, Points

_MOST_TICKS, _MOST_NUMBERS = 24, 120


def png(spec: Heatmap | Curves | Points) -> bytes:
    # A dollar sign in a label is text, not mathematics.
    with rc_context({"text.parse_math": False, "font.size": 9, "axes.spines.top": False, "axes.spines.right": False}):
        large = isinstance(spec, Heatmap) and (len(spec.rows) > 12 or max(map(len, spec.rows)) > 20)
        figure = Figure((7.5, 6.2) if large else (5.2, 3.7), dpi=130, layout="constrained")
        axes = figure.subplots()
        axes.set_title(spec.title, loc="left")
        if isinstance(spec, Heatmap):
            _heatmap(figure, axes, spec)
        else:
            axes.set(xlabel=spec.x_label, ylabel=spec.y_label)
            axes.ticklabel_format(useOffset=False)
            _curves(figure, axes, spec) if isinstance(spec, Curves) else _points(axes, spec)
        image = BytesIO()
        figure.savefig(image, format="png", metadata={"Software": None})
    return image.getvalue()


def _heatmap(figure: Figure, axes: Axes, spec: Heatmap) -> None:
    """Blue, or dark, is better."""
    values = np.array(spec.values, dtype=float)
    known = values[~np.isnan(values)]
    norm = Normalize()
    if spec.centred and known.size:
        # In a large matrix the diagonal would take up the whole range of colours.
        norm = CenteredNorm(0, float(np.percentile(np.abs(known), 97 if known.size > _MOST_NUMBERS else 100)) or 1)
    colours = colormaps["RdBu" if spec.centred else "Blues"]
    image = axes.imshow(values, colours if spec.higher_is_better else colours.reversed(), norm, aspect="auto")
    for axis, names in ((axes.xaxis, spec.columns), (axes.yaxis, spec.rows)):
        step = -(-len(names) // _MOST_TICKS)
        axis.set_ticks(range(0, len(names), step), names[::step])
    axes.set(xlabel=spec.column_label, ylabel=spec.row_label)
    axes.tick_params("x", labelrotation=90 if len("".join(spec.columns)) > 40 else 0)
    if values.size > _MOST_NUMBERS:
        figure.colorbar(image)
        return
    for (row, column), value in np.ndenumerate(values):
        if not np.isnan(value):
            dark = np.dot(image.cmap(image.norm(value))[:3], (0.3, 0.6, 0.1)) < 0.5
            axes.text(column, row, f"{value:.3g}", ha="center", va="center", color="white" if dark else "black")


def _curves(figure: Figure, axes: Axes, spec: Curves) -> None:
    for number, (name, line) in enumerate(spec.lines.items()):
        colour = colormaps["viridis"](0.9 * number / max(len(spec.lines) - 1, 1))
        named = number % -(-len(spec.lines) // 12) == 0
        axes.plot(spec.x, np.array(line, dtype=float), ".-", color=colour, label=name if named else None)
    figure.legend(
        loc="outside lower center",
        ncols=2 if max(map(len, spec.lines)) > 12 else 6,
        frameon=False,
        fontsize=8,
    )


def _points(axes: Axes, spec: Points) -> None:
    if not spec.names:
        axes.scatter(spec.x, spec.y, s=12, alpha=0.8 if len(spec.x) < 200 else 0.2)
        return
    axes.plot(spec.x, spec.y, color="lightgrey", zorder=0)
    axes.scatter(spec.x, spec.y, c=range(len(spec.x)), cmap="viridis")
    for name, x, y in list(zip(spec.names, spec.x, spec.y, strict=True))[:: -(-len(spec.x) // _MOST_TICKS)]:
        axes.annotate(name, (x, y), xytext=(4, 4), textcoords="offset points", fontsize=7)
    axes.set(xticks=[], yticks=[])
