"""`tvec init`: write a project, or bring its generated files up to date."""

import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from jinja2 import Environment, PackageLoader

from pipelines.data.settings import Data
from pipelines.project import dvcfile
from pipelines.project.layout import Project
from pipelines.project.params import parse_params
from registry.errors import InputError, some, warn
from registry.files import write_file
from registry.tasks import kind

_IGNORED = ("/outputs/", "/mlruns/", "/.tvec/")
_DVC_CONFIG = """[core]
    analytics = false
    check_update = false
[cache]
    type = "reflink,hardlink,copy"
"""
_HEATMAP = {
    "data": {"values": "<DVC_METRIC_DATA>"},
    "title": "<DVC_METRIC_TITLE>",
    "transform": [{"calculate": "toNumber(datum.perplexity || datum.macro_f1 || datum.rouge_l)", "as": "score"}],
    "mark": {"type": "rect", "tooltip": True},
    "encoding": {
        "x": {"field": "<DVC_METRIC_X>", "type": "ordinal"},
        "y": {"field": "<DVC_METRIC_Y>", "type": "ordinal"},
        "color": {"field": "score", "type": "quantitative"},
        "column": {"field": "rev", "title": None},
    },
}


def starter(root: Path, data: Data | None, by: str, task: str | None, task_kind: str | None, **fields: Any) -> str:
    """The text of a first `params.yaml`. With data, it lists the periods found there."""
    periods, source = ["2019", "2020", "2021"], {"path": "data.csv"}
    if data:
        task_kind, periods = _survey(data, by, task_kind)
        source = data.model_dump(mode="json", exclude_defaults=True)
        if data.path:
            source["path"] = os.path.relpath(data.path, root)
    task_kind = task_kind or "lm"
    templates = Environment(loader=PackageLoader(__package__, ""), keep_trailing_newline=True, trim_blocks=True)
    templates.filters["quoted"] = lambda value: json.dumps(value, ensure_ascii=False)
    columns = (data or Data()).columns.model_dump()
    name = task or {"lm": "lm", "classification": "classify", "summarization": "summarize"}[task_kind]
    if not data:
        name = task or "main"
    return templates.get_template("params.jinja").render(
        source=source | {"columns": columns}, task=name, kind=task_kind, periods=periods, **fields
    )


def write_project(root: Path, params: str | None) -> None:
    """`params` is the text of a new project's `params.yaml`."""
    from ruamel.yaml import YAML

    pipeline = root / "dvc.yaml"
    if pipeline.exists() and not dvcfile.is_generated(pipeline):
        raise InputError(f"{pipeline} was not written by `tvec init`. Move it away, or choose another folder.")
    if params is not None:
        parse_params(YAML(typ="safe", pure=True).load(params))
        write_file(root / "params.yaml", params.encode())
    write_file(pipeline, dvcfile.text(Project(root)).encode())
    ignore = root / ".gitignore"
    lines = ignore.read_text().splitlines() if ignore.exists() else []
    ignore.write_text("\n".join([*lines, *(line for line in _IGNORED if line not in lines)]) + "\n")
    if not (root / ".dvc").exists():
        _start_dvc(root)
    write_file(root / ".dvc" / "plots" / "heatmap.json", json.dumps(_HEATMAP, indent=2).encode() + b"\n")


def dvc(root: Path, *arguments: str, capture: bool = False) -> str:
    """Stages call `tvec`, which may not be on the path if this environment was never activated."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    environment = {"DVC_NO_ANALYTICS": "1", **os.environ, "PATH": path}
    done = subprocess.run(
        [sys.executable, "-m", "dvc", *arguments],
        cwd=root, env=environment, text=True, stdout=subprocess.PIPE if capture else sys.stderr.fileno(), check=False,
    )  # fmt: skip
    if done.returncode:
        raise InputError(f"`dvc {arguments[0]}` failed; its message is above.")
    return done.stdout or ""


def _start_dvc(root: Path) -> None:
    above = [(folder / ".git").exists() for folder in (root.resolve(), *root.resolve().parents)]
    if not any(above):
        subprocess.run(["git", "init", "--quiet"], cwd=root, check=True)
    dvc(root, "init", "--quiet", *(["--subdir"] if any(above) and not above[0] else []), capture=True)
    (root / ".dvc" / "config").write_text(_DVC_CONFIG)


def _survey(data: Data, by: str, task_kind: str | None) -> tuple[str, list[str]]:
    """The kind of task that the columns suggest, and the periods that have rows to train and to test on."""
    from pipelines.data.rows import Reader
    from pipelines.data.split import split

    if task_kind is None:
        fields = next(Reader(data, may_have=("label", "summary")).rows()).fields
        task_kind = "classification" if "label" in fields else "summarization" if "summary" in fields else "lm"
    answer = kind(task_kind).ANSWER
    with TemporaryDirectory() as folder:
        counts = split(Reader(data, [answer] if answer else []), by, Path(folder)).counts
    usable = [period for period, rows in counts.items() if rows["train"] and rows["test"]]
    if not usable:
        raise InputError(
            f"No {by} of {data.origin} has rows both to train and to test on. Choose longer periods with --by."
        )
    if len(usable) < len(counts):
        warn(f"Left out, for lack of rows: {some(period for period in counts if period not in usable)}.")
    return task_kind, usable
