"""What the report tells a model's owner."""

import math
import re
import statistics
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipelines.experiments import misalignment
from pipelines.report import advice
from pipelines.scoring.matrix import Cell, Matrix
from registry import Registry
from registry.api import backend_of
from registry.values.period import Period


def matrix(rows, baseline=10, answers=5, size=200):
    margin = 3 if size >= 20 else math.nan
    cells = {
        (Period.parse(trained), Period.parse(2012 + 2 * n)): Cell(
            score, score - margin, score + margin, 1, baseline, answers, size
        )
        for trained, scores in rows.items()
        for n, score in enumerate(scores)
    }
    return Matrix.of("macro_f1", True, cells)


def standing(table):
    return advice.standing(advice.ServedModel.latest_of(table), table)


def recommendation(table):
    return advice.recommendation("topic", advice.ServedModel.latest_of(table), table)


def test_a_stale_model():
    found = matrix({2012: [85, 84, 82, 60], 2014: [80, 85, 83, 61], 2016: [75, 80, 85, 59]})
    assert "On 2018, the newest text, it scores 59.0 (56.0 to 62.0): it is stale." in standing(found)
    assert "a model scores 9.7 worse than on its own" in advice.decay(found).sentence


def test_a_drop_within_noise_is_not_called_stale():
    assert standing(matrix({2012: [85, 84, 82], 2014: [80, 85, 83]})).endswith("it is not stale.")


def test_training_is_due_exactly_when_a_later_period_has_rows():
    due = recommendation(matrix({2012: [85, 84, 82], 2014: [80, 85, 83]}))
    assert due.sentence.startswith("Train now: no model has learnt from the rows of 2016.")
    waiting = recommendation(matrix({2012: [85, 84], 2014: [80, 85]}))
    assert waiting.sentence.startswith("Do not train yet: 2014 is the newest period")
    assert "Train when 2015 has rows" in waiting.sentence


def test_few_rows_give_no_verdict_and_no_advice():
    found = matrix({2012: [100, 50]}, size=2)
    assert standing(found).endswith("it scores 50.0 (too few rows to tell).")
    assert "too few rows to tell" in advice.decay(found).sentence
    assert recommendation(found).commands == []


@given(st.lists(st.lists(st.integers(11, 100), min_size=4, max_size=4), min_size=1, max_size=3))
def test_the_sentence_on_decay_is_true_of_its_table(scores):
    finding = advice.decay(matrix({2012 + 2 * n: row for n, row in enumerate(scores)}))
    rows = [[float(cell) for cell in row[1:] if cell] for row in finding.tables[0].rows[:-1]]
    loss, direction, first, last = re.search(
        r"scores (\S+) (worse|better) .* from (\S+) to (\S+) on 2018\.$", finding.sentence
    ).groups()
    signed = float(loss) if direction == "worse" else -float(loss)
    assert signed == pytest.approx(statistics.mean(row[0] - row[1] for row in rows), abs=0.051)
    assert [float(first), float(last)] == [rows[0][0], rows[0][-1]]


def test_models_that_give_one_answer_get_no_rate():
    found = matrix({2012: [40, 35, 30], 2014: [40, 35, 30]}, baseline=40, answers=1)
    assert "same answer for every text" in standing(found)
    assert "no rate of decay can be given" in advice.decay(found).sentence
    assert "too few models" in misalignment.of_matrix(found).sentence
    assert recommendation(found).sentence.startswith("Do not use")


def test_the_page_opens_with_advice_and_replaces_only_a_report(project, tvec):
    page = project.report.read_text()
    marks = [
        "The served model, of 2014",
        "What to do",
        "Labels by period",
        "<dt>TD score",
        "arXiv:2312.13401",
        "Misalignment",
    ]
    assert sorted(marks, key=page.index) == marks
    assert [tvec("report").code, tvec("report").code] == [0, 0]
    for name in ("mlruns/mlflow.db", "params.yaml"):
        before = Path(name).read_bytes()
        assert "is not a report" in tvec("report", "--out", name).error
        assert Path(name).read_bytes() == before


@pytest.mark.filterwarnings("ignore:The (newest )?vector used", "ignore:No lm vector", "ignore:The analogy")
def test_the_report_judges_the_model_that_is_served(project, tvec):
    assert tvec("retire", "side, 2014").code == tvec("report").code == 0
    page = Path("report.html").read_text()
    plan = Registry().resolve("side").plan
    assert f"The served model, {plan.formula if len(plan.terms) > 1 else 'of ' + plan.terms[0].period}, scores" in page
    assert "The model of 2014 is not served: it was retired." in page
    assert "TF-IDF with a linear SVM scores" in page


def test_the_links_lead_to_the_last_report_and_a_users_notes_stay(project, tvec):
    tracker = backend_of(None).tracker()

    def description():
        return tracker.client.get_registered_model("tiny.side.gpt2").description

    assert tvec("report").code == 0
    first = tracker.report_pages()["tiny"]
    noted = f"Owner: the data team.\n\n{description()}\n\nDo not retire before March."
    tracker.client.update_registered_model("tiny.side.gpt2", noted)
    assert tvec("retire", "side, 2014").code == tvec("report", "--out", "other.html").code == 0
    second = tracker.report_pages()["tiny"]
    assert second != first
    assert second.endswith("/artifacts/report.html")
    assert description() == noted.replace(first, second).replace("`2014`, ", "")
    assert tvec("promote", "side, 2014@3").code == tvec("report").code == 0
    assert tracker.report_pages()["tiny"] == first
    assert description() == noted
