"""Estimating from raw text whether a model has gone stale."""

import random
from pathlib import Path

import pytest

import pipelines
from registry import RegistryError
from tests import tiny

FRESH = tiny.labelled([2015], 200, seed=8)


def raw(rows, date):
    return [{"date": date, "text": row["text"]} for row in rows]


def blurred(rows):
    """The word that gave the label away is gone from most texts."""
    coin = random.Random(0)
    return [row | {"text": row["text"][:-3]} if coin.random() < 0.8 else row for row in rows]


def test_it_tells_text_that_the_model_can_read_from_text_that_it_cannot(chain, tvec):
    rows = [*raw(FRESH, "2016-02-01"), *raw(blurred(FRESH), "2017-02-01")]
    same, moved = pipelines.check("side", rows).periods
    assert (same.period, same.advice, same.text_moved < 0.1) == ("2016", "Nothing.", True)
    assert same.estimate.low <= chain.resolve("side, 2015").score(FRESH).accuracy <= same.estimate.high
    assert moved.drop > 3 > abs(same.drop)
    assert moved.advice.startswith("Stale: label some rows of 2017")
    file = tiny.write_jsonl(Path("new.jsonl"), rows)
    assert [
        tvec("check", "side", "--data", file, *limit).code for limit in ([], ["--max-drop", 3], ["--max-drop", 90])
    ] == [0, 3, 0]


def test_it_sees_the_text_and_the_labels_shares_move(chain):
    (reading,) = pipelines.check(
        "side", raw([r for r in tiny.labelled([2018], 200) if r["label"] == "Left"], "2018")
    ).periods
    assert reading.text_moved > 0.5
    assert reading.shares["Left"] > 90
    assert reading.labels_moved > 30


def test_it_is_blind_to_a_change_in_what_the_labels_mean_and_says_so(chain):
    flipped = [row | {"date": "2016", "label": {"Left": "Right", "Right": "Left"}[row["label"]]} for row in FRESH]
    found = pipelines.check("side", flipped)
    assert chain.resolve("side, 2015").score(flipped).accuracy < 10
    assert not found.stale
    assert "cannot see a change in what they mean" in str(found)


def test_an_imported_vector_needs_a_reference(chain, encoder):
    chain.add(chain.resolve("side, 2015").save("model"), task="theirs", period=2015, base=encoder)
    with pytest.raises(RegistryError, match="--reference"):
        pipelines.check("theirs", raw(FRESH, "2016"))
    assert pipelines.check("theirs", raw(blurred(FRESH), "2016"), reference=FRESH).stale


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
