"""What a journal can say. docs/formats.md has the stored form."""

from typing import Annotated, Any, Literal, TypeAlias

from pydantic import Field

from registry.values.documents import Value, digest
from registry.values.version import Series

BatchStatus: TypeAlias = Literal["accepted", "held", "undone", "replaced"]


class _Entry(Value):
    number: int = 0
    """Its place in the journal, from 1."""
    previous: str = ""
    hash: str = ""
    time: str = ""
    by: str = ""
    note: str | None = None
    """A reason. It may quote rows, so the hash leaves it out and `forget` may erase it.

    Like `time` and `by`, it is for people: no decision reads it.
    """

    def content_hash(self) -> str:
        """What `hash` has to be."""
        return digest(self.model_dump(mode="json", exclude={"hash", "note"}, exclude_defaults=True))[:32]


class Settings(_Entry):
    """How the series is read and trained from here on."""

    kind: Literal["settings"] = "settings"
    series: Series
    task: dict[str, Any]
    period: str
    """One period, which has the length of those to come."""


class Batch(_Entry):
    """Rows that were added, corrected or deleted. If it was held, the note has the cause."""

    kind: Literal["batch"] = "batch"
    id: str
    """The name of the file with its rows."""
    command: str
    periods: tuple[str, ...]
    new: int = 0
    corrected: int = 0
    deleted: int = 0
    held: bool = False


class Relabelled(_Entry):
    """A change of labels. It is numbered among the batches, and undone as they are."""

    kind: Literal["labels"] = "labels"
    id: str
    change: str
    """The change as the registry stores it."""


class Decided(_Entry):
    """A person accepted or undid a batch; or later rows replaced a held one, or showed that one is to be held."""

    kind: Literal["decided"] = "decided"
    batch: int
    status: BatchStatus


class Forgot(_Entry):
    """Rows were erased, and stay out."""

    kind: Literal["forgot"] = "forgot"
    ids: tuple[int, ...] = ()
    texts: tuple[int, ...] = ()
    """Hashes, like the ids."""
    vectors: tuple[str, ...] = ()
    """The vectors that have learnt from those rows, or of which that is not known."""


class Called(_Entry):
    """A command began to train. What it asks for holds until the next one."""

    kind: Literal["called"] = "called"
    command: str
    exact: tuple[str, ...] = ()
    """The periods for which any change is worth training: of a row, of a setting, or of the vector to start from."""
    whole: tuple[str, ...] = ()
    """The periods of which it brought every row."""
    promote: str = "baseline"
    max_drop: float | None = None
    """How far the score may fall, from here on."""


class Trained(_Entry):
    """A version, and what the gate said. If it was kept out, the note has the cause."""

    kind: Literal["trained"] = "trained"
    period: str
    vector: str
    parent: str | None = None
    reach: int = 0
    """It read the batches that were accepted both at this entry and at `as_of`. At 0, its rows are not in hand."""
    as_of: int = 0
    reads: tuple[str, ...] = ()
    """The periods whose rows it or its head learnt from."""
    partial: bool = False
    """Whether it went on from a vector of its own period whose rows are not in hand."""
    by_project: bool = False
    """Whether DVC trained it, so that it read only the project's own batches."""
    outcome: Literal["live", "repair", "staged", "blocked", "known"]
    """A `repair` goes live unjudged, as it has no new row. A `blocked` version has not met the gate. A `known` one came
    from elsewhere."""


class Looked(_Entry):
    """What the rows that came later showed of a period's live version and its rivals."""

    kind: Literal["looked"] = "looked"
    period: str
    verdict: Literal["close", "confirmed", "behind", "ahead", "dismissed"]
    vector: str | None = None
    """`confirmed`: the live version's next rival. `behind`: the rival, which is live again. `ahead`: the staged
    version, which goes live. `dismissed`: the staged version, which is looked at no more."""


class Served(_Entry):
    """What is live for a period changed."""

    kind: Literal["served"] = "served"
    period: str
    vector: str | None
    choice: str | None = None
    """If a person chose, the id of that choice in the registry."""
    trained: int | None = None
    """If a version is restored, the number of its entry. Two trainings can give one vector."""


class Retired(_Entry):
    """A version was taken out of service for good."""

    kind: Literal["retired"] = "retired"
    period: str
    vector: str
    choice: str | None = None


class Paused(_Entry):
    """A person stopped new rows from being trained on."""

    kind: Literal["paused"] = "paused"


class Resumed(_Entry):
    """A person lifted the pause and every pin, or one period's pin."""

    kind: Literal["resumed"] = "resumed"
    period: str | None = None


class Adopted(_Entry):
    """A person chose to go on from this journal, though the registry had followed another."""

    kind: Literal["adopted"] = "adopted"
    entries: tuple[str, ...]
    """The hashes of that other journal's entries which the registry names."""


class Checked(_Entry):
    """What rows without labels showed, or the scores on arrival."""

    kind: Literal["checked"] = "checked"
    stale: bool
    on_arrival: bool = False


class Failed(_Entry):
    """A call ended in an error, which the note has."""

    kind: Literal["failed"] = "failed"


class Rested(_Entry):
    """A call ended with nothing left to do."""

    kind: Literal["rested"] = "rested"
    table: str | None = None
    """A hash of the files and options that `update` was given."""
    repeats: tuple[int, ...] = ()
    """The held or undone batches whose rows are in those files."""


Entry: TypeAlias = Annotated[
    Settings
    | Batch
    | Relabelled
    | Decided
    | Forgot
    | Called
    | Trained
    | Looked
    | Served
    | Retired
    | Paused
    | Resumed
    | Adopted
    | Checked
    | Failed
    | Rested,
    Field(discriminator="kind"),
]
