"""Starting DVC in a new project, wherever it lies."""

import subprocess
from pathlib import Path

import pytest

from pipelines.project.scaffold import dvc, write_project

PARAMS = "base: some/model\ndata: {builtin: cve}\ntasks: {lm: {periods: ['2015'], training: {start: base}}}\n"


@pytest.mark.parametrize(("folder", "has_its_own"), [("repo/kept", False), ("repo/scratch/new", True), ("alone", True)])
def test_a_project_gets_its_own_git_repository_unless_one_tracks_it(folder, has_its_own):
    subprocess.run(["git", "init", "--quiet", "repo"], check=True)
    Path("repo/.gitignore").write_text("scratch/\n")
    (root := Path(folder).resolve()).mkdir(parents=True)
    write_project(root, PARAMS)
    assert (root / ".git").exists() == has_its_own
    assert "train-lm@2015" in dvc(root, "stage", "list", "--name-only", capture=True)
