"""The training stage."""

import shutil
import subprocess
from pathlib import Path

from pipelines.project import Project
from pipelines.tracking import live
from pipelines.training.jobs import RECORD, Job, job_for


def train(project: Project, entry: str, name: str) -> None:
    """Work that is already there, from an interrupted run or from Ray, is taken up."""
    job = job_for(project, entry, name)
    work = work_folder(project, job)
    if not (work / "result" / RECORD).exists():
        from pipelines.training.finetune import finetune

        with live(project, entry) as watch:
            finetune(job, project.base, project.splits(entry), work, git_commit(project), watch)
    project.vectors(entry).mkdir(parents=True, exist_ok=True)
    shutil.rmtree(project.vectors(entry) / name, ignore_errors=True)
    shutil.move(work / "result", project.vectors(entry) / name)
    shutil.rmtree(work)


def work_folder(project: Project, job: Job) -> Path:
    """DVC deletes a stage's outputs before it runs, so unfinished work lies elsewhere."""
    return project.scratch / "training" / job.key


def git_commit(project: Project) -> str | None:
    if not shutil.which("git"):
        return None
    command = ["git", "rev-parse", "--verify", "--quiet", "HEAD"]
    return subprocess.run(command, cwd=project.root, capture_output=True, text=True, check=False).stdout.strip() or None
