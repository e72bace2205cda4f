"""Scores on arrival, and what the loop does with them."""

import json
import random
import re
import shlex
from datetime import UTC, date, datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import mlflow
import pytest
from sklearn.metrics import accuracy_score, f1_score

import pipelines
from pipelines.series.gate.candidate import Candidate
from pipelines.series.gate.comparing import Verdict
from pipelines.series.journal import alerts, storage
from pipelines.series.opened import OpenSeries
from pipelines.training.trainer import Trainer
from registry.api import backend_of
from tests import chats, tiny
from tests.tiny import misjoined, topics, with_ids

pytestmark = pytest.mark.filterwarnings("ignore::registry.RegistryWarning")
SCHOOL = ("tax", "farm", "army") * 3 + ("school",)


def night(number, rows=30, year=2020, labels=("tax", "farm", "army")):
    found = random.Random(number).sample(topics(year, labels, 10 * rows, seed=100 + number), rows)
    return with_ids([row | {"date": str(date(year, 7, 1) + timedelta(number))} for row in found])


def noisy(rows, share):
    rng = random.Random(0)
    return [row | {"label": rng.choice(rows)["label"]} if rng.random() < share else row for row in rows]


def live(registry, period="2020"):
    return next((version.number for version in registry.list() if version.period == period), None)


@pytest.fixture
def no_training(monkeypatch):
    return lambda: monkeypatch.setattr(OpenSeries, "least_changes", lambda *_: 10**6)


def sneak_in_a_worse_version():
    """It takes a third of the rows of `army` for `tax`."""
    rows = with_ids(topics(2020, rows=600, seed=7))
    rows = [row | {"label": "tax"} if row["text"].count("w4 ") > 1 and row["label"] == "army" else row for row in rows]
    return pipelines.train(rows, task="desk", promote="always", training={"head_rows": 0})[0]


def test_the_status_has_what_a_script_measures_before_each_update(desk):
    answers = []
    rows = []
    for number in range(0, 12, 3):
        rows += (own := noisy(night(number, 40, 2021), 0.2))
        answers += desk.resolve("desk", own[0]["date"]).predict([row["text"] for row in own])
        pipelines.update("desk", own)
    rows[0] |= {"label": "sea"}
    pipelines.update("desk", rows[:1])
    pipelines.forget("desk", [{"text": rows.pop()["text"]}])
    labels = [row["label"] for row in rows]
    status = pipelines.status("desk")
    figures = status.to_dict()["on_arrival"]
    assert figures["accuracy"] == pytest.approx(100 * accuracy_score(labels, answers[:-1]))
    assert figures["macro_f1"] == pytest.approx(100 * f1_score(labels, answers[:-1], average="macro"))
    assert figures["low"] < figures["macro_f1"] < figures["high"]
    assert status.arrivals["rows"].to_dict() == {datetime(2021, 6, 28): 80, datetime(2021, 7, 5): 79}
    pipelines.undo("desk", 2)
    assert pipelines.status("desk").arrivals["rows"].sum() == 120


def test_a_merge_of_labels_carries_over_to_the_scores(desk):
    pipelines.update("desk", [row | {"label": "tax"} if row["label"] == "farm" else row for row in night(0, 9)])
    assert pipelines.status("desk").arrivals["accuracy"].item() < 100
    pipelines.relabel("desk", rename={"farm": "tax"})
    assert pipelines.status("desk").arrivals["accuracy"].item() == 100


def test_a_chat_model_is_scored_on_arrival_too(support):
    rows = chats.rows(2021, 8)
    wanted = support.resolve("support", rows[0]["date"]).score(rows).score
    pipelines.update("support", [row | {"date": rows[0]["date"]} for row in rows])
    assert pipelines.status("support").to_dict()["on_arrival"]["perplexity"] == pytest.approx(wanted, rel=1e-3)


def test_a_worse_version_gives_way_also_after_gc_and_can_be_promoted_for_good(desk, no_training):
    worse = sneak_in_a_worse_version()
    no_training()
    desk.gc()
    report = pipelines.update("desk", night(0, 150))
    assert live(desk) == 2
    assert f"Version {worse.number} gave way to version 2" in str(report)
    assert [alert.kind for alert in report.alerts] == ["staged"]
    assert "version 2 is live, by the rows that came later" in str(pipelines.log("desk"))
    desk.promote(f"desk, 2020@{worse.number}")
    assert pipelines.update("desk", night(1, 150)).exit_status == 0
    assert live(desk) == worse.number


def test_the_command_for_a_version_that_gave_way_ends_the_alert_and_pins_nothing(desk, tvec):
    sneak_in_a_worse_version()
    with patch.object(OpenSeries, "least_changes", return_value=10**6):
        (alert,) = pipelines.update("desk", night(0, 150)).alerts
        assert tvec(*shlex.split(alert.command)[1:]).code == 0
        assert pipelines.update("desk", night(1, 5)).exit_status == 0
    assert live(desk) == 2


def test_successors_that_keep_the_fault_do_not_hide_it(desk):
    sneak_in_a_worse_version()
    for number in range(8):
        pipelines.update("desk", night(number, 20))
    assert "gave way to version 2" in str(pipelines.log("desk"))
    assert desk.resolve("desk, 2020").score(night(99, 300)).accuracy > 97


def test_nothing_gives_way_during_a_pause(desk, no_training):
    worse = sneak_in_a_worse_version()
    no_training()
    pipelines.pause("desk")
    pipelines.update("desk", night(0, 150))
    assert live(desk) == worse.number
    pipelines.resume("desk")
    assert live(desk) == 2


@pytest.mark.parametrize("year", [2021, 2022])
def test_a_staged_version_goes_live_once_later_rows_put_it_ahead(desk, monkeypatch, year):
    with monkeypatch.context() as unlucky:
        unlucky.setattr(Candidate, "verdict", lambda *_: Verdict("It was unlucky."))
        assert pipelines.update("desk", with_ids(topics(2021, SCHOOL, 400))).staged == ["2021"]
    (staged,) = mlflow_client().search_model_versions("tags.status = 'staged'")
    assert (staged.tags["staged"], staged.tags["batches"]) == ("It was unlucky.", "2")
    monkeypatch.setattr(OpenSeries, "shortfall", lambda *_, **__: 1)
    report = pipelines.update("desk", night(0, 60, year, SCHOOL))
    assert (report.promoted, report.trained, report.exit_status) == (["2021"], [], 0)
    assert not mlflow_client().search_model_versions("tags.status = 'staged'")


def test_a_small_bad_join_is_held_and_a_night_on_one_subject_is_not(desk):
    assert pipelines.update("desk", misjoined(with_ids(topics(2020, rows=8, seed=1)))).held == [2]
    assert pipelines.update("desk", night(1, 1)).held == []
    assert pipelines.update("desk", night(2, 19, labels=["tax"])).held == []
    assert pipelines.update("desk", [row | {"label": "farm"} for row in night(3, 12, labels=["sea"])]).held == []


def test_nights_of_one_row_are_judged_together_and_held_together(desk):
    for row in misjoined(with_ids(topics(2020, rows=12, seed=1))):
        if (report := pipelines.update("desk", [row])).held:
            break
    held = [batch.batch for batch in pipelines.batches("desk").batches if batch.status == "held"]
    assert held == list(range(2, report.held[0] + 1))
    assert len(tiny.kept_rows(desk)) == 480
    assert "from batch 2 on" in report.alerts[0].message


def test_a_small_batch_need_only_agree_as_well_as_rows_do_on_arrival(desk, no_training):
    no_training()
    assert pipelines.update("desk", noisy(night(0, 420), 0.5)).held == []
    assert pipelines.update("desk", noisy(night(1, 90), 0.65)).held == []
    assert pipelines.update("desk", misjoined(night(2, 90))).held == [4]


def test_labels_that_the_model_lacks_do_not_blunt_the_check_of_a_small_batch(desk, no_training):
    no_training()
    assert pipelines.update("desk", night(0, 420, labels=("tax", "farm", "army", "school", "sea"))).held == []
    assert pipelines.update("desk", misjoined(with_ids(topics(2020, rows=6, seed=1)))).held == [3]


def test_a_fall_on_arrival_is_an_alert_until_the_score_is_back(desk, no_training):
    no_training()
    assert pipelines.update("desk", night(0, 120), max_drop=5).exit_status == 0
    assert pipelines.update("desk", noisy(night(1, 220), 0.35)).exit_status == 3
    assert [alert.kind for alert in pipelines.status("desk").alerts] == ["stale"]
    assert pipelines.undo("desk").exit_status == 0


def test_abstaining_follows_the_latest_scores_on_arrival(desk, no_training):
    no_training()
    texts = [row["text"] for row in night(9, 50)]
    assert desk.resolve("desk").predict(texts, min_accuracy=0.95).answered > 0.9
    pipelines.update("desk", noisy(night(1, 300), 0.4))
    assert desk.resolve("desk").predict(texts, min_accuracy=0.95).answered < 0.3


def test_silence_and_a_call_that_did_not_end_are_alerts(desk, monkeypatch):
    for days in (9, 8, 7, 6):
        with monkeypatch.context() as earlier:
            earlier.setattr(storage, "now", lambda days=days: (datetime.now(UTC) + timedelta(10 - days)).isoformat())
            pipelines.update("desk", night(days, 2))
    state = tiny.series_of(desk).state
    waits = [len(list(alerts.silence(state, "desk", datetime.now(UTC) + timedelta(days)))) for days in (6, 300)]
    assert waits == [0, 1]

    def killed(*_):
        assert pipelines.status("desk").alerts == []
        raise KeyboardInterrupt

    with monkeypatch.context() as dying, pytest.raises(KeyboardInterrupt):
        dying.setattr(Trainer, "finish", killed)
        pipelines.update("desk", night(0, 30))
    assert [alert.kind for alert in pipelines.status("desk").alerts] == ["failed"]
    assert pipelines.update("desk").promoted == ["2020"]
    assert pipelines.status().exit_status == 0


def mlflow_client():
    uri = backend_of(None).location.catalog.uri
    return mlflow.MlflowClient(uri, uri)


def test_the_status_the_report_and_mlflow_all_say_what_is_live_and_held(desk, tvec):
    def linked():
        (model,) = mlflow_client().search_registered_models()
        run = re.search(r"\[The report\]\(.*/runs/(\w+)/artifacts/report.html\)", model.description)[1]
        return model.description, run, next(Path("mlruns").glob(f"**/{run}/*/report.html")).read_text()

    pipelines.update("desk", night(0, 30))
    pipelines.update("desk", night(8, 5))
    pipelines.update("desk", [row | {"label": f"<b>{n}</b>"} for n, row in enumerate(night(1, 30))])
    done = tvec("status", "desk", "--json")
    assert done.code == tvec("status").code == 4
    assert [(p["period"], p["live"], p["waiting"]) for p in json.loads(done.out)["periods"]] == [
        ("2019", 1, 0),
        ("2020", 3, 5),
    ]
    assert "TF-IDF" in tvec("status", "desk").out
    assert tvec("report", "desk").code == 0
    description, run, page = linked()
    assert "2020 (version 3)" in description
    for text in (description, page, Path("report.html").read_text()):
        assert "Batch 4 is held" in text
        assert "On arrival, macro F1 is 100.0" in text
    assert "<b>" not in page
    assert "<code>tvec labels</code>" in page
    assert "The score on arrival, by week" in page
    assert [point.step for point in mlflow_client().get_metric_history(run, "accuracy_on_arrival")] == [2, 3, 4]
    assert tvec("retire", "desk, 2020").code == 0
    description, _, page = linked()
    assert "version 3)" not in description
    assert "<td>2020</td><td>-</td>" in page
