"""A project: its parameters, and where its stages keep things."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from pipelines.project import migration
from pipelines.project.bases import ORIGIN, described, encoder_width, is_encoder, with_base_defaults
from pipelines.project.params import Base, Params, Task, parse_params
from pipelines.project.yaml_files import read_yaml
from registry.data.settings import valid
from registry.errors import InputError
from registry.store.files import StrPath, read_json
from registry.values.manifest import TaskSpec
from registry.values.names import LM, suggestion


class Project:
    """A folder with a `params.yaml`, and the paths of its outputs. An entry is a key of `tasks` there."""

    def __init__(self, root: Path = Path()) -> None:
        self.root = root
        self.outputs = root / "outputs"
        self.base = self.outputs / "base"
        self.report = self.outputs / "report.html"
        self.receipt = root / "mlruns" / "pipeline.json"
        self.scratch = root / ".tvec"
        """Caches and unfinished work. Nothing is lost but time if it is deleted."""
        self.scores = self.scratch / "scores"

    @cached_property
    def params(self) -> Params:
        """The project's `params.yaml`, validated."""
        return parse_params(self.upgraded(read_yaml(self.root / "params.yaml")))

    def upgraded(self, fields: Any) -> Any:
        """The fields of `params.yaml`, with an earlier release's defaults if that release wrote the project."""
        if migration.is_earlier_project(self.root, fields):
            migration.upgrade_params(fields, lambda base: encoder_width(self._config(valid(Base, base))))
        elif entries := migration.trained_under_format_2(self.root):
            for entry, task in parse_params(read_yaml(self.root / "params.yaml")).tasks.items():
                if entry in entries:
                    migration.keep_format_2_defaults(fields["tasks"][entry], fields, task, self._marked_config)
        return fields

    @property
    def registry(self) -> StrPath:
        """The project's registry. A project never writes to the registry of a folder above it."""
        return os.environ.get("TVEC_REGISTRY") or self.receipt.parent

    def matrix(self, entry: str) -> Path:
        """The file with every vector's score on every period."""
        return self.results(entry) / "scores.csv"

    def task(self, entry: str) -> Task:
        """An entry's task, as it was typed."""
        if entry not in self.params.tasks:
            raise InputError(f"params.yaml has no task {entry!r}. {suggestion(entry, self.params.tasks)}")
        return self.params.tasks[entry]

    def task_with_defaults(self, entry: str) -> Task:
        """The task with the defaults that its base gives it."""
        return with_base_defaults(self.task(entry), self._config(self.task(entry).base))

    def is_chained(self, entry: str) -> bool:
        """Whether a task's periods start from each other. Only for `lm` does the default depend on the base."""
        task = self.task(entry)
        return (
            task if task.kind != LM or "start" in task.training.model_fields_set else self.task_with_defaults(entry)
        ).chained

    def spec(self, entry: str) -> TaskSpec:
        """What the entry's vectors record of their task."""
        return self.task_with_defaults(entry).spec(read_json(self.splits(entry) / "labels.json")["labels"])

    def has_own_base(self, entry: str) -> bool:
        """Whether a task's base is not the project's."""
        return self.task(entry).base != self.params.base

    def base_of(self, entry: str) -> Path:
        """The folder that a task's base is fetched into."""
        return self.outputs / "bases" / entry if self.has_own_base(entry) else self.base

    def settings(self, name: str) -> Path:
        """The file with one stage's part of the parameters."""
        return self.outputs / "settings" / f"{name}.json"

    def splits(self, entry: str) -> Path:
        """The folder of an entry's splits."""
        return self.outputs / "splits" / entry

    def vectors(self, entry: str) -> Path:
        """The folder of an entry's finetunes."""
        return self.outputs / "vectors" / entry

    def earlier_vectors(self, entry: str) -> Path:
        """The folder in which an earlier release's finetunes outlast DVC's deleting them."""
        return self.scratch / "earlier" / entry

    def results(self, entry: str) -> Path:
        """The folder of an entry's scores and findings."""
        return self.outputs / "results" / entry

    def _marked_config(self, base: Base | str) -> dict[str, Any]:
        config = self._config(Base.model_validate(base))
        return config | {"is_encoder": is_encoder(config)}

    def _config(self, base: Base) -> dict[str, Any]:
        """A base that was already fetched needs no network."""
        if (local := self.root / Path(base.model).expanduser()).is_dir():
            return described(str(local))
        for origin in (*self.base.glob(ORIGIN), *self.outputs.glob(f"bases/*/{ORIGIN}")):
            if read_json(origin)["model"] == base.model:
                return described(str(origin.parent))
        return described(base.model, base.revision)
