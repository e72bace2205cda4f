"""Tables of labels as people have them: right, or with the cause named."""

import json
from pathlib import Path

import datasets
import pandas
import polars
import pyarrow
import pyarrow.parquet
import pytest

import pipelines
from registry import RegistryError, RegistryWarning
from registry.data.sampling import rows_by_date
from registry.data.sources import Source
from registry.tasks import kind
from tests import tiny

ROWS = tiny.labelled([2012], 120)
pytestmark = pytest.mark.filterwarnings("ignore:Thin periods", "ignore:The (newest )?vector used")


def read(table, **data):
    found = rows_by_date(kind("classification").reader(Source.of(table, data)))
    return sorted((date.name, row["text"], row["label"]) for date, rows in found.items() for row in rows)


def parquet(table, **options):
    pyarrow.parquet.write_table(table, "rows.parquet", **options)
    return "rows.parquet"


def with_column(values, dtype=None):
    return pyarrow.Table.from_pylist(ROWS).append_column("more", pyarrow.array(values * len(ROWS), dtype))


FORMS = {
    "Arrow": lambda: pyarrow.Table.from_pylist(ROWS),
    "an Arrow stream": lambda: pyarrow.Table.from_pylist(ROWS).to_reader(),
    "Polars": lambda: polars.DataFrame(ROWS).with_columns(
        polars.col("date").str.to_date(), polars.col("label").cast(polars.Categorical)
    ),
    "lazy Polars": lambda: polars.LazyFrame(ROWS),
    "a map": lambda: parquet(with_column([[("a", "b")]], pyarrow.map_(pyarrow.string(), pyarrow.string()))),
    "nested groups": lambda: parquet(with_column([{"tags": ["a"]}]), row_group_size=50),
    "names in metadata": lambda: parquet(datasets.Dataset.from_list(ROWS).class_encode_column("label").data.table),
    "by index": lambda: pandas.DataFrame(ROWS).to_json("rows.json", orient="index") or "rows.json",
    "lists of one": lambda: [row | {"label": [row["label"]]} for row in ROWS],
}


@pytest.mark.parametrize("form", FORMS)
def test_it_gives_the_rows_of_a_list(form):
    assert read(FORMS[form]()) == read(ROWS)


@pytest.mark.parametrize(
    ("date", "date_format", "wanted"),
    [
        ("2022-W20", None, "2022-W20"),
        ("2020W53", None, "2020-W53"),
        ("2022-W20-3", None, "2022-05-18"),
        ("2019-W19", "%Y-W%W", "2019-W20"),
        ("2019-W20", "%G-W%V", "2019-W20"),
        ("2022-05-16/2022-05-22", None, "2022-W20"),
        (pandas.Period("2022-05-18", "W"), None, "2022-W20"),
        (pandas.Period("2015-03", "Q-MAR"), None, "2015-Q1"),
    ],
)
def test_weeks_and_fiscal_quarters_have_their_real_dates(date, date_format, wanted):
    assert read([ROWS[0] | {"date": date}], date_format=date_format)[0][0] == wanted


def test_a_series_of_weeks(reg, encoder, tvec):
    def week(day, seed):
        return [row | {"date": day} for row in tiny.labelled([2012], 120, seed)]

    pipelines.train(
        week("2020-12-31", 0) + week("2021-01-03", 1), task="side", by="week", base=encoder, training=tiny.FAST
    )
    assert pipelines.update("side", week("2021-W02", 2)).promoted == ["2021-W02"]
    assert reg.resolve("side, 2021-W01").plan.formula.count("side@2020-W53") == 1
    straddling = tiny.write_jsonl(Path("rows.jsonl"), week("2020-W14", 0))
    assert list(tvec("split", straddling, "--by", "quarter", "--out", "splits", "--json").json) == ["2020-Q2"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda n, row: {"label": "Left#Right" if n % 4 == 0 else row["label"]}, "'Left#Right' look like several"),
        (lambda n, row: {"label": round(n / 47 % 1, 1) + n % 2}, "look like numbers on a scale"),
        (lambda n, row: {"label": "NA" if n % 9 == 0 else row["label"]}, "NA may stand for a missing one"),
        (
            lambda n, row: {"answer": "accept" if n % 9 else "reject", "_task_hash": n},
            "14 rows with a label that its annotator",
        ),
        (lambda n, row: {"text": ROWS[n % 100]["text"]}, "Conflicting labels"),
        (lambda n, row: {"text": "w9 " * 200 + row["text"]}, "100% of the texts are cut at 128 tokens"),
    ],
)
def test_what_is_doubtful_is_named_before_any_training(change, message, encoder):
    with pytest.raises(RegistryWarning, match=message):
        pipelines.train(
            [row | change(n, row) for n, row in enumerate(ROWS)], task="side", base=encoder, input_tokens=128
        )


def test_labels_under_another_name_are_not_taken_for_plain_text(encoder):
    rows = [row | {"label": None, "topic": row["label"]} for row in ROWS]
    with pytest.raises(RegistryError, match=r"If one of .*topic holds them"):
        pipelines.train(rows, task="side", base=encoder)


def test_a_column_named_answer_drops_rows_only_in_prodigys_exports(tvec):
    path = tiny.write_jsonl(Path("rows.jsonl"), [row | {"answer": "reject"} for row in ROWS])
    counts = tvec("split", path, "--out", "out", "--json").json
    assert sum(sum(splits.values()) for splits in counts.values()) == len(ROWS)


def test_several_columns_of_text_are_named_once(reg, encoder):
    frame = polars.DataFrame(
        [{"date": r["date"], "title": r["text"][:7], "body": r["text"][7:], "side": r["label"]} for r in ROWS]
    )
    with pytest.raises(RegistryError, match="The columns are: date, title, body, side"):
        pipelines.train(frame, task="side", base=encoder, columns={"text": ["title", "body"], "label": "sides"})
    pipelines.train(
        frame, task="side", base=encoder, columns={"text": ["title", "body"], "label": "side"}, promote="always"
    )
    found = reg.resolve("side")
    joined = [f"{row['text'][:7].strip()}\n{row['text'][7:].strip()}" for row in ROWS]
    assert found.predict_proba(frame) == found.predict_proba(frame.to_arrow()) == found.predict_proba(joined)


def test_the_exports_of_label_studio_and_doccano_are_read_as_the_manual_says():
    studio = [
        {
            "data": {"text": r["text"], "date": r["date"]},
            "annotations": [{"result": [{"value": {"choices": [r["label"]]}}]}],
        }
        for r in ROWS
    ]
    Path("export.json").write_text(json.dumps(studio))
    columns = {"date": "data.date", "text": "data.text", "label": "annotations.0.result.0.value.choices"}
    assert read("export.json", columns=columns) == read(ROWS)
    assert columns["label"] in (Path(__file__).parents[3] / "docs/data.md").read_text()
