"""What the report tells a model's owner."""

import math
import re
import statistics
from dataclasses import replace
from pathlib import Path

import pytest

import pipelines
from pipelines.experiments import misalignment
from pipelines.report import advice
from pipelines.scoring.matrix import Cell, Matrix
from registry import Registry
from registry.api import backend_of
from registry.values.period import Period
from tests import tiny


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
    assert recommendation(found).sentence.startswith("Train now")


def test_a_drop_within_noise_is_not_called_stale():
    assert standing(matrix({2012: [85, 84, 82], 2014: [80, 85, 83]})).endswith("it is not stale.")


def test_the_advice_agrees_with_the_verdict_and_names_update():
    due = recommendation(matrix({2012: [85, 84, 82], 2014: [80, 85, 83]}))
    assert due.sentence.startswith("There is no hurry, though the model has not learnt from the rows of 2016.")
    assert due.commands == ["tvec update topic --data FILE"]
    waiting = recommendation(matrix({2012: [85, 84], 2014: [80, 85]}))
    assert waiting.sentence.startswith("Do not train yet: 2014 is the newest period")
    assert "Train when 2015 has rows" in waiting.sentence


def test_few_rows_give_no_verdict_and_no_advice():
    found = matrix({2012: [100, 50]}, size=2)
    assert standing(found).endswith("it scores 50.0 (too few rows to tell).")
    assert "too few rows to tell" in advice.decay(found).sentence
    assert recommendation(found).commands == []


def test_there_is_one_rate_with_its_interval_though_later_text_is_easier():
    years = range(4)
    scores = {2012 + 2 * a: [(100 - 10 * b) * (1 + abs(a - b) / 10) for b in years] for a in years}
    found = replace(matrix(scores, baseline=math.nan), metric="perplexity", higher_is_better=False)
    sentence = advice.decay(found).sentence
    assert sentence == misalignment.of_matrix(found).sentence
    rate, low, high = map(float, re.search(r"(\S+)% \((\S+) to (\S+)\) worse .*lower is better", sentence).groups())
    assert low < rate < high
    assert rate == pytest.approx(statistics.mean(5 / (1 + far / 10) for far in (1.5, 1, 1, 1.5)), abs=0.05)


def test_models_that_give_one_answer_get_no_rate():
    found = matrix({2012: [40, 35, 30], 2014: [40, 35, 30]}, baseline=40, answers=1)
    assert "same answer for every text" in standing(found)
    assert "to give a rate of decay" in advice.decay(found).sentence
    assert "too few models" in misalignment.of_matrix(found).sentence
    assert recommendation(found).sentence.startswith("Do not use")


@pytest.mark.filterwarnings("ignore:No lm vector", "ignore:The analogy")
def test_the_page_opens_with_advice_and_replaces_only_a_report(project, tvec):
    page = project.report.read_text()
    marks = [
        f"The served model, {Registry().resolve('side').plan.formula}, scores",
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
    page = project.report.read_text()
    plan = Registry().resolve("side").plan
    assert f"The served model, {plan.formula if len(plan.terms) > 1 else 'of ' + plan.terms[0].period}, scores" in page
    assert "The model of 2014 is not served: it was retired." in page
    assert not Path("report.html").exists()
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
    assert re.findall(r"\[The report\]\((.*)\)", description()) == [second]
    assert description().startswith("Owner: the data team.")
    assert description().endswith("Do not retire before March.")


def test_a_period_that_update_added_is_in_the_table_of_decay(project, tvec):
    pipelines.train(tiny.corpus([2016]), task="side", promote="always")
    assert tvec("report").code == 0
    page = project.report.read_text()
    assert "<tr><td>2016</td>" in page.partition("How each model decays")[2].partition("<h3>")[0]
    assert "`" not in page
    assert "<dt>Frozen base" in page
    assert "<dt>ROUGE-L" not in page
