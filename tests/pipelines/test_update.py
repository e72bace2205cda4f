"""A series whose rows keep arriving."""

import json
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pipelines
from pipelines.training import launch
from registry import Registry, RegistryError, RegistryWarning
from registry.api import backend_of
from registry.values.evidence import Evidence
from tests import tiny
from tests.releases import surface

ROWS = tiny.labelled(range(2012, 2016))
OTHER = {"Left": "Right", "Right": "Left"}
pytestmark = pytest.mark.filterwarnings(
    "ignore:The (newest )?vector used", "ignore:Dropped", "ignore:Conflicting", "ignore:Thin"
)


def did(report):
    return [(p.period, p.action, p.status) for p in report.periods]


def accuracy(query, rows=None):
    rows = rows or tiny.labelled([2015], 200, seed=77)
    return Registry().resolve(query).score(rows).accuracy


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
    assert (done.code, "aiting for more" in done.out, len(chain.history())) == (0, True, 4)


def test_only_the_new_rows_and_the_whole_table_give_the_vector_that_train_gives(chain, encoder, new_registry):
    new, copy = tiny.labelled([2016], seed=1), new_registry(Path("other"))
    assert did(pipelines.update("side", new, dry_run=True)) == [("2016", "train", "planned")]
    assert len(chain.history()) == 4
    report = pipelines.update("side", [*ROWS, *new])
    assert (report.trained, report.promoted, report.exit_status) == (["2016"], ["2016"], 0)
    pipelines.train(ROWS, task="side", base=encoder, training=tiny.FAST, registry=copy)
    pipelines.update("side", new, registry=copy)
    assert [v.vector for v in copy.list()] == [v.vector for v in pipelines.train([*ROWS, *new], task="side")]
    assert len(chain.history()) == 5


def test_late_rows_amend_their_period_and_the_chain_holds(chain):
    before, late = chain.list()[2], tiny.labelled([2014], 60, seed=5)
    assert did(pipelines.update("side", late)) == [("2014", "amend", "promoted")]
    after = chain.list()[2]
    assert (after.parent, after.lineage["rows"] > before.lineage["rows"]) == (before.vector, True)
    assert [term.vector for term in chain.resolve("side, 2016").plan.terms] == [v.vector for v in chain.list()[::-1]]
    assert accuracy("side, 2014", tiny.labelled([2014], 200, seed=9)) > 95
    assert pipelines.update("side", late).periods == pipelines.update("side", [*ROWS, *late]).periods == []


def test_corrections_in_a_whole_table_retrain_their_period_and_what_follows(chain):
    fixes = [row | {"label": OTHER[row["label"]], "date": "2015-12-01"} for row in ROWS[480:]]
    report = pipelines.update("side", [*ROWS, *fixes])
    assert did(report) == [("2014", "retrain", "promoted"), ("2015", "retrain", "promoted")]
    assert (report.periods[0].corrected, report.periods[0].new) == (240, 0)
    assert accuracy("side, 2014", tiny.labelled([2014], 200, seed=9)) < 20
    assert chain.list()[3].parent == chain.list()[2].vector


def test_a_few_changes_to_a_whole_table_retrain_only_their_period_and_many_the_later_ones(chain):
    few, many = ([*ROWS, *tiny.labelled([2013], 21, seed=5), *tiny.labelled([2013], n, seed=6)] for n in (0, 60))
    assert pipelines.update("side", few).promoted == ["2013"]
    assert len(chain.resolve("side, 2016").plan.terms) == 4
    assert pipelines.update("side", many).promoted == ["2013", "2014", "2015"]


def test_the_plan_says_what_would_mend_a_broken_chain(chain):
    pipelines.train(tiny.labelled([2014], seed=5), task="side")
    assert "To mend that, train 2015 again" in chain.resolve("side, 2016").plan.reason


def test_a_period_with_scrambled_labels_is_staged_and_no_chain_goes_on_from_it(chain, tvec):
    dice = random.Random(0)
    noise = [row | {"label": dice.choice(list(OTHER))} for row in tiny.labelled([2016], 400, seed=2)]
    done = tvec("update", "side", "--data", tiny.write_jsonl(Path("noise.jsonl"), noise), "--json")
    assert (done.code, json.loads(done.out)["staged"]) == (4, ["2016"])
    assert pipelines.update("side", noise).periods == []
    pipelines.update("side", tiny.labelled([2017], seed=3))
    assert chain.list()[-1].parent == chain.list()[3].vector


def test_what_was_rolled_back_stays_so(chain):
    chain.retire("side, 2015")
    assert pipelines.update("side", ROWS).periods == []
    assert pipelines.train(ROWS, task="side")[-1].retired
    with pytest.warns(RegistryWarning, match="rows of version 4, which was retired"):
        report = pipelines.update("side", [*ROWS, *tiny.labelled([2015], 30, seed=6), *tiny.labelled([2016], seed=7)])
    assert (report.staged, report.promoted) == (["2015"], ["2016"])
    assert chain.list()[-1].parent == chain.list()[2].vector


def test_a_thin_period_counts_for_what_it_knows(chain):
    wrong = [
        row | {"label": OTHER[row["label"]] if n % 3 == 0 else row["label"]}
        for n, row in enumerate(tiny.labelled([2016], 40, seed=1))
    ]
    (version,) = pipelines.train(wrong, task="side", promote="always")
    assert version.lineage["pace"] == pytest.approx(
        (version.lineage["rows"] / max(v.lineage["rows"] for v in chain.list())) ** 0.5, abs=1e-3
    )
    newest, before, *_ = chain.resolve("side, 2017").plan.terms
    assert newest.weight < before.weight
    assert f"on {version.lineage['test_rows']} rows" in repr(chain.list())


def test_far_fewer_rows_are_staged_unless_the_owner_insists(chain):
    few = tiny.labelled([2015], 90, seed=1)
    with pytest.warns(RegistryWarning, match=r"staged.*trained on .. rows, and the current version on 1..\."):
        assert not pipelines.train(few, task="side")[0].current
    assert pipelines.train(few, task="side", promote="always")[0].current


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
    assert (len(reg.resolve("desk, 2015").plan.terms), reg.resolve("desk, 2015").task.input_tokens) == (3, 20)
    assert tvec("score", "desk, 2014-Q1", "--data", table(2015), "--json").json["rows"] == 240
    assert (
        "input_tokens changes from 20 to 24" in tvec("train", "desk", "--data", table(2015), "--input-tokens", 24).err
    )


def test_a_call_that_is_killed_loses_only_its_last_step(chain, monkeypatch):
    rows, run = tiny.labelled([2016, 2017], seed=1), launch.run
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(launch, "run", lambda job, *more: run(job, *more) if job.name == "2016" else sys.exit(143))
        pipelines.update("side", rows)
    assert pipelines.update("side", rows).promoted == ["2017"]


def test_a_rollback_during_training_keeps_the_new_vector_out(chain, monkeypatch):
    run = launch.run
    monkeypatch.setattr(launch, "run", lambda *given: (chain.retire("side, 2015"), run(*given)))
    with pytest.warns(RegistryWarning, match="descends from version 4 of 2015"):
        assert pipelines.update("side", tiny.labelled([2016], seed=1)).staged == ["2016"]


def test_a_released_series_is_updated_with_what_it_stored(tmp_path):
    surface.unpack("108fb9e", tmp_path)
    before, columns = Registry().list("desk"), {"date": "when", "text": "body"}
    rows = [json.loads(line) for line in Path("desk.jsonl").read_text().splitlines()]
    trained = [
        row for row in rows if any(v.span.start.isoformat() <= row["when"] < v.span.end.isoformat() for v in before)
    ]
    assert pipelines.update("desk", trained, columns=columns).periods == []
    new = [{"when": "2022-02-01", "body": row["text"], "label": row["label"]} for row in tiny.labelled([2011], seed=3)]
    assert pipelines.update("desk", new, columns=columns).promoted == ["2022-Q1"]
    found = Registry().resolve("desk, 2023")
    assert (found.plan.method, found.task.input_tokens, found.task.labels) == ("recent", 24, ("port", "starboard"))
    assert "edition" not in Registry().list("desk")[-1].lineage["parameters"]


def test_a_series_that_does_not_exist_is_named(chain):
    with pytest.raises(RegistryError, match="Did you mean 'side'"):
        pipelines.update("sides", ROWS)


def test_no_model_is_compared_on_rows_that_it_or_an_ancestor_trained_on(chain):
    new, old = chain.resolve("side, 2015"), chain.resolve("side, 2014")
    with pytest.warns(RegistryWarning, match="Left out"):
        found = new.score(ROWS[:240] * 3, against=old)
    assert found.rows == 240 - chain.list()[0].lineage["rows"]
    with pytest.warns(RegistryWarning, match="flatters its score"):
        assert new.score(ROWS[:240]).rows == 240
    assert "too few rows to tell" in str(new.score(tiny.labelled([2015], 4, seed=8), against=old))


def test_the_registry_holds_no_text(chain):
    stored = b"".join(path.read_bytes() for path in Path("mlruns").rglob("*") if path.is_file())
    assert [row for row in ROWS if row["text"].encode() in stored] == []
    assert chain.gc().files == chain.verify() == []


def test_a_full_disk_is_named(chain, monkeypatch):
    monkeypatch.setattr(launch, "run", lambda *_: Path("/dev/full").write_text("weights"))
    with pytest.raises(RegistryError, match="The disk is full"):
        pipelines.update("side", tiny.labelled([2016], seed=1))


def test_raw_text_trains_lm_only_once_a_backtest_has_confirmed_the_analogy(reg, tmp_path):
    base = tiny.save_encoder("bert", tmp_path / "base")
    tiny.edit_json(base / "tokenizer_config.json", mask_token=":")
    pipelines.train(ROWS[:480], task="side", base=base, training=tiny.FAST)
    pipelines.train(ROWS[:480], task="lm", base=base)
    raw = [{"date": "2014", "text": row["text"]} for row in ROWS[480:720]]
    found = pipelines.backtest("side", ROWS[:480], budget=1)
    assert "analogy" in set(found.to_frame()["method"])
    reg.withdraw("side")
    pipelines.update("side", raw)
    assert len(reg.list("lm")) == 2
    confirmed = found.evidence[-1].model_dump() | {"method": "analogy", "coefficients": (1, 0.2, 0.2), "created": "now"}
    backend_of(reg).record([Evidence.model_validate(confirmed)])
    assert "has learnt the text of 2014" in str(pipelines.update("side", raw))
    assert reg.resolve("side, 2014").plan.formula == "base + 1 side@2013 + 0.2 lm@2014 - 0.2 lm@2013"
