"""Multi-label tasks, against scikit-learn and transformers' pipeline."""

import json
import random
from pathlib import Path

import numpy
import pandas
import pytest
import transformers
from sklearn.metrics import f1_score
from starlette.testclient import TestClient

import pipelines
from pipelines.serving.predicting import Predictor
from pipelines.serving.server import application
from registry import RegistryError
from registry.api import backend_of
from registry.planning.query import Query
from tests import tiny
from tests.registry.weights.test_architectures import TEXTS, answers_of_the_card

LABELS = ["Blue", "Green", "Red"]
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used")


def tagged(years, count=400, seed=0):
    """A word gives each label away. Some texts have none."""
    rng = random.Random(seed)
    rows = []
    for year in years:
        for _ in range(count):
            numbers = [n for n in range(3) if rng.random() < 0.45]
            words = [*(f"w{n}" for n in numbers), *(f"w{rng.randrange(10, 50)}" for _ in range(4))]
            rows.append({"date": year, "text": " ".join(words), "label": [LABELS[n] for n in numbers]})
    return rows


ROWS = tagged([2012, 2013, 2014])
UNSEEN = tagged([2014], 80, seed=1)


@pytest.fixture(scope="module")
def _tags(encoder, new_registry, tmp_path_factory):
    registry = new_registry(tmp_path_factory.mktemp("tags") / "mlruns")
    pipelines.train(ROWS, task="tags", base=encoder, training=tiny.FAST, registry=registry)
    return registry._location.address


@pytest.fixture
def tags(_tags, tmp_path):
    return tiny.copy_registry(_tags, tmp_path / "mlruns")


def test_lists_are_learnt_and_scored_as_scikit_learn_does(tags):
    found = tags.resolve("tags")
    noisy = [row | {"label": row["label"][: 1 + n % 3]} for n, row in enumerate(UNSEEN)]
    assert found.task.kind == "multilabel"
    assert found.task.labels == tuple(LABELS)
    assert found.plan.method == "nearest"
    assert found.score(UNSEEN).score > 90
    said = [[label in answer for label in LABELS] for answer in found.predict(noisy)]
    true = [[label in row["label"] for label in LABELS] for row in noisy]
    score = found.score(noisy)
    assert score.score == pytest.approx(100 * f1_score(true, said, average="macro"))
    assert score.micro_f1 == pytest.approx(100 * f1_score(true, said, average="micro"))
    assert score.baseline == pytest.approx(100 * f1_score(true, numpy.ones((80, 3)), average="macro"))


@pytest.mark.parametrize(
    "cell", ["; ".join, "|".join, ",".join, "#".join, str, json.dumps, lambda x: str(numpy.array(x))]
)
def test_a_delimited_cell_is_read_as_its_list(cell, tags):
    pandas.DataFrame([row | {"label": cell(row["label"]) or "[]"} for row in UNSEEN]).to_csv("rows.csv")
    assert tags.resolve("tags").score("rows.csv") == tags.resolve("tags").score(UNSEEN)


def test_a_column_for_each_label_gives_the_same_vectors(tags, encoder, new_registry, tmp_path, tvec):
    frame = pandas.DataFrame(ROWS[:400])
    frame.assign(**{name: frame.label.map(lambda x, name=name: int(name in x)) for name in LABELS}).to_csv("wide.csv")
    (version,) = pipelines.train(
        "wide.csv",
        task="tags",
        base=encoder,
        training=tiny.FAST,
        data={"columns": {"label": LABELS}},
        registry=new_registry(tmp_path / "other"),
    )
    assert version.vector == tags.list()[0].vector
    flags = [part for name in LABELS for part in ("--label", name)]
    assert tvec("score", "tags, 2014", "--data", "wide.csv", *flags, "--json").json["micro_f1"] > 90


def test_exports_the_server_and_an_import_agree(tags, encoder):
    found = tags.resolve("tags, 2016")
    for folder in (found.save("model"), found.save_adapter("adapter")):
        assert answers_of_the_card(folder) == found.predict(TEXTS)
    (theirs,) = transformers.pipeline("text-classification", "model", device="cpu")(["w0 w2 w30"], top_k=None)
    with TestClient(application(Predictor(backend_of(tags), Query.of("tags")))) as client:
        (answer,) = client.post("/invocations", json={"inputs": ["w0 w2 w30"]}).json()["predictions"]
    assert answer["prediction"] == "Blue, Red"
    assert [answer["labels"]] == found.predict(["w0 w2 w30"]) == [["Blue", "Red"]]
    assert answer["probabilities"] == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-5)
    tags.add("model", task="theirs", period=2016, base=encoder)
    assert tags.resolve("theirs, 2016").score(UNSEEN) == found.score(UNSEEN)


def test_it_is_backtested_and_checked(tags):
    table = pipelines.backtest("tags", ROWS, max_rows=40).to_frame().query("hidden_as == 'future'").set_index("method")
    assert table.score["choice of every label"] < 70 < 90 < table.score["nearest"]
    (checked,) = pipelines.check("tags", [{"date": 2015, "text": row["text"]} for row in UNSEEN]).periods
    assert checked.estimate.low <= tags.resolve("tags, 2015").score(UNSEEN).accuracy <= checked.estimate.high


def test_it_needs_an_encoder(bases):
    with pytest.raises(RegistryError, match="multilabel needs an encoder"):
        pipelines.train(ROWS, task="tags", base=bases["gpt2"])
    assert not Path("mlruns").exists()
