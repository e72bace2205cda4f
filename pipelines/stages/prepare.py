"""The stages before training: check the parameters, fetch the base, and split the data."""

from pathlib import Path

from pipelines.project import dvcfile
from pipelines.project.bases import fetch_base
from pipelines.project.layout import Project
from pipelines.project.migration import set_aside_finetunes
from pipelines.project.recipes import RECIPES
from registry.data.sources import Source
from registry.errors import InputError, some
from registry.store.files import write_json


def configure(project: Project) -> None:
    """Write each stage's part of the parameters to a file, so that DVC reruns only what a change affects."""
    params = project.params
    if misfits := dvcfile.misfits(project):
        raise InputError(
            f"dvc.yaml no longer fits params.yaml, in the stage {some(misfits, 3)}. Run `tvec init .` to regenerate it."
        )
    _check_sources(project)
    write_json(project.settings("all"), params.model_dump(mode="json", exclude={"ray"}))
    if params.base:
        write_json(project.settings("base"), params.base.model_dump())
    for entry in params.tasks:
        task = project.task_with_defaults(entry)
        fields = task.model_dump(mode="json")
        language = {other: params.tasks[other].periods for other in params.language_models(entry)}
        settings = {
            "split": {name: fields[name] for name in ("data", "kind", "label_map", "periods", "test_periods")},
            "train": task.recipe(),
            "periods": {"periods": sorted(task.periods), "variants": task.variants if task.chained else ()},
            "score": {name: fields[name] for name in ("name", "periods", "test_periods")}
            | {"precision": task.evaluation.precision},
            "sweeps": {**fields["evaluation"], "variants": task.variants, "lm": language},
            "base": fields["base"] if project.has_own_base(entry) else None,
            "backtest": fields["backtest"] and fields["backtest"] | {"domain": task.domain},
        }
        for stage, values in settings.items():
            if values:
                write_json(project.settings(f"{entry}.{stage}"), {"recipe": RECIPES.get(stage), **values})


def base(project: Project, entry: str = "") -> None:
    """Fetch the project's base, or a task's own."""
    wanted = project.task(entry).base if entry else project.params.base
    if wanted is None:
        raise InputError("params.yaml has no `base` of its own. Name the task whose base is to be fetched.")
    fetch_base(wanted, project.base_of(entry) if entry else project.base)


def split(project: Project, entry: str) -> None:
    """Split a task's data."""
    from pipelines.project.splitting import split_task

    task = project.task_with_defaults(entry)
    set_aside_finetunes(project.vectors(entry), project.earlier_vectors(entry))
    print(split_task(task, Source(task.data, project.root), project.splits(entry), f"params.yaml: tasks.{entry}"))


def _check_sources(project: Project) -> None:
    missing = {}
    for entry, task in project.params.tasks.items():
        if task.data.path and not (project.root / Path(task.data.path)).exists():
            remedy = task.data.obtain or "Point `data.path` in params.yaml at your data."
            missing[task.data.path] = f"The task {entry} needs {task.data.path}, which is missing. {remedy}"
    if missing:
        raise InputError("\n".join(missing.values()))
