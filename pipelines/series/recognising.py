"""Notice that the rows behind a vector from elsewhere are now in hand, so that it need not be trained again."""

from pipelines.series.journal.entries import Trained
from pipelines.series.journal.steps import last_tried
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import enter
from registry.store.files import file_digest

NEARLY_ALL = 0.9


def recognise(series: OpenSeries) -> None:
    """Enter each such version again, as one whose rows are kept."""
    state = series.state
    erased = {vector for forgot in state.forgotten for vector in forgot.vectors}
    for period, own in list(state.periods.items()):
        tried = last_tried(state, series, period)
        for version in [own.live] if tried is own.live else [own.live, tried]:
            if (
                version
                and not version.reach
                and own.touched
                and version.vector not in erased
                and _is_kept(series, version)
            ):
                outcome = (
                    "repair" if version is own.live else "blocked" if version.outcome == "live" else version.outcome
                )
                length = len(state.entries)
                again = [version.model_copy(update={"reach": length, "as_of": length, "outcome": outcome})]
                enter(series, *again, *([retired] if (retired := own.retired.get(version.vector)) else []))


def _is_kept(series: OpenSeries, entry: Trained) -> bool:
    """A version says what its training split hashed to. One of release 0.3 has a record of its rows instead."""
    if not (version := series.version_of(entry)):
        return False
    rows = series.rows()
    if record := series.records.get(version):
        return bool(record.rows["text_hash"].isin(series.kept.log["text_hash"]).mean() >= NEARLY_ALL)
    if not version.origin.data_hash or version.origin.data_hash != file_digest(rows.splits.path(entry.period, "train")):
        return False
    series.records.put(version, rows.record_of(entry.period))
    return True
