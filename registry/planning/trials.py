"""What the trial of a default sum makes of it: it stands, it gives way, or it is untried."""

from collections.abc import Iterable

from registry.planning.choices import Choices
from registry.planning.rules import Answer
from registry.values.evidence import Evidence


def after_trial(answer: Answer, choices: Choices, records: Iterable[Evidence]) -> tuple[Answer, Evidence | None]:
    """A default answer as its trial leaves it, and that trial."""
    if len(answer.terms) < 2:
        return answer, None
    if not (trial := next((evidence for evidence in records if _speaks_for(evidence, answer)), None)):
        remedy = f'`tvec tune "{answer.terms[0].task}, {choices.period}"` tries it.'
        return answer._replace(reason=f"{answer.reason} The sum is untried; {remedy}"), None
    stretch = min(int(answer.terms[1].weight * len(trial.instead)), len(trial.instead) - 1)
    if (later := trial.instead[stretch]) is None:
        return answer, trial
    nearest = choices.by("nearest")
    assert nearest
    if answer.method != "interpolate":
        return nearest._replace(reason=f"{nearest.reason} The {answer.method} lost to such a vector."), trial
    weights = zip(answer.terms, (1 - later, later), strict=True)
    terms = tuple(term.model_copy(update={"weight": weight}) for term, weight in weights if weight)
    reason = f"{answer.reason} The calendar's weights lost to these."
    return Answer("nearest" if terms == nearest.terms else "fitted", terms, reason), trial


def _speaks_for(evidence: Evidence, answer: Answer) -> bool:
    """An analogy is tried once for its series. Another sum is known by its vectors."""
    if evidence.scope != "sum" or evidence.method != answer.method:
        return False
    return answer.method == "analogy" or [t.vector for t in evidence.terms] == [t.vector for t in answer.terms]
