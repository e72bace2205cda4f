"""4.2, A.3: whether vectors that are close in weight space are close in time and in score."""

import warnings

import numpy as np
from threadpoolctl import threadpool_limits

from pipelines.experiments.findings import Finding, Heatmap, Points, TextTable, number, with_gaps
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.study import Study
from registry.weights import geometry
from registry.weights.tensor import Array

UMAP_AT_LEAST = 6


def run(study: Study) -> Finding:
    """The vectors' cosines, by group of parameters, and how they go with the scores."""
    vectors = study.vectors
    matrix = study.matrix()
    names = [version.period for version in vectors]
    groups = {
        group: geometry.cosines(products)
        for group, products in geometry.by_group(study.gram(vectors), len(names)).items()
    }
    rows = []
    for group, similar in groups.items():
        cells = np.full_like(matrix.scores, np.nan)
        cells[:, [matrix.tested.index(version.span) for version in vectors]] = similar
        apart = similar[~np.eye(len(names), dtype=bool)]
        rows.append(
            [
                group,
                number(apart.mean() if apart.size else None),
                number(matrix.pearson_r(cells)),
            ]
        )
    whole = of_matrix(matrix)
    figures = list(whole.figures)
    if len(groups) > 2:
        figures += [_heatmap(f"cosine, {g}", names, names, similar) for g, similar in groups.items() if g != "all"]
    if len(names) >= UMAP_AT_LEAST:
        x, y = umap(groups["all"]).T.tolist()
        figures.append(Points(title="UMAP of the vectors", x_label="", y_label="", x=x, y=y, names=names))
    return whole.model_copy(
        update={
            "figures": figures,
            "values": whole.values | {"periods": names, "cosines": {g: with_gaps(c) for g, c in groups.items()}},
            "tables": [TextTable(header=["parameters", "mean cosine between periods", "Pearson r"], rows=rows)],
        }
    )


def of_matrix(matrix: Matrix) -> Finding:
    """The finding, from the cosines that a matrix holds."""
    r = matrix.pearson_r()
    known = ~np.isnan(matrix.grid("cosine") + matrix.degradation)
    if r is None:
        return Finding(title="Similarity", paper="4.2, A.3", sentence="There are too few cosines to correlate.")
    verdict = (
        "closer vectors score better" if r <= -0.3 else "closeness in weight space does not predict a better score"
    )
    shown = known.any(0)
    return Finding(
        title="Similarity",
        paper="4.2, A.3",
        sentence=f"Cosine and degradation correlate at r = {r:.2f} over {known.sum()} pairs, "
        f"the diagonal included: {verdict}.",
        values={"pearson_r": r},
        figures=[
            _heatmap(
                "cosine",
                [p.name for p in matrix.trained],
                np.array([p.name for p in matrix.tested])[shown].tolist(),
                matrix.grid("cosine")[:, shown],
            ),
            Points(
                title="degradation against cosine",
                x_label="cosine",
                y_label="degradation, %",
                x=matrix.grid("cosine")[known].tolist(),
                y=matrix.degradation[known].tolist(),
            ),
        ],
    )


def umap(similar: Array) -> Array:
    """Two coordinates for each vector, from their cosines alone."""
    from umap import UMAP

    distances = np.maximum(1 - np.nan_to_num(similar), 0)
    neighbours = min(15, max(3, len(similar) // 3))
    # Unlimited, UMAP would leave torch with another number of threads, and so change its later results.
    with threadpool_limits(1, user_api="openmp"), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Of the inverse transform and of threads, neither of which is used.
        return np.asarray(
            UMAP(neighbours, metric="precomputed", init="random", random_state=0).fit_transform(distances)
        )


def _heatmap(title: str, rows: list[str], columns: list[str], values: Array) -> Heatmap:
    """The diagonal is always 1, and would take up the whole range of colours."""
    shown = np.where(np.equal.outer(rows, columns), np.nan, values)
    return Heatmap(title=title, rows=rows, columns=columns, values=with_gaps(shown), row_label="", column_label="")
