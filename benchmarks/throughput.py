"""A classifier like the demo's, served with a different day in each row, in torch and on ONNX."""

import asyncio
import json
import random
import statistics
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date, timedelta
from functools import cache, partial
from pathlib import Path

import pipelines
from benchmarks.harness import HOME, MINILM, cve_rows, in_turns, peer_process, process, seconds
from benchmarks.servers import free_port, running
from pipelines.data.examples import WEAKNESSES
from registry import Registry, RegistryWarning
from registry.data.tables.read import read_table
from registry.data.tables.write import write_table

REGISTRY = HOME / "dates"
ONE_DATE = "2018-06-01"
CLIENTS = 32
_INT8 = ("--runtime", "onnx", "--int8")
Rows = Sequence[dict[str, str]]


def throughput(work: Path) -> Iterator[str]:
    """32 clients that send one row a request, beside `pipeline()` on one model in sorted batches of 32."""
    from sklearn.metrics import f1_score

    one = _on_one_date(640)
    many = _on_many_days(640)
    model = Registry(REGISTRY).resolve("weakness", ONE_DATE).save(work / "model")
    texts = sorted((row["text"] for row in one), key=len)
    with _server(work) as usual, _server(work, *_INT8) as quantised, peer_process() as in_peer:
        loads = {
            "different days": (usual, many),
            "one date": (usual, one),
            "different days, ONNX with int8": (quantised, many),
            "one date, ONNX with int8": (quantised, one),
        }
        theirs, *ours = in_turns(
            partial(in_peer, _pipeline_seconds, model, texts),
            *(partial(seconds, partial(_ask, port, rows, CLIENTS)) for port, rows in loads.values()),
        )
        yield f"pipeline(): {len(one) / theirs:.0f} rows a second"
        yield from (
            f"{name}: {len(one) / own:.0f}; {theirs / own:.2f} times" for name, own in zip(loads, ours, strict=True)
        )
        for name, (port, rows) in loads.items():
            yield f"a lone request, {name}: {1000 * statistics.median(_ask(port, rows[:60], 1)):.1f} ms"
    rows = _on_many_days(3000)
    write_table(work / "many.csv", rows)
    scores = []
    for options in ((), _INT8):
        process(*_predict(work, "many.csv"), *options)
        answers = [record.cells["prediction"] for record in read_table(work / "out.csv", ["prediction"])]
        scores.append(100 * f1_score([row["label"] for row in rows], answers, average="macro"))
    yield "macro F1 on 3,000 rows of 2020, a different day each: {:.2f} in torch, {:.2f} with int8".format(*scores)


def _pipeline_seconds(model: Path, texts: list[str]) -> float:
    from transformers import pipeline

    classify = pipeline("text-classification", str(model))
    answer = partial(classify, batch_size=32, truncation=True, max_length=48)
    answer(texts[:32])
    return seconds(partial(answer, texts))


def _predict(work: Path, file: str) -> tuple[object, ...]:
    return ("tvec", "predict", "weakness", work / file, "--out", work / "out.csv", "--registry", REGISTRY)


@cache
def _rows() -> Rows:
    """Those of 2020, for a series that is trained if it is not there yet."""
    rows = [row | {"label": WEAKNESSES[row["label"]]} for row in cve_rows() if row["label"] in WEAKNESSES]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RegistryWarning)
        caps = {"max_rows": {"train": 400, "validation": 40, "test": 40}}
        pipelines.train(
            rows,
            task="weakness",
            base=MINILM,
            periods=[2012, 2014, 2016, 2018],
            input_tokens=48,
            data=caps,
            registry=REGISTRY,
        )
    return [row for row in rows if row["date"].startswith("2020")]


def _on_one_date(count: int) -> Rows:
    return [row | {"date": ONE_DATE} for row in _rows()[:count]]


def _on_many_days(count: int) -> Rows:
    days = random.Random(0).sample(range(9 * 365), count)
    return [row | {"date": str(date(2012, 1, 1) + timedelta(day))} for row, day in zip(_rows(), days, strict=False)]


@contextmanager
def _server(work: Path, *options: str) -> Iterator[int]:
    port = free_port()
    command = ["tvec", "serve", "weakness", "--port", port, "--registry", REGISTRY, *options]
    with running(command, work / f"{port}.log", f"http://127.0.0.1:{port}/ping"):
        yield port


def _ask(port: int, rows: Rows, clients: int) -> list[float]:
    """Each request's time. The clients share the server's two cores, so they do as little as they can."""
    waiting = iter(rows)
    times = []

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for row in waiting:
            body = json.dumps({"dataframe_records": [row]}).encode()
            start = time.perf_counter()
            writer.write(
                b"POST /invocations HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
                + b"Content-Length: %d\r\n\r\n%s" % (len(body), body)
            )
            head = await reader.readuntil(b"\r\n\r\n")
            answer = await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            if b" 200 " not in head[:20]:
                raise RuntimeError(answer)
            times.append(time.perf_counter() - start)
        writer.close()

    async def together() -> None:
        await asyncio.gather(*(client() for _ in range(clients)))

    asyncio.run(together())
    return times
