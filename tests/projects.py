"""A tiny project, and its stages run in this process."""

import contextlib
import json
import re
import subprocess

from pipelines.cli.stages import stage
from pipelines.project import scaffold
from pipelines.project.layout import Project
from pipelines.project.yaml_files import to_yaml
from tests import tiny

YEARS = ["2012", "2013", "2014"]


def params(base, **tasks):
    return {
        "domain": "tiny",
        "base": {"model": str(base)},
        "data": {"path": "data.jsonl"},
        "training": {"batch_size": 8, "accumulation": 1, "learning_rate": 0.02, "dropout": False, "precision": "fp32"}
        | {"start": "base"},
        "evaluation": {"budget": 4, "steps": 2},
        "tasks": tasks,
    }


def write(root, fields, dvc=False):
    tiny.write_jsonl(root / "data.jsonl", tiny.corpus(range(2012, 2016), 240))
    (root / "params.yaml").write_text(to_yaml(json.loads(json.dumps(fields))))
    if dvc:
        scaffold.write_project(root, None)
    return Project(root)


def run_stages(project, until="register"):
    tasks = project.params.tasks.items()
    stages = [("base",), *(("split", entry) for entry, _ in tasks)]
    stages += [("base", entry) for entry, _ in tasks if project.has_own_base(entry)]
    for entry, task in tasks:
        stages += [("train", entry, name) for name in ([""] if task.chained else (*task.periods, *task.variants))]
    stages += [("evaluate", entry) for entry, _ in tasks]
    stages += [("experiment", entry, name) for entry, task in tasks for name in task.experiments]
    stages += [("backtest", entry) for entry, task in tasks if task.backtest]
    stages += [("register",)]
    last = max(number for number, arguments in enumerate(stages) if arguments[0] == until)
    project.report.unlink(missing_ok=True)  # As DVC does.
    with contextlib.chdir(project.root):
        for arguments in stages[: last + 1]:
            stage(*arguments)
    return project


def dvc(root, *arguments, fails=False):
    done = subprocess.run(["dvc", *arguments], cwd=root, capture_output=True, text=True, check=False)
    assert bool(done.returncode) == fails, done.stdout + done.stderr
    return done.stdout + done.stderr


def repro(root):
    """The stages that ran."""
    return re.findall(r"Running stage '(.+)':", dvc(root, "repro"))
