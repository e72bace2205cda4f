"""A.7, Figure 16: which layers change from one period to the next."""

import math
import re
from collections import defaultdict

import numpy as np

from pipelines.experiments.findings import Finding, Heatmap
from pipelines.scoring.study import Study


def run(study: Study) -> Finding:
    """Measure how far each tensor moves between neighbouring periods."""
    if len(study.vectors) < 2:
        return Finding(title="Change by layer", paper="A.7", sentence="This needs two or more periods.")
    weights = study.scorer.objects.open(study.vectors[0].vector).manifest.weights
    changes = {}
    for name, products in study.gram(study.vectors).items():
        squares = np.diag(products)
        distances = np.sqrt(np.maximum(squares[:-1] + squares[1:] - 2 * np.diag(products, 1), 0))
        changes[name] = float(distances.mean() / math.sqrt(math.prod(weights[name].shape)))
    cells: dict[str, dict[int, float]] = defaultdict(dict)
    for name, change in changes.items():
        if len(weights[name].shape) > 1 and (match := re.fullmatch(r"(.*?)\.(\d+)\.(.*)\.weight", name)):
            cells[f"{match[1]} {match[3]}"][int(match[2])] = 1000 * change
    layers = sorted({layer for row in cells.values() for layer in row})
    most = max(changes, key=lambda name: (len(weights[name].shape) > 1, changes[name]))
    return Finding(
        title="Change by layer",
        paper="A.7",
        sentence=f"Between neighbouring periods, {most} changes most: by {changes[most]:.3g} for each weight "
        f"(root mean square), against a median of {np.median(list(changes.values())):.3g}.",
        values={"change": changes},
        figures=[
            Heatmap(
                title="change between neighbouring periods, RMS × 1000",
                rows=list(cells),
                columns=list(map(str, layers)),
                values=[[row.get(layer) for layer in layers] for row in cells.values()],
                row_label="",
                column_label="layer",
            )
        ]
        if cells
        else [],
    )
