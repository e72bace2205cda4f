"""Generates `dvc.yaml`. DVC cannot nest loops, so each task gets its own stages, which loop over its periods."""

from pathlib import Path
from typing import Any

from pipelines.project.layout import Project
from pipelines.project.yaml_files import read_yaml, to_yaml

_HEADER = "# Generated from params.yaml, format 3. After adding, removing or renaming a task there, run `tvec init .`\n"
_HERE = Project()


def pipeline(project: Project) -> dict[str, Any]:
    """The stages, metrics and plots that a project's parameters call for."""
    entries = list(project.params.tasks)
    vectors, results = ([folder(entry) for entry in entries] for folder in (_HERE.vectors, _HERE.results))
    stages: dict[str, Any] = {
        "configure": _stage("configure", [], [_uncached(_HERE.settings("all").parent)])
        | {"params": [{"params.yaml": None}]},
    }
    if not all(map(project.has_own_base, entries)):
        stages["base"] = _stage("base", [_HERE.settings("base")], [_HERE.base])
    typed = read_yaml(project.root / "params.yaml")["tasks"]
    for entry in entries:
        stages |= _task_stages(project, entry, typed[entry])
    # DVC's run cache passes over a stage with a persistent output, so an emptied registry is filled again.
    receipt = {_HERE.receipt.as_posix(): {"cache": False, "persist": True}}
    outs = [receipt, _HERE.report, _HERE.outputs / "report-figures"]
    stages["register"] = _stage("register", [_HERE.settings("all"), *vectors, *results], outs)
    heatmap = {"template": "heatmap", "x": "eval_period", "y": "train_period"}
    return {
        "stages": stages,
        "metrics": [(folder / "metrics.json").as_posix() for folder in results],
        "plots": [
            {(folder / "scores.csv").as_posix(): heatmap | {"title": entry}}
            for entry, folder in zip(entries, results, strict=True)
        ],
    }


def misfits(project: Project) -> list[str]:
    """The stages of the project's `dvc.yaml` that cannot do what its parameters ask.

    A file to which its owner has added still fits.
    """
    have = _stages_in(project.root / "dvc.yaml")
    wanted = pipeline(project)["stages"]
    if _is_ours(have.pop("report", None)):  # In a project of 0.4 or earlier, that stage owns the page.
        del wanted["register"]["outs"][1:]
    lacking = [name for name, stage in wanted.items() if not _holds(have.get(name), stage)]
    return [*lacking, *(name for name in have.keys() - wanted.keys() if _is_ours(have[name]))]


def text(project: Project) -> str:
    """The project's `dvc.yaml`, with any stages that its owner added to the one that is there."""
    fields = pipeline(project)
    path = project.root / "dvc.yaml"
    added = {name: stage for name, stage in (_stages_in(path) if path.exists() else {}).items() if not _is_ours(stage)}
    return _HEADER + to_yaml(fields | {"stages": fields["stages"] | added})


def is_generated(path: Path) -> bool:
    """Whether `tvec init` wrote this `dvc.yaml`."""
    return path.read_bytes().startswith(_HEADER[:28].encode())


def _task_stages(project: Project, entry: str, typed: dict[str, Any]) -> dict[str, Any]:
    splits = _HERE.splits(entry)
    vectors = _HERE.vectors(entry)
    results = _HERE.results(entry)
    source = []
    if project.task(entry).data.path:
        source = [f"${{tasks.{entry}.data.path}}" if "path" in typed.get("data", {}) else "${data.path}"]
    task = project.task(entry)
    base = project.base_of(entry).relative_to(project.root)
    training = [_HERE.settings(f"{entry}.train"), base]
    everything = [*training, _HERE.settings(f"{entry}.periods"), splits]
    scoring = [_HERE.settings(f"{entry}.score"), base, splits, vectors]
    language = [_HERE.vectors(other) for other in project.params.language_models(entry)]

    def for_each(key: str, stage: str, deps: list[Any], out: Path) -> dict[str, Any]:
        return {
            "foreach": f"${{tasks.{entry}.{key}}}",
            "do": _stage(f"{stage} {entry} ${{item}}", deps, [out]),
        }

    stages = {}
    if project.has_own_base(entry):
        stages[f"base-{entry}"] = _stage(f"base {entry}", [_HERE.settings(f"{entry}.base")], [base])
    stages[f"split-{entry}"] = _stage(f"split {entry}", [_HERE.settings(f"{entry}.split"), *source], [splits])
    if project.is_chained(entry):
        # A loop cannot depend on its previous item. One stage keeps the folder, and trains only what is out of date.
        stages[f"train-{entry}"] = _stage(f"train {entry}", everything, [{vectors.as_posix(): {"persist": True}}])
    else:
        deps = [*training, splits / "${item}/train.jsonl"]
        stages[f"train-{entry}"] = for_each("periods", "train", deps, vectors / "${item}")
        if "variants" in typed:
            stages[f"variant-{entry}"] = for_each("variants", "train", everything, vectors / "${item}")
    scores = [results / "scores.csv", results / "metrics.json"]
    stages[f"evaluate-{entry}"] = _stage(f"evaluate {entry}", scoring, scores)
    if "experiments" in typed:
        deps = [*scoring, _HERE.settings(f"{entry}.sweeps"), scores[0], *language]
        stages[f"experiment-{entry}"] = for_each("experiments", "experiment", deps, results / "${item}.json")
    if task.backtest:
        deps = [*scoring, _HERE.settings(f"{entry}.backtest"), *language]
        stages[f"backtest-{entry}"] = _stage(f"backtest {entry}", deps, [results / "backtest.json"])
    return stages


def _stages_in(path: Path) -> dict[str, Any]:
    fields = read_yaml(path)
    return dict(fields.get("stages") or {}) if isinstance(fields, dict) else {}


def _is_ours(stage: Any) -> bool:
    return isinstance(stage, dict) and str(stage.get("do", stage).get("cmd")).startswith("tvec stage ")


def _holds(have: Any, wanted: Any) -> bool:
    """Whether `have` has every key and item of `wanted`."""
    if isinstance(wanted, dict):
        return isinstance(have, dict) and all(key in have and _holds(have[key], value) for key, value in wanted.items())
    if isinstance(wanted, list):
        return isinstance(have, list) and all(any(_holds(own, item) for own in have) for item in wanted)
    return bool(have == wanted)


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
