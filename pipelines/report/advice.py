"""What a task's scores mean for its owner, in plain words: is it stale, how fast does it decay, and what to do."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from statistics import mean
from typing import NamedTuple

from pipelines.evidence.results import Backtest
from pipelines.evidence.staleness import labels_bought
from pipelines.experiments.findings import Curves, Finding, Heatmap, TextTable, with_gaps
from pipelines.scoring.matrix import Cell, Matrix
from registry.errors import some
from registry.tasks.bootstrap import Estimate, decimals
from registry.values.evidence import Evidence
from registry.values.period import Period, duration

METRICS = {"macro_f1": "macro F1", "rouge_l": "ROUGE-L"}
_BASELINE = "commonest label"
_MOST_COLUMNS = 12
_MODELS = {
    "nearest": "the latest model as it is",
    "recent": "an average of the latest models",
    "scale": "the latest model, made stronger or weaker",
    "analogy": "the latest model, moved by the change in language",
}


class Advice(NamedTuple):
    """What to do, and the commands that do it."""

    sentence: str
    commands: list[str]


def standing(matrix: Matrix) -> str:
    """What the latest model scores, and whether it is known to be stale."""
    latest, newest = matrix.trained[-1], matrix.tested[-1]
    if not (own := matrix.cells.get((latest, latest))):
        return f"The latest model, of {latest}, has no score on its own period."
    words = [f"The latest model, of {latest}, scores {_shown(own)} in {_metric(matrix)} on text of its own period."]
    if not math.isnan(own.commonest_label):
        words.append(f"Always giving the commonest label scores {decimals(own.commonest_label)}.")
    if flags := matrix.flags(latest):
        return " ".join([*words, "It is flagged.", *flags])
    if newest > latest and (later := matrix.cells.get((latest, newest))):
        verdict = (
            "it is stale" if _is_worse(matrix, own, later) else "that is no worse beyond noise, so it is not stale"
        )
        return " ".join([*words, f"On {newest}, the newest text, it scores {_shown(later)}: {verdict}."])
    return " ".join([*words, "There is no later text here to show whether it has gone stale."])


def recommendation(
    task: str, matrix: Matrix, evidence: Sequence[Evidence], out_of_service: str | None = None
) -> Advice:
    """`task` is how commands name it. `out_of_service` says what the registry has made of the latest model."""
    latest, newest = matrix.trained[-1], matrix.tested[-1]
    own, later = (matrix.cells.get((latest, period)) for period in (latest, newest))
    if matrix.flags(latest):
        return Advice(
            "Do not use this model. In params.yaml, give it more rows or epochs, or another base, and train again.",
            ["dvc repro"],
        )
    if out_of_service:
        sentence = f"The model of {latest} is not served: {out_of_service} See what is, and its other versions."
        return Advice(sentence, [f"tvec resolve {task}", f"tvec history {task}"])
    if own and later and _is_worse(matrix, own, later):
        words, commands = [f"Train on {newest}: add it to this task's periods in params.yaml."], ["dvc repro"]
    else:
        words = [
            f"No training is due. A period is {'1 week' if latest.is_week else duration(latest.length)} long: "
            f"train again when the next one has labels, or sooner if a check of new text says so."
        ]
        commands = [f"tvec check {task} --data FILE"]
    if future := next((e for e in Backtest.of(evidence).evidence if e.scope == "future"), None):
        words.append(
            f"For dates after {latest}, the backtest chose {_MODELS[future.method]}, and the last command writes that."
        )
        commands.append(f"tvec resolve {task} --out model")
    elif len(matrix.trained) > 1:
        words.append("A backtest would show whether merging helps for dates without a model.")
        commands.append(f"tvec backtest {task}")
    return Advice(" ".join(words), commands)


def decay(matrix: Matrix) -> Finding:
    """How each model scores after its own period."""
    sound, periods = matrix.unflagged(), matrix.tested
    words = [_typical_loss(sound), abrupt_break(sound)]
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


def abrupt_break(matrix: Matrix) -> str:
    """Names each step between two periods that costs more than noise, and says whether those stand out."""
    steps = {}
    for before, after in pairwise(matrix.tested):
        known = [t for t in matrix.trained if t <= before and {(t, before), (t, after)} <= matrix.cells.keys()]
        if pairs := [(matrix.cells[t, before], matrix.cells[t, after]) for t in known]:
            steps[before, after] = mean(_loss(matrix, *pair) for pair in pairs), _is_worse(matrix, *pairs[-1])
    if len(steps) < 2:
        return ""
    worst, real = max(steps.values())
    large = {step: loss for step, (loss, _) in steps.items() if loss >= worst / 2}
    others = [abs(loss) for step, (loss, _) in steps.items() if step not in large]
    if not (real or any(steps[step][1] for step in large)) or worst <= 0:
        return "No step between two periods costs more than noise."
    rest = f" No other step changes a score by more than {decimals(max(others))}." if others else ""
    if len(large) == 1:
        ((before, after),) = large
        cost = f"earlier models lose {decimals(worst)} across it"
        return f"There is an abrupt break between {before} and {after}: {cost}.{rest}"
    named = (f"{decimals(loss)} from {before} to {after}" for (before, after), loss in large.items())
    return f"Several steps are costly: earlier models lose {some(named, 12)}.{rest}"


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
    periods, totals = sorted(shares), {label: 0.0 for found in shares.values() for label in found}
    for found in shares.values():
        totals |= {label: totals[label] + share for label, share in found.items()}
    labels = sorted(totals, key=lambda label: (-totals[label], label))[:20]
    first, last = shares[periods[0]], shares[periods[-1]]
    most = max(labels, key=lambda label: abs(last.get(label, 0) - first.get(label, 0)))
    sentence = (
        f"From {periods[0]} to {periods[-1]}, the label {most} moves most: from {decimals(first.get(most, 0))}% of the "
        f"rows to {decimals(last.get(most, 0))}%."
    )
    figure = Heatmap(
        title="Share of each label, %", rows=[label[:30] for label in labels], columns=[p.name for p in periods],
        values=[[shares[p].get(label, 0) for p in periods] for label in labels], row_label="", column_label="",
    )  # fmt: skip
    caveat = " These rows were sampled to balance the labels, so the source's shares differ." * balanced
    return Finding(title="Labels by period", sentence=sentence + caveat, figures=[figure])


def _typical_loss(matrix: Matrix) -> str:
    aged = {t: [p for p in matrix.tested if p >= t and (t, p) in matrix.cells] for t in matrix.trained}
    if not (aged := {t: periods for t, periods in aged.items() if len(periods) > 1 and periods[0] == t}):
        return "No usable model was tested on a later period, so no rate of decay can be given."
    oldest, last = min(aged), aged[min(aged)][-1]
    loss = mean(_loss(matrix, matrix.cells[t, t], matrix.cells[t, periods[1]]) for t, periods in aged.items())
    return (
        f"On the next period's text, a model scores {decimals(abs(loss))} "
        f"{'worse' if loss > 0 else 'better'} than on its "
        f"own, on average. The oldest, of {oldest}, goes from {decimals(matrix.cells[oldest, oldest].score)} to "
        f"{decimals(matrix.cells[oldest, last].score)} on {last}."
    )


def _loss(matrix: Matrix, before: Cell, after: Cell) -> float:
    return (before.score - after.score) * (1 if matrix.higher_is_better else -1)


def _is_worse(matrix: Matrix, before: Cell, after: Cell) -> bool:
    """Beyond the noise of both samples. Without intervals, by any amount."""
    noise = math.hypot(before.high - before.low, after.high - after.low) / 2
    return _loss(matrix, before, after) > (0 if math.isnan(noise) else noise)


def _shown(cell: Cell) -> str:
    return decimals(cell.score) if math.isnan(cell.low) else str(Estimate(*cell[:3]))


def _metric(matrix: Matrix) -> str:
    return METRICS.get(matrix.metric, matrix.metric)
