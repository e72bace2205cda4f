"""Tables as warehouses and trackers export them."""

import json
import random
from pathlib import Path

import pandas
import pyarrow.dataset
import pyarrow.feather
import pytest

from pipelines.data.split import read_splits, split_into, write_splits
from registry.data.reader import Reader
from registry.data.sources import Source
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Thin", "ignore:Dropped", "ignore:No rows", "ignore:Conflicting")
ROWS = pandas.DataFrame(tiny.labelled([2019, 2020], 30))


def written(folder="out"):
    files = Path(folder).glob("*/*.jsonl")
    return sorted((p.parent.name, *map(json.loads(line).get, ("text", "label"))) for p in files for line in p.open())


def wanted(length=4):
    return sorted(zip(ROWS["date"].str[:length], ROWS["text"], ROWS["label"].str.lower(), strict=True))


@pytest.mark.parametrize("form", ["parquet", "csv"])
@pytest.mark.parametrize("name", ["part-{i}.FORM", "20240517_101500_0004{i}_qwert"])
def test_partitions_are_columns_and_count_for_more_than_a_files_name(form, name, tvec):
    table = ROWS.assign(year=ROWS["date"].str[:4], month=ROWS["date"].str[5:7].astype(int)).drop(columns="date")
    parts = {"partitioning": ["year", "month", "label"], "partitioning_flavor": "hive"}
    arrow = pyarrow.Table.from_pandas(table)
    pyarrow.dataset.write_dataset(arrow, "in", format=form, basename_template=name.replace("FORM", form), **parts)
    assert tvec("split", "in", "--by", "month", "--out", "out").code == 0
    assert written() == wanted(7)


@pytest.mark.parametrize("name", ["tickets_offset_{}.jsonl", "part-{}.jsonl", "export_{}.jsonl", "shard={}/rows.jsonl"])
def test_a_serial_number_is_no_year(name, tvec):
    for number, start in zip((800, 1200, 2000), range(3), strict=True):
        tiny.write_jsonl(Path("in", name.format(number)), ROWS[start::3][["text", "label"]].to_dict("records"))
    assert "has no column 'date'" in tvec("split", "in", "--out", "out").error


@pytest.mark.parametrize("given", ["in", "in/table", "in/table/data/year=2019"])
@pytest.mark.parametrize(
    "mark, name", [("_delta_log/0.json", "Delta"), ("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")]
)
def test_a_format_that_keeps_deleted_rows_is_refused_by_name(mark, name, given, tvec):
    tiny.write_jsonl(Path("in/table", mark), [{}])
    tiny.write_jsonl(Path("in/table/data/year=2019/rows.jsonl"), ROWS.to_dict("records"))
    assert f"is a {name}" in tvec("split", given, "--out", "out").error


def test_a_file_is_known_by_its_content(tvec):
    ROWS.to_parquet("export")
    pyarrow.feather.write_feather(ROWS, "other")
    assert tvec("split", "export", "--out", "out").code == 0
    assert written() == wanted()
    assert "in the format Arrow" in tvec("split", "other", "--out", "out").error


def test_dvcs_pointers_are_no_tables(tvec):
    for year, own in ROWS.groupby(ROWS["date"].str[:4]):
        tiny.write_jsonl(Path(f"in/{year}.jsonl"), own.to_dict("records"))
        Path(f"in/{year}.jsonl.dvc").write_text("outs: []")
    assert tvec("split", "in", "--out", "out").code == 0
    assert written() == wanted()
    Path("in/2020.jsonl").unlink()
    assert "dvc pull" in tvec("split", "in", "--out", "out").error


def test_columns_that_are_not_read_may_repeat(tvec):
    pandas.concat([ROWS, *[ROWS[["text"]].set_axis([n], axis=1) for n in ("note", "note", "id", "id")]], axis=1).to_csv(
        "a.csv"
    )
    assert tvec("split", "a.csv", "--out", "out").code == 0
    assert written() == wanted()
    for option in ("--label", "--id"):
        assert "more than one column named" in tvec("split", "a.csv", option, "note", "--out", "out").error


@pytest.mark.parametrize("named", [[], ["--id", "id"]])
@pytest.mark.parametrize(
    "times",
    [
        ("2019-06-01T09:15:00", "2019-06-01T17:40:00"),
        ("2019-06-02T01:00:00+02:00", "2019-06-01T23:30:00Z"),
        ("6/21/2019 11:15 AM", "6/21/2019 1:05 PM"),
        (1560000000, 1560000600),
    ],
)
def test_revisions_follow_their_times(times, named, tvec):
    rows = [
        {"id": 1, "date": time, "text": "a", "label": label} for time, label in zip(times, ("old", "new"), strict=True)
    ]
    for order in (rows, rows[::-1]):
        tvec("split", tiny.write_jsonl(Path("a.jsonl"), order), "--out", "out", *named)
        assert written() == [("2019", "a", "new")]


def test_revisions_without_times_are_named(tvec):
    rows = [{"id": "T-1", "date": "2019-06-01", "text": "a", "label": label} for label in ("old", "new")]
    with pytest.warns(match="no time that tells which is later: T-1"):
        read_splits(Reader(Source.of(rows, {"columns": {"id": "id"}}), ["label"]), "year")


@pytest.mark.filterwarnings("ignore:.* ids have revisions")
@pytest.mark.parametrize("seed", range(12))
def test_a_split_is_the_same_with_its_texts_on_the_disk(seed, tmp_path):
    rng = random.Random(seed)
    answer = rng.choice(["label", "summary"])
    rows = [
        {"id": rng.randrange(200), "date": f"{rng.randint(2018, 2020)}-03-0{rng.randint(1, 3)} 0{rng.randrange(9)}:00"}
        | {"text": f"a b c {rng.randrange(150)}", answer: rng.choice("xyZz")}
        for _ in range(300)
    ]
    caps = {name: rng.choice([None, 4]) for name in ("train", "validation", "test")}
    settings = {"repeats": rng.choice(["drop", "keep", "correct"]), "balance": rng.random() < 0.3, "max_rows": caps}
    settings |= {"columns": {"id": "id"}} if rng.random() < 0.5 else {}
    files = []
    for out in (tmp_path / "disk", tmp_path / "memory"):
        out.mkdir()
        reader = Reader(Source.of(rows, settings), [answer])
        if out.name == "disk":
            split_into(out, reader, "year")
        else:
            write_splits(read_splits(reader, "year"), reader, out)
        files.append({path.relative_to(out): path.read_text() for path in out.glob("*/*")})
    assert files[0] == files[1]
