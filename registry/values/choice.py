"""A recorded decision about a series, which knows the decisions that it replaces."""

from collections.abc import Iterable
from typing import Literal, TypeAlias

from pydantic import Field

from registry.values.documents import Value, is_none
from registry.values.version import Series, Version

Kind: TypeAlias = Literal["current", "status", "alias"]
Question: TypeAlias = tuple[Series, Kind, str]
"""What a choice decides. Choices on different questions never conflict."""
Answers: TypeAlias = dict[Question, str | None]


class Choice(Value):
    """One answer to one question.

    | `kind`    | `subject`       | `value`                  |
    | --------- | --------------- | ------------------------ |
    | `current` | a period        | a vector, or None        |
    | `status`  | `PERIOD VECTOR` | `kept` or `retired`      |
    | `alias`   | its name        | `PERIOD VECTOR`, or None |
    """

    id: str
    series: Series
    kind: Kind
    subject: str
    value: str | None
    replaces: tuple[str, ...] = ()
    """The ids of the choices that stood for this question where this one was made."""
    order: int = 0
    """Higher than that of every choice of its series that was known where it was made."""
    by: str = ""
    """The user and the host. Like `time`, this is for people: nothing is decided by it."""
    time: str = ""
    why: str | None = Field(default=None, exclude_if=is_none)
    entry: str | None = Field(default=None, exclude_if=is_none)
    """The hash of the entry of its series' journal that called for it. A person's choice has none."""

    @property
    def question(self) -> Question:
        """What the choice decides."""
        return self.series, self.kind, self.subject


def answers_in(versions: Iterable[Version]) -> Answers:
    """What some versions say to each question. The answer to any other question is None."""
    answers: Answers = {}
    for version in versions:
        answers[version.series, "status", place_of(version)] = "retired" if version.retired else "kept"
        if version.current:
            answers[version.series, "current", version.period] = version.vector
        for alias in version.aliases:
            answers[version.series, "alias", alias] = place_of(version)
    return answers


def standing(choices: Iterable[Choice]) -> dict[Question, list[Choice]]:
    """For each question, the choices that no other replaces."""
    listed = list(choices)
    replaced = {earlier for choice in listed for earlier in choice.replaces}
    found: dict[Question, list[Choice]] = {choice.question: [] for choice in listed}
    for choice in listed:
        if choice.id not in replaced:
            found[choice.question].append(choice)
    return found


def place_of(version: Version) -> str:
    """How a choice names a version."""
    return f"{version.period} {version.vector}"
