"""A task that really drifts, given to `update` month by month: which batches are held?

`TVEC_BENCH_PARTY` is the path of a table of press releases' titles, labelled by party. In its last three years, each
month is first offered in three spoilt forms, as dry runs. An interrupted run goes on where it stopped.
"""

import os
import warnings
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import pipelines
from benchmarks.harness import HOME, MINILM
from registry import Registry, RegistryWarning
from registry.files import read_json, write_json
from registry.tables.read import read_table

FOLDER = HOME / "vetting"
_SPOILT_MONTHS = 36
Rows = list[dict[str, str]]


def vetting(work: Path) -> Iterator[str]:
    """How many real months are held or staged, and how many spoilt ones are held."""
    if not (path := os.environ.get("TVEC_BENCH_PARTY")):
        yield "Set TVEC_BENCH_PARTY to run this."
        return
    months = defaultdict[str, Rows](list)
    for record in read_table(Path(path), ["text"]):
        months[record.cells["date"][:7]].append(record.cells)
    registry = Registry(FOLDER / "mlruns")
    progress = FOLDER / "spoilt.json"
    held = read_json(progress) if progress.exists() else {}
    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        if not registry.history():
            pipelines.train(months[min(months)], task="party", base=MINILM, by="month", registry=registry)
        done = {version.period for version in registry.history()}
        for month in sorted(months.keys() - done):
            if month in sorted(months)[-_SPOILT_MONTHS:] and month not in held:
                spoilt = _spoilt(months[month]).items()
                held[month] = [
                    n for n, rows in spoilt if pipelines.update("party", rows, dry_run=True, registry=registry).held
                ]
                write_json(progress, held)
            pipelines.update("party", months[month], registry=registry)
    statuses = Counter(batch.status for batch in pipelines.batches("party", registry=registry).batches)
    yield f"{len(months)} real months: {statuses['held']} held, {len(months) - len(registry.list())} not live"
    for name, count in Counter(name for names in held.values() for name in names).items():
        yield f"{name}: {count} of {len(held)} held"


def _spoilt(rows: Rows) -> dict[str, Rows]:
    return {
        "labels off by one row": [row | {"label": rows[number - 1]["label"]} for number, row in enumerate(rows)],
        "one label": [row | {"label": rows[0]["label"]} for row in rows],
        "a mistyped year": [row | {"date": "21" + row["date"][2:]} for row in rows],
    }
