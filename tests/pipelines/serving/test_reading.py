"""The server and `predict` read a row as training did, answer every row, and refuse what they would pass over."""

import asyncio
import csv
import io
import json
import socket
import threading
from pathlib import Path

import pandas
import pytest
from starlette.testclient import TestClient

import pipelines
from benchmarks.servers import free_port, running
from pipelines.serving import http
from pipelines.serving.batching import Batcher
from pipelines.serving.predicting import Predictor
from pipelines.serving.requests import read_request
from pipelines.serving.server import application
from registry import RegistryError
from registry.api import backend_of
from registry.data.settings import Data
from registry.planning.query import Query
from tests import clients, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The vector used")


def client_for(registry, task="side"):
    return TestClient(application(Predictor(backend_of(registry), Query(task))))


def predictions(response):
    assert response.status_code == 200, response.text
    return [answer["prediction"] for answer in response.json()["predictions"]]


def threads(year, count):
    """The label hangs on a short reply, after a thread that is longer than the model reads."""
    rows = tiny.topics(year, rows=count)
    return [
        {"opened": f"13/06/{year}", "thread": "w50 " * 40, "reply": row["text"], "label": row["label"]} for row in rows
    ]


def test_a_series_of_two_columns_is_served_from_both(reg, encoder, tvec):
    columns = {"text": ["thread", "reply"], "date": "opened"}
    keys = {"input_tokens": 20, "data": {"date_format": "%d/%m/%Y"}, "training": tiny.FAST}
    with pytest.warns(Warning, match="texts are cut"):
        pipelines.train(threads(2019, 240), task="desk", base=encoder, columns=columns, **keys)
    rows = threads(2020, 30)
    wanted = reg.resolve("desk").predict(rows)
    assert sum(answer == row["label"] for answer, row in zip(wanted, rows, strict=True)) >= 28
    client = client_for(reg, "desk")
    assert predictions(client.post("/invocations", json={"dataframe_records": rows})) == wanted
    in_order = [[row["thread"], row["reply"], "2019-06-13"] for row in rows]
    assert predictions(client.post("/invocations", json={"inputs": in_order})) == wanted
    tiny.write_jsonl(Path("in.jsonl"), rows)
    assert tvec("predict", "desk", "in.jsonl", "--out", "out.csv", "--runtime", "onnx").code == 0
    assert pandas.read_csv("out.csv")["prediction"].tolist() == wanted
    assert "has no column 'reply'" in client.post("/invocations", json={"inputs": ["w1"]}).json()["message"]
    with pytest.raises(RegistryError, match="the model reads thread, reply"):
        reg.resolve("desk").predict(pandas.DataFrame({"text": ["w1"]}))


@pytest.mark.parametrize(
    "table",
    [
        'text\nw5 w0\n""\nw5 w1\n',
        "text\r\nw5 w0\r\n\r\nw5 w1\r\n\r\n",
        "date,text\n2015,w5 w0\n,\n\n2015,w5 w1\n,\n",
    ],
)
def test_an_empty_row_keeps_its_place(table, chain, tvec):
    wanted = chain.resolve("side").predict(["w5 w0", "", "w5 w1"])
    response = client_for(chain).post("/invocations", content=table, headers={"Content-Type": "text/csv"})
    assert predictions(response) == wanted
    Path("in.csv").write_text(table)
    assert tvec("predict", "side", "in.csv", "--out", "out.csv").code == 0
    assert [row["prediction"] for row in csv.DictReader(io.StringIO(Path("out.csv").read_text()))] == wanted


@pytest.mark.parametrize(
    ("path", "body", "message"),
    [
        ("", {"inputs": ["w1"], "date": "2013"}, "has the key 'date'"),
        ("", {"inputs": ["w1"], "params": {"date": "2013"}}, "`params` has the key 'date'"),
        ("", {"inputs": ["w1"], "params": {"min_acuracy": 0.9}}, "has the key 'min_acuracy'"),
        ("", {"inputs": ["w1"], "params": {"probabilities": "no"}}, "Give true or false"),
        ("", {"inputs": [{"text": "w1", "period": "2013"}]}, "'period' looks like one"),
        ("", {"inputs": [{"text": "w1", "dat": "2013-04-01"}]}, "'dat' looks like one"),
        ("", {"inputs": [{"text": "w1", "meta": {"date": 2013}}]}, "'meta.date' looks like one"),
        ("?date=2013", {"inputs": ["w1"]}, "The URL takes no parameters"),
    ],
)
def test_what_would_be_ignored_is_refused(path, body, message, chain):
    response = client_for(chain).post(f"/invocations{path}", json=body)
    assert response.status_code == 400
    assert message in response.json()["message"]


def test_today_and_parquet(chain):
    frame = pandas.DataFrame({"id": [2013, 2014], "text": ["w5 w0", "w5 w1"], "date": ["Today", "2013"]})
    headers = {"Content-Type": "application/vnd.apache.parquet"}
    answers = client_for(chain).post("/invocations", content=frame.to_parquet(), headers=headers).json()["predictions"]
    assert [answer["period"] for answer in answers] == [chain.resolve("side, today").plan.period, "2013"]


def test_the_rows_of_a_stale_year_get_one_warning(chain, tvec):
    tiny.write_jsonl(Path("in.jsonl"), tiny.labelled([2019], 40))
    (warning,) = tvec("predict", "side", "in.jsonl", "--out", "out.csv").err.splitlines()
    assert warning.endswith("Lines: 1, 2, 3, 4, 5 and 35 more.")


def test_a_text_that_the_model_cannot_read_is_named(chain):
    answers = client_for(chain).post("/invocations", json={"inputs": [["ขอคืนเงิน", 2013], ["w1 w2 é", 2013]]}).json()
    assert [len(answer["warnings"]) for answer in answers["predictions"]] == [1, 0]
    with pytest.warns(Warning, match="vocabulary lacks most of this text's letters.* Texts: 1"):
        chain.resolve("side, 2013").predict(["w1", "ขอคืนเงิน"])


def test_a_request_whose_client_left_is_not_computed(chain, monkeypatch):
    predictor = Predictor(backend_of(chain), Query("side"))
    answer = predictor.answer
    computed = []
    free = threading.Event()

    def watched(texts, *more):
        free.wait()
        computed.extend(texts)
        return answer(texts, *more)

    async def three_clients():
        batcher = Batcher(predictor, most_waiting=10)
        asked = []
        for text in ("w1", "w2", "w3"):
            request = read_request(json.dumps({"inputs": [text]}).encode(), "application/json", Data(), False, None)
            asked.append(asyncio.create_task(batcher.ask(request)))
            await asyncio.sleep(0.01)
        asked[1].cancel()
        await asyncio.sleep(0.01)
        assert batcher.waiting_rows == 1
        free.set()
        await asked[2]

    monkeypatch.setattr(predictor, "answer", watched)
    try:
        asyncio.run(three_clients())
    finally:
        free.set()
    assert computed == ["w1", "w3"]


def test_headers_that_never_end_are_cut_off(chain, monkeypatch):
    monkeypatch.setattr(http, "HEADER_SECONDS", 0.2)
    with (
        clients.serving(client_for(chain).app) as url,
        socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2])), timeout=5) as connection,
    ):
        connection.sendall(b"GET /ping HTTP/1.1\r\nHost: a\r\n")
        assert connection.recv(100) == b""


def test_a_request_that_outlasts_the_grace_gets_a_503(chain, tmp_path, monkeypatch):
    monkeypatch.setenv("WEB_CONCURRENCY", "2")
    port = free_port()
    with (
        running(["tvec", "serve", "side", "--port", port], tmp_path / "log", f"http://127.0.0.1:{port}/ping") as server,
        socket.create_connection(("127.0.0.1", port), timeout=30) as connection,
    ):
        headers = "Host: a\r\nContent-Type: application/json\r\nContent-Length: 9\r\nExpect: 100-continue"
        connection.sendall(f"POST /invocations HTTP/1.1\r\n{headers}\r\n\r\n".encode())
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        server.terminate()
        assert connection.recv(100).startswith(b"HTTP/1.1 503")
    assert "Traceback" not in (tmp_path / "log").read_text()
