"""What changed between two dates, against the two models' own answers."""

from pathlib import Path

import pandas
import pytest
import torch

import pipelines
from registry import Registry, RegistryError
from registry.data.sampling import is_held_out
from tests import tiny

SWAP = {"tax": "farm", "farm": "tax"}
EARLIER = tiny.topics(2019, rows=300)
LATER = [
    row | {"label": SWAP.get(row["label"], row["label"]), "text": f"{row['text']} far"}
    for row in tiny.topics(2020, rows=300)
]


@pytest.fixture(scope="module")
def _swapped(encoder, new_registry, tmp_path_factory):
    registry = new_registry(tmp_path_factory.mktemp("swapped") / "mlruns")
    training = tiny.FAST | {"start": "base", "token_dropout": 0}
    pipelines.train(EARLIER + LATER, task="topic", base=encoder, training=training, promote="always", registry=registry)
    return registry._location.address


@pytest.fixture
def swapped(_swapped):
    """Two years, between which two labels swap their meaning and a word arrives."""
    return tiny.copy_registry(_swapped, "mlruns")


def test_texts_labels_and_words(swapped):
    found = pipelines.changes("topic", 2019, "2020-03")
    texts = [row["text"] for row in EARLIER + LATER if is_held_out(row["text"])]
    before, after = (swapped.resolve("topic", year).predict(texts) for year in (2019, 2020))
    wanted = {(text, a, b) for text, a, b in zip(texts, before, after, strict=True) if a != b}
    assert set(found.texts[["text", "before", "after"]].itertuples(index=False)) == wanted
    assert found.disagreement == len(wanted) / len(texts)
    assert found.texts["confidence"].is_monotonic_decreasing
    labels = found.labels.set_index("label")
    assert labels.loc[["tax", "farm"], "went_to"].tolist() == ["farm", "tax"]
    assert labels.loc["army", "share_after"] == pytest.approx(100 * after.count("army") / len(texts))
    assert found.words[["word", "change"]].to_numpy().tolist() == [["far", 100]]
    assert found.noise is None


def test_the_command_takes_bare_texts(swapped, tvec):
    pandas.DataFrame({"text": ["w0 w1 w0 <b>", "w4 w5 w4"]}).to_csv("texts.csv", index=False)
    found = tvec("changes", "topic", "2019", "2020", "--data", "texts.csv", "--out", "out.csv", "--json").json
    assert (found["rows"], found["disagreement"], found["words"][0]["word"]) == (2, 0.5, "far")
    assert pandas.read_csv("out.csv")[["before", "after"]].to_numpy().tolist() == [["tax", "farm"]]
    assert "&lt;b&gt;" in pipelines.changes("topic", 2019, 2020, "texts.csv")._repr_html_()
    assert "are the same one" in tvec("changes", "topic", "2019-01", "2019-12").out


def test_without_kept_rows_it_asks_for_text(swapped, monkeypatch):
    monkeypatch.setenv("TVEC_ROWS", str(Path("elsewhere").resolve()))
    with pytest.raises(RegistryError, match="--data"):
        pipelines.changes("topic", 2019, 2020)


def test_a_language_models_phrases(project):
    found = pipelines.changes("lm", 2012, 2014, [{"text": f"w20 w5 w{30 + n}"} for n in range(5)])
    model = Registry(project.registry).resolve("lm", 2014)
    wanted = torch.log_softmax(model.model(torch.tensor([[1, tiny.WORDS.index("w20")]])).logits[0, -1], 0)
    assert found.words.set_index("word").loc["w5", "after"] == pytest.approx(
        wanted[tiny.WORDS.index("w5")].item(), 1e-4
    )
    assert found.disagreement is None
    change = pipelines.changes("lm", 2012, 2014).words.set_index("word")["change"]
    assert change["w28"] > 0 > change["w11"]  # Only 2014 has the one, and only 2012 the other.


def test_summaries(reg, bases):
    rows = [{key: row[key] for key in ("date", "text", "summary")} for row in tiny.corpus([2012, 2014], 150)]
    training = {"start": "base", "learning_rate": 0.02, "precision": "fp32"}
    pipelines.train(rows, task="gist", base=bases["t5"], prompt="say: ", training=training, promote="always")
    found = pipelines.changes("gist", 2012, 2014)
    assert found.texts["after"].tolist() == reg.resolve("gist", 2014).predict(found.texts["text"].tolist()) != []
