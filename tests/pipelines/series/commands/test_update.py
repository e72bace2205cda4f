"""A series whose rows keep arriving."""

import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipelines
from pipelines.scoring.baselines import Baselines
from pipelines.training import launch
from registry import RegistryError, RegistryWarning
from registry.api import backend_of
from tests import tiny

ROWS = tiny.labelled(range(2012, 2016))
OTHER = {"Left": "Right", "Right": "Left"}
pytestmark = pytest.mark.filterwarnings(
    "ignore:The (newest )?vector used", "ignore:Dropped", "ignore:Conflicting", "ignore:Thin"
)


def did(report):
    return [(p.period, p.action, p.status) for p in report.periods]


def test_nothing_new_loads_no_model(chain):
    raw = [{"date": "2016-01-05", "text": row["text"]} for row in tiny.labelled([2016], 60, seed=4)]
    assert pipelines.update("side", [*ROWS, *raw]).check.periods[0].rows == 60
    tiny.write_jsonl(Path("all.jsonl"), [*ROWS, *raw])
    code = "import pipelines, sys; print(pipelines.update('side', 'all.jsonl').trained, "
    code += "{'torch', 'mlflow'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[] set()\n"


@pytest.mark.parametrize("rows", [[], tiny.labelled([2016], 5), tiny.labelled([2015], 5, seed=3)])
def test_a_quiet_night_succeeds_and_says_that_it_waits(rows, chain, tvec):
    done = tvec("update", "side", "--data", tiny.write_jsonl(Path("night.jsonl"), rows))
    assert done.code == 0
    assert "aiting for more" in done.out
    assert len(chain.history()) == 4


def test_only_the_new_rows_and_the_whole_table_give_the_vector_that_train_gives(chain, encoder, new_registry):
    new = tiny.labelled([2016], seed=1)
    copy = new_registry(Path("other"))
    assert did(pipelines.update("side", new, dry_run=True)) == [("2016", "train", "planned")]
    assert len(chain.history()) == 4
    report = pipelines.update("side", [*ROWS, *new])
    assert report.trained == ["2016"]
    assert report.promoted == ["2016"]
    assert report.exit_status == 0
    pipelines.train(ROWS, task="side", base=encoder, training=tiny.FAST, registry=copy)
    pipelines.update("side", new, registry=copy)
    assert [v.vector for v in copy.list()] == [v.vector for v in pipelines.train([*ROWS, *new], task="side")]
    assert len(chain.history()) == 5


def test_late_rows_retrain_only_their_period_and_the_chain_holds(chain):
    late = tiny.labelled([2014], 60, seed=5)
    assert did(pipelines.update("side", late)) == [("2014", "retrain", "promoted")]
    assert chain.list()[2].parent == chain.list()[1].vector
    whole_chain = chain.resolve("side, 2016", method="recent").plan.terms
    assert [term.vector for term in whole_chain] == [version.vector for version in chain.list()[::-1]]
    assert pipelines.update("side", late).periods == pipelines.update("side", [*ROWS, *late]).periods == []


def test_train_also_retrains_the_later_periods_from_their_kept_rows(chain):
    pipelines.train([*ROWS[480:720], *tiny.labelled([2014], 3, seed=5)], task="side")
    assert [version.number for version in chain.list()] == [1, 2, 5, 6]
    assert chain.list()[3].parent == chain.list()[2].vector


def test_the_baselines_get_all_kept_rows(chain, monkeypatch):
    sizes = []
    counts = Baselines.counts

    def noted(self, train, *more):
        sizes.append(sum(len(sample.rows) for sample in train))
        return counts(self, train, *more)

    monkeypatch.setattr(Baselines, "counts", noted)
    pipelines.update("side", tiny.labelled([2016], seed=1))
    rows = tiny.series_of(chain).rows().used
    assert sizes == [len(rows.query("split == 'train' or (split == 'validation' and period != '2016')"))]


@pytest.mark.parametrize("null", ["NULL", "\\N"])
def test_what_a_database_writes_for_no_label_is_none(null, chain):
    rows = [row | {"label": null} for row in tiny.labelled([2016], 60, seed=1)]
    assert pipelines.update("side", rows).unlabelled == 60
    assert len(tiny.kept_rows(chain)) == len(ROWS)


def test_only_a_limit_makes_update_exit_with_3(chain):
    without_cues = [row | {"text": row["text"][:-3]} for row in tiny.labelled([2016], 200, seed=1)]
    raw = [row if number < 18 else row | {"label": None} for number, row in enumerate(without_cues)]
    assert [pipelines.update("side", raw, max_drop=limit).exit_status for limit in (None, 3)] == [0, 3]


def test_a_log_gets_a_line_for_each_step_and_no_bars(chain, tvec):
    done = tvec("update", "side", "--data", tiny.write_jsonl(Path("new.jsonl"), tiny.labelled([2016], seed=1)))
    assert re.fullmatch(r"Training 2016: \d+ steps.\n", done.err)


def test_a_period_with_scrambled_labels_is_staged_even_in_a_first_train(reg, encoder):
    rng = random.Random(0)
    noise = [row | {"label": rng.choice(list(OTHER))} for row in tiny.labelled([2013], 400, seed=2)]
    with pytest.warns(RegistryWarning, match="2013 is staged"):
        first, _, third = pipelines.train(
            ROWS[:240] + noise + ROWS[480:720], task="side", base=encoder, training=tiny.FAST
        )
    assert third.parent == first.vector


def test_what_was_rolled_back_stays_so(chain):
    chain.retire("side, 2015")
    assert pipelines.update("side", ROWS).periods == []
    assert pipelines.train(ROWS, task="side")[-1].retired
    with pytest.warns(RegistryWarning, match="Version 4 of 2015 was retired"):
        report = pipelines.update("side", [*ROWS, *tiny.labelled([2015], 30, seed=6), *tiny.labelled([2016], seed=7)])
    assert report.staged == ["2015"]
    assert report.promoted == ["2016"]
    assert chain.list()[-1].parent == chain.list()[2].vector


def test_a_thin_period_with_wrong_labels_does_little_harm(chain):
    wrong = [
        row | {"label": OTHER[row["label"]] if n % 3 == 0 else row["label"]}
        for n, row in enumerate(tiny.labelled([2016], 40, seed=1))
    ]
    (version,) = pipelines.train(wrong, task="side", promote="always")
    assert version.lineage["lr_scale"] == pytest.approx(
        (version.lineage["rows"] / max(v.lineage["rows"] for v in chain.list())) ** 0.5, abs=1e-3
    )
    assert chain.resolve("side, 2017").score(tiny.labelled([2016], 100, seed=2)).accuracy > 90
    assert f"on {version.lineage['test_rows']} rows" in repr(chain.list())


def test_a_later_call_inherits_everything_and_says_what_it_overrides(reg, encoder, tvec):
    def table(year):
        rows = [
            {"when": f"15/02/{year}", "body": r["text"], "side": r["label"]} for r in tiny.labelled([year], seed=year)
        ]
        return tiny.write_jsonl(Path(f"{year}.jsonl"), rows)

    encoder = shutil.copytree(encoder, "own-base")
    flags = ["--date", "when", "--text", "body", "--label", "side", "--date-format", "%d/%m/%Y", "--input-tokens", 20]
    assert (
        tvec("train", "desk", "--data", table(2012), "--by", "quarter", "--base", encoder, "--domain", "d", *flags).code
        == 0
    )
    shutil.rmtree(encoder)
    assert tvec("update", "desk", "--data", table(2013), "--json").json["promoted"] == ["2013-Q1"]
    assert "changes from" not in tvec("train", "desk", "--data", table(2014)).err
    assert len(reg.resolve("desk, 2015", method="recent").plan.terms) == 3
    assert reg.resolve("desk, 2015").task.input_tokens == 20
    assert tvec("score", "desk, 2014-Q1", "--data", table(2015), "--json").json["rows"] == 240
    assert (
        "input_tokens changes from 20 to 24" in tvec("train", "desk", "--data", table(2015), "--input-tokens", 24).err
    )


def test_a_call_that_is_killed_loses_only_its_last_step(chain, monkeypatch):
    rows = tiny.labelled([2016, 2017], seed=1)
    run = launch.run
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(launch, "run", lambda job, *more: run(job, *more) if job.name == "2016" else sys.exit(143))
        pipelines.update("side", rows)
    assert pipelines.update("side", rows).promoted == ["2017"]


def test_a_retirement_during_training_has_the_new_vector_start_from_the_one_before(chain, monkeypatch):
    run = launch.run
    monkeypatch.setattr(launch, "run", lambda *given: (chain.retire("side, 2015@4"), run(*given)))
    assert pipelines.update("side", tiny.labelled([2016], seed=1)).promoted == ["2016"]
    assert [version.period for version in chain.list()] == ["2012", "2013", "2014", "2016"]
    assert chain.list()[3].parent == chain.list()[2].vector


def test_a_series_that_does_not_exist_is_named(chain):
    with pytest.raises(RegistryError, match="Did you mean 'side'"):
        pipelines.update("sides", ROWS)


def test_no_model_is_compared_on_rows_that_it_or_an_ancestor_trained_on(chain):
    new = chain.resolve("side, 2015")
    old = chain.resolve("side, 2014")
    with pytest.warns(RegistryWarning, match="Left out"):
        found = new.score(ROWS[:240] * 3, against=old)
    assert found.rows == chain.list()[0].lineage["test_rows"]
    with pytest.warns(RegistryWarning, match="Left out"):
        assert new.score(ROWS[:240]).rows == found.rows
    assert "too few rows to tell" in str(new.score(tiny.labelled([2015], 4, seed=8), against=old))


def test_the_next_call_clears_up_after_one_that_was_killed(chain):
    tiny.write_jsonl(Path("new.jsonl"), tiny.labelled([2016], seed=1))
    code = """
import os, pipelines
from pipelines.training import finetune
finetune.write_file = lambda *_: os._exit(9)
pipelines.update("side", "new.jsonl")
"""
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 9
    assert list(Path("cache").rglob("train.jsonl"))
    assert pipelines.update("side", []).promoted == ["2016"]
    assert list(Path("cache").rglob("*.jsonl")) == []
    client = backend_of(chain).tracker().client
    runs = client.search_runs([client.get_experiment_by_name("default.side").experiment_id], "run_name = '2016'")
    assert sorted(run.info.status for run in runs) == ["FINISHED", "KILLED"]


def test_a_full_disk_is_named(chain, monkeypatch):
    monkeypatch.setattr(launch, "run", lambda *_: Path("/dev/full").write_text("weights"))
    with pytest.raises(RegistryError, match="The disk is full"):
        pipelines.update("side", tiny.labelled([2016], seed=1))
