"""4.2, A.3: whether vectors that are close in weight space are close in time and in score."""

import warnings

import numpy as np
from threadpoolctl import threadpool_limits

from pipelines.experiments.findings import Finding, Heatmap, Points, TextTable, number, with_gaps, with_interval
from pipelines.project.params import RESEEDED
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.study import Study
from registry.weights import geometry
from registry.weights.tensor import Array

UMAP_AT_LEAST = 6
_CHAIN = (
    "These vectors are a chain: each goes on from the one before, so their cosines fall with the years even where "
    "nothing drifts. To look for time in the weights, set `training.start: base`."
)


def run(study: Study) -> Finding:
    """The vectors' cosines, by group of parameters, and how they go with the scores."""
    vectors = study.vectors
    matrix = study.matrix()
    names = [version.period for version in vectors]
    groups = {
        group: geometry.cosines(products)
        for group, products in geometry.by_group(study.gram(vectors), len(names)).items()
    }
    floor = _between_seeds(study)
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
                number(matrix.pearson_r(cells, diagonal=False)),
                *([number(floor[group])] if floor else []),
            ]
        )
    header = ["parameters", "mean cosine between periods", "Pearson r", "r without the diagonal"]
    whole = of_matrix(matrix)
    words = [whole.sentence]
    if floor:
        header.append("cosine between two seeds of a period")
        words.append(
            f"Two seeds of one period have a cosine of {number(floor['all'])}. The periods share a seed, so theirs is "
            "partly the seed's."
        )
    if is_chain := any(version.link for version in vectors):
        words.append(_CHAIN)
    figures = list(whole.figures)
    if len(groups) > 2:
        figures += [_heatmap(f"cosine, {g}", names, names, similar) for g, similar in groups.items() if g != "all"]
    if len(names) >= UMAP_AT_LEAST:
        x, y = umap(groups["all"]).T.tolist()
        figures.append(Points(title="UMAP of the vectors", x_label="", y_label="", x=x, y=y, names=names))
    return whole.model_copy(
        update={
            "figures": figures,
            "sentence": " ".join(words),
            "values": whole.values
            | {"periods": names, "cosines": {g: with_gaps(c) for g, c in groups.items()}}
            | ({"chain": True} if is_chain else {})
            | ({"cosines_between_seeds": floor} if floor else {}),
            "tables": [TextTable(header=header, rows=rows)],
        }
    )


def _between_seeds(study: Study) -> dict[str, float | None]:
    """For each group of parameters, the mean cosine of a period's vector with that of the other seed."""
    twins = study.variants.get(RESEEDED, ())
    if not twins or twins[0] in study.vectors:
        return {}
    pairs = [geometry.by_group(study.gram(pair), 2) for pair in zip(study.vectors, twins, strict=True)]
    means = [np.mean([geometry.cosines(pair[group])[0, 1] for pair in pairs]) for group in pairs[0]]
    return dict(zip(pairs[0], with_gaps([means])[0], strict=True))


def of_matrix(matrix: Matrix) -> Finding:
    """The finding, from the cosines that a matrix holds."""
    r = matrix.pearson_r()
    known = ~np.isnan(matrix.grid("cosine") + matrix.degradation)
    if r is None:
        return Finding(title="Similarity", paper="4.2, A.3", sentence="There are too few cosines to correlate.")
    apart = matrix.statistics["pearson_r_off_diagonal"]
    interval = matrix.intervals.get("pearson_r_off_diagonal")
    if apart is None or apart > -0.3:
        verdict = "closeness in weight space does not predict a better score"
    elif interval and interval[1] < 0:
        verdict = "closer vectors score better"
    else:
        verdict = "closer vectors may score better, but it takes more periods to tell"
    shown = known.any(0)
    return Finding(
        title="Similarity",
        paper="4.2, A.3",
        sentence=f"Cosine and degradation correlate at r = {with_interval(r, matrix.intervals.get('pearson_r'))} over "
        f"{known.sum()} pairs, the diagonal included, and at {with_interval(apart, interval)} without it: {verdict}.",
        values={"pearson_r": r, "pearson_r_off_diagonal": apart},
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
