"""The whole loop from Python. Nothing here needs DVC, git or a project folder, or reads the working directory."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipelines.compacting import Compaction, compact_series
from pipelines.data.samples import Splits
from pipelines.evidence import backtest as backtesting
from pipelines.evidence import staleness
from pipelines.evidence import tune as tuning
from pipelines.evidence.inputs import entry_of, registered, trainer_of, with_data, with_splits
from pipelines.evidence.results import Backtest, Tuning
from pipelines.project import params
from pipelines.project.bases import fetch_base, is_encoder, settled
from pipelines.project.defaults import chosen_kind, default_keys, task_with
from pipelines.project.layout import Project
from pipelines.project.splitting import split_task
from pipelines.publishing import train_and_publish
from pipelines.tracking import record_evidence
from registry.api import Registry, backend_of
from registry.errors import InputError
from registry.files import StrPath
from registry.planning.query import Query
from registry.rows.settings import valid
from registry.rows.sources import Source
from registry.tables.memory import Table
from registry.values.names import DEFAULT_DOMAIN
from registry.values.version import Versions
from registry.weights.ingest.checkpoint import config_of

Where = Registry | StrPath | None


def train(
    rows: Table,
    *,
    task: str,
    base: StrPath | Mapping[str, str] | None = None,
    by: str = "year",
    domain: str = DEFAULT_DOMAIN,
    registry: Where = None,
    **keys: Any,
) -> Versions:
    """Finetune on each period of some dated rows, register the vectors, and return their versions.

    `rows` is a path, a DataFrame, a dataset or a list of dicts, with `date`, `text`, and `label` or `summary`. `keys`
    are those of a task in `params.yaml`, such as `input_tokens=64` or `training={"method": "full"}`, and default to
    what `tvec init` writes. Only what is new or changed is trained.
    """
    backend = backend_of(registry)
    backend.location.check_writable()
    if unused := [name for name in ("name", "test_periods", "experiments", "backtest", "label_map") if keys.get(name)]:
        raise InputError(f"`{unused[0]}` is for projects, and `train` does not take it.")
    source, keys = Source.of(rows, keys.get("data")), keys | {"name": task, "domain": domain}
    kind = chosen_kind(keys, source)
    model = valid(params.Base, dict(base) if isinstance(base, Mapping) else str(base or kind.default_base))
    config = config_of(model.model, model.revision)
    own = settled(task_with(default_keys(kind, is_encoder(config)), keys | {"base": model, "kind": kind.name}), config)
    with TemporaryDirectory() as folder:
        splits, base_folder = Path(folder) / "splits", Path(folder) / "base"
        summary = split_task(own, source.but(max_rows=own.data.max_rows), splits, task, by)
        fetch_base(own.base, base_folder, link=True)
        own = own.model_copy(update={"periods": own.periods or tuple(summary.counts)})
        return Versions(train_and_publish(backend, own, base_folder, splits))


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
    with TemporaryDirectory() as name:
        if rows is not None:
            study = with_data(series, Source.of(rows, data), Path(name), settings.rows)
        elif folder and (entry := entry_of(folder, series.vectors[0].series)):
            study = with_splits(series, Splits(folder.splits(entry), dict.fromkeys(("validation", "test"), max_rows)))
        else:
            if folder and (folder.root / "params.yaml").exists():
                folder.task(task)  # It says what is wrong with the project.
            raise InputError(f"There is no project here with the task {task}. Give its dated text with --data.")
        trainer = partial(trainer_of, study, Path(name) / "base", study.scorer.cache.parent)
        found = backtesting.backtest(study, trainer, settings.budget, settings.retrain)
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
    return tuning.tune(backend, asked, series, Source.of(rows, data), limits.rows, limits.budget)


def check(
    task: str,
    rows: Table,
    *,
    reference: Table = None,
    max_drop: float | None = None,
    by: str | None = None,
    max_rows: int = 1000,
    data: Mapping[str, Any] | None = None,
    domain: str | None = None,
    base: str | None = None,
    registry: Where = None,
) -> staleness.Check:
    """Say from raw text how far each of its periods has moved, what that has probably cost, and what to do.

    `reference` is labelled rows from the model's own time, for vectors that were not trained here. The result's `stale`
    is true if an estimated drop is over `max_drop`. It cannot see a change in what the labels mean.
    """
    backend, asked = backend_of(registry), Query.of(task=task, domain=domain, base=base)
    known = None if reference is None else Source.of(reference, data)
    most = valid(params.BacktestSettings, {"rows": max_rows}).rows
    return staleness.check(backend, asked, registered(backend, asked), Source.of(rows, data), known, by, max_drop, most)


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
    study = registered(backend, Query.of(task=task, domain=domain, base=base))
    return compact_series(backend, study, Source.of(rows, data), size, tolerance, most)
