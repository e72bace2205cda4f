import csv
import datetime
import json
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests

from benchmarks.servers import free_port, running
from registry import Registry
from tests import tiny

DATES = ["2012-05-01", "2013", "March 3, 2013", "2014-12-31T23:00:00Z", "2019-02"]
PERIODS = ["2012-05-01", "2013", "2013-03-03", "2014-12-31", "2019-02"]
pytestmark = pytest.mark.filterwarnings("ignore:The vector used")


@pytest.fixture
def series(reg, bases, tmp_path):
    """Adapters so far apart that each date has its own answers."""
    for year in (2012, 2014, 2015):
        folder = tiny.save_adapter(bases["llama"], tmp_path / str(year), year, size=1, target_modules="all-linear")
        reg.add(
            folder, task="echo", period=min(year, 2014), kind="summarization", target_tokens=4, promote=year != 2015
        )
    return reg


def alone(text, period):
    return Registry().resolve("echo", period).predict([text])[0]


def test_the_server(series, tmp_path):
    wanted = {(text, date): alone(text, p) for text in ("w1 w2", "w9") for date, p in zip(DATES, PERIODS, strict=True)}
    assert len(set(wanted.values())) >= 6
    port = free_port()

    def post(body=None, **options):
        return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60, **options)

    def ask(rows, shape="dataframe_records"):
        return post({shape: [{"text": text, "date": date} for text, date in rows]})

    with running(["tvec", "serve", "echo", "--port", port], tmp_path / "log", f"http://127.0.0.1:{port}/ping"):
        assert f"http://127.0.0.1:{port}" in (tmp_path / "log").read_text()
        batches = [random.Random(seed).choices(list(wanted), k=3) for seed in range(60)]
        with ThreadPoolExecutor(12) as pool:
            for rows, response in zip(batches, pool.map(ask, batches), strict=True):
                assert [answer["prediction"] for answer in response.json()["predictions"]] == [
                    wanted[row] for row in rows
                ]

        refusals = [
            (ask([("w1", "2015"), ("w1", "2015-13-45")]), 400, "row 2, has the date '2015-13-45'"),
            (ask([("w1", "05/03/2015")]), 400, "day or the month"),
            (post(data="[" * 100_000, headers={"Content-Type": "application/json"}), 400, "JSON"),
            (post(data="date,text\n2015-01,2015-10,w1\n", headers={"Content-Type": "text/csv"}), 400, "more fields"),
            (ask([("w1", "2015")] * 1001), 413, "limit is 1000"),
            (ask([("w" * (5 << 20), "2015")]), 413, "limit of 4 MiB"),
            (post({"inputs": [["w1", "2015", "w2"]]}), 400, "rows cannot be read"),
            (post(data="{", headers={"Content-Type": "application/json"}), 400, "JSON"),
            (post(data="w1"), 415, "Content-Type"),
        ]
        for response, status, message in refusals:
            assert response.status_code == status
            assert message in response.json()["message"]

        for shape in ("inputs", "instances"):
            (answer,) = ask([("w9", 2013)], shape).json()["predictions"]
            assert answer["method"] == "interpolate"
            assert answer["prediction"] == wanted["w9", "2013"]
            assert answer["vectors"] == series.resolve("echo, 2013").plan.to_dict()["terms"]
        answers = ask([("w9", 2012), (" ", 2012)]).json()["predictions"]
        assert [answer["warnings"] for answer in answers] == [[], ["The prediction for an empty text means nothing."]]
        bodies = {
            "text/csv": "date,text\n2015.10,NA\n",
            "application/json": '{"inputs": {"date": [2015.10], "text": ["NA"]}}',
        }
        for form, body in bodies.items():
            (answer,) = post(data=body, headers={"Content-Type": form}).json()["predictions"]
            assert answer["period"] == "2015-10"
            assert len(answer["warnings"]) == 1
        for body in ({"inputs": ["w9"]}, {"dataframe_split": {"columns": ["text"], "data": [["w9"]]}}):
            assert post(body).json()["predictions"][0]["period"] == str(datetime.date.today())

        series.promote("echo, 2014")
        assert (
            ask([("w9", "2019-02")]).json()["predictions"][0]["prediction"]
            == alone("w9", 2014)
            != wanted["w9", "2019-02"]
        )


def test_predict_keeps_rows_order_and_columns(series, tvec):
    rows = [{"id": f"00{n}", "Date": DATES[n % 5], "Text": f"w{n}" * (n != 3)} for n in range(8)]
    Path("in.csv").write_text("\n".join(["id;Date;Text", *(";".join(row.values()) for row in rows)]))
    for out in ("out.csv", "out.jsonl"):
        done = tvec("predict", "echo", "in.csv", "--out", out, "--json")
        assert done.json["rows"] == 8
        assert "empty text means nothing. Lines: 5." in done.err
    methods = ["exact", "interpolate", "interpolate", "exact", "nearest"]
    wanted = [
        row | {"prediction": alone(row["Text"], PERIODS[n % 5]), "method": methods[n % 5]} for n, row in enumerate(rows)
    ]
    assert list(csv.DictReader(Path("out.csv").read_text().splitlines())) == wanted
    assert list(map(json.loads, Path("out.jsonl").read_text().splitlines())) == wanted
    assert "already has a column" in tvec("predict", "echo", "out.csv", "--out", "again.csv").error
    assert "is the input" in tvec("predict", "echo", "in.csv", "--out", "in.csv").error
    Path("in.csv").write_text("date,text\n2015,w1\nsoon,w2\n")
    assert "line 3, has the date 'soon'" in tvec("predict", "echo", "in.csv", "--out", "out.csv").error
