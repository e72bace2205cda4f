"""What a catalog is, what it gives, and the records that MLflow keeps for it."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from registry.values.index import Index
from registry.values.version import Series, Version


class Trouble(NamedTuple):
    """Something that an edit in MLflow, or the loss of its database, has put out of order."""

    message: str
    series: Series | None = None
    version: Version | None = None
    """The version as it was before. If there is one, the trouble bears only on plans that would have used it."""
    fatal: bool = False
    """Whether those plans are refused, or only warned of."""


@dataclass(frozen=True)
class Snapshot:
    """A catalog at one moment."""

    index: Index = field(default_factory=Index)
    troubles: tuple[Trouble, ...] = ()
    aliased: Collection[tuple[str, int | None]] = ()
    """The name and number of each version that has an alias in MLflow, ours or a user's."""


class Catalog(ABC):
    """What says which versions there are, and which are current."""

    @abstractmethod
    def read(self, tasks: Collection[str] = (), fresh: bool = False) -> Snapshot:
        """The catalog as it is now. Given some tasks, it may leave out the others. With `fresh`, no cache answers."""

    @abstractmethod
    def write(self, changes: Index) -> None:
        """Record some changes. The caller holds the store's lock."""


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
    created: int
    """Tells apart two servers' models of one name. It is 0 in a folder, which has a store to itself."""
    tags: Mapping[str, str]
    aliases: Mapping[str, int]
    versions: list[VersionRecord]
