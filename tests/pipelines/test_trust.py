"""Measurements take the queries and rows that users have, and refuse those that would flatter a model."""

import json
from pathlib import Path

import pytest

import pipelines
from registry import RegistryError
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:Left out", "ignore:The rows that", "ignore:Gaps are not")


def test_diff_takes_a_date_within_a_period(chain):
    assert chain.diff("side, 2012-03", "side, 2014-Q2") == chain.diff("side, 2012", "side, 2014")


def test_score_reads_a_split_whatever_the_sources_columns_were(reg, encoder):
    rows = [{"date": row["date"], "body": row["text"], "party": row["label"]} for row in tiny.labelled([2012])]
    pipelines.train(rows, task="side", base=encoder, training=tiny.FAST, columns={"text": "body", "label": "party"})
    split = tiny.labelled([2012], 60, seed=1)
    model = reg.resolve("side", 2012)
    as_the_source = [{"body": row["text"], "party": row["label"]} for row in split]
    assert model.score(tiny.write_jsonl(Path("test.jsonl"), split)).score == model.score(as_the_source).score
    with pytest.raises(RegistryError, match="title"):
        model.score(split, columns={"text": "title"})


def test_the_gate_needs_kept_rows_or_the_users_word(chain, monkeypatch, tvec):
    monkeypatch.setenv("TVEC_ROWS", str(Path("elsewhere").resolve()))
    rows = tiny.write_jsonl(Path("rows.jsonl"), tiny.labelled([2015], 60, seed=1))
    assert "--fresh" in tvec("promote", "side, 2015", "--if-better-on", rows).error
    assert "is not promoted" in tvec("promote", "side, 2015", "--if-better-on", rows, "--fresh").error


@pytest.mark.parametrize("parent", ["previous", "base"])
def test_a_backtest_stops_at_what_looks_like_an_untold_chain(reg, bases, parent):
    source = bases["gpt2"]
    for year in (2012, 2013, 2014):
        source = tiny.save_finetune(source, Path(f"run-{year}"), year)
    rows = tiny.corpus(range(2012, 2015))
    reg.add("run-{period}", task="lm", base=bases["gpt2"])
    with pytest.raises(RegistryError, match="look like a chain"):
        pipelines.backtest("lm", rows, budget=2)
    reg.add("run-{period}", task="lm", parent=parent)
    scopes = {evidence.scope for evidence in pipelines.backtest("lm", rows, budget=2).evidence}
    assert ("gap" in scopes) == (parent == "base")


def test_a_base_is_pooled_as_its_publisher_trained_it(reg):
    base = tiny.save_encoder("modernbert", Path("base"), classifier_pooling="mean")
    (base / "1_Pooling").mkdir()
    (base / "1_Pooling/config.json").write_text(json.dumps({"pooling_mode_cls_token": True}))
    pipelines.train(tiny.labelled([2012]), task="side", base=base, training=tiny.FAST, promote="always")
    pipelines.update("side", tiny.labelled([2013]))
    assert [reg.resolve("side", version.period).model.config.classifier_pooling for version in reg.list()] == [
        "cls"
    ] * 2
