"""One server for 60 monthly LoRA vectors of t5-small."""

import json
import re
import statistics
import urllib.request
from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial
from pathlib import Path

from benchmarks.harness import LABELS, advisories, lora_finetunes, process, seconds, t5_small
from benchmarks.servers import free_port, running
from registry import Registry
from registry.planning.planner import Planner
from registry.planning.query import Query
from registry.values.index import Index
from registry.values.version import Version


def serving(work: Path) -> Iterator[str]:
    """Latency and memory, staying on one period and alternating among all."""
    months = [f"{year}-{month:02}" for year in range(2012, 2017) for month in range(1, 13)]
    lora_finetunes([work / "runs" / month for month in months])
    Registry(work / "mlruns").add(work / "runs/{period}", task="news", base=t5_small(), labels=list(LABELS.values()))
    port = free_port()
    text = advisories(1)[0]["text"]
    url = f"http://127.0.0.1:{port}"

    def ask(month: str) -> None:
        body = json.dumps({"dataframe_records": [{"text": text, "date": month}]}).encode()
        urllib.request.urlopen(
            urllib.request.Request(f"{url}/invocations", body, {"Content-Type": "application/json"})
        ).read()

    command = ["tvec", "serve", "news", "--port", port, "--registry", work / "mlruns"]
    with running(command, work / "log", f"{url}/ping") as server:
        memory = []
        for name, dates in (("staying on one period", months[-1:] * 60), ("alternating among 60", months * 3)):
            latency = statistics.median([seconds(partial(ask, month)) for month in dates][-60:])
            status = Path(f"/proc/{server.pid}/status").read_text()
            memory.append(int(re.findall(r"VmRSS:\s+(\d+)", status)[0]) * 1024 / 1e6)
            yield f"{name}: {1000 * latency:.0f} ms a request, {memory[-1]:.0f} MB"
    yield f"memory: {memory[1] / memory[0]:.2f} times"


def planning(work: Path) -> Iterator[str]:
    """One request's plans: 1,000 distinct dates, half of them in gaps, from an index that has not been asked before."""
    days = [str(date(2000, 1, 1) + timedelta(number)) for number in range(7300)]
    names = {"domain": "bench", "task": "news", "base": "0" * 64, "base_name": "base", "current": True}
    versions = [Version.model_validate(names | {"period": d, "vector": f"{n:064}"}) for n, d in enumerate(days[::2])]

    def plan_all() -> None:
        planner = Planner(Index(versions=tuple(versions)))
        for day in days[:7000:7]:
            planner.plan(Query.of("news", day))

    yield f"1,000 dates among 3,650 vectors: {statistics.median(seconds(plan_all) for _ in range(5)):.2f} s"


def predicting(work: Path) -> Iterator[str]:
    """The memory of `tvec predict`, on a tiny classifier, as its file grows."""
    from transformers import AutoTokenizer, BertConfig, BertForSequenceClassification

    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=32128, **sizes))
    tokenizer = AutoTokenizer.from_pretrained(t5_small())
    for folder in ("base", "run"):
        model.save_pretrained(work / folder)
        tokenizer.save_pretrained(work / folder)
        model.classifier.bias.data += 1
    Registry(work / "mlruns").add(work / "run", task="news", period=2015, base=work / "base")
    for rows in (50_000, 1_000_000):
        (work / "in.csv").write_text("date,text\n" + "".join(f"2015,Note {number}\n" for number in range(rows)))
        cost = process(
            "tvec", "predict", "news", work / "in.csv", "--out", work / "out.csv", "--registry", work / "mlruns"
        )
        yield f"{rows:,} rows: {cost}"
