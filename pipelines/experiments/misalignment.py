"""3.1, A.1, A.2: how fast a model goes stale."""

import numpy as np

from pipelines.experiments.findings import Finding, Heatmap, TextTable, number, with_gaps, with_interval
from pipelines.scoring.matrix import Matrix
from registry.tasks.bootstrap import Estimate


def of_matrix(matrix: Matrix) -> Finding:
    """The scores as heatmaps, and their slope against years apart."""
    sound = matrix.unflagged()
    (raw, raw_fit), (slope, fit) = (
        sound.td(normalized) if sound.cells else (None, None) for normalized in (False, True)
    )
    if slope is None:
        sentence = "There are too few models that beat their baseline, or too few periods, to measure a trend."
    else:
        trend = "worse" if slope > 0 else "better"
        sentence = (
            f"On one period's text, a model is on average {abs(slope):.1f}% {trend} for each year between that and "
            "its training. This compares models with each other. It is no forecast of what one model will score, "
            "since later text may be harder for all of them."
        )
        if fit is not None and fit < 0.5:
            sentence += f" A straight line describes this poorly (R² {fit:.2f})."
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
        sentence=sentence,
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
