"""Scoring a user's rows, and the gate on promotion."""

import json
from pathlib import Path

import mlflow
import pandas
import pytest
from sklearn.metrics import classification_report, f1_score

from registry import RegistryError
from tests import tiny

ROWS = tiny.labelled([2015], 80, seed=4)
FLIPPED = [row | {"label": {"Left": "Right", "Right": "Left"}[row["label"]]} for row in ROWS]


@pytest.fixture
def staged(chain, encoder):
    """Version 5, for 2015: a model that gives the opposite answers."""
    folder = chain.resolve("side, 2015").save("opposite")
    tiny.rewrite(folder, lambda tensors: {n: t.flip(0) if "classifier" in n else t for n, t in tensors.items()})
    return chain.add(folder, task="side", period=2015, base=encoder, promote=False)


def test_a_score_is_that_of_scikit_learn(chain):
    rows = [*ROWS[:60], *FLIPPED[60:]]
    found = chain.resolve("side, 2015")
    gold = [row["label"] for row in rows]
    said = found.predict(pandas.DataFrame(rows))
    score = found.score(pandas.DataFrame(rows))
    wanted = classification_report(gold, said, output_dict=True)
    assert score.metric == "macro_f1"
    assert score.rows == 80
    assert score.interval[0] < score.score == pytest.approx(100 * wanted["macro avg"]["f1-score"])
    assert score.classes["Left"]["recall"] == pytest.approx(100 * wanted["Left"]["recall"])
    commonest = [max(gold, key=gold.count)] * 80
    assert score.baseline == pytest.approx(100 * f1_score(gold, commonest, average="macro"))
    assert found.score(rows[::-1]) == score


def test_any_version_is_scored_against_the_current_one(staged, tvec):
    found = tvec(
        "score", "side, 2015@5", "--data", tiny.write_jsonl(Path("a.jsonl"), ROWS), "--against", "current", "--json"
    ).json
    assert found["gain"]["value"] == pytest.approx(found["score"] - found["against"])
    assert found["gain"]["high"] < -80
    assert "does not beat the baseline" in found["flags"][0]


def test_the_gate_changes_nothing_unless_the_candidate_wins_and_records_both(staged, chain, tvec):
    before = chain.history()
    lost = tvec("promote", "side, 2015@5", "--if-better-on", tiny.write_jsonl(Path("a.jsonl"), ROWS))
    assert "Version 5 is not promoted" in lost.error
    assert chain.history() == before
    with pytest.raises(RegistryError, match="no different beyond noise"):
        chain.promote("side, 2015@5", if_better_on=[*ROWS[:38], *FLIPPED[38:]])
    assert chain.promote("side, 2015@5", if_better_on=FLIPPED).current
    client = mlflow.MlflowClient(*[chain._location.catalog.uri] * 2)
    runs = client.search_runs([client.get_experiment_by_name("default.side").experiment_id], "run_name LIKE 'gate%'")
    assert sorted(run.data.tags["wins"] for run in runs) == ["false", "false", "true"]
    assert max(run.data.metrics["gain"] for run in runs) > 80


@pytest.mark.filterwarnings("ignore:The vector used")
def test_today_latest_and_any_date(chain, tvec):
    assert (
        chain.resolve("side").plan
        == chain.resolve("side, Today").plan
        == chain.resolve(task="side", period="today").plan
    )
    assert chain.resolve("side, latest").plan == chain.resolve("side, 2015").plan
    assert [chain.show(f"side, {date}")["period"] for date in ("March 2013", "today", "latest")] == [
        "2013",
        "2015",
        "2015",
    ]
    Path("in.csv").write_text("text\nw5 w0\nw5 w1\n")
    assert tvec("predict", "side", "in.csv", "--out", "out.jsonl", "--probabilities").code == 0
    wanted = chain.resolve("side").predict_proba(["w5 w0", "w5 w1"])
    for row, shares in zip(map(json.loads, Path("out.jsonl").read_text().splitlines()), wanted, strict=True):
        assert row["method"] == "nearest"
        assert row["probability_Left"] == pytest.approx(shares["Left"], abs=1e-6)
    assert "no column 'when'" in tvec("predict", "side", "in.csv", "--out", "b.csv", "--date", "when").error


@pytest.mark.parametrize("kind", ["t5", "gpt2"])
def test_probabilities_by_likelihood_are_those_of_the_models_own_loss(kind, reg, bases, tmp_path):
    import torch

    folder = tiny.save_finetune(bases[kind], tmp_path / "run", 1)
    labels = ["left", "far right", "far left"]
    reg.add(folder, task="side", period=2015, base=bases[kind], labels=labels)

    def likelihood(label):
        source = [13, 17]
        answer = [*map(tiny.WORDS.index, label.split()), 1]
        ids, targets = ([*source, 1], answer) if kind == "t5" else (source + answer, [-100, -100, *answer])
        return -len(answer) * tiny.load(folder)(input_ids=torch.tensor([ids]), labels=torch.tensor([targets])).loss

    wanted = torch.stack(list(map(likelihood, labels))).softmax(0).tolist()
    assert reg.resolve("side, 2015").predict_proba("w5 w9") == [
        pytest.approx(dict(zip(labels, wanted, strict=True)), abs=1e-5)
    ]


def test_score_and_promote_take_folders_patterns_and_datasets(staged, chain, tvec):
    for year, rows in ((2015, FLIPPED[:30]), (2016, FLIPPED[30:])):
        tiny.write_jsonl(Path(f"rows/{year}.jsonl"), [{"text": row["text"], "label": row["label"]} for row in rows])
    wanted = chain.resolve("side, 2015@5").score(FLIPPED).to_dict()
    for source in ("rows", "rows/{period}.jsonl", "hf:rows"):
        found = tvec("score", "side, 2015@5", "--data", source, "--json").json
        assert found["rows"] == 80
        assert found["score"] == wanted["score"]
        assert found["interval"] == list(wanted["interval"])
    assert tvec("promote", "side, 2015@5", "--if-better-on", "rows/{period}.jsonl", "--json").json["current"]
