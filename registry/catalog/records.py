"""What a catalog gives, and the records that MLflow keeps for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from registry.values.index import Index
from registry.values.plan import Plan
from registry.values.version import Series


class Trouble(NamedTuple):
    """A difference between MLflow and the ledger that is no choice. The ledger counts."""

    message: str
    series: Series | None = None
    period: str | None = None

    def bears_on(self, plan: Plan) -> bool:
        """Whether a plan uses the series, and the period if one is named."""
        tasks = {term.task for term in plan.terms if self.period in (None, term.period)}
        return bool(self.series and self.series.domain == plan.domain and self.series.task in tasks)


@dataclass(frozen=True)
class Snapshot:
    """A catalog at one moment."""

    index: Index = field(default_factory=Index)
    troubles: tuple[Trouble, ...] = ()


class VersionRecord(NamedTuple):
    """A model version, as MLflow has it."""

    number: int
    source: str
    run: str | None
    description: str
    tags: Mapping[str, str]


class ModelRecord(NamedTuple):
    """A registered model, as MLflow has it."""

    name: str
    tags: Mapping[str, str] = {}
    aliases: Mapping[str, int] = {}
    description: str = ""
    created: int = 0
    updated: int = 0
