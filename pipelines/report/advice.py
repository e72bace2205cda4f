"""What a task's scores mean for its owner, in plain words: is it stale, how fast does it decay, and what to do."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pipelines.data.periods import length_of, period_of
from pipelines.evidence.results import Backtest
from pipelines.evidence.staleness import labels_bought
from pipelines.experiments.findings import Curves, Finding, Heatmap, TextTable, with_gaps
from pipelines.experiments.misalignment import rate_of_decay
from pipelines.report.page import Advice
from pipelines.scoring.matrix import Cell, Matrix
from registry.errors import some
from registry.tasks.bootstrap import Estimate, decimals
from registry.tasks.comparison import CLEAR, normal_draws, outcome
from registry.values.display import LEAST_TO_COMPARE, METRICS, TOO_FEW
from registry.values.evidence import Evidence
from registry.values.period import Period
from registry.values.version import Version

_BASELINE = "commonest label"
_MOST_COLUMNS = 12


class ServedModel(NamedTuple):
    """The model that answers for today, and its scores."""

    name: str
    period: Period
    """The latest period that the model has learnt from."""
    own: Cell | None
    """The model's score on that period."""
    later: Cell | None
    """The model's score on the newest text, if that is later."""
    flags: Sequence[str]

    @staticmethod
    def latest_of(matrix: Matrix) -> "ServedModel":
        """The latest model of a table of scores."""
        latest = matrix.trained[-1]
        newest = matrix.tested[-1]
        later = matrix.cells.get((latest, newest)) if newest > latest else None
        name = f"The latest model, of {latest},"
        return ServedModel(name, latest, matrix.cells.get((latest, latest)), later, matrix.flags(latest))

    @property
    def has_too_few_rows(self) -> bool:
        """Whether one of its scores is from too few rows to tell anything."""
        return any(cell.is_too_small for cell in (self.own, self.later) if cell)


def standing(served: ServedModel, matrix: Matrix) -> str:
    """What a model scores, and whether it is known to be stale."""
    if not (own := served.own):
        return f"{served.name} has no score here on {served.period}."
    words = [f"{served.name} scores {_shown(own)} in {_metric(matrix)} on text of {served.period}."]
    if not math.isnan(own.commonest_label):
        words.append(f"Always giving the commonest label scores {decimals(own.commonest_label)}.")
    if served.flags:
        return " ".join([*words, "It is flagged.", *served.flags])
    if not served.later:
        return " ".join([*words, "There is no later text here to show whether it has gone stale."])
    if served.has_too_few_rows:
        verdict = ""
    elif _is_worse(matrix, own, served.later):
        verdict = ": it is stale"
    else:
        verdict = ": that is no worse beyond noise, so it is not stale"
    return " ".join([*words, f"On {matrix.tested[-1]}, the newest text, it scores {_shown(served.later)}{verdict}."])


def recommendation(task: str, served: ServedModel, matrix: Matrix, why_not_served: str | None = None) -> Advice:
    """Whether to train now. `task` is how commands name it, and `why_not_served` is of the project's latest model."""
    if why_not_served:
        sentence = f"The model of {matrix.trained[-1]} is not served: {why_not_served} Decide on that before you train."
        return Advice(sentence, [f"tvec resolve {task}", f"tvec history {task}"])
    if served.has_too_few_rows:
        return Advice(f"There are {TOO_FEW} whether to train. A test split needs {LEAST_TO_COMPARE}.", [])
    if served.flags:
        return Advice(
            "Do not use this model. In params.yaml, give it more rows or epochs, or another base, and train again.",
            ["dvc repro"],
        )
    if untrained := some(period for period in matrix.tested if period > served.period):
        is_stale = served.own and served.later and _is_worse(matrix, served.own, served.later)
        verdict = "Train now: the model is stale, and" if is_stale else "There is no hurry, though the model"
        sentence = f"{verdict} has not learnt from the rows of {untrained}. `tvec update` takes them in."
        return Advice(sentence, [f"tvec update {task} --data FILE"])
    following = period_of(length_of(served.period), served.period.end, served.period.start.year)
    return Advice(
        f"Do not train yet: {served.period} is the newest period with rows here, and the model has learnt from it. "
        f"Train when {following} has rows. Until then, a check of new text shows whether the model has gone stale.",
        [f"tvec check {task} --data FILE"],
    )


def decay(matrix: Matrix, others: Sequence[Version] = ()) -> Finding:
    """How each model scores after its own period. The `others` are live, and have only their own period's score."""
    words = [rate_of_decay(matrix)]
    own: dict[tuple[Period, ...], Cell] = {(v.span, v.span): Cell(v.score) for v in others if v.score is not None}
    if added := some(period for period, _ in own):
        words.append(f"The models of {added} come from `tvec update`, and were scored on their own rows.")
    matrix = Matrix.of(matrix.metric, matrix.higher_is_better, {**matrix.cells, **own})
    periods = matrix.tested
    if flagged := [period for period in matrix.trained if matrix.flags(period)]:
        words.append(f"The models of {some(flagged)} do not beat the baseline, so they say nothing of decay.")
    lines = {
        trained.name: [matrix.cells.get((trained, p), Cell()).score if p >= trained else math.nan for p in periods]
        for trained in matrix.trained
    }
    if not math.isnan((baseline := matrix.grid("commonest_label")[0].tolist())[0]):
        lines[_BASELINE] = baseline
    shown = sorted({round(n * (len(periods) - 1) / (_MOST_COLUMNS - 1)) for n in range(_MOST_COLUMNS)})
    rows = [
        [
            f"{name} (flagged)" if name in map(str, flagged) else name,
            *("" if math.isnan(line[n]) else decimals(line[n]) for n in shown),
        ]
        for name, line in lines.items()
    ]
    better = "higher" if matrix.higher_is_better else "lower"
    figure = Curves(
        title="Each model, from its own period on",
        x_label="tested on",
        y_label=f"{_metric(matrix)}; {better} is better",
        x=[float(period.position) for period in periods],
        ticks=[period.name for period in periods],
        lines=dict(zip(lines, with_gaps(lines.values()), strict=True)),
    )
    table = TextTable(header=["model, tested on", *(periods[n].name for n in shown)], rows=rows)
    return Finding(
        title="How each model decays", sentence=" ".join(filter(None, words)), figures=[figure], tables=[table]
    )


def backtest_table(evidence: Sequence[Evidence]) -> list[Finding]:
    """The newest backtest, if there is one."""
    findings = []
    for each in Backtest.of(evidence).evidence:
        rows = [list(row.items())[1:] for row in Backtest([each]).shown()]
        table = (
            TextTable(header=[name for name, _ in rows[0]], rows=[[cell or "" for _, cell in row] for row in rows])
            if rows
            else None
        )
        words = [each.summary, labels_bought([each])]
        findings.append(
            Finding(
                title=each.subject.capitalize(), sentence=" ".join(filter(None, words)), tables=[table] if table else []
            )
        )
    return findings


def label_shares(shares: Mapping[Period, Mapping[str, float]], balanced: bool) -> Finding:
    """How common each label is in each period, in percent."""
    periods = sorted(shares)
    totals = {label: 0.0 for found in shares.values() for label in found}
    for found in shares.values():
        totals |= {label: totals[label] + share for label, share in found.items()}
    labels = sorted(totals, key=lambda label: (-totals[label], label))[:20]
    first = shares[periods[0]]
    last = shares[periods[-1]]
    most = max(labels, key=lambda label: abs(last.get(label, 0) - first.get(label, 0)))
    sentence = (
        f"From {periods[0]} to {periods[-1]}, the label {most} moves most: from {decimals(first.get(most, 0))}% of the "
        f"rows to {decimals(last.get(most, 0))}%."
    )
    figure = Heatmap(
        title="Share of each label, %",
        rows=labels,
        columns=[p.name for p in periods],
        values=[[shares[p].get(label, 0) for p in periods] for label in labels],
        row_label="",
        column_label="",
    )
    caveat = " These rows were sampled to balance the labels, so the source's shares differ." if balanced else ""
    return Finding(title="Labels by period", sentence=sentence + caveat, figures=[figure])


def _loss(matrix: Matrix, before: Cell, after: Cell) -> float:
    return (before.score - after.score) * (1 if matrix.higher_is_better else -1)


def _is_worse(matrix: Matrix, before: Cell, after: Cell) -> bool:
    """Beyond the noise of both samples. Without intervals, by any amount."""
    error = math.hypot(before.high - before.low, after.high - after.low) / (2 * CLEAR)
    return outcome(normal_draws(-_loss(matrix, before, after), 0 if math.isnan(error) else error)) == "worse"


def _shown(cell: Cell) -> str:
    return decimals(cell.score) if math.isnan(cell.low) and not cell.is_too_small else str(Estimate(*cell[:3]))


def _metric(matrix: Matrix) -> str:
    return METRICS.get(matrix.metric, matrix.metric)
