"""What a user asks for, and which series that means."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import get_args

from registry.errors import InputError, ResolveError, some
from registry.values.names import fold, key, paper_hint, suggestion
from registry.values.period import Period, PeriodLike
from registry.values.plan import Method
from registry.values.version import Series, Version

TODAY = "today"
LATEST = "latest"


@dataclass(frozen=True)
class Query:
    """What was asked for. A field that is None was left open."""

    task: str | None = None
    period: Period | None = None
    domain: str | None = None
    base: str | None = None
    variant: str | None = None
    method: str | None = None
    as_of: Period | None = None
    coefficients: tuple[float, ...] | None = None
    latest: bool = False
    """The period is the last one that has a vector."""

    @staticmethod
    def of(
        query: str | None = None,
        period: PeriodLike | None = None,
        *,
        task: str | None = None,
        domain: str | None = None,
        base: str | None = None,
        variant: str | None = None,
        method: str | None = None,
        as_of: PeriodLike | None = None,
        coefficients: Sequence[float] | str | None = None,
    ) -> "Query":
        """A query from "PoliAff, 2018", or from a task and a period apart."""
        if query is not None:
            if task is not None:
                raise InputError(f"Both {query!r} and task={task!r} name a task. Give one of them.")
            task, period = (query, period) if period is not None else _split(query)
        if method is not None and method not in get_args(Method):
            raise InputError(f"There is no method {method!r}. {suggestion(str(method), get_args(Method))}")
        return Query(
            task=None if task is None else key(task),
            period=None if period is None or _word(period) == LATEST else _period(period),
            latest=_word(period) == LATEST,
            domain=None if domain is None else key(domain),
            base=None if base is None else str(base),
            variant=None if variant is None else key(variant),
            method=method,
            as_of=None if as_of is None else _period(as_of),
            coefficients=None if coefficients is None else numbers_in(coefficients),
        )

    def needs_period(self) -> Period:
        """The query's period. A query without a period or a task is an error."""
        if self.task is None or self.period is None:
            raise InputError(f'Name a task and a period, as in "{self.task or "poliaff"}, 2018".')
        return self.period

    def matching(self, everything: Mapping[Series, Sequence[Version]]) -> list[Series]:
        """The series that fit, of any variant unless one is named."""
        found = list(everything)
        for field in ("task", "domain", "variant"):
            if (wanted := getattr(self, field)) is not None:
                known = {getattr(series, field) for series in found} - {None}
                found = [series for series in found if getattr(series, field) == wanted]
                if not found:
                    remedy = (field == "task" and paper_hint(wanted)) or suggestion(wanted, known)
                    raise ResolveError(f"No vector has the {field} {wanted!r}. {remedy}")
        if self.base is not None:
            names = {series: everything[series][0].base_name for series in found}
            found = [series for series in found if names_base(self.base, names[series], series.base)]
            if not found:
                raise ResolveError(f"No vector has the base {self.base!r}. {suggestion(self.base, names.values())}")
        return found

    def series(self, everything: Mapping[Series, Sequence[Version]]) -> Series:
        """The one series that fits. A variant fits only when it is asked for."""
        matching = self.matching(everything)
        found = [series for series in matching if series.variant == self.variant]
        if len(found) == 1:
            return found[0]
        names = some(sorted(everything[series][0].name for series in found or matching), 20)
        if not found:
            raise ResolveError(f"The task {self.task!r} has only variants: {names}. Name the variant.")
        raise ResolveError(f"The task {self.task!r} fits several series: {names}. Name the domain or the base.")


def names_base(given: str, name: str, base_id: str) -> bool:
    """Whether `given` is this base's name, its hub name, or the start of its id."""
    return fold(given.rstrip("/").rsplit("/", 1)[-1]) == fold(name) or (len(given) >= 8 and base_id.startswith(given))


def _split(query: str) -> tuple[str, PeriodLike | None]:
    """Both a task and a period ("March 5, 2015") may hold commas, so try each comma in turn."""
    if not isinstance(query, str) or len(query) > 500:
        raise InputError(f'{query!r:.80} is not a query. Write a task and a period, as in "poliaff, 2018".')
    parts = query.split(",")
    for count in range(1, len(parts)):
        rest = ",".join(parts[count:]).strip()
        try:
            return ",".join(parts[:count]), rest if _word(rest) == LATEST else _period(rest)
        except InputError:
            if count == len(parts) - 1:
                raise
    return query, None


def _period(value: PeriodLike) -> Period:
    return Period.parse(date.today() if _word(value) == TODAY else value)


def _word(value: object) -> str | None:
    return value.strip().lower() if isinstance(value, str) else None


def numbers_in(coefficients: Sequence[float] | str) -> tuple[float, ...]:
    """Some numbers, from a list or from text such as 1,0.2,0.2."""
    try:
        numbers = tuple(map(float, coefficients.split(",") if isinstance(coefficients, str) else coefficients))
    except (TypeError, ValueError):
        numbers = ()
    if not numbers or not all(map(math.isfinite, numbers)):
        raise InputError(f"The coefficients {coefficients!r:.80} are not finite numbers, such as 1,0.2,0.2.")
    return numbers
