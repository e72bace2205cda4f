"""Labels that come and go, and answers that an owner can act on."""

import csv
import random
import shutil
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers

import pipelines
from benchmarks.coverage import simulated
from pipelines.evidence.estimates import prediction_powered
from pipelines.project.yaml_files import read_yaml, to_yaml
from registry import Registry, RegistryError
from tests import projects, tiny

FOUR = ("tax", "farm", "army", "school")
FRESH = tiny.topics(2030, FOUR, 120, seed=9)
TEXTS = [row["text"] for row in FRESH]
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used", "ignore:Dropped")


@pytest.fixture(scope="module")
def _grown(encoder, new_registry, tmp_path_factory):
    registry = new_registry(tmp_path_factory.mktemp("grown") / "mlruns")
    pipelines.train(
        tiny.topics(2020) + tiny.topics(2021), task="desk", base=encoder, training=tiny.FAST, registry=registry
    )
    pipelines.update("desk", tiny.topics(2022, FOUR, 600), registry=registry)
    return registry._location.address


@pytest.fixture
def grown(_grown):
    """Three years, of which the last has a new label."""
    return tiny.copy_registry(_grown, "mlruns")


def recalls(found, rows=FRESH):
    return {label: figures["recall"] for label, figures in found.score(rows).classes.items() if figures["rows"]}


def test_a_new_label_trains_no_earlier_period_and_the_future_keeps_it(grown):
    pipelines.train(tiny.topics(2020) + tiny.topics(2021) + tiny.topics(2022, FOUR, 600), task="desk")
    assert len(grown.history()) == 3
    assert min(recalls(grown.resolve("desk, 2023")).values()) > 90


def test_a_row_is_mixed_among_the_heads_that_know_its_label(grown):
    found = grown.resolve("desk, 2023", method="recent")
    heads = [grown.resolve("desk", term.period).model for term in found.plan.terms]
    rows = [dict(zip(m.config.id2label.values(), m.classifier.weight, strict=True)) for m in (found.model, *heads)]
    for label in FOUR[:3]:
        wanted = sum(term.weight * own[label] for term, own in zip(found.plan.terms, rows[1:], strict=True))
        torch.testing.assert_close(rows[0][label], wanted)
    torch.testing.assert_close(*(own["school"] - sum(own[label] for label in FOUR[:3]) / 3 for own in rows[:2]))


def test_after_any_change_the_export_the_adapter_a_switched_model_and_predict_agree(grown, tvec, encoder):
    saved = grown.resolve("desk, 2023").plan.to_dict()
    loaded = grown.resolve("desk, 2020").model
    before = grown.build(saved).predict_proba(TEXTS)
    changes = ["--rename", "army=Defence", "--rename", "farm=tax", "--json"]
    assert {r["label"]: r["formerly"] for r in tvec("labels", "desk", *changes).json["labels"]} == {
        "tax": "farm",
        "Defence": "army",
        "school": "",
    }
    found = grown.resolve("desk, 2023")
    assert min((recall := recalls(found)).values()) > 90
    assert recall.keys() == {"tax", "Defence", "school"}
    config = transformers.AutoConfig.from_pretrained(found.save_adapter("adapter") / "model_config.json")
    base = transformers.AutoModelForSequenceClassification.from_pretrained(encoder, config=config)
    for model in (
        str(found.save("model")),
        peft.PeftModel.from_pretrained(base, "adapter").eval(),
        found.apply(loaded),
    ):
        theirs = transformers.pipeline("text-classification", model, tokenizer=found.tokenizer, device="cpu")
        wanted = [
            pytest.approx({a["label"]: a["score"] for a in row}, abs=1e-5) for row in theirs(TEXTS[:8], top_k=None)
        ]
        assert found.predict_proba(TEXTS[:8]) == wanted
    assert tvec("predict", "desk", tiny.write_jsonl(Path("in.jsonl"), FRESH), "--out", "out.csv").code == 0
    assert [row["prediction"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())] == found.predict(
        TEXTS
    )
    assert grown.build(saved).predict_proba(TEXTS) == before
    assert len(grown.history()) == 3


def test_rows_may_use_either_name_and_nothing_is_trained_again(grown):
    pipelines.relabel("desk", rename={"army": "war"})
    renamed = [row | {"label": "war"} if row["label"] == "army" else row for row in tiny.topics(2021)]
    assert pipelines.update("desk", tiny.topics(2020) + renamed).periods == []
    assert [v.number for v in pipelines.train(tiny.topics(2020) + renamed, task="desk")] == [1, 2]
    assert pipelines.update("desk", tiny.topics(2023, FOUR)).promoted == ["2023"]
    assert min(recalls(found := grown.resolve("desk, 2024")).values()) > 90
    assert found.task.labels == ("farm", "school", "tax", "war")


def test_a_rename_changes_no_weight(grown):
    other = tiny.copy_registry("mlruns", "other")
    pipelines.relabel("desk", rename={"army": "war"})
    for registry in (grown, other):
        pipelines.update("desk", tiny.topics(2023, FOUR), registry=registry)
    weights = [[term.weight for term in registry.resolve("desk, 2024").plan.terms] for registry in (grown, other)]
    assert weights[0] == weights[1]


@pytest.mark.parametrize("way", ["undo", "restore"])
def test_a_merge_is_undone_also_after_training_on_it(way, grown):
    pipelines.relabel("desk", rename={"farm": "tax"})
    pipelines.update("desk", tiny.topics(2023, FOUR))
    pipelines.undo("desk", 3) if way == "undo" else pipelines.relabel("desk", restore="farm")
    assert min(recalls(found := grown.resolve("desk, 2023")).values()) > 90
    assert found.plan.method == "exact"


@pytest.mark.parametrize(("rows", "accuracy"), [("kept", 0.9), ("gone", 0.85)])
def test_a_second_merge_leaves_the_earlier_periods_as_they_were(rows, accuracy, grown):
    """Without rows, the merge cannot be fitted to the head's own logits."""
    pipelines.relabel("desk", rename={"tax": "misc", "farm": "misc"})
    before = grown.resolve("desk, 2020").predict_proba(TEXTS)
    if rows == "gone":
        shutil.rmtree("mlruns-rows")
        pipelines.adopt("desk")
    pipelines.relabel("desk", rename={"school": "misc"})
    assert grown.resolve("desk, 2020").predict_proba(TEXTS) == before
    wanted = ["army" if row["label"] == "army" else "misc" for row in FRESH]
    assert np.mean(np.equal(grown.resolve("desk, 2022").predict(TEXTS), wanted)) > accuracy


def test_rules_from_a_file_also_cover_labels_that_are_yet_to_come(grown, tvec):
    Path("rules.yaml").write_text("rename:\n  army: war\n  Navy: war\nretire: [spam]\n")
    assert "army is now war" in tvec("labels", "desk", "--file", "rules.yaml", "--dry-run").out
    assert not grown.resolve("desk, 2022").plan.labels
    for _ in range(2):
        assert tvec("labels", "desk", "--file", "rules.yaml").code == 0
    assert len(pipelines.batches("desk").batches) == 3
    names = {"army": "navy", "school": "spam"}
    pipelines.update(
        "desk", [row | {"label": names.get(row["label"], row["label"])} for row in tiny.topics(2023, FOUR)]
    )
    assert grown.resolve("desk, 2023").task.labels == ("farm", "school", "tax", "war")


def test_a_label_becomes_a_class_with_its_third_row(grown):
    rare = tiny.topics(2023, ("sea",), 3)
    assert "no class until they have 3 rows: sea" in str(pipelines.update("desk", tiny.topics(2023, FOUR) + rare[:2]))
    assert "sea" not in grown.resolve("desk, 2023").task.labels
    assert pipelines.relabel("desk").to_frame().set_index("label").loc["sea", "status"] == "waiting"
    pipelines.update("desk", tiny.topics(2024, FOUR) + tiny.topics(2024, ("sea",), 1))
    assert "sea" in grown.resolve("desk, 2024").task.labels


def test_a_retired_label_is_never_given_and_its_rows_are_not_scored(grown):
    pipelines.relabel("desk", retire="farm")
    score = grown.resolve("desk, 2021@2").score(FRESH)
    assert score.rows == 90
    assert score.confusions[0]["label"] == "school"
    assert len(score.errors) == round(90 - 0.9 * score.accuracy)
    assert "farm" not in grown.resolve("desk, 2021@2").predict(TEXTS)
    assert TEXTS[3] not in str(score.to_dict())
    pipelines.relabel("desk", restore="farm")
    assert recalls(grown.resolve("desk, 2023"))["farm"] > 90


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rename": {"schol": "war"}}, "Did you mean 'school'"),
        ({"rename": {"army": "tax", "tax": "army"}}, "both a new name and an old one"),
        ({"retire": FOUR[1:]}, "fewer than two labels"),
        ({"rename": {"army": " "}}, "is empty"),
    ],
)
def test_a_change_that_would_mislead_is_refused(changes, message, grown):
    with pytest.raises(RegistryError, match=message):
        pipelines.relabel("desk", **changes)
    assert not grown.resolve("desk, 2022").plan.labels


def test_a_project_trains_only_the_period_that_brings_a_label(encoder, tvec, warm_stages):
    rows = tiny.topics(2020)
    assert (
        tvec(
            "init", "new", "--data", tiny.write_jsonl(Path("rows.jsonl"), rows), "--task", "desk", "--base", encoder
        ).code
        == 0
    )
    projects.dvc("new", "repro")
    tiny.write_jsonl(Path("rows.jsonl"), rows + tiny.topics(2021, FOUR))
    fields = read_yaml(Path("new/params.yaml"))
    fields["tasks"]["desk"]["periods"] = ["2020", "2021"]
    Path("new/params.yaml").write_text(to_yaml(fields))
    assert "Training 2020" not in projects.dvc("new", "repro")
    assert [len(Registry("new/mlruns").resolve("desk", year).task.labels) for year in (2020, 2021, 2022)] == [3, 4, 4]


def hard(rows, seed):
    """A third of the texts lose their cues."""
    rng = random.Random(seed)
    return [row | {"text": row["text"].split(" ", 3)[3]} if rng.random() < 1 / 3 else row for row in rows]


@pytest.fixture
def unsure(reg, encoder):
    pipelines.train(hard(tiny.topics(2020, rows=1500), 0), task="desk", base=encoder, training=tiny.FAST)
    return reg


def test_it_abstains_to_reach_the_accuracy_that_was_asked_for(unsure, tvec):
    rows = hard(tiny.topics(2020, rows=900, seed=1), 1)
    found = unsure.resolve("desk, 2020")
    answers = found.predict(rows, min_accuracy=0.95)
    pulled = Registry(shutil.copytree("mlruns", "pulled"))
    assert pulled.resolve("desk, 2020").predict(rows, min_accuracy=0.95) == answers
    right = [answer == row["label"] for answer, row in zip(answers, rows, strict=True) if answer]
    assert found.score(rows).accuracy < 85
    assert np.mean(right) > 0.94
    assert answers.answered == pytest.approx(2 / 3, abs=0.08)
    done = tvec(
        "predict",
        "desk",
        tiny.write_jsonl(Path("in.jsonl"), rows),
        "--out",
        "out.csv",
        "--min-accuracy",
        0.95,
        "--json",
    )
    assert done.json["answered"] == pytest.approx(answers.answered)
    assert [row["prediction"] or None for row in csv.DictReader(Path("out.csv").read_text().splitlines())] == answers


def test_the_rows_to_label_bias_no_later_estimate(unsure, tvec):
    rows = hard(tiny.topics(2021, rows=1500, seed=2), 2)
    truth = {row["text"]: row["label"] for row in rows}
    raw = [{"id": n, "date": r["date"], "text": r["text"]} for n, r in enumerate(rows)]
    assert (
        tvec(
            "check", "desk", "--data", tiny.write_jsonl(Path("raw.jsonl"), raw), "--to-label", 300, "--out", "next.csv"
        ).code
        == 0
    )
    picked = [row | {"label": truth[row["text"]]} for row in csv.DictReader(Path("next.csv").read_text().splitlines())]
    assert len(picked) == 300
    assert raw[int(picked[0]["id"])]["text"] == picked[0]["text"]
    assert sum(len(row["text"].split()) == 5 for row in picked) > 230
    (reading,) = pipelines.check("desk", raw + picked).periods
    assert reading.labelled == 60
    assert reading.estimate.low < unsure.resolve("desk, 2020").score(rows).accuracy < reading.estimate.high


def test_check_names_what_moved_in_the_served_model(grown):
    rows = [{"date": "2023", "text": f"{row['text']} blockade"} for row in tiny.topics(2023, ("army",) * 3 + FOUR)]
    (reading,) = pipelines.check("desk", rows).periods
    assert reading.model == "2022"
    assert next(iter(reading.moved_labels)) == "army"
    assert next(iter(reading.moved_words)) == "blockade"


def test_prediction_powered_intervals_hold_and_are_narrower_than_the_labels_alone():
    rng = np.random.default_rng(0)
    held = []
    widths = []
    for _ in range(400):
        sure = rng.beta(0.8, 0.3, 2000)
        found = prediction_powered(sure, sure[:150], (rng.random(150) < 0.9 * sure[:150]).astype(float))
        held.append(found.low <= 90 * 0.8 / 1.1 <= found.high)
        widths.append(found.high - found.low)
    assert np.mean(held) > 0.93
    assert np.mean(widths) < 0.9 * 392 * np.sqrt(0.65 * 0.35 / 150)


def test_the_interval_of_macro_f1_holds_with_many_labels():
    ours, _, plain, _ = simulated(77, 400, 0.5, runs=80)
    assert plain < 75 < 90 <= ours
