"""A year of nights of real rows with nobody at the keyboard: as it came, with ten misjoined nights, and with no gate.

The base is a tiny real one. `TVEC_BENCH_RUNS` is a pattern for the runs to do. They are kept under `.tvec/bench/year`,
so an interrupted call goes on, and a second process takes the other half of the work.
"""

import json
import os
import random
import re
import shutil
import statistics
import sys
import time
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import date, timedelta
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.request import Request, urlopen

import pipelines
from benchmarks.harness import HOME, corpus_rows, cve_rows, shared
from benchmarks.servers import free_port, running
from pipelines.series.commands import update
from pipelines.series.intake.batches import take_in
from pipelines.series.journal.entries import Called, Looked
from pipelines.series.opening import looking_at
from registry import RegistryWarning
from registry.api import backend_of
from registry.planning.query import Query
from registry.values.display import table

FOLDER = HOME / "year"
TINY = "google/bert_uncased_L-2_H-128_A-2"
YEARS = {"party": 2022, "cve": 2016}
SEEDS = (0, 1, 2)
ARMS = ("bad nights", "clean", "always")
FIRST_ROWS = 2000
"""How many rows of the year before the series starts from."""
YEAR_ROWS = 2500
BAD_NIGHTS = 10
_ON_ARRIVAL = {
    "intake.batches": ["with_scores"],
    "running": ["look", "keep_calibration", "staleness"],
    "opening": ["publish"],
}
"""The functions of `pipelines.series` whose time is put down to scoring on arrival."""
Rows = list[dict[str, str]]


def year(work: Path) -> Iterator[str]:
    """The served accuracy on the real rows as they arrive, and what the loop did."""
    runs = {f"{c} {seed} {arm}": partial(_played, c, seed, arm) for seed in SEEDS for c in YEARS for arm in ARMS}
    wanted = {name: run for name, run in runs.items() if re.search(os.environ.get("TVEC_BENCH_RUNS", ""), name)}
    with warnings.catch_warnings(action="ignore", category=RegistryWarning):
        found = shared(FOLDER, wanted)
    yield from table(["run", *next(iter(found.values()))], [(n, *r.values()) for n, r in found.items()]).splitlines()
    for corpus in YEARS:
        for arm in ARMS:
            if own := [run["accuracy"] for name, run in found.items() if re.fullmatch(rf"{corpus} \d {arm}", name)]:
                yield f"{corpus}, {arm}: {statistics.mean(own):.2f}, as the mean of {len(own)} seeds"


@cache
def rows_by_year(corpus: str) -> dict[int, Rows]:
    """A corpus' rows, at random."""
    found = defaultdict[int, Rows](list)
    for row in cve_rows() if corpus == "cve" else corpus_rows(corpus):
        found[int(row["date"][:4])].append({name: row[name] for name in ("date", "text", "label")})
    return found


def started(rows: Rows, seed: int, folder: Path, by: str, most_rows: int | None = None) -> None:
    """Train a new series in a folder."""
    for each in (folder, Path(f"{folder}-rows")):
        shutil.rmtree(each, ignore_errors=True)
    training = {"seed": seed, "batch_size": 32, "learning_rate": 0.003}
    keys: dict[str, Any] = {"input_tokens": 48, "training": training, "data": {"max_rows": {"train": most_rows}}}
    pipelines.train(rows, task="task", base=TINY, by=by, registry=folder, **keys)


def _nights(corpus: str, seed: int, with_bad: bool) -> list[tuple[Rows, bool]]:
    """Each call's rows, and whether they are misjoined. Those come beside the real ones, from the same weeks."""
    rng = random.Random(seed)
    rows = rng.sample(own := rows_by_year(corpus)[YEARS[corpus]], len(own))
    days = [str(date(YEARS[corpus], 1, 1) + timedelta(number)) for number in range(365)]
    bad = rng.sample(days[30:], BAD_NIGHTS) if with_bad else []
    spare = sorted(rows[YEAR_ROWS:], key=lambda row: row["date"])
    nights = []
    for day in days:
        nights.append(([row for row in rows[:YEAR_ROWS] if row["date"][:10] == day], False))
        if day in bad:
            own = [row for row in spare if row["date"][:10] <= day][-rng.randint(8, 40) :]
            spare = [row for row in spare if row not in own]
            rng.shuffle(own)
            nights.append(([row | {"label": own[number - 1]["label"]} for number, row in enumerate(own)], True))
    return nights


def _played(corpus: str, seed: int, arm: str) -> dict[str, Any]:
    folder = FOLDER / f"{corpus}-{seed}-{arm.split()[0]}"
    before = rows_by_year(corpus)[YEARS[corpus] - 1]
    december = f"{YEARS[corpus] - 1}-12"
    started([row | {"date": december} for row in before[:FIRST_ROWS]], seed, folder, "month")
    spent = Counter[str]()
    batches: dict[bool, list[str]] = {False: [], True: []}
    asked: dict[str, list[bool]] = {}
    with ExitStack() as stack:
        if arm == "always":
            _never_judge(stack)
        for module, names in _ON_ARRIVAL.items():
            for name in names:
                own = import_module(f"pipelines.series.{module}")
                stack.enter_context(patch.object(own, name, _timed(getattr(own, name), name, spent)))
        url = stack.enter_context(_server(folder)) if (seed, arm) == (0, ARMS[0]) else None
        for rows, is_bad in _nights(corpus, seed, arm == ARMS[0]):
            right = _answered_rightly(url, rows) if url and rows else []
            report = _timed(pipelines.update, "all", spent)("task", rows, registry=folder)
            batches[is_bad] += [batch.id for batch in report.batches]
            asked |= {batch.id: right for batch in report.batches}
    with looking_at(backend_of(folder), Query("task")) as series:
        real = (log := series.kept.log)[log["batch"].isin(batches[False]) & (log["scored_at"] > 0)]
        held = {arrival.entry.id for arrival in series.state.arrivals if arrival.status == "held"}
        looks = Counter(entry.verdict for entry in series.state.entries if isinstance(entry, Looked))
        outcomes = Counter(version.outcome for own in series.state.periods.values() for version in own.versions)
    if arm == "always" and (held or looks or outcomes["staged"]):
        raise AssertionError("The year without a gate had one.")
    weeks = pipelines.status("task", registry=folder).arrivals
    by_script = [is_right for batch, right in asked.items() if batch not in held for is_right in right]
    for each in (folder, Path(f"{folder}-rows")):
        shutil.rmtree(each)
    return {
        "accuracy": round(100 * (real["label"] == real["served"]).mean(), 2),
        "real held": len(held.intersection(batches[False])),
        "bad held": len(held.intersection(batches[True])),
        "versions": outcomes.total(),
        "staged": outcomes["staged"],
        "went ahead": looks["ahead"],
        "gave way": looks["behind"],
        "status": round(weeks["accuracy"].dot(weeks["rows"]) / weeks["rows"].sum(), 2),
        "script": round(100 * statistics.mean(by_script), 2) if by_script else None,
        "seconds": round(spent["all"]),
        "scoring": round(spent.total() - spent["all"] - spent["publish"]),
        "publishing": round(spent["publish"]),
    }


def _never_judge(stack: ExitStack) -> None:
    """`promote: always` for `update`, which has no such option."""
    stack.enter_context(patch.object(update, "Called", lambda **_: Called(command="update", promote="always")))
    stack.enter_context(patch.object(update, "take_in", partial(take_in, trusted=True)))


def _timed(function: Callable[..., Any], name: str, spent: Counter[str]) -> Callable[..., Any]:
    def run(*given: Any, **named: Any) -> Any:
        start = time.perf_counter()
        found = function(*given, **named)
        spent[name] += time.perf_counter() - start  # type: ignore[assignment]
        return found

    return run


@contextmanager
def _server(folder: Path) -> Iterator[str]:
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "pipelines", "serve", "task", "--registry", folder, "--port", port]
    with running(command, folder.with_suffix(".log"), f"{url}/ping"):
        yield url


def _answered_rightly(url: str, rows: Rows) -> list[bool]:
    body = json.dumps({"dataframe_records": [{"text": row["text"], "date": row["date"]} for row in rows]}).encode()
    with urlopen(Request(f"{url}/invocations", body, {"Content-Type": "application/json"})) as reply:
        answers = json.load(reply)["predictions"]
    return [answer["prediction"] == row["label"] for answer, row in zip(answers, rows, strict=True)]
