"""Where a vector stands: its series, its period, and how it came to be."""

from functools import lru_cache
from typing import Any, TypeAlias

from registry.documents import Value
from registry.names import Digest, Key, Slug
from registry.period import Period, PeriodName


class Series(Value):
    """The vectors of one domain, task, base and variant."""

    domain: Key
    task: Key
    base: Digest
    variant: Key | None = None


Slot: TypeAlias = tuple[Series, str]
"""A period of a series. At most one of its versions is current."""


class Version(Value):
    """A vector at a period of a series."""

    domain: Key
    task: Key
    base: Digest
    variant: Slug | None = None
    period: PeriodName
    vector: Digest
    base_name: Slug
    current: bool = False
    retired: bool = False
    created: str = ""
    lineage: dict[str, Any] = {}  # noqa: RUF012
    # MLflow gives these two, so they hold in one registry only.
    number: int | None = None
    run: str | None = None

    @property
    def series(self) -> Series:
        return _series(self.domain, self.task, self.base, self.variant)

    @property
    def slot(self) -> Slot:
        return self.series, self.period

    @property
    def span(self) -> Period:
        return Period.parse(self.period)

    @property
    def name(self) -> str:
        """The series' name, which is also that of its model in MLflow."""
        return ".".join(filter(None, (self.domain, self.task, self.base_name, self.variant)))

    @property
    def status(self) -> str:
        return "retired" if self.retired else "current" if self.current else "kept"

    def to_dict(self) -> dict[str, Any]:
        fields = self.model_dump(mode="json", exclude={"number"})
        return {"series": self.name, "version": self.number, "status": self.status, **fields}

    def but(self, **changes: object) -> "Version":
        return self.model_copy(update=changes)


@lru_cache(maxsize=4096)
def _series(domain: str, task: str, base: str, variant: str | None) -> Series:
    return Series(domain=domain, task=task, base=base, variant=variant)
