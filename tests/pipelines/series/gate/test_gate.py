"""What goes live, whichever way it was trained."""

import random
import shutil
from pathlib import Path

import pytest

import pipelines
from pipelines.project.yaml_files import read_yaml, to_yaml
from registry import Registry, RegistryWarning
from registry.data.sampling import is_held_out
from registry.errors import HeldError
from tests import projects, tiny
from tests.tiny import topics, with_ids

pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used", "ignore:Dropped", "ignore:Thin")


def spoilt_for_training(rows):
    """Two labels are swapped in most training rows. That is too few to hold the batch, and ruins a model."""
    rng = random.Random(0)
    following = {"tax": "farm", "farm": "tax", "army": "army"}
    return [
        row | {"label": following[row["label"]]} if not is_held_out(row["text"]) and rng.random() < 0.7 else row
        for row in rows
    ]


def outcome(registry):
    return [(version.period, version.vector, version.status, version.parent) for version in registry.history()]


@pytest.mark.filterwarnings("ignore:desk 2020 is staged")
def test_train_update_and_dvc_repro_give_the_same_vectors_and_verdicts(encoder, new_registry, tvec, warm_stages):
    years = [topics(2019), spoilt_for_training(topics(2020, rows=960)), topics(2021)]
    rows = [row for year in years for row in year]
    once = new_registry(Path("once"))
    stepwise = new_registry(Path("stepwise"))
    pipelines.train(rows, task="desk", base=encoder, training=tiny.FAST, registry=once)
    pipelines.train(years[0], task="desk", base=encoder, training=tiny.FAST, registry=stepwise)
    assert [pipelines.update("desk", year, registry=stepwise).staged for year in years[1:]] == [["2020"], []]
    tvec("init", "new", "--data", tiny.write_jsonl(Path("rows.jsonl"), rows), "--task", "desk", "--base", encoder)
    fields = read_yaml(Path("new/params.yaml"))
    fields["training"] |= tiny.FAST
    fields["tasks"]["desk"]["experiments"] = []
    Path("new/params.yaml").write_text(to_yaml(fields))
    new_registry(Path("new/mlruns"))
    projects.dvc("new", "repro")
    assert outcome(once) == outcome(stepwise)
    # A project's chain follows from its inputs alone, so it goes on from the vector that the gate keeps out.
    assert outcome(Registry("new/mlruns"))[:2] == outcome(once)[:2]
    assert Registry("new/mlruns").history()[2].parent == once.history()[1].vector
    assert "2020 is staged" in str(pipelines.update("desk", registry="new/mlruns", dry_run=True))
    first, staged, last = once.history()
    assert "worse than the served model" in staged.origin.staged
    assert last.parent == first.vector


def test_a_project_holds_a_bad_batch_and_follows_a_change_of_labels(reg, encoder, tmp_path, tvec):
    def run(rows):
        desk = {"kind": "classification", "periods": sorted({row["date"][:4] for row in rows})}
        project = projects.write(tmp_path, projects.params(encoder, desk=desk) | {"training": tiny.FAST})
        tiny.write_jsonl(tmp_path / "data.jsonl", rows)
        for outputs in (project.base, project.splits("desk")):  # As DVC does.
            shutil.rmtree(outputs, ignore_errors=True)
        projects.run_stages(project)

    run(topics(2019))
    pipelines.relabel("desk", rename={"army": "war"})
    pipelines.update("desk", late := topics(2019, rows=5, seed=1))
    with pytest.raises(HeldError, match="Batch 4 is held"):
        run(topics(2019) + tiny.misjoined(topics(2020)))
    run(topics(2019) + topics(2020))
    assert sorted(reg.resolve("desk, 2020").task.labels) == ["farm", "tax", "war"]
    assert len(tiny.kept_rows(reg)) == 480 + len(late)


def test_a_label_that_one_period_lacks_is_not_forgotten(desk):
    assert pipelines.update("desk", with_ids(topics(2021, ("tax", "farm"), 600))).promoted == ["2021"]
    assert desk.resolve("desk, 2021").score(topics(2021, seed=5)).classes["army"]["recall"] > 90


def test_a_period_without_held_out_rows_is_judged_on_earlier_ones(desk):
    rows = [row for row in topics(2021, rows=60) if not is_held_out(row["text"])]
    (period,) = pipelines.update("desk", with_ids(rows)).periods
    assert period.score is None
    assert period.gain.value == 0


def test_with_too_few_rows_to_tell_the_served_model_stays(reg, encoder):
    data = {"max_rows": {"validation": 4, "test": 4}}
    with pytest.warns(RegistryWarning, match="2020 is staged.*only 16 held-out rows"):
        pipelines.train(topics(2019) + topics(2020), task="desk", base=encoder, training=tiny.FAST, data=data)
    assert "(too few rows to tell) on 4 rows" in str(reg.list())


def test_a_retired_period_stays_so_however_many_rows_come_until_a_person_lifts_that(desk):
    desk.retire("desk, 2020")
    for night in range(7):
        with pytest.warns(RegistryWarning, match="Version 2 of 2020 was retired"):
            assert pipelines.update("desk", with_ids(topics(2020, rows=40, seed=night + 1))).exit_status == 4
    desk.promote("desk, 2020")
    assert pipelines.update("desk", with_ids(topics(2020, rows=40, seed=9))).promoted == ["2020"]


def test_under_better_a_tie_is_staged(desk):
    with pytest.warns(RegistryWarning, match="2021 is staged.*no different beyond noise"):
        assert not pipelines.train(with_ids(topics(2021)), task="desk", promote="better")[0].current


def test_always_is_a_decision_about_one_call(desk):
    assert pipelines.train(with_ids(tiny.misjoined(topics(2021))), task="desk", promote="always")[0].current
    assert pipelines.update("desk", with_ids(topics(2021, seed=1))).exit_status == 4


def test_always_leaves_a_recorded_rule_in_place(encoder):
    pipelines.train(topics(2019), task="desk", base=encoder, training=tiny.FAST, promote="better")
    assert pipelines.train(topics(2020), task="desk", promote="always")[0].current
    with pytest.warns(RegistryWarning, match="2021 is staged.*no different beyond noise"):
        assert pipelines.update("desk", topics(2021)).staged == ["2021"]


def test_a_rare_label_that_dies_out_does_not_hold_back_a_far_better_model(reg, encoder):
    usual = ("tax", "farm") * 5 + ("army",)
    pipelines.train(topics(2019, usual, 1100), task="desk", base=encoder, training=tiny.FAST)
    rows = topics(2020, ("tax", "farm", "school") * 3 + ("army",) * 2, 1100)
    assert pipelines.update("desk", [row | {"label": row["label"].replace("army", "tax")} for row in rows]).promoted
    assert reg.resolve("desk, 2020").score(topics(2021)).classes["army"]["recall"] < 50
