"""How `backtest` and `update` grow with a series, on a tiny model so that our own costs show."""

import random
import warnings
from collections.abc import Iterator
from datetime import date, timedelta
from functools import partial
from pathlib import Path

import pipelines
from benchmarks.harness import process, seconds
from registry import Registry, RegistryWarning
from registry.tables.write import write_table
from registry.tasks import kind


def months(work: Path) -> Iterator[str]:
    """A chain of 30 months, then one of 300, with 90 rows in each."""
    rng = random.Random(0)
    times = []
    base = _tiny_encoder(work / "base")
    for count in (30, 300):
        rows = [
            {
                "date": f"{2000 + month // 12}-{month % 12 + 1}",
                "text": f"{side} {rng.sample(range(99), 3)}",
                "label": side,
            }
            for month in range(count)
            for side in rng.choices(("left", "right"), k=90)
        ]
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RegistryWarning)
            training = {"epochs": 1, "batch_size": 64}
            where = work / str(count)
            trained = seconds(
                partial(
                    pipelines.train,
                    rows,
                    task="side",
                    by="month",
                    base=base,
                    training=training,
                    promote="always",
                    registry=where,
                )
            )
            times.append(seconds(partial(pipelines.backtest, "side", rows, registry=where)))
        yield f"{count} months: train {trained:.0f} s, backtest {times[-1]:.0f} s"
    yield f"the backtest takes {times[1] / times[0]:.1f} times as long"


def nights(work: Path) -> Iterator[str]:
    """A year of `update` with ten rows a night, on top of a month. What is on disk and in memory as the rows grow."""
    rng = random.Random(0)
    registry = Registry(work / "mlruns")

    def rows(day: date, count: int) -> list[dict[str, str]]:
        sides = rng.choices(("left", "right"), k=count)
        return [{"date": str(day), "text": f"{side} {rng.sample(range(99), 3)}", "label": side} for side in sides]

    def sizes() -> str:
        files = {name: (work / name).rglob("*") for name in ("mlruns/store", "mlruns", "mlruns-rows")}
        return ", ".join(f"{name} {sum(f.stat().st_size for f in own) / 1e6:.1f} MB" for name, own in files.items())

    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        first = rows(date(2019, 12, 1), 300)
        pipelines.train(first, task="side", by="month", base=_tiny_encoder(work / "base"), registry=registry)
        for night in range(1, 366):
            batch = rows(date(2019, 12, 31) + timedelta(night), 10)
            pipelines.update("side", batch, registry=registry)
            if night in (91, 365):
                before = sizes()
                registry.gc()
                table = work / f"{night}.csv"
                write_table(table, batch)
                cost = process("tvec", "update", "side", "--data", table, "--registry", work / "mlruns")
                yield f"{night} nights, {len(registry.history())} versions: {before}; after gc {sizes()}; a call {cost}"


def _tiny_encoder(folder: Path) -> Path:
    from transformers import AutoTokenizer, BertConfig, BertModel

    BertModel(
        BertConfig(
            hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, initializer_range=0.2
        )
    ).save_pretrained(folder)
    AutoTokenizer.from_pretrained(kind("classification").default_base).save_pretrained(folder)
    return folder
