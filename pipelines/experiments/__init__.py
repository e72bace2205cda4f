"""The paper's experiments. Each is a module with `run(setting) -> Finding`."""

from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import TYPE_CHECKING

from pipelines.findings import Finding
from pipelines.matrix import Matrix, read_matrix
from pipelines.params import Task

if TYPE_CHECKING:
    from pipelines.scoring import Scorer
    from pipelines.study import Study
    from pipelines.trained import Trained
    from registry.vector import Version


@dataclass
class Setting:
    """Nothing is read until an experiment asks for it."""

    trained: "Trained"
    entry: str
    scorer: "Scorer"

    @property
    def task(self) -> Task:
        return self.trained.project.task(self.entry)

    @cached_property
    def matrix(self) -> Matrix:
        return read_matrix(self.trained.project.results(self.entry) / "scores.csv")

    @cached_property
    def study(self) -> "Study":
        from pipelines.study import study_of

        return study_of(self.trained, self.entry, self.scorer, with_lm="analogy" in self.task.experiments)

    def variant(self, name: str) -> list["Version"]:
        return self.trained.of(self.entry, name) if name in self.task.variants else []


def run(setting: Setting, name: str) -> Finding:
    finding: Finding = import_module(f"{__name__}.{name}").run(setting)
    return finding
