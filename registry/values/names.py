"""Names of tasks, domains, variants and bases, which match regardless of case and punctuation."""

import difflib
import re
import unicodedata
from collections.abc import Iterable
from functools import lru_cache
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from registry.errors import InputError, some

MAX_NAME = 60
LM = "lm"
DEFAULT_DOMAIN = "default"
PAPER_TASKS = ("newssum", "newscls", "poliaff", "aic")
"""The tasks for which the paper's authors have released models."""


@lru_cache(maxsize=4096)
def fold(name: str) -> str:
    """The letters and digits of a name, in lower case."""
    folded = unicodedata.normalize("NFKC", name).casefold()
    return "".join(letter for letter in folded if unicodedata.category(letter)[0] in "LNM")


def key(name: str) -> str:
    """The form in which a task or domain is stored: `PoliAff` and `poli_aff` are `poliaff`."""
    if not isinstance(name, str) or not 0 < len(fold(name[:1000])) <= MAX_NAME:
        raise InputError(f"{name!r:.80} cannot be a name. Use text with 1 to {MAX_NAME} letters or digits.")
    return fold(name)


@lru_cache(maxsize=4096)
def slug(name: str) -> str:
    """The form in which a variant or base is stored. It keeps hyphens, which these names are read by."""
    words = filter(None, map(fold, re.split(r"[\s_.-]+", name)))
    return "-".join(words)[:MAX_NAME].rstrip("-") or key(name)


def suggestion(name: str, known: Iterable[str]) -> str:
    """The remedy for an unknown name."""
    choices = sorted(set(known))
    if close := difflib.get_close_matches(name, choices, n=1):
        return f"Did you mean {close[0]!r}?"
    return f"Choose from: {some(choices, 20)}." if choices else "There is none to choose from."


def paper_hint(task: str | None) -> str | None:
    """How to get a task's vectors, if it is one of the paper's."""
    if task not in PAPER_TASKS:
        return None
    return f"To fetch the paper's models, run `tvec add --preset paper --task {task}`."


Key = Annotated[str, AfterValidator(key)]
Slug = Annotated[str, AfterValidator(slug)]
Digest = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{64}$")]
