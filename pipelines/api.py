"""The whole loop from Python. Nothing here needs DVC, git or a project folder, or reads the working directory."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from pipelines.compacting import Compaction, compact_series
from pipelines.data.settings import Data
from pipelines.data.sources import Source
from pipelines.data.survey import kind_of, survey
from pipelines.evidence import staleness
from pipelines.evidence import tune as tuning
from pipelines.evidence.inputs import registered
from pipelines.evidence.results import Backtest, Tuning
from pipelines.evidence.running import backtest_registered
from pipelines.project import params
from pipelines.project.bases import fetch_base, is_encoder, settled
from pipelines.project.defaults import default_base, new_task
from pipelines.project.splitting import split_task
from pipelines.publishing import train_and_publish
from registry.errors import InputError
from registry.files import StrPath
from registry.interface import Registry, backend_of, config_of
from registry.planning.query import Query
from registry.tables.memory import Table
from registry.tasks import kind_name
from registry.values.names import DEFAULT_DOMAIN, LM, key
from registry.values.period import Period
from registry.values.version import Versions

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
    source = _source(rows, keys.get("data"))
    kind = kind_name(keys["kind"]) if keys.get("kind") else LM if key(task) == LM else kind_of(source)
    model = params.valid(params.Base, dict(base) if isinstance(base, Mapping) else str(base or default_base(kind)))
    config = config_of(model.model, model.revision)
    periods = [Period.parse(period).name for period in keys.pop("periods", ())]
    fields = params.overlaid(new_task(kind, is_encoder(config)), keys) | {"name": task, "domain": domain, "base": model}
    own = settled(params.valid(params.Task, fields | {"periods": periods or ["2000"]}), config)
    source = source.but(max_rows=own.data.max_rows)
    if not periods:
        own = own.model_copy(update={"periods": tuple(survey(source, by, kind, own.label_map).periods)})
    with TemporaryDirectory() as folder:
        splits, base_folder = Path(folder) / "splits", Path(folder) / "base"
        split_task(own, source, splits, task)
        fetch_base(own.base, base_folder, link=True)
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
) -> Backtest:
    """Hide each trained period in turn, find which way of resolving it works best, and have `resolve` follow that.

    With `retrain`, one finetune on all earlier periods is set beside them. `max_rows` caps each split that is scored,
    and `data` takes the keys of `data` in `params.yaml`, such as `columns`.
    """
    backend, settings = (
        backend_of(registry),
        params.valid(params.Backtest, {"rows": max_rows, "budget": budget, "retrain": retrain}),
    )
    study = registered(backend, Query.of(task=task, domain=domain, base=base))
    return backtest_registered(backend, study, _source(rows, data), settings)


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
) -> Tuning:
    """Fit the weights for one period, such as "topic, 2027-Q1", to some of its rows, with or without labels.

    They are recorded only if held-out rows confirm that they beat the current plan.
    """
    backend, asked = backend_of(registry), Query.of(query, domain=domain, base=base)
    limits = params.valid(params.Backtest, {"rows": max_rows, "budget": budget})
    return tuning.tune(backend, asked, registered(backend, asked), _source(rows, data), limits.rows, limits.budget)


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
    known = None if reference is None else _source(reference, data)
    most = params.valid(params.Backtest, {"rows": max_rows}).rows
    return staleness.check(backend, asked, registered(backend, asked), _source(rows, data), known, by, max_drop, most)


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
    backend, most = backend_of(registry), params.valid(params.Backtest, {"rows": max_rows}).rows
    study = registered(backend, Query.of(task=task, domain=domain, base=base))
    return compact_series(backend, study, _source(rows, data), size, tolerance, most)


def _source(rows: Table, data: Mapping[str, Any] | None) -> Source:
    return Source.of(rows, params.valid(Data, data or {}))
