"""3.1, A.1, A.2: how fast a model goes stale."""

import numpy as np

from pipelines.experiments.findings import Finding, Heatmap, Table, number, with_gaps
from pipelines.scoring.matrix import Matrix
from registry.tasks.bootstrap import Estimate


def of_matrix(matrix: Matrix) -> Finding:
    (raw, raw_fit), (slope, fit) = matrix.td(normalized=False), matrix.td(normalized=True)
    if slope is None:
        sentence = "There are too few periods to measure a trend."
    else:
        trend = "worse" if slope > 0 else "better, so this model shows no decay"
        sentence = f"For each year between training and testing, {matrix.metric} is {abs(slope):.3g}% {trend}."
        if fit is not None and fit < 0.5:
            sentence += f" A straight line describes this poorly (R² {fit:.2f})."
    rows, columns = ([period.name for period in side] for side in (matrix.trained, matrix.tested))
    views = {f"{matrix.metric}, % from each test period's mean": matrix.percent, matrix.metric: matrix.scores}
    intervals = []
    if len(columns) <= 8 and not np.isnan(matrix.grid("low")).any():
        cells = zip(rows, matrix.scores, matrix.grid("low"), matrix.grid("high"), strict=True)
        lines = [[name, *map(str, map(Estimate, *figures))] for name, *figures in cells]
        intervals = [Table(header=["trained on, tested on", *columns], rows=lines)]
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
            )
            for title, values in views.items()
        ],
        tables=[
            Table(
                header=["", "TD score (positive is worse)", "R²"],
                rows=[["raw", number(raw), number(raw_fit)], ["normalised, %", number(slope), number(fit)]],
            ),
            *intervals,
        ],
    )
