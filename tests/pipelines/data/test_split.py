import bz2
import csv
import gzip
import io
import json
import random
import zipfile
from datetime import UTC, date, datetime
from pathlib import Path

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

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
    book = openpyxl.Workbook()
    saved = io.BytesIO()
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


def zipped(contents):
    with zipfile.ZipFile(saved := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in contents.items():
            archive.writestr(name, text)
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
    "lines.jsonl.zst": lambda: b"".join(zstandard.compress(part.encode()) for part in (JSONL[:999], JSONL[999:])),
    "table.csv.bz2": lambda: bz2.compress(delimited().encode()),
    "table.zip": lambda: zipped({"table.csv": delimited(), "__MACOSX/._table.csv": ""}),
    "array.json": lambda: json.dumps(ROWS, indent=2),
    "answer.json": lambda: json.dumps({"count": 200, "results": ROWS}),
    "columns.json": lambda: pandas.DataFrame(ROWS).to_json(),
    "split.json": lambda: pandas.DataFrame(ROWS).to_json(orient="split"),
    "mongo.json": lambda: "\n".join(json.dumps(row | {"date": {"$date": row["date"] + "T10:00:00Z"}}) for row in ROWS),
    "periods.parquet": lambda: pandas.DataFrame(ROWS).astype({"date": "period[D]"}).to_parquet(),
    "serials.csv": lambda: delimited(dated(lambda day: (day.date() - date(1899, 12, 30)).days + 0.95)),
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
    assert "'Left', 'left.' differ only in punctuation" in split("date,text,label\n2015,a,Left\n2015,b,left.\n").err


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
        pytest.param("a.jsonl.zst", zstandard.compress(JSONL.encode())[:-20], "truncated", id="cut zst"),
        pytest.param("a.zip", zipped({"a.csv": "", "b.csv": ""}), "holds a.csv, b.csv", id="two in a zip"),
        ("a.json", '[{"date": 2015, "text": "a"},\n 5]', "Item 2"),
        ("a.jsonl", '{"date": 2015.10, "text": "a"}', "January or October"),
        ("a.xlsx", "date,text", "workbook"),
        ("a.parquet", "date,text", "Parquet"),
    ],
)
def test_a_file_that_cannot_be_read_names_the_cause_and_keeps_the_old_splits(name, content, message, split, clean):
    assert message in split(content, name=name, out="clean").error
    assert files("clean") == clean


def test_bare_quotes_that_pair_up_swallow_no_row(split):
    split('date\ttext\n2015\t"Never again\n2016\tsecond\n2017\ta screen of 27"\n', name="data.tsv")
    assert [row["text"] for row in rows_in("out")] == ['"Never again', "second", 'a screen of 27"']


def test_nested_fields_are_named_with_dots(split, clean):
    rows = [{"Tweet": {"at": row["date"], "parts": [{"text": row["text"]}]}, "label": row["label"]} for row in ROWS]
    assert split(json.dumps(rows), "--date", "tweet.at", "--text", "tweet.parts.0.text", name="a.json").code == 0
    assert files("out") == clean


def test_labels_that_pandas_wrote_as_floats_in_one_year_are_the_same_labels(split):
    def numbered(kind):
        return [r | {"label": (kind if r["date"] > "2015" else int)(r["label"] == "left")} for r in ROWS]

    split(delimited(numbered(int)), out="ints")
    split(delimited(numbered(float)))
    assert files("out") == files("ints")


def test_a_value_that_python_cannot_hold_drops_its_row(split):
    days = pyarrow.array([16500, 20_000_000, 16501], pyarrow.int32()).cast(pyarrow.date32())
    pyarrow.parquet.write_table(pyarrow.table({"date": days, "text": list("abc"), "label": [["x"]] * 3}), "a.parquet")
    assert "1 row with no readable date (line 2" in split(None, name="a.parquet").err
    assert sorted(row["text"] for row in rows_in("out")) == ["a", "c"]


@pytest.mark.parametrize(
    ("name", "own_date", "by", "period"),
    [
        ("part-00000-7c2031fa-1f2e-4c3d-8a9b-0123456789ab-c000.jsonl", "2015-03-05", "year", "2015"),
        ("export_2024.jsonl", "2015-03-05", "year", "2015"),
        ("2015.jsonl", "2015-03-05", "month", "2015-03"),
        ("labeled_20150305_filtered.jsonl", None, "day", "2015-03-05"),
        ("dev/2006-2008.dev.jsonl", None, "3y", "2006-2008"),
        ("tweets2015Q2.jsonl", None, "quarter", "2015-Q2"),
    ],
)
def test_a_files_name_gives_the_period_unless_its_rows_say_otherwise(name, own_date, by, period, split):
    tiny.write_jsonl(Path("data", name), [{"text": "a"} | ({"date": own_date} if own_date else {})])
    Path("data/_SUCCESS").touch()
    assert list(split(None, "--by", by, name="data").json) == [period]


def test_repeats_may_be_kept_and_then_share_a_split(split):
    split(delimited(ROWS + changed(label=lambda _: "other")), "--repeats", "keep")
    parts = [[row["text"] for row in rows_in("out", f"*/{name}.jsonl")] for name in ("train", "validation", "test")]
    assert sum(map(len, parts)) == 400
    assert all(texts.count(text) == 2 for texts in parts for text in texts)


def test_a_periods_own_folder_is_read_without_a_warning(tvec):
    tiny.write_jsonl(Path("rows.jsonl"), tiny.labelled([2015]))
    tvec("split", "rows.jsonl", "--out", "first")
    again = tvec("split", "first/2015", "--out", "second")
    assert again.code == 0
    assert "Warning" not in again.err
    assert Path("second/2015/test.jsonl").read_bytes() == Path("first/2015/test.jsonl").read_bytes()
