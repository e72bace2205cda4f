"""Generates `dvc.yaml`. DVC cannot nest loops, so each task gets its own stages, which loop over its periods."""

from io import StringIO
from pathlib import Path
from typing import Any

from pipelines.params import read_yaml
from pipelines.project import Project

_HEADER = "# Generated from params.yaml. After adding, removing or renaming a task there, run `tvec init .`\n"
_HERE = Project()


def pipeline(project: Project) -> dict[str, Any]:
    entries = list(project.params.tasks)
    vectors, results = ([folder(entry) for entry in entries] for folder in (_HERE.vectors, _HERE.results))
    stages: dict[str, Any] = {
        "configure": _stage("configure", [], [_uncached(_HERE.settings("all").parent)])
        | {"params": [{"params.yaml": None}]},
        "base": _stage("base", [_HERE.settings("base")], [_HERE.base]),
    }
    typed = read_yaml(project.root / "params.yaml")["tasks"]
    for entry in entries:
        stages |= _task_stages(project, entry, typed[entry])
    stages["report"] = _stage("report", [_HERE.settings("all"), *results], [_HERE.report])
    # DVC's run cache passes over a stage with a persistent output, so an emptied registry is filled again.
    receipt = {_HERE.receipt.as_posix(): {"cache": False, "persist": True}}
    stages["register"] = _stage("register", [_HERE.settings("all"), *vectors, *results, _HERE.report], [receipt])
    heatmap = {"template": "heatmap", "x": "eval_period", "y": "train_period"}
    return {
        "stages": stages,
        "metrics": [(folder / "metrics.json").as_posix() for folder in results],
        "plots": [
            {(folder / "scores.csv").as_posix(): heatmap | {"title": entry}}
            for entry, folder in zip(entries, results, strict=True)
        ],
    }


def to_yaml(value: object) -> str:
    from ruamel.yaml import YAML

    writer, text = YAML(), StringIO()
    writer.width = 120
    writer.dump(value, text)
    return text.getvalue()


def text(project: Project) -> str:
    return _HEADER + to_yaml(pipeline(project))


def is_generated(path: Path) -> bool:
    return path.read_bytes().startswith(_HEADER[:28].encode())


def _task_stages(project: Project, entry: str, typed: dict[str, Any]) -> dict[str, Any]:
    splits, vectors, results = _HERE.splits(entry), _HERE.vectors(entry), _HERE.results(entry)
    source = []
    if project.task(entry).data.path:
        source = [f"${{tasks.{entry}.data.path}}" if "path" in typed.get("data", {}) else "${data.path}"]
    training = [_HERE.settings(f"{entry}.train"), _HERE.base, splits / "labels.json"]
    scoring = [_HERE.settings(f"{entry}.score"), _HERE.base, splits, vectors]

    def for_each(key: str, stage: str, deps: list[Any], out: Path) -> dict[str, Any]:
        return {
            "foreach": f"${{tasks.{entry}.{key}}}",
            "do": _stage(f"{stage} {entry} ${{item}}", deps, [out]),
        }

    stages = {
        f"split-{entry}": _stage(f"split {entry}", [_HERE.settings(f"{entry}.split"), *source], [splits]),
        f"train-{entry}": for_each(
            "periods", "train", [*training, splits / "${item}/train.jsonl"], vectors / "${item}"
        ),
    }
    if "variants" in typed:
        deps = [*training, _HERE.settings(f"{entry}.periods"), splits]
        stages[f"variant-{entry}"] = for_each("variants", "train", deps, vectors / "${item}")
    scores = [results / "scores.csv", results / "metrics.json"]
    stages[f"evaluate-{entry}"] = _stage(f"evaluate {entry}", scoring, scores)
    if "experiments" in typed:
        language = [_HERE.vectors(other) for other in project.params.language_models(entry)]
        deps = [*scoring, _HERE.settings(f"{entry}.sweeps"), scores[0], *language]
        stages[f"experiment-{entry}"] = for_each("experiments", "experiment", deps, results / "${item}.json")
    return stages


def _stage(command: str, deps: list[Any], outs: list[Any]) -> dict[str, Any]:
    def spelled(items: list[Any]) -> list[Any]:
        return [item.as_posix() if isinstance(item, Path) else item for item in items]

    return {
        "cmd": f"tvec stage {command}",
        **({"deps": spelled(deps)} if deps else {}),
        "outs": spelled(outs),
    }


def _uncached(path: Path) -> dict[str, Any]:
    return {path.as_posix(): {"cache": False}}
