"""The whole loop from Python. Nothing here needs DVC, git or a project folder, or reads the working directory."""

import shutil
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from pipelines.compacting import Compaction, compact_series
from pipelines.data.periods import length_of
from pipelines.data.samples import Splits
from pipelines.evidence import backtest as backtesting
from pipelines.evidence import staleness
from pipelines.evidence import tune as tuning
from pipelines.evidence.check_result import Check
from pipelines.evidence.inputs import entry_of, registered, trainer_of, with_data, with_splits
from pipelines.evidence.results import Backtest, Tuning
from pipelines.project import params
from pipelines.project.layout import Project
from pipelines.tracking import record_evidence
from pipelines.upkeep import labels
from pipelines.upkeep import train as training
from pipelines.upkeep import update as updating
from pipelines.upkeep.series import scratch_of, turn_at
from pipelines.upkeep.summary import UpdateReport
from registry.api import Registry, backend_of
from registry.errors import InputError
from registry.files import StrPath
from registry.planning.query import Query
from registry.rows.settings import valid
from registry.tables.memory import Table
from registry.values.names import DEFAULT_DOMAIN, suggestion
from registry.values.version import Versions

Where = Registry | StrPath | None
Columns = Mapping[str, str | Sequence[str]] | None


class _LeftOut(str):
    """A default that gives way to what the series has recorded."""


_YEAR, _DOMAIN = _LeftOut("year"), _LeftOut(DEFAULT_DOMAIN)


def train(
    rows: Table,
    *,
    task: str,
    base: StrPath | Mapping[str, str] | None = None,
    by: str = _YEAR,
    domain: str = _DOMAIN,
    columns: Columns = None,
    registry: Where = None,
    **keys: Any,
) -> Versions:
    """Finetune on each period of some dated rows, register the vectors, and return their versions.

    `rows` is a path, a DataFrame, a dataset or a list of dicts, with `date`, `text`, and `label` or `summary`;
    `columns` gives your names for those. `keys` are those of a task in `params.yaml`, such as `input_tokens=64` or
    `training={"method": "full"}`. What is left out is inherited from the series, and for a new one is what `tvec init`
    writes. Only what is new or changed is trained. To add a few rows to a period, use `update`.
    """
    if unused := [name for name in ("name", "test_periods", "experiments", "backtest", "label_map") if keys.get(name)]:
        raise InputError(f"`{unused[0]}` is for projects, and `train` does not take it.")
    if unknown := sorted(keys.keys() - params.Task.model_fields.keys()):
        known = [*params.Task.model_fields, "columns", "by", "registry"]
        hint = f"Write columns={{{unknown[0]!r}: ...}}." if unknown[0] in ("date", "text", "label", "summary") else ""
        raise InputError(f"`train` has no keyword {unknown[0]!r}. {hint or suggestion(unknown[0], known)}")
    backend, asked = backend_of(registry), Query.of(task=task, domain=None if domain is _DOMAIN else domain)
    model = valid(params.Base, dict(base) if isinstance(base, Mapping) else str(base)) if base else None
    keys |= {"data": data} if (data := _reading(keys.get("data"), columns)) else {}
    with turn_at(backend, task) as folder:
        return training.train(backend, asked, rows, model, None if by is _YEAR else by, keys, folder)


def update(
    task: str,
    rows: Table,
    *,
    dry_run: bool = False,
    max_drop: float | None = None,
    columns: Columns = None,
    data: Mapping[str, Any] | None = None,
    domain: str | None = None,
    base: str | None = None,
    registry: Where = None,
) -> UpdateReport:
    """Take in the whole table or only its new rows, with or without labels, and keep the task's model up to date.

    New periods, late rows and corrections are trained, and go live unless they are worse than the served model. Rows
    without labels are checked for a drop of more than `max_drop`. The result has `trained`, `promoted` and `stale`.
    """
    backend, asked = backend_of(registry), Query.of(task=task, domain=domain, base=base)
    with turn_at(backend, task) as folder:
        return updating.update(backend, asked, rows, _reading(data, columns), dry_run, max_drop, folder)


def relabel(
    task: str,
    *,
    rename: Mapping[str, str] | None = None,
    retire: Sequence[str] | str = (),
    restore: Sequence[str] | str = (),
    domain: str | None = None,
    base: str | None = None,
    registry: Where = None,
) -> labels.Labels:
    """List a classifier's labels, after renaming, retiring or restoring some. Two names that become one are merged.

    Nothing is trained. Every model of the series answers with the new names, and rows may go on using the old ones.
    """
    backend, asked = backend_of(registry), Query.of(task=task, domain=domain, base=base)
    retired, restored = ([given] if isinstance(given, str) else list(given) for given in (retire, restore))
    with turn_at(backend, task) if rename or retire or restore else nullcontext():
        return labels.relabel(backend, asked, rename or {}, retired, restored)


def _reading(data: Any, columns: Columns) -> Any:
    return params.overlaid(data or {}, {"columns": dict(columns)}) if columns else data


def backtest(
    task: str,
    rows: Table,
    *,
    retrain: bool = False,
    max_rows: int = 1000,
    budget: int = 24,
    data: Mapping[str, Any] | None = None,
    domain: str | None = None,
    base: str | None = None,
    registry: Where = None,
    project: StrPath | None = None,
) -> Backtest:
    """Hide each trained period in turn, find which way of resolving it works best, and have `resolve` follow that.

    With `retrain`, one finetune on all earlier periods is set beside them. `max_rows` caps each split that is scored,
    and `data` takes the keys of `data` in `params.yaml`, such as `columns`. With the folder of a `project`, its cached
    scores are used, and `rows` may be None for its splits.
    """
    backend, folder = backend_of(registry), None if project is None else Project(Path(project))
    settings = valid(params.BacktestSettings, {"rows": max_rows, "budget": budget, "retrain": retrain})
    series = registered(backend, Query.of(task=task, domain=domain, base=base), folder)
    backend.location.check_writable()
    with turn_at(backend, task, "backtest") as name:
        if rows is not None:
            study = with_data(series, series.source(rows, data), name, settings.rows)
        elif folder and (entry := entry_of(folder, series.vectors[0].series)):
            study = with_splits(
                series, Splits(folder.splits(entry), dict.fromkeys(("validation", "test"), max_rows), series.seen)
            )
        else:
            if folder and (folder.root / "params.yaml").exists():
                folder.task(task)  # It says what is wrong with the project.
            raise InputError(f"There is no project here with the task {task}. Give its dated text with --data.")
        # Finetunes are kept until the backtest is done, so that one which is interrupted can go on.
        trainer = partial(trainer_of, study, name / "base", scratch := scratch_of(backend, task, "backtest"))
        found = backtesting.backtest(study, trainer, settings.budget, settings.retrain)
        shutil.rmtree(scratch, ignore_errors=True)
    record_evidence(backend, found)
    return Backtest.of(found)


def tune(
    query: str,
    rows: Table,
    *,
    max_rows: int = 1000,
    budget: int = 24,
    data: Mapping[str, Any] | None = None,
    domain: str | None = None,
    base: str | None = None,
    registry: Where = None,
    project: StrPath | None = None,
) -> Tuning:
    """Fit the weights for one period, such as "topic, 2027-Q1", to some of its rows, with or without labels.

    They are recorded only if held-out rows confirm that they beat the current plan.
    """
    backend, asked = backend_of(registry), Query.of(query, domain=domain, base=base)
    limits = valid(params.BacktestSettings, {"rows": max_rows, "budget": budget})
    series = registered(backend, asked, None if project is None else Project(Path(project)))
    return tuning.tune(backend, asked, series, series.source(rows, data), limits.rows, limits.budget)


def check(
    task: str,
    rows: Table,
    *,
    reference: Table = None,
    max_drop: float | None = None,
    by: str | None = None,
    max_rows: int = 1000,
    to_label: int = 0,
    data: Mapping[str, Any] | None = None,
    domain: str | None = None,
    base: str | None = None,
    registry: Where = None,
) -> Check:
    """Say from raw text how far each of its periods has moved, what that has probably cost, and what to do.

    `reference` is labelled rows from the model's own time, for vectors that were not trained here. The result's `stale`
    is true if an estimated drop is over `max_drop`. Labels on a few random rows narrow the estimate; without any, it
    cannot see a change in what they mean. The result's `to_label` has that many rows to label next.
    """
    backend, asked = backend_of(registry), Query.of(task=task, domain=domain, base=base)
    study, most = registered(backend, asked), valid(params.BacktestSettings, {"rows": max_rows}).rows
    source, known = study.source(rows, data), None if reference is None else study.source(reference, data)
    checker = staleness.Checker(backend.planner(), asked, study, max_drop, most, known)
    found = checker.check(texts := staleness.texts_by_period(study, source, by or length_of(study.vectors.newest.span)))
    return replace(found, to_label=checker.to_label(source, texts, to_label)) if to_label > 0 else found


def compact(
    task: str,
    rows: Table,
    *,
    size: float = 0.1,
    tolerance: float = 0.5,
    max_rows: int = 1000,
    data: Mapping[str, Any] | None = None,
    domain: str | None = None,
    base: str | None = None,
    registry: Where = None,
) -> Compaction:
    """Derive from each dense vector a form of `size` times its bytes, as a new version.

    That becomes current if it loses at most `tolerance` percent of the score on these rows, alone and in a sum.
    """
    backend, most = backend_of(registry), valid(params.BacktestSettings, {"rows": max_rows}).rows
    with turn_at(backend, task):
        study = registered(backend, Query.of(task=task, domain=domain, base=base))
        return compact_series(backend, study, study.source(rows, data), size, tolerance, most)
