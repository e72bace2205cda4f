"""The stages before training: check the parameters, fetch the base, and split the data."""

import shutil
from pathlib import Path

from pipelines import dvcfile
from pipelines.params import read_yaml
from pipelines.project import Project
from pipelines.recipes import RECIPES
from registry.errors import InputError, some, warn
from registry.files import write_json


def configure(project: Project) -> None:
    """Write each stage's part of the parameters to a file, so that DVC reruns only what a change affects."""
    params = project.params
    own, wanted = read_yaml(project.root / "dvc.yaml"), dvcfile.pipeline(project)
    if own.get("stages") != wanted["stages"]:
        raise InputError("dvc.yaml no longer fits the tasks in params.yaml. Run `tvec init .` to regenerate it.")
    _check_sources(project)
    write_json(project.settings("all"), params.model_dump(mode="json", exclude={"ray"}))
    write_json(project.settings("base"), params.base.model_dump())
    for entry, task in params.tasks.items():
        fields = task.model_dump(mode="json")
        language = {other: params.tasks[other].periods for other in params.language_models(entry)}
        settings = {
            "split": {name: fields[name] for name in ("data", "kind", "labels", "periods", "test_periods")},
            "train": {"task": task.spec([]).model_dump(), "training": task.training.recipe()},
            "periods": {"periods": sorted(task.periods)},
            "score": {name: fields[name] for name in ("name", "periods", "test_periods")}
            | {"precision": task.evaluation.precision},
            "sweeps": {**fields["evaluation"], "variants": task.variants, "lm": language},
        }
        for stage, values in settings.items():
            write_json(project.settings(f"{entry}.{stage}"), {"recipe": RECIPES.get(stage), **values})


def fetch_base(project: Project) -> None:
    from registry.weights.checkpoint import load_files, load_tensors, locate

    base = project.params.base
    folder = locate(base.model, base.revision)
    load_tensors(folder)
    weights = [*folder.glob("model*.safetensors*")] or [*folder.glob("pytorch_model*.bin*")]
    project.base.mkdir(parents=True)
    for name in {*load_files(folder), *(path.name for path in weights)}:
        shutil.copyfile(folder / name, project.base / name)
    revision = folder.name if folder.parent.name == "snapshots" else None
    write_json(project.base / "origin.json", {"model": base.model, "revision": revision})


def split_task(project: Project, entry: str) -> None:
    from pipelines.data.rows import Reader
    from pipelines.data.split import MAX_LABELS, split
    from registry.tasks import kind

    task, out = project.task(entry), project.splits(entry)
    answer = kind(task.kind).ANSWER
    out.mkdir(parents=True)
    reader = Reader(task.data, [answer] if answer else [], labels=task.labels, root=project.root)
    summary = split(reader, task.all_periods, out)
    needs = [(p, "train", "periods") for p in task.periods]
    needs += [(p.name, "test", "periods" if p.name in task.periods else "test_periods") for p in task.all_periods]
    for period, part, key in needs:
        if not summary.counts.get(period, {}).get(part):
            raise InputError(f"params.yaml: tasks.{entry}.{key}: {period} has no {part} rows. Remove it, or add data.")
    labels = list(dict.fromkeys(task.labels.values())) or summary.labels
    if answer == "label" and not 2 <= len(summary.labels) <= MAX_LABELS:
        raise InputError(
            f"params.yaml: tasks.{entry} needs 2 to {MAX_LABELS} labels, and its data has: {some(summary.labels)}. "
            "Check `data.columns.label` and `labels`."
        )
    if unseen := set(labels) - set(summary.labels):
        warn(f"No row of {entry} has the label {some(sorted(unseen))}.")
    write_json(out / "labels.json", {"labels": labels})
    print(summary)


def _check_sources(project: Project) -> None:
    missing = {}
    for entry, task in project.params.tasks.items():
        if task.data.path and not (project.root / Path(task.data.path)).exists():
            remedy = task.data.obtain or "Point `data.path` in params.yaml at your data."
            missing[task.data.path] = f"The task {entry} needs {task.data.path}, which is missing. {remedy}"
    if missing:
        raise InputError("\n".join(missing.values()))
