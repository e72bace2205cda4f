"""What a finetune is made from, and the record that it leaves."""

from datetime import timedelta
from pathlib import Path
from typing import Any

from pipelines.params import Training
from pipelines.project import Project
from pipelines.recipes import RECIPES
from registry.documents import Document, Value, digest
from registry.errors import InputError
from registry.files import file_digest, read_at_most, read_json
from registry.manifest import TaskSpec
from registry.period import Period

RECORD = "run.json"


class Job(Value):
    """It names its inputs by content, so it means the same on any machine."""

    name: str
    """A period or a variant."""
    period: str
    """What the data spans."""
    spec: TaskSpec
    training: Training
    base: dict[str, str | None]
    data: dict[str, str]
    """The SHA-256 of each period's training split."""

    @property
    def key(self) -> str:
        fields = self.model_dump(mode="json") | {"training": self.training.recipe()}
        return digest(fields | {"recipe": RECIPES["train"]})

    @property
    def parameters(self) -> dict[str, Any]:
        training = self.training.recipe()
        lora = {f"lora_{name}": value for name, value in training.pop("lora", {}).items()}
        base = {"base": self.base["model"], "base_revision": self.base["revision"]}
        return {"period": self.period, **base, **self.spec.model_dump(mode="json"), **training, **lora}


class Run(Document):
    id: str
    key: str
    name: str
    parameters: dict[str, Any]
    data_hash: str
    git_commit: str | None
    started: int
    """Unix time in milliseconds."""
    device: str = ""
    examples: int = 0
    seconds: float = 0
    losses: tuple[float, ...] = ()
    checkpoints: dict[str, str] = {}  # noqa: RUF012
    """The folder of each period's checkpoint, beside this record."""


def job_for(project: Project, entry: str, name: str) -> Job:
    task = project.task(entry)
    if name not in (*task.periods, *task.variants):
        raise InputError(f"params.yaml has no period or variant {name!r} in tasks.{entry}.")
    periods = sorted(map(Period.parse, task.periods if name in task.variants else [name]))
    last_day = max(period.end for period in periods) - timedelta(days=1)
    years = f"{periods[0].start.year}-{last_day.year}"
    files = {path.name: file_digest(path) for path in project.base.iterdir()}
    return Job(
        name=name,
        period=Period.parse(years).name if name in task.variants else name,
        spec=project.spec(entry),
        training=task.training,
        base=read_json(project.base / "origin.json") | {"files": digest(files)},
        data={p.name: file_digest(project.splits(entry) / p.name / "train.jsonl") for p in periods},
    )


def read_run(folder: Path) -> Run:
    if not (path := folder / RECORD).is_file():
        raise InputError(f"There is no finetune in {folder}. Run `dvc repro`.")
    return Run.parse(read_at_most(path, Run.limit), path)
