import csv
import gzip
import io
import json
import random
from datetime import UTC, date, datetime
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests import tiny

ROWS = [
    {"date": row["date"], "text": f'{row["text"]}, "é"; |\nnext line', "label": row["label"]}
    for row in tiny.corpus([2014, 2015], 100)
]


def delimited(rows=ROWS, before="", **dialect):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n"} | dialect)
    writer.writerows([rows[0].keys(), *(row.values() for row in rows)])
    return before + text.getvalue()


def changed(**changes):
    return [row | {name: change(row[name]) for name, change in changes.items()} for row in ROWS]


def dated(spelling):
    return changed(date=lambda text: spelling(datetime.fromisoformat(text).replace(hour=23, tzinfo=UTC)))


def files(folder):
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).glob("*/*")}


def rows_in(folder, pattern="*/*.jsonl"):
    return [json.loads(line) for path in sorted(Path(folder).glob(pattern)) for line in path.read_text().splitlines()]


@pytest.fixture
def split(tvec):
    def split(content, *options, name="data.csv", out="out"):
        if content is not None:
            Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return tvec("split", name, "--out", out, "--json", *options)

    return split


@pytest.fixture
def clean(split):
    assert split(delimited(), name="clean.csv", out="clean").code == 0
    return files("clean")


def test_every_row_lands_once_in_its_own_period(split):
    counts = split(delimited()).json
    assert sorted(rows_in("out"), key=str) == sorted(ROWS, key=str)
    for period, parts in counts.items():
        assert parts == {
            name: len(rows_in("out", f"{period}/{name}.jsonl")) for name in ("train", "validation", "test")
        }
        assert {row["date"][:4] for row in rows_in("out", f"{period}/*.jsonl")} == {period}
        assert 70 <= parts["train"] <= 90


def workbook():
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes"])
    sheet = book.create_sheet()
    for cells in (
        ["Our tweets"],
        [],
        ["Date", "Text", "Label"],
        *([date.fromisoformat(r["date"]), r["text"], r["label"]] for r in ROWS),
    ):
        sheet.append(cells)
    book.save(saved)
    return saved.getvalue()


def parquet():
    saved = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(dated(lambda day: day)), saved)
    return saved.getvalue()


JSONL = "".join(json.dumps(row) + "\n\n" for row in ROWS)
AS_SAVED = {
    "bom.csv": lambda: "\ufeff" + delimited(),
    "crlf.csv": lambda: delimited().replace("\n", "\r\n"),
    "semicolons.csv": lambda: delimited(delimiter=";", before="sep=;\n"),
    "tabs.tsv": lambda: delimited(delimiter="\t"),
    "title.csv": lambda: delimited(before='Export of "text, by date\n,,\n\n') + ",,\n\n",
    "header case.csv": lambda: delimited().replace("date,text,label", " Date, TEXT ,Label,"),
    "untidy labels.csv": lambda: delimited(changed(label=lambda label: f" {random.choice((label.upper(), label))} ")),
    "decomposed.csv": lambda: delimited().replace("é", "e\u0301"),
    "no-break spaces.csv": lambda: delimited().replace(" w", "\xa0w"),
    "shuffled.csv": lambda: delimited(random.Random(0).sample(ROWS, len(ROWS))),
    "lines.jsonl": lambda: JSONL,
    "lines.jsonl.gz": lambda: gzip.compress(JSONL.encode()),
    "book.xlsx": workbook,
    "table.parquet": parquet,
}


@pytest.mark.parametrize("name", AS_SAVED)
def test_files_as_people_save_them_give_the_same_splits(name, split, clean):
    assert split(AS_SAVED[name](), name=name).code == 0
    assert files("out") == clean


@pytest.mark.parametrize(
    "spelling",
    [
        *(
            "%Y-%m-%dT%H:%M:%SZ",
            "%Y-%m-%d %H:%M:%S.123-08:00",
            "%B %d, %Y",
            "%d %b %Y",
            "%d.%m.%Y",
            "%m/%d/%Y %I:%M %p",
        ),
        *(
            "%Y%m%d",
            "%Y%m%d%H%M%S",
            "%Y%m%dT%H%M%SZ",
            "%a %b %d %H:%M:%S +0000 %Y",
            "%a, %d %b %Y %H:%M:%S GMT",
            1,
            1000,
        ),
    ],
)
def test_dates_in_any_usual_spelling(spelling, split, clean):
    rows = dated(lambda day: day.strftime(spelling) if isinstance(spelling, str) else int(day.timestamp()) * spelling)
    assert split(delimited(rows)).code == 0
    assert files("out") == clean


def test_the_order_of_day_and_month_is_decided_for_the_column_or_asked_for(split):
    table = "date,text\n05/03/2015,a\n"
    assert "--date-format" in split(table).error
    assert list(split(table, "--by", "month", "--date-format", "%m/%d/%Y").json) == ["2015-05"]
    assert list(split(table + "25/03/2015,b\n", "--by", "month").json) == ["2015-03"]
    assert "mix two orders" in split(table + "25/03/2015,b\n03/25/2015,c\n").error


@pytest.mark.parametrize(
    ("by", "periods"),
    [("quarter", ["2006-Q1", "2010-Q4"]), ("day", ["2006-03-31", "2010-10-01"]), ("3y", ["2006-2008", "2009-2011"])],
)
def test_lengths_of_period(by, periods, split):
    assert list(split("date,text\n2006-03-31,a\n2010-10-01,b\n", "--by", by).json) == periods


def test_dropped_rows_and_thin_or_empty_periods_are_named(split):
    done = split("date,text\n2015-01-02,a\n2015-03,b\n2015,c\nsoon,d\n2015-01-03,\n2015-01-04,e,f\n", "--by", "month")
    assert list(done.json) == ["2015-01", "2015-03"]
    for message in (
        "no readable date (line 5 of data.csv: 'soon')",
        "no text (line 6",
        "more fields than the header (line 7",
    ):
        assert f"Dropped 1 row with {message}" in done.err
    for message in ("spans more than one period (2015)", "No rows for 2015-02", "test rows: 2015-01, 2015-03"):
        assert message in done.err


def test_labels_that_may_be_one_are_named(split):
    assert "'left', 'left.' differ only in punctuation" in split("date,text,label\n2015,a,Left\n2015,b,left.\n").err


def test_appending_a_year_changes_no_earlier_file_and_repeats_stay_in_the_earliest(split, clean):
    later = [{name: row[name] for name in ROWS[0]} for row in tiny.corpus([2016], 30, seed=1)]
    repeats = [row | {"date": "2016-01-01", "text": row["text"].replace(" ", "  ")} for row in ROWS[:50]]
    assert sum(split(delimited(repeats + later + ROWS)).json["2016"].values()) == 30
    assert clean.items() <= files("out").items()


def test_a_cap_keeps_the_first_rows_and_can_balance_labels(split, clean):
    assert split(delimited(), "--max-train", "20").json["2014"]["train"] == 20
    assert clean["2014/train.jsonl"].startswith(files("out")["2014/train.jsonl"])
    split(
        delimited([row | {"label": "rare" if n % 5 == 0 else "common"} for n, row in enumerate(ROWS)]),
        "--max-train",
        "20",
        "--balance",
    )
    assert [row["label"] for row in rows_in("out", "2014/train.jsonl")].count("rare") == 10


def test_overlap_counts_test_texts_that_share_thirteen_words(split):
    shared = " ".join(f"s{n}" for n in range(13))
    rows = [{"date": "2015", "text": f"u{n} {shared if n % 3 else shared[3:]} v{n}"} for n in range(200)]
    split(delimited(rows))
    tests = rows_in("out", "2015/test.jsonl")
    wanted = sum(shared in row["text"] for row in tests) / len(tests)
    assert 0 < wanted == json.loads(Path("out/2015/overlap.json").read_text())["share"] < 1


@pytest.mark.parametrize("source", ["parts", "parts/tweets-{period}.jsonl"])
def test_one_file_for_each_period(source, split):
    for year in ("2014", "2015"):
        tiny.write_jsonl(
            Path(f"parts/tweets-{year}.jsonl"), [{"text": r["text"]} for r in ROWS if r["date"][:4] == year]
        )
    assert split(None, name=source).json == split(delimited()).json


def test_a_hugging_face_dataset(split, clean):
    tiny.write_jsonl(Path("set/train.jsonl"), ROWS[:150])
    tiny.write_jsonl(Path("set/test.jsonl"), ROWS[150:])
    assert split(None, name="hf:set").code == 0
    assert files("out") == clean


def test_a_tab_separated_file_with_bare_quotes(split):
    split('date\ttext\n2015\t"Hello," she said\n2015\t"unclosed\n2015\tplain\n', name="data.tsv")
    assert {row["text"] for row in rows_in("out")} == {'"Hello," she said', '"unclosed', "plain"}


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "when,text\n2015,a\n", "no column 'date'. Its columns are: when, text"),
        ("a.jsonl", '{"when": 2015, "text": "a"}\n', "no column 'date'"),
        ("a.jsonl", '{"date": 2015, "text": "a"}\n{"date', "Line 2"),
        ("a.csv", 'date,text\n2015,"never closed\n2016,b\n', "line 2"),
        ("a.csv", "date,text,Text\n2015,a,b\n", "more than one column"),
        ("a.csv", "date,text\n2015,é\n".encode("cp1252"), "--encoding"),
        ("a.csv", "date,text\n3/5/15,a\n", "--date-format"),
        ("a.csv", "date,text\n", "no rows"),
        ("a.csv", "", "is empty"),
        pytest.param("a.csv", "x" * (17 << 20), "limit of 16 MiB", id="long line"),
        ("a.jsonl.gz", b"\x1f\x8b\x08", "truncated"),
        ("a.xlsx", "date,text", "workbook"),
        ("a.parquet", "date,text", "Parquet"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause_and_keeps_the_old_splits(name, content, message, split, clean):
    assert message in split(content, name=name, out="clean").error
    assert files("clean") == clean
