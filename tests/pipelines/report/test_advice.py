"""What the report tells a model's owner."""

from pathlib import Path

from pipelines.experiments import misalignment
from pipelines.report import advice
from pipelines.scoring.matrix import Cell, Matrix
from registry.api import backend_of
from registry.values.period import Period


def matrix(rows, baseline=10, answers=5):
    cells = {
        (Period.parse(trained), Period.parse(2012 + 2 * n)): Cell(score, score - 3, score + 3, 1, baseline, answers)
        for trained, scores in rows.items()
        for n, score in enumerate(scores)
    }
    return Matrix.of("macro_f1", True, cells)


def test_a_stale_model_and_an_abrupt_break():
    found = matrix({2012: [85, 84, 82, 60], 2014: [80, 85, 83, 61], 2016: [75, 80, 85, 59]})
    assert "On 2018, the newest text, it scores 59.0 (56.0 to 62.0): it is stale." in advice.standing(found)
    sentence = advice.decay(found).sentence
    assert "a model scores 9.7 worse than on its own" in sentence
    assert "abrupt break between 2016 and 2018: earlier models lose 23.3" in sentence
    assert advice.recommendation("topic", found, []).sentence.startswith("Train on 2018")


def test_a_drop_within_noise_is_not_called_stale():
    found = matrix({2012: [85, 84, 82], 2014: [80, 85, 83]})
    assert advice.standing(found).endswith("it is not stale.")
    assert "No step" in advice.decay(found).sentence
    assert advice.recommendation("topic", found, []).commands[0] == "tvec check topic --data FILE"


def test_models_that_give_one_answer_get_no_rate():
    found = matrix({2012: [40, 35, 30], 2014: [40, 35, 30]}, baseline=40, answers=1)
    assert "same answer for every text" in advice.standing(found)
    assert "no rate of decay can be given" in advice.decay(found).sentence
    assert "too few models" in misalignment.of_matrix(found).sentence
    assert advice.recommendation("topic", found, []).sentence.startswith("Do not use")


def test_the_page_opens_with_advice_and_replaces_only_a_report(project, tvec):
    page = project.report.read_text()
    marks = [
        "The latest model, of 2014",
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


def test_every_large_step_is_named():
    said = advice.abrupt_break(matrix({2012: [90, 86.4, 77.2, 67.7, 68.3]}))
    assert "9.2 from 2014 to 2016, 9.5 from 2016 to 2018. No other step changes a score by more than 3.6." in said


def test_the_advice_follows_the_registry_and_the_models_link_to_the_report(project, tvec):
    assert tvec("retire", "side, 2014").code == tvec("report").code == 0
    page = Path("report.html").read_text()
    assert "The model of 2014 is not served: it was retired." in page
    assert "TF-IDF with a linear SVM scores" in page
    tracker = backend_of(None).tracker()
    assert tracker.client.get_registered_model("tiny.side.gpt2").description.endswith(
        f"({tracker.report_pages()['tiny']})"
    )
