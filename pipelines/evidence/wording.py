"""The words that rose and fell between two dates."""

from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from pandas import DataFrame

from pipelines.scoring.profile import WORD, clear_changes, words_in
from pipelines.scoring.series import SeriesScorer, Terms
from registry.tasks.base import Row
from registry.tasks.lm import continuation

_MOST_ROWS = 20_000
_ERRORS = 4
"""Among thousands of words, few move by this many standard errors through chance."""
_MOST_PHRASES = 600
_LEAST_USES = 5
_MOST_USES = 6
_CONTEXT_WORDS = 10


def moved_words(before: Sequence[Row], after: Sequence[Row]) -> DataFrame:
    """The words whose share of the texts changed beyond chance, in percent, the clearest change first."""
    sides = [rows[:_MOST_ROWS] for rows in (before, after)]
    records = []
    if all(sides):
        counts = [Counter(word for row in rows for word in words_in(row["text"])) for rows in sides]
        old, new = (
            {word: 100 * own[word] / len(rows) for word in counts[0] | counts[1]}
            for own, rows in zip(counts, sides, strict=True)
        )
        changed = clear_changes(old, len(sides[0]), new, len(sides[1]), _ERRORS)
        records = [(word, change, old[word], new[word]) for word, change in changed.items() if _is_word(word)]
    return DataFrame(records, columns=["word", "change", "before", "after"])


def likelier_phrases(study: SeriesScorer, before: Terms, after: Terms, rows: Sequence[Row]) -> DataFrame:
    """The mean log-likelihood of common phrases where they stand in the rows, under two models, by size of change."""
    from registry.tasks.encoded import Encoded

    uses = _uses(rows)
    places = [(phrase, context) for phrase, contexts in uses.items() for context in contexts]
    found = DataFrame({"word": [phrase for phrase, _ in places]}, dtype=object)
    for name, terms in (("before", before), ("after", after)):
        with study.model(terms) as model:
            examples = [continuation(model, context, phrase) for phrase, context in places]
            found[name] = -Encoded(examples).outputs(model.runner, model.runner.losses).astype(float)
    means = found.groupby("word", as_index=False, sort=False).mean()
    means.insert(1, "change", means["after"] - means["before"])
    return means.sort_values("change", key=np.abs, ascending=False, ignore_index=True)


def _uses(rows: Sequence[Row]) -> dict[str, list[str]]:
    """The commonest phrases of one or two words, each with what stands before it in a few texts."""
    uses = defaultdict[str, dict[int, str]](dict)
    for number, row in enumerate(rows):
        text = row["text"][:1000]
        words = list(WORD.finditer(text))
        for at in range(1, len(words)):
            context = text[words[max(at - _CONTEXT_WORDS, 0)].start() : words[at].start()]
            for last in words[at : at + 2]:
                uses[text[words[at].start() : last.end()]].setdefault(number, context)
    common = sorted(uses, key=lambda phrase: -len(uses[phrase]))[:_MOST_PHRASES]
    return {phrase: list(uses[phrase].values())[:_MOST_USES] for phrase in common if len(uses[phrase]) >= _LEAST_USES}


def _is_word(word: str) -> bool:
    """A lone Latin letter is what an apostrophe or an abbreviation left."""
    return len(word) > 1 or not word.isascii()
