"""What changed between two dates: the texts that their models judge differently, the labels, and the words."""

from collections import Counter
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import numpy as np
from pandas import DataFrame

from pipelines.data.samples import Sample
from pipelines.evidence.changes_result import Changes
from pipelines.evidence.wording import likelier_phrases, moved_words
from pipelines.scoring.series import SeriesScorer, Terms
from registry.errors import InputError
from registry.planning.rules import term
from registry.tasks.base import Row
from registry.tasks.labelled import Labelled, parts_of
from registry.tasks.lm import LanguageModelling
from registry.tasks.perplexity import ScoredByPerplexity
from registry.values.plan import Plan
from registry.values.version import Version

MOST_TEXTS = 1000
_MOST_WRITTEN = 200
"""The most texts for which a model has to write an answer."""


class Side(NamedTuple):
    """One of the two dates."""

    plan: Plan
    rows: Sequence[Row]
    """All rows of its time, whose words are counted."""


def changes(
    study: SeriesScorer, before: Side, after: Side, judged: Sequence[Row], reseeded: Sequence[Version] = ()
) -> Changes:
    """Put the same rows to both dates' models. `reseeded` are the series' vectors from another seed."""
    if not judged:
        raise InputError(
            f"No held-out rows of {before.plan.period} or {after.plan.period} are kept here. Give text with --data."
        )
    plans = (before.plan, after.plan)
    models = [plan.terms for plan in plans]
    sample = Sample(judged)
    labels = DataFrame(columns=["label"])
    disagreement = noise = None
    if isinstance(study.kind, ScoredByPerplexity):
        texts = _perplexities(study, models, sample)
    else:
        sample = sample if isinstance(study.kind, Labelled) else Sample(judged[:_MOST_WRITTEN])
        first, second = (_answers(study, terms, sample) for terms in models)
        texts = DataFrame(sample.rows).filter(["text", "label"])
        texts = texts.assign(before=first["answer"], after=second["answer"])
        texts = texts.assign(confidence=np.minimum(first["confidence"], second["confidence"]))
        texts = texts[texts["before"] != texts["after"]].sort_values("confidence", ascending=False, kind="stable")
        disagreement = len(texts) / len(sample.rows)
        noise = _noise(study, models, (first, second), reseeded, sample)
        if isinstance(study.kind, Labelled):
            labels = _labels(study, models, sample)
    if isinstance(study.kind, LanguageModelling):
        words = likelier_phrases(study, before.plan.terms, after.plan.terms, judged)
        unit = "log-likelihood"
    else:
        words = moved_words(before.rows, after.rows)
        unit = "% of texts"
    return Changes(plans, len(sample.rows), disagreement, noise, texts.reset_index(drop=True), labels, words, unit)


def mixed(first: Sequence[Row], second: Sequence[Row]) -> list[Row]:
    """The rows to judge: those of two dates in turn, each text once."""
    rows = {row["text"]: row for pair in zip_longest(first, second) for row in pair if row}
    return list(rows.values())[:MOST_TEXTS]


def _answers(study: SeriesScorer, terms: Terms, sample: Sample) -> DataFrame:
    kind = study.kind
    if isinstance(kind, Labelled):
        logits = study.logits(terms, sample.texts())
        answers = kind.answers(study.labels(terms), kind.chosen(logits))
        return DataFrame({"answer": answers, "confidence": kind.confidence(logits)})
    with study.model(terms) as model:
        return DataFrame({"answer": model.predict([row["text"] for row in sample.rows]), "confidence": np.nan})


def _noise(
    study: SeriesScorer,
    models: Sequence[Terms],
    answers: Sequence[DataFrame],
    reseeded: Sequence[Version],
    sample: Sample,
) -> float | None:
    """The mean disagreement of each model with the same sum of the other seed's vectors."""
    twins = {(version.task, version.period): version for version in reseeded}
    shares = []
    for terms, own in zip(models, answers, strict=True):
        if all((each.task, each.period) in twins for each in terms):
            twin = [term(twins[each.task, each.period], each.weight) for each in terms]
            shares.append((own["answer"] != _answers(study, twin, sample)["answer"]).mean())
    return float(np.mean(shares)) if shares else None


def _perplexities(study: SeriesScorer, models: Sequence[Terms], sample: Sample) -> DataFrame:
    """Each text's perplexity under both models, the most changed first."""
    sample = Sample([row for row in sample.rows if study.kind.answer in (None, *row)])
    first, second = study.counts((terms, sample) for terms in models)
    scored = np.flatnonzero(first[:, 1])
    before, after = (study.kind.score(counts[scored]) for counts in (first, second))
    texts = DataFrame({"text": [sample.rows[at]["text"] for at in scored.tolist()], "before": before, "after": after})
    return texts.iloc[np.argsort(-np.abs(np.log(after / before)), kind="stable")]


def _labels(study: SeriesScorer, models: Sequence[Terms], sample: Sample) -> DataFrame:
    """For each label: its share of each model's answers, its F1, and what the later model makes of its texts."""
    kind = study.kind
    assert isinstance(kind, Labelled)
    known = [at for at, row in enumerate(sample.rows) if "label" in row]
    marks = []
    scores = []
    for terms in models:
        names = list(study.labels(terms))
        logits = study.logits(terms, sample.texts())
        marks.append(DataFrame(kind.chosen(logits), columns=names))
        tally = kind.measured(names, [sample.rows[at] for at in known], logits[known])["counts"]
        right, said, true = (part.sum(0, dtype=float)[: len(names)] for part in parts_of(tally))
        scores.append(dict(zip(names, 200 * right / np.where(said + true, said + true, np.nan), strict=True)))
    first, second = marks[0].align(marks[1], axis=1, fill_value=False)
    records = []
    for label in first:
        left = first[label] & ~second[label]
        gained = Counter((second[left] & ~first[left]).sum().to_dict())
        went_to, count = gained.most_common(1)[0]
        records.append(
            {
                "label": label,
                "share_before": 100 * first[label].mean(),
                "share_after": 100 * second[label].mean(),
                "f1_before": scores[0].get(label, np.nan),
                "f1_after": scores[1].get(label, np.nan),
                "went_to": went_to if count else None,
                "went": count,
            }
        )
    records.sort(key=lambda record: -abs(record["share_after"] - record["share_before"]))
    return DataFrame(records)
