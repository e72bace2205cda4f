"""Where a vector stands: its series, its period, and how it came to be."""

import os
import platform
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from typing import Any, Literal, Self, TypeAlias

from pydantic import Field, model_validator

from registry.values.display import LEAST_TO_COMPARE, TOO_FEW, Result, beside_baselines
from registry.values.documents import Value, is_none
from registry.values.lineage import Lineage
from registry.values.names import Digest, Key, Slug
from registry.values.period import Period, PeriodName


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
    lineage: dict[str, Any] = {}
    aliases: tuple[str, ...] = Field(default=(), exclude_if=lambda aliases: not aliases)
    """The names that people gave it in MLflow. They protect its weights."""
    # These three hold in one registry only.
    number: int | None = None
    run: str | None = None
    absent: Literal["not pulled", "freed"] | None = Field(default=None, exclude_if=is_none)
    """Why the registry lacks its weights."""

    @property
    def series(self) -> Series:
        """The series that the version belongs to."""
        return _series(self.domain, self.task, self.base, self.variant)

    @property
    def slot(self) -> Slot:
        """The version's series and period."""
        return self.series, self.period

    @property
    def span(self) -> Period:
        """The version's period, as dates."""
        return Period.parse(self.period)

    @property
    def name(self) -> str:
        """The series' name, which is also that of its model in MLflow."""
        return ".".join(filter(None, (self.domain, self.task, self.base_name, self.variant)))

    @property
    def status(self) -> str:
        """`current`, `kept` or `retired`."""
        return "retired" if self.retired else "current" if self.current else "kept"

    @property
    def is_protected(self) -> bool:
        """Whether `gc` may never take its weights."""
        return self.current or bool(self.aliases)

    @property
    def keeps_weights(self) -> bool:
        """Whether the registry's store has to hold its weights."""
        return not self.absent and (self.is_protected or not self.retired)

    @model_validator(mode="after")
    def _typed(self) -> Self:
        self.origin  # noqa: B018 - a lineage with a value of the wrong type is refused where it is read
        return self

    @cached_property
    def origin(self) -> Lineage:
        """The version's `lineage`, typed."""
        return Lineage.model_validate(self.lineage)

    @property
    def parent(self) -> str | None:
        """The id of the vector that its finetune started from. None if that was the base."""
        return self.origin.parent

    @property
    def link(self) -> str | None:
        """The id of the earlier period's vector that it descends from."""
        return self.origin.follows if self.origin.amended else self.parent

    def leads_to(self, later: "Version") -> bool:
        """Whether the version is the link of a chain just before a later one."""
        return later.link in self.ids or later.link in self.origin.replaces

    @property
    def score(self) -> float | None:
        """The version's score on the test split of its own period."""
        return self.origin.scores.get(self.period)

    @property
    def exact(self) -> str:
        """The id of its vector, or for a compact form, of the exact one."""
        return self.origin.compact_of or self.vector

    @property
    def ids(self) -> set[str]:
        """The ids that descendants may know the version by: its vector, and for a compact form, the exact one."""
        return {self.vector, self.exact}

    @property
    def label_map(self) -> dict[str, str]:
        """The word that training used for each of the data's labels."""
        return dict(self.origin.settings.get("label_map", {}))

    @property
    def flags(self) -> list[str]:
        """What the version's own score showed to be wrong with it."""
        return list(self.origin.flags)

    @property
    def comparison(self) -> str | None:
        """The version's score beside those of linear models, if they were fitted."""
        too_few = (self.origin.test_rows or LEAST_TO_COMPARE) < LEAST_TO_COMPARE
        if self.score is None or not self.origin.baselines or too_few:
            return None
        sentence = beside_baselines(self.score, self.origin.baselines, self.origin.baseline_lead)
        return f"{self.task} {self.period}: {sentence}"

    def to_dict(self) -> dict[str, Any]:
        """The version as plain JSON values."""
        fields = self.model_dump(mode="json", exclude={"number"})
        return {"series": self.name, "version": self.number, "status": self.status, **fields}

    def promotion(self) -> str:
        """The command that makes it current, however many series its task has."""
        variant = f" --variant {self.variant}" if self.variant else ""
        selector = f"{self.task}, {self.period}@{self.number or self.vector[:12]}"
        return f'tvec promote "{selector}" --domain {self.domain} --base {self.base_name}{variant}'

    def but(self, **changes: object) -> "Version":
        """A copy with some fields changed."""
        changed = self.model_copy(update=changes)
        if "lineage" in changes:
            vars(changed).pop("origin", None)
        return changed

    def noting(self, more: Lineage) -> "Version":
        """A copy with more in its lineage."""
        return self.but(lineage=self.lineage | more.to_dict())


@lru_cache(maxsize=4096)
def _series(domain: str, task: str, base: str, variant: str | None) -> Series:
    return Series(domain=domain, task=task, base=base, variant=variant)


class Versions(Result, list[Version]):
    """A list of versions that prints as a table."""

    def to_dict(self) -> dict[str, Any]:
        return {"versions": [version.to_dict() for version in self]}

    def records(self) -> list[dict[str, Any]]:
        return [
            {"series": v.name, "period": v.period, "version": v.number, "status": v.status}
            | {"vector": v.vector[:12], "added": v.created[:10], "score": v.score}
            for v in self
        ]

    def shown(self) -> list[dict[str, Any]]:
        rows = super().shown()
        for version, row in zip(self, rows, strict=True):
            status = "staged" if version.status == "kept" and version.origin.staged else version.status
            row["status"] = f"{status}, {version.absent}" if version.absent and not version.retired else status
            if version.score is not None and (count := version.origin.test_rows):
                interval = version.origin.interval if count >= LEAST_TO_COMPARE else None
                doubt = "{:.1f} to {:.1f}".format(*interval) if interval else TOO_FEW
                row["score"] = f"{row['score']} ({doubt}) on {count} rows"
        return rows

    def notes(self) -> list[str]:
        newest = {v.series: v.comparison for v in self if v.comparison and v.current}
        return [*(f"Flagged, {v.task} {v.period}: {flag}" for v in self for flag in v.flags), *newest.values()]


def now() -> str:
    """The time, as versions and evidence record it."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def author() -> str:
    """The user and the host, as choices record them."""
    return f"{os.environ.get('USER') or os.environ.get('LOGNAME') or os.getuid()}@{platform.node()}"
