"""A user's table as a DataFrame: each row in its period, and each row once.

Its columns are those of `COLUMNS`. A missing id, label, summary or split is an empty string.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from datetime import date, timedelta
from typing import Any

import numpy as np
import pandas
import pyarrow
from pandas import DataFrame
from pyarrow.types import is_dictionary

from pipelines.data.periods import anchor_of, period_of
from pipelines.data.revisions import groups_of, is_revision, moments_of
from pipelines.data.shelf import Shelf, in_parts
from registry.data.reader import Reader
from registry.data.sampling import text_hash
from registry.data.tables.cells import cell_text
from registry.data.tables.conversations import Conversations
from registry.data.tables.fields import id_in
from registry.errors import InputError, some, warn
from registry.values.labels import same_label
from registry.values.period import Period

COLUMNS = dict.fromkeys(("date", "period", "id", "text", "label", "summary", "split"), "large_string") | {
    "day": "int32",
    "text_hash": "uint64",
    "origin": "uint64",
    "group": "uint64",
}
"""`day` is the first of the date, as an ordinal. `origin` is the hash of the row as it first was, and gives its split.

A row with a summary has a `group` for that instead, which it shares with the rows of its text or conversation.
"""
_HASHED_AT_ONCE = 200_000
"""pandas makes a Python object of each text that it hashes."""
_TEXTS = ("id", "text", "label", "summary", "split", "time")


def frame_of(columns: Mapping[str, Sequence[Any]]) -> DataFrame:
    """Rows from some of their columns, of which `text` is one."""
    return pyarrow.table(_completed(columns), pyarrow.schema(COLUMNS)).to_pandas()


def _completed(columns: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
    hashes = np.array(list(map(text_hash, columns["text"])), np.uint64)
    answers = np.array([(summary and text_hash(summary)) or 0 for summary in columns.get("summary", [0])], np.uint64)
    blank = dict.fromkeys(COLUMNS, [""] * len(hashes)) | {"day": [0] * len(hashes)}
    return {**blank, "text_hash": hashes, "origin": hashes + 3 * answers, "group": hashes * (answers > 0), **columns}


def read_rows(
    reader: Reader, periods: Sequence[Period] | str, first_year: int = 0, shelf: Shelf | None = None
) -> DataFrame:
    """A reader's rows, each in the period that holds it. Those that may be one row are in order of time.

    `periods` is a list, or a length such as `year`. Ranges of years count from `first_year`, or else from the data's.
    With a shelf, that has the long cells, a summary is only its hash, and columns with few values are categories.
    """
    lengths = [period_of(periods, date(2000, 1, 1))] if isinstance(periods, str) else periods
    rows, dates = _read(reader, min(lengths, key=lambda period: period.length), shelf)
    by_day = min(period.end - period.start for period in lengths).days == 1
    anchors = dates if by_day else list(map(anchor_of, dates))
    if isinstance(periods, str):
        first_year = first_year or min(anchors).start.year
        wanted = sorted({period_of(periods, anchor.start, first_year) for anchor in anchors})
    else:
        wanted = list(periods)
    rows = _in_order(rows, reader, shelf)
    rows = _with_periods(rows, _places(dates, anchors, wanted))
    if not shelf:
        rows = rows.astype(dict.fromkeys(rows.select_dtypes("category"), "str"))
    spanning = rows["period"] == ""
    for name, count in rows.loc[spanning, "date"].astype(str).value_counts().items():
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
        ids = rows["text_hash"].astype(str) + rows["date"].astype(str) + copy
        rows = rows.assign(id=rows["id"].astype(str).where(rows["id"] != "", ids))
    rows = rows.assign(key=keys_of(rows))
    copies = rows[are_repeated(rows["key"])]
    _warn_of_conflicts(copies[copies["id"] == ""], "key", "latest")
    rows = _counting_drops(reader, rows, _without(rows, copies.index[copies.duplicated("key", keep="last")]))
    reader.dropped.report()
    return rows


def keys_of(rows: DataFrame) -> "pandas.Series":
    """A number for what each row is known by: its id, or else its period and text, and with a group its summary."""
    keys = hashed(rows[["period", "text_hash"]])
    if (has_group := rows["group"] != 0).any():
        keys = keys.mask(has_group, hashed(rows[["period", "text_hash", "summary"]]))
    if (has_id := rows["id"] != "").any():
        # A series can have periods of several lengths, such as years and months, and a row in one of each.
        lengths = {name: round(float(Period.parse(name).length), 1) for name in rows["period"].unique()}
        keys = keys.mask(has_id, hashed(rows[["id"]].assign(length=rows["period"].map(lengths).astype(float))))
    return keys


def hashed(columns: DataFrame) -> "pandas.Series":
    """A number for each row's values. It is never stored, so pandas may change it."""
    parts = (columns[start : start + _HASHED_AT_ONCE] for start in range(0, len(columns) or 1, _HASHED_AT_ONCE))
    return pandas.concat(pandas.util.hash_pandas_object(part, index=False) for part in parts)


def are_repeated(numbers: "pandas.Series") -> "pandas.Series":
    """Which of some numbers come more than once. Sorting takes a third of the memory of pandas' hash table."""
    ordered = np.sort(numbers.to_numpy())
    return numbers.isin(np.unique(ordered[1:][ordered[1:] == ordered[:-1]]))


def without_repeats(rows: DataFrame, repeats: str) -> DataFrame:
    """Rows without the later copies of a text. With `correct`, a later period keeps a copy that has another label.

    A text with another summary is no copy.
    """
    copies = rows[are_repeated(rows["text_hash"])].sort_values("day", kind="stable")
    if repeats == "keep" or copies.empty:
        return rows
    copies = copies.assign(copy=hashed(copies[["text_hash", "summary"]]))
    _warn_of_conflicts(copies, ["copy", "period"], "latest" if repeats == "correct" else "earliest")
    distinct = copies.drop_duplicates(["copy", "period"], keep="last" if repeats == "correct" else "first")
    distinct = distinct.assign(answer=_labels(distinct))
    first = distinct.groupby("copy")[["day", "answer"]].transform("first")
    stays = distinct["day"] == first["day"]
    if repeats == "correct":
        stays |= (distinct["answer"] != first["answer"]).groupby(distinct["copy"]).cummax()
    return _without(rows, copies.index.difference(distinct.index[stays]))


def reorder(rows: DataFrame, order: "np.ndarray") -> None:
    """Put rows in an order, one column at a time, so that the table is not in memory twice."""
    for name in rows:
        rows[name] = rows[name].array.take(order)


def _without(rows: DataFrame, labels: "pandas.Index") -> DataFrame:
    return rows[~rows.index.isin(labels)]


def _read(reader: Reader, finest: Period, shelf: Shelf | None) -> tuple[DataFrame, list[Period]]:
    """The rows as they come, each with the `time` that its date cell had, and their distinct dates."""
    named = reader.data.columns.id
    reader.cleaner.guessed = () if named else ["id"]
    reader.cleaner.columns = {"id": "id", **reader.cleaner.columns}
    parts = defaultdict(list)
    for batch in reader.batches(finest=finest.length):
        count = len(batch.dates)
        cells = batch.rows.cells
        columns = _completed({**batch.rows.fields, "split": [batch.split or ""] * count})
        columns["id"] = list(map(id_in if named else cell_text, cells.get("id", ()))) or columns["id"]
        columns["time"] = list(map(str, cells.get("date", ()))) or columns["date"]
        if shelf:
            parts["place"].append(pyarrow.array(shelf.put(columns)))
            answers = np.where(columns["group"], (columns["origin"] - columns["text_hash"]).astype(str), "")
            columns |= {"text": columns["date"], "time": columns["date"], "summary": answers.tolist()}
        parts["day"].append(pyarrow.array(batch.dates, "int32"))
        for name in ("text_hash", "origin", "group"):
            parts[name].append(pyarrow.array(columns[name]))
        for name in _TEXTS:
            texts = pyarrow.array(columns[name], "large_string")
            is_category = is_dictionary(parts[name][0].type) if parts[name] else len(texts.unique()) <= count / 2 + 1
            parts[name].append(texts.dictionary_encode() if shelf and is_category else texts)
    rows = DataFrame({name: _joined(parts.pop(name)) for name in list(parts)}, copy=False)
    if named and (rows["id"] == "").all():
        raise InputError(f"No row of {reader.data.origin} has an id in the column {named!r}. Name another with --id.")
    dates = reader.dates.periods()
    codes = rows["day"].to_numpy()
    rows["date"] = pandas.Categorical([each.name for each in dates]).take(codes)
    rows["day"] = np.array([each.start.toordinal() for each in dates], np.int32)[codes]
    return rows, dates


def _joined(parts: list[Any]) -> "pandas.Series":
    column = pyarrow.chunked_array(parts).to_pandas()
    parts.clear()
    pyarrow.default_memory_pool().release_unused()
    return column


def _in_order(rows: DataFrame, reader: Reader, shelf: Shelf | None) -> DataFrame:
    """Rows by day, and by time where they share a text or an id. The revisions of a row get the origin of the first.

    A column `id` that nobody named tells nothing else.
    """
    if isinstance(reader.cleaner, Conversations):
        rows["group"] = np.where(rows["group"], groups_of(t for part in in_parts(rows, shelf) for t in part["text"]), 0)
    named = reader.data.columns.id is not None
    if (is_revised := rows["id"] != "").any():
        is_revised &= are_repeated(hashed(rows[["id"]]))
    order = np.argsort(rows["day"].to_numpy(), kind="stable")
    linked = np.flatnonzero((is_revised | are_repeated(rows["text_hash"])).to_numpy()[order])
    if len(linked):
        own = rows.take(order[linked])
        own["moment"] = pandas.concat(map(moments_of, in_parts(own, shelf)))
        order[linked] = (own := own.sort_values("moment", kind="stable")).index
        own = own[is_revised[own.index]]
        first = own.groupby("id")[["origin", "group"]].transform("first")
        if named:
            _warn_of_ties(own)
        else:
            texts = pandas.concat(part["text"] for part in in_parts(own, shelf))
            first = first[np.array(list(map(is_revision, texts, texts.groupby(own["id"]).transform("first"))), bool)]
        for name, hashes in first.items():
            column = rows[name].to_numpy(copy=True)
            column[hashes.index[hashes != 0]] = hashes[hashes != 0]
            rows[name] = column
    if not named:
        rows["id"] = pandas.Categorical.from_codes(np.zeros(len(rows), np.int8), [""])
    del rows["time"]
    reorder(rows, order)
    return rows


def _with_periods(rows: DataFrame, places: DataFrame) -> DataFrame:
    """A row that lies in several periods comes once for each."""
    periods = pandas.CategoricalDtype(sorted({"", *places["period"]}))
    places = places.astype({"date": rows["date"].dtype, "period": periods})
    if not places["date"].is_unique:
        return rows.merge(places, on="date", how="left")
    by_date = places.set_index("date")["period"].reindex(rows["date"].cat.categories)
    return rows.assign(period=by_date.array.take(rows["date"].cat.codes))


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


def _labels(rows: DataFrame) -> "pandas.Series":
    return rows["label"].astype(str).map(same_label).astype(str)


def _warn_of_conflicts(rows: DataFrame, by: str | list[str], winner: str) -> None:
    copies = rows[rows.duplicated(by, keep=False) & (rows["label"] != "")]
    if conflicts := (copies.assign(answer=_labels(copies)).groupby(by)["answer"].nunique() > 1).sum():
        texts = "text has" if conflicts == 1 else "texts have"
        warn(f"Conflicting labels: {conflicts} {texts} more than one in a period. The {winner} counts.")


def _warn_of_ties(revisions: DataFrame) -> None:
    last = revisions[revisions["moment"] == revisions.groupby("id")["moment"].transform("max")]
    contents = hashed(last[["text_hash", "summary"]].assign(label=_labels(last))).groupby(last["id"]).nunique()
    if len(tied := contents.index[contents > 1]):
        warn(
            f"{len(tied)} ids have revisions that differ, with no time that tells which is later: {some(tied, 3)}. "
            "The last in the table counts."
        )


def _counting_drops(reader: Reader, rows: DataFrame, remaining: DataFrame) -> DataFrame:
    dropped = (rows["period"] != "").sum() - (remaining["period"] != "").sum()
    reader.dropped.add("a text or an id that another row has", count=int(dropped))
    return remaining
