"""A user's table as a DataFrame: each row in its period, and each row once.

Its columns are those of `COLUMNS`. A missing id, label, summary or split is an empty string.
"""

from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas
import pyarrow
from pandas import DataFrame

from pipelines.data.periods import anchor_of, period_of
from registry.errors import InputError, some, warn
from registry.rows.reader import Reader
from registry.rows.sampling import text_hash
from registry.tables.cells import cell_text
from registry.tables.fields import id_in
from registry.values.labels import same_label
from registry.values.period import Period

COLUMNS = dict.fromkeys(("date", "period", "id", "text", "label", "summary", "split"), "large_string") | {
    "day": "int32",
    "text_hash": "uint64",
    "origin": "uint64",
}
"""`day` is the first of the date, as an ordinal. `origin` is the hash of the row's first text, and gives its split."""


def frame_of(columns: Mapping[str, Sequence[Any]]) -> DataFrame:
    """Rows from some of their columns, of which `text` is one."""
    return _arrow_table(columns).to_pandas()


def _arrow_table(columns: Mapping[str, Sequence[Any]]) -> pyarrow.Table:
    hashes = list(map(text_hash, columns["text"]))
    blank = dict.fromkeys(COLUMNS, [""] * len(hashes)) | {"day": [0] * len(hashes)}
    return pyarrow.table({**blank, "text_hash": hashes, "origin": hashes, **columns}, pyarrow.schema(COLUMNS))


def read_rows(reader: Reader, periods: Sequence[Period] | str, first_year: int = 0) -> DataFrame:
    """A reader's rows in order of date, each in the period that holds it.

    `periods` is a list, or a length such as `year`. Ranges of years count from `first_year`, or else from the data's.
    """
    lengths = [period_of(periods, date(2000, 1, 1))] if isinstance(periods, str) else periods
    rows, dates = _read(reader, min(lengths, key=lambda period: period.length))
    by_day = min(period.end - period.start for period in lengths).days == 1
    anchors = dates if by_day else list(map(anchor_of, dates))
    if isinstance(periods, str):
        first_year = first_year or min(anchors).start.year
        wanted = sorted({period_of(periods, anchor.start, first_year) for anchor in anchors})
    else:
        wanted = list(periods)
    rows = rows.drop(columns="period").merge(_places(dates, anchors, wanted), on="date", how="left")
    rows = _with_origins(rows.sort_values("day", kind="stable", ignore_index=True), reader.data.columns.id is not None)
    spanning = rows["period"] == ""
    for name, count in rows.loc[spanning, "date"].value_counts().items():
        reader.dropped.add("a date that spans more than one period", name, count)
    rows = rows[~spanning].fillna({"period": ""})
    if reader.data.repeats == "drop" or not isinstance(periods, str):
        # A text of a period that was left out still counts as having come earlier.
        rows = _counting_drops(reader, rows, without_repeats(rows, reader.data.repeats))
    rows = rows[rows["period"] != ""]
    if rows.empty:
        last = max(each.end for each in dates) - timedelta(1)
        raise InputError(f"No row lies within {some(wanted)}. The data runs from {min(dates).start} to {last}.")
    return rows


def latest_rows(reader: Reader, rows: DataFrame) -> DataFrame:
    """The latest state of each of a table's rows. What the reader has dropped is warned of."""
    if reader.data.repeats == "keep":
        copy = rows.groupby(["text_hash", "date", "period"]).cumcount().astype(str)
        rows = rows.assign(id=rows["id"].where(rows["id"] != "", rows["text_hash"].astype(str) + rows["date"] + copy))
    rows = rows.assign(key=keys_of(rows))
    _warn_of_conflicts(rows[rows["id"] == ""], "key", "latest")
    rows = _counting_drops(reader, rows, rows.drop_duplicates("key", keep="last"))
    reader.dropped.report()
    return rows


def keys_of(rows: DataFrame) -> "pandas.Series":
    """A number for what each row is known by: its id, or else its period and text."""
    keys = hashed(rows[["period", "text_hash"]])
    if len(named := rows[rows["id"] != ""]):
        # A series can have periods of several lengths, such as years and months, and a row in one of each.
        lengths = {name: round(float(Period.parse(name).length), 1) for name in named["period"].unique()}
        keys[named.index] = hashed(named[["id"]].assign(length=named["period"].map(lengths)))
    return keys


def hashed(columns: DataFrame) -> "pandas.Series":
    """A number for each row's values. It is never stored, so pandas may change it."""
    return pandas.util.hash_pandas_object(columns, index=False)


def without_repeats(rows: DataFrame, repeats: str) -> DataFrame:
    """Rows without the later copies of a text. With `correct`, a later period keeps a copy that has another answer."""
    copies = rows[rows.duplicated("text_hash", keep=False)].sort_values("day", kind="stable")
    if repeats == "keep" or copies.empty:
        return rows
    _warn_of_conflicts(copies, ["text_hash", "period"], "latest" if repeats == "correct" else "earliest")
    distinct = copies.drop_duplicates(["text_hash", "period"], keep="last" if repeats == "correct" else "first")
    distinct = distinct.assign(answer=_answers(distinct))
    first = distinct.groupby("text_hash")[["day", "answer"]].transform("first")
    stays = distinct["day"] == first["day"]
    if repeats == "correct":
        stays |= (distinct["answer"] != first["answer"]).groupby(distinct["text_hash"]).cummax()
    return rows.drop(copies.index.difference(distinct.index[stays]))


def is_revision(text: str, earlier: str) -> bool:
    """Whether two texts have most of their words in common."""
    words = set(text.lower().split())
    earlier_words = set(earlier.lower().split())
    return len(words & earlier_words) > len(words | earlier_words) / 2


def _read(reader: Reader, finest: Period) -> tuple[DataFrame, list[Period]]:
    """The rows as they come, and their distinct dates."""
    named = reader.data.columns.id
    reader.cleaner.columns = {"id": "id", **reader.cleaner.columns}
    parts = []
    for batch in reader.batches(finest=finest.length):
        ids = list(map(id_in if named else cell_text, batch.rows.cells.get("id", ())))
        columns: dict[str, Sequence[Any]] = {"day": batch.dates, "split": [batch.split or ""] * len(batch.dates)}
        columns |= batch.rows.fields
        parts.append(_arrow_table(columns | {"id": ids} if ids else columns))
    rows = pyarrow.concat_tables(parts).to_pandas()
    if named and (rows["id"] == "").all():
        raise InputError(f"No row of {reader.data.origin} has an id in the column {named!r}. Name another with --id.")
    dates = reader.dates.periods()
    codes = rows["day"].to_numpy()
    rows["date"] = pandas.array([each.name for each in dates], "str").take(codes)
    rows["day"] = np.array([each.start.toordinal() for each in dates], np.int32)[codes]
    return rows, dates


def _places(dates: Sequence[Period], anchors: Sequence[Period], periods: Sequence[Period]) -> DataFrame:
    """Each date with each period that holds it. One that only overlaps some has an empty period."""
    starts = np.array([anchor.start for anchor in anchors], "datetime64[D]")
    ends = np.array([anchor.end for anchor in anchors], "datetime64[D]")
    pairs = []
    spanning = np.zeros(len(dates), bool)
    for period in periods:
        inside = (starts >= period.start) & (ends <= period.end)
        spanning |= (starts < period.end) & (ends > period.start)
        pairs += [(dates[number].name, period.name) for number in np.flatnonzero(inside).tolist()]
    placed = {name for name, _ in pairs}
    pairs += [
        (dates[number].name, "") for number in np.flatnonzero(spanning).tolist() if dates[number].name not in placed
    ]
    return DataFrame(list(dict.fromkeys(pairs)), columns=["date", "period"], dtype="str")


def _with_origins(rows: DataFrame, named: bool) -> DataFrame:
    """The revisions of a row share the origin of the first. A column `id` that nobody named tells nothing else."""
    revised = rows[rows.duplicated("id", keep=False) & (rows["id"] != "")]
    first = revised.groupby("id")[["text", "text_hash"]].transform("first")
    if not named:
        first = first[np.array(list(map(is_revision, revised["text"], first["text"])), bool)]
    rows.loc[first.index, "origin"] = first["text_hash"]
    return rows if named else rows.assign(id="")


def _answers(rows: DataFrame) -> "pandas.Series":
    return rows["label"].map(same_label).astype(str) + rows["summary"]


def _warn_of_conflicts(rows: DataFrame, by: str | list[str], winner: str) -> None:
    copies = rows[rows.duplicated(by, keep=False) & (rows["label"] != "")]
    if conflicts := (copies.assign(answer=_answers(copies)).groupby(by)["answer"].nunique() > 1).sum():
        texts = "text has" if conflicts == 1 else "texts have"
        warn(f"Conflicting labels: {conflicts} {texts} more than one in a period. The {winner} counts.")


def _counting_drops(reader: Reader, rows: DataFrame, remaining: DataFrame) -> DataFrame:
    dropped = (rows["period"] != "").sum() - (remaining["period"] != "").sum()
    reader.dropped.add("a text or an id that another row has", count=int(dropped))
    return remaining
