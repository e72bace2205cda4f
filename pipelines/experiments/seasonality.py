"""3.2: whether a month's model does better on the same month of other years."""

import numpy as np

from pipelines.experiments.findings import Finding, TextTable, number
from pipelines.scoring.matrix import Matrix

_GROUPS = {"aligned": "same month and year", "same_month": "same month, another year", "other": "neither"}


def of_matrix(matrix: Matrix) -> Finding:
    """Compare a month's model on that month of other years, and on other months."""
    seasons = matrix.seasons()
    means = matrix.summary()["seasonality"]
    if not seasons or means["same_month"] is None or means["other"] is None:
        return Finding(title="Seasonality", paper="3.2", sentence="This needs monthly vectors from more than one year.")
    lead = means["other"] - means["same_month"]
    noise = 1.96 * np.sqrt(sum(seasons[name].var() / len(seasons[name]) for name in ("same_month", "other")))
    verdict = "a seasonal pattern" if lead > noise else "no seasonal pattern beyond the scatter of the cells"
    return Finding(
        title="Seasonality",
        paper="3.2",
        sentence=f"In another year, a model does {abs(lead):.2f} percentage points {'better' if lead > 0 else 'worse'} "
        f"on its own month than on the others: {verdict}.",
        values=means,
        tables=[
            TextTable(
                header=["trained and tested on", "mean degradation, %", "cells"],
                rows=[[label, number(means[name]), str(len(seasons[name]))] for name, label in _GROUPS.items()],
            )
        ],
    )
