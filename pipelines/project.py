"""A project: its parameters, and where its stages keep things."""

from functools import cached_property
from pathlib import Path

from pipelines.params import Params, Task, parse_params, read_yaml
from registry.errors import InputError
from registry.files import read_json
from registry.manifest import TaskSpec
from registry.names import suggestion


class Project:
    """An entry is a key of `tasks` in `params.yaml`."""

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
        return parse_params(read_yaml(self.root / "params.yaml"))

    def task(self, entry: str) -> Task:
        if entry not in self.params.tasks:
            raise InputError(f"params.yaml has no task {entry!r}. {suggestion(entry, self.params.tasks)}")
        return self.params.tasks[entry]

    def spec(self, entry: str) -> TaskSpec:
        return self.task(entry).spec(read_json(self.splits(entry) / "labels.json")["labels"])

    def settings(self, name: str) -> Path:
        return self.outputs / "settings" / f"{name}.json"

    def splits(self, entry: str) -> Path:
        return self.outputs / "splits" / entry

    def vectors(self, entry: str) -> Path:
        return self.outputs / "vectors" / entry

    def results(self, entry: str) -> Path:
        return self.outputs / "results" / entry
