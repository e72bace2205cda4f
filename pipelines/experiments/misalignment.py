"""3.1, A.1, A.2: how fast a model goes stale."""

import numpy as np

from pipelines.experiments.findings import Finding, Heatmap, TextTable, number, with_gaps, with_interval
from pipelines.scoring.matrix import Matrix
from registry.tasks.bootstrap import Estimate, decimals
from registry.values.display import METRICS, TOO_FEW


def rate_of_decay(matrix: Matrix) -> str:
    """How fast a model goes stale, in words."""
    sound = matrix.unflagged()
    slope, fit = sound.td(normalized=True) if sound.cells else (None, None)
    if any(cell.is_too_small for cell in sound.cells.values()):
        return f"The test splits have {TOO_FEW} how fast a model decays."
    if slope is None:
        return "There are too few models that beat their baseline, or too few periods, to give a rate of decay."
    interval = sorted(end if slope > 0 else -end for end in sound.intervals.get("td_score_normalized", ()))
    margin = " to ".join(map(decimals, interval)) or "too few periods for an interval"
    metric = METRICS.get(matrix.metric, matrix.metric)
    sentence = (
        f"On one period's text, a model's {metric} is on average {abs(slope):.1f}% ({margin}) "
        f"{'worse' if slope > 0 else 'better'} for each year between that and its training; "
        f"{'higher' if matrix.higher_is_better else 'lower'} is better. This compares models with each other. It is no "
        "forecast of what one model will score, since later text may be harder or easier for all of them."
    )
    return f"{sentence} A straight line describes this poorly (R² {fit:.2f})." if fit and fit < 0.5 else sentence


def of_matrix(matrix: Matrix) -> Finding:
    """The scores as heatmaps, and their slope against years apart."""
    sound = matrix.unflagged()
    (raw, raw_fit), (slope, fit) = (
        sound.td(normalized) if sound.cells else (None, None) for normalized in (False, True)
    )
    rows, columns = ([period.name for period in side] for side in (matrix.trained, matrix.tested))
    views = {f"{matrix.metric}, % from each column's mean": matrix.percent, matrix.metric: matrix.scores}
    intervals = []
    if len(columns) <= 8 and not np.isnan(np.fmax(matrix.grid("low"), matrix.grid("rows"))).any():
        cells = zip(rows, matrix.scores, matrix.grid("low"), matrix.grid("high"), strict=True)
        lines = [[name, *map(str, map(Estimate, *figures))] for name, *figures in cells]
        intervals = [TextTable(header=["trained on, tested on", *columns], rows=lines)]
    return Finding(
        title="Misalignment",
        paper="3.1, A.1, A.2",
        sentence=rate_of_decay(matrix),
        values=matrix.summary(),
        figures=[
            Heatmap(
                title=title,
                rows=rows,
                columns=columns,
                values=with_gaps(values),
                higher_is_better=matrix.higher_is_better,
                centred=title != matrix.metric,
                key=matrix.metric if title == matrix.metric else "%",
            )
            for title, values in views.items()
        ],
        tables=[
            TextTable(
                header=["", "TD score (positive is worse)", "R²"],
                rows=[
                    ["raw", with_interval(raw, sound.intervals.get("td_score")), number(raw_fit)],
                    ["normalised, %", with_interval(slope, sound.intervals.get("td_score_normalized")), number(fit)],
                ],
            ),
            *intervals,
        ],
    )
