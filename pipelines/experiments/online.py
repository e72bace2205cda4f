"""A.4, A.5: one run through the months in order, against each period's own data and vector."""

import numpy as np

from pipelines.experiments.findings import Curves, Finding, TextTable, with_gaps
from pipelines.scoring.series import alone
from pipelines.scoring.study import Study
from registry.tasks.bootstrap import Estimate


def run(study: Study) -> Finding:
    """Score the online run's checkpoints on each period."""
    months = study.variants["online"]
    periods = [version.period for version in study.vectors]
    ends = [max(n for n, month in enumerate(months) if not n or month.span.end <= v.span.end) for v in study.vectors]
    spaced = np.linspace(0, len(months) - 1, study.evaluation.steps + 1).round().astype(int).tolist()
    scored = sorted({*spaced, *ends})
    pairs = [(alone(months[n]), study.sample(period, "test")) for period in periods for n in scored]
    draws = np.reshape(study.draws(pairs), (len(periods), len(scored), -1))
    everything = [*study.vectors, *months]
    similar = study.cosines(everything)[: len(periods), len(periods) :]
    # As in the paper: each cosine against its own mean over the run, and then against the other periods'.
    relative = similar / similar.mean(1, keepdims=True)
    peaks = [months[n] for n in np.nan_to_num(relative - relative.mean(0)).argmax(1)]
    changes = [
        Estimate.of(study.metric.sign * (row[-1] - row[scored.index(end)]), len(study.sample(period, "test").rows))
        for period, row, end in zip(periods, draws, ends, strict=True)
    ]
    years = [float(month.span.position) / 12 for month in months]
    inside = sum(version.span.contains(peak.span) for version, peak in zip(study.vectors, peaks, strict=True))
    return Finding(
        title="Online run",
        paper="A.4, A.5",
        sentence=f"By the end of the run, {sum(change.high < 0 for change in changes)} of {len(periods)} periods score "
        f"worse than just after their own months, and {sum(change.low > 0 for change in changes)} better. For {inside} "
        "of them, the relative cosine to the period's vector peaks within that period.",
        values={
            "months": [month.period for month in months],
            "scored": [months[n].period for n in scored],
            "test": dict(zip(periods, draws[..., 0].tolist(), strict=True)),
            "cosines": dict(zip(periods, with_gaps(similar), strict=True)),
        },
        figures=[
            Curves(
                title="score on each period's test split",
                x_label="trained up to",
                y_label=study.metric.name,
                x=[years[n] for n in scored],
                lines=dict(zip(periods, with_gaps(draws[..., 0]), strict=True)),
            ),
            Curves(
                title="cosine to each period's vector",
                x_label="trained up to",
                y_label="cosine, over its mean",
                x=years,
                lines=dict(zip(periods, with_gaps(relative), strict=True)),
            ),
        ],
        tables=[
            TextTable(
                header=["period", "gain from its last month to the end of the run", "cosine peaks at"],
                rows=[[p, str(change), peak.period] for p, change, peak in zip(periods, changes, peaks, strict=True)],
            )
        ],
    )
