"""The report's section on what changed from a task's first period to its last."""

from pipelines.evidence.changes import Side, changes, mixed
from pipelines.experiments.findings import Bars, Finding, TextTable
from pipelines.project.params import RESEEDED
from pipelines.scoring.series import alone
from pipelines.scoring.study import Study
from registry.data.file_names import SPLITS


def what_changed(study: Study) -> list[Finding]:
    """The section, unless there is only one period. It quotes no row, since the page is shared."""
    ends = (study.vectors[0], study.vectors.newest)
    judged = mixed(*(study.splits.rows(version.period, "test") for version in ends))
    if ends[0] == ends[1] or not judged:
        return []
    before, after = (
        Side(study.plan(alone(v)).model_copy(update={"period": v.period}), study.splits.rows(v.period, *SPLITS))
        for v in ends
    )
    found = changes(study, before, after, judged, study.variants.get(RESEEDED, ()))
    words = {row.word: row.change for side in found.leading_words() for row in side.itertuples()}
    labels = {row.label: row.share_after - row.share_before for row in found.labels.head(20).itertuples()}
    moves = [("Words that rose and fell", found.word_unit, words), ("Labels", "% of answers", labels)]
    return [
        Finding(
            title=f"What changed from {ends[0].period} to {ends[1].period}",
            sentence=found.summary,
            figures=[
                Bars(title=title, x_label=f"change in {unit}", values=bars) for title, unit, bars in moves if bars
            ],
            tables=[TextTable(header=header, rows=rows) for header, rows in found.tables(with_texts=False)],
        )
    ]
