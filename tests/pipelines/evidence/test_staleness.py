"""Estimating from raw text whether a model has gone stale."""

import random
from pathlib import Path

import pytest

import pipelines
from pipelines.evidence.estimates import estimated_accuracy
from registry import RegistryError
from registry.values.lineage import Profile
from tests import tiny

FRESH = tiny.labelled([2015], 200, seed=8)


def raw(rows, date):
    return [{"date": date, "text": row["text"]} for row in rows]


def blurred(rows, share=0.9):
    """The word that gave the label away is gone from some texts."""
    coin = random.Random(0)
    return [row | {"text": row["text"][:-3]} if coin.random() < share else row for row in rows]


@pytest.fixture
def unsure(reg, encoder):
    """A model that has seen hard texts too, as real ones have."""
    pipelines.train(blurred(tiny.labelled([2015], 1500), 0.2), task="side", base=encoder, training=tiny.FAST)
    return reg


def test_it_tells_text_that_the_model_can_read_from_text_that_it_cannot(unsure, tvec):
    texts = {"2016": blurred(FRESH, 0.2), "2017": blurred(FRESH)}
    rows = [row for year in texts for row in raw(texts[year], f"{year}-02-01")]
    same, moved = pipelines.check("side", rows, max_drop=10).periods
    assert same.period == "2016"
    assert same.advice == "Nothing."
    assert same.text_moved < 0.1
    for reading in (same, moved):
        true = unsure.resolve("side, 2015").score(texts[reading.period]).accuracy
        assert reading.estimate.low <= true <= reading.estimate.high
    assert moved.advice.startswith("Stale: label some rows of 2017")
    file = tiny.write_jsonl(Path("new.jsonl"), rows)
    limits = ([], ["--max-drop", 10], ["--max-drop", 90])
    assert [tvec("check", "side", "--data", file, *limit).code for limit in limits] == [0, 3, 0]


@pytest.mark.parametrize(("confidence", "wanted"), [(70, (70, 60, 75)), (90, (90, 85, 95)), (20, (20, 0, 50))])
def test_the_range_allows_for_twice_the_fall_in_confidence(confidence, wanted):
    before = Profile(rows=10**9, words=(), accuracy=80, confidence=80)
    after = Profile(rows=10**9, words=(), confidence=confidence)
    assert tuple(estimated_accuracy(before, after)) == pytest.approx(wanted, abs=0.01)


def test_it_sees_the_text_and_the_labels_shares_move(chain):
    (reading,) = pipelines.check(
        "side", raw([r for r in tiny.labelled([2018], 200) if r["label"] == "Left"], "2018")
    ).periods
    assert reading.text_moved > 0.5
    assert reading.shares["Left"] > 90
    assert reading.labels_moved > 30


def test_only_labels_show_it_a_change_in_what_they_mean(chain):
    flipped = [row | {"date": "2016", "label": {"Left": "Right", "Right": "Left"}[row["label"]]} for row in FRESH]
    found = pipelines.check("side", raw(flipped, "2016"))
    assert chain.resolve("side, 2015").score(flipped).accuracy < 10
    assert not found.stale
    assert "cannot see a change in what they mean" in str(found)
    assert pipelines.check("side", flipped[:30] + raw(flipped[30:], "2016")).stale


def test_an_imported_vector_needs_a_reference(unsure, encoder):
    unsure.add(unsure.resolve("side, 2015").save("model"), task="theirs", period=2015, base=encoder)
    with pytest.raises(RegistryError, match="--reference"):
        pipelines.check("theirs", raw(FRESH, "2016"))
    assert pipelines.check("theirs", raw(blurred(FRESH), "2016"), reference=blurred(FRESH, 0.2)).stale


def test_after_a_backtest_it_says_what_fresh_labels_bought(chain):
    assert pipelines.check("side", raw(FRESH, "2016")).labels_bought is None
    pipelines.backtest("side", tiny.labelled(range(2012, 2016)), max_rows=20)
    assert "training on a period's own rows gained" in str(pipelines.check("side", raw(FRESH, "2016")))


def test_a_language_models_perplexity_is_measured(project):
    from tests.pipelines import oracle

    rows = tiny.corpus([2018], 30)
    (reading,) = pipelines.check("lm", rows).periods
    assert reading.estimate.value == pytest.approx(
        oracle.perplexity(oracle.model(project, (1, "lm/2015")), rows), rel=1e-3
    )
    assert reading.drop > 50
