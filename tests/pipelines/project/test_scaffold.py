"""Starting DVC in a new project, wherever it lies."""

import subprocess
from pathlib import Path

import pytest

from pipelines.project.layout import Project
from pipelines.project.scaffold import dvc, write_project
from tests import tiny

PARAMS = "base: some/model\ndata: {builtin: cve}\ntasks: {lm: {periods: ['2015'], training: {start: base}}}\n"


@pytest.mark.parametrize(("folder", "has_its_own"), [("repo/kept", False), ("repo/scratch/new", True), ("alone", True)])
def test_a_project_gets_its_own_git_repository_unless_one_tracks_it(folder, has_its_own):
    subprocess.run(["git", "init", "--quiet", "repo"], check=True)
    Path("repo/.gitignore").write_text("scratch/\n")
    (root := Path(folder).resolve()).mkdir(parents=True)
    write_project(root, PARAMS)
    assert (root / ".git").exists() == has_its_own
    assert "train-lm@2015" in dvc(root, "stage", "list", "--name-only", capture=True)


def test_params_name_the_defaults_that_an_experiment_may_set(encoder, tvec):
    done = tvec("init", "new", "--data", tiny.write_jsonl(Path("rows.jsonl"), tiny.topics(2020)), "--base", encoder)
    assert "outside the project, where a clone will not find it" in done.err
    text = Path("new/params.yaml").read_text()
    assert "learning_rate: null  # 0.001" in text
    assert Project(Path("new")).task_with_defaults("classify").training.lora.rank == 16
    Path("new/params.yaml").write_text(text.replace("rank: null", "rank: 4"))
    assert Project(Path("new")).task_with_defaults("classify").training.lora.rank == 4
