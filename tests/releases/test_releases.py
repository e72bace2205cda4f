"""A project as each release wrote one. Never regenerate a release's folder."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import pipelines
from pipelines.cli.stages import stage
from pipelines.project.layout import Project
from pipelines.series.opening import looking_at
from registry import Registry, RegistryWarning
from registry.api import backend_of
from registry.planning.query import Query
from registry.values.period import Period
from tests import projects, tiny
from tests.releases import surface

RELEASES = ("8828e55", "108fb9e", "80364e2", "206c760")
every_release = pytest.mark.parametrize("release", RELEASES)
first, second, third, fourth = (pytest.mark.parametrize("release", [name]) for name in RELEASES)
later_releases = pytest.mark.parametrize("release", RELEASES[1:])
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used")
DROPPED_KEYS = re.compile(r"\.details\.text_|\.coefficients\[\]")
"""Those of placing a period by its text, and those that only some methods have."""


@pytest.fixture
def old(release, tmp_path):
    surface.unpack(release, tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    return tmp_path


def trained(log):
    return re.findall(r"Training (\S+): ", log)


def rows_in(*names):
    return [json.loads(line) for name in names for line in Path(name).read_text().splitlines()]


def vectors():
    return {(v.name, v.period, v.vector, v.status) for v in Registry().history()}


@pytest.mark.parametrize("release", surface.SESSIONS)
def test_json_output_keeps_its_keys(release, old, tvec):
    for command in surface.SESSIONS[release]:
        lost = set(surface.pinned(release, "surface")["json"][" ".join(command)]) - surface.keys(
            tvec(*command, "--json").json
        )
        assert [key for key in lost if not DROPPED_KEYS.search(key)] == [], command


@every_release
def test_the_registry_gives_the_answers_that_it_gave(release, old, tvec):
    answers = surface.pinned(release, "answers")
    assert tvec("history", "--json").json == surface.with_present_names(answers["history"])
    for query, plan in answers["plans"].items():
        was_the_default = plan["method"] == "recent" and not plan["evidence"]
        found = tvec("resolve", query, "--json", *(["--method", "recent"] if was_the_default else [])).json
        assert surface.as_released(found) == plan
    assert Registry().verify() == []


@first
def test_dvc_repro_keeps_the_vectors_and_trains_only_a_new_period(old, warm_stages):
    before = vectors()
    pipeline = Path("dvc.yaml").read_text()
    assert projects.repro(old) == []
    params = Path("params.yaml").read_text()
    Path("params.yaml").write_text(params.replace("- '2012'\n    - '2014'", "- '2012'\n    - '2013'\n    - '2014'"))
    assert trained(projects.dvc(old, "repro")) == ["2013"]
    assert [(name, period) for name, period, _, _ in vectors() - before] == [("tiny.side.base", "2013")]
    assert before < vectors()
    assert "parent" not in Registry().show("side, 2013@3")["lineage"]
    assert Path("dvc.yaml").read_text() == pipeline


@later_releases
def test_its_evidence_and_its_models_are_what_they_were(release, old, tvec):
    answers = surface.pinned(release, "answers")
    assert tvec("evidence", "--json").json == answers["evidence"]
    for query, rows in answers["probabilities"].items():
        assert Registry().resolve(query).predict_proba(answers["texts"]) == [pytest.approx(r, abs=1e-5) for r in rows]


@later_releases
def test_a_projects_chain_goes_on_from_its_last_vector(old, warm_stages):
    before = vectors()
    params = Path("params.yaml").read_text()
    Path("params.yaml").write_text(
        params.replace("- '2014'", "- '2014'\n    - '2015'", 1).replace('"2014"', '"2014", "2015"')
    )
    assert trained(projects.dvc(old, "repro")) == ["2015"]
    assert [(period, status) for _, period, _, status in vectors() - before] == [("2015", "current")]
    *_, parent, new = Registry().list("side")
    assert before < vectors()
    assert new.parent == parent.vector


@second
def test_the_call_that_trained_a_series_trains_nothing_again(old):
    before = vectors()
    pipelines.train(
        "desk.jsonl",
        task="desk",
        base="base",
        by="quarter",
        periods=["2020-Q1", "2020-Q3", "2021-Q1"],
        input_tokens=24,
        data={"columns": {"date": "when", "text": "body"}},
        labels={"Left": "port", "Right": "starboard"},
        training=tiny.FAST | {"method": "full", "learning_rate": 0.002},
    )
    assert vectors() == before


@every_release
@pytest.mark.filterwarnings("ignore:(side|lm) .* is staged")
def test_init_writes_out_the_settings_that_a_project_had_and_nothing_is_trained_again(old, tvec, new_registry, capfd):
    """The registry is new, as in a fresh clone, so only the outputs can tell what was trained."""
    in_service = (version for version in Registry().history() if version.current or version.origin.staged)
    before = {version.vector for version in in_service if version.task in Project().params.tasks}
    settings = {entry: Project().task_with_defaults(entry) for entry in Project().params.tasks}
    assert tvec("init", ".").code == 0
    assert not re.search("edition|label_case", Path("params.yaml").read_text())
    assert {entry: Project().task_with_defaults(entry) for entry in settings} == settings
    shutil.rmtree("mlruns")
    new_registry(old / "mlruns")
    shutil.rmtree("outputs/splits")
    for entry in settings:
        stage("split", entry)
    stage("register")
    assert trained(capfd.readouterr().err) == []
    assert {vector for _, _, vector, _ in vectors()} == before


@second
def test_a_series_of_the_first_edition_goes_on_with_its_settings(old):
    before = Registry().list("desk")
    columns = {"date": "when", "text": "body"}
    known = [row for row in rows_in("desk.jsonl") if any(v.span.contains(Period.parse(row["when"])) for v in before)]
    assert pipelines.update("desk", known, columns=columns).periods == []
    new = [{"when": "2022-02-01", "body": row["text"], "label": row["label"]} for row in tiny.labelled([2011], seed=3)]
    assert pipelines.update("desk", new, columns=columns).promoted == ["2022-Q1"]
    assert Registry().list("desk")[-1].parent == before[-1].vector
    had, has = (version.origin.parameters for version in Registry().list("desk")[-2:])
    assert {name for name in had if had[name] != has[name]} == {"period", "parent"}


@third
def test_an_amended_and_relabelled_series_takes_its_whole_table_and_trains_nothing(old):
    before = vectors()
    table = rows_in("desk.jsonl", "late.jsonl")
    assert pipelines.update("desk", table, whole=True).periods == []
    assert vectors() == before
    late = [{"when": "2020", "body": row["text"], "label": row["label"]} for row in tiny.topics(2020, rows=40, seed=2)]
    assert [(period.action, period.status) for period in pipelines.update("desk", late).periods] == [
        ("retrain", "promoted")
    ]
    assert Registry().resolve("desk, 2020").task.labels == ("Defence", "School", "Tax")


@third
def test_gc_moves_fingerprints_out_of_the_store_and_nothing_is_lost(old):
    def behaviour():
        found = Registry().resolve("desk, 2023")
        with pytest.warns(RegistryWarning, match="Left out"):
            return found.score("desk.jsonl").rows, found.predict(["w0 w1 w30", "w30"], min_accuracy=0.9)

    before = behaviour()
    assert before[0] < 0.25 * len(rows_in("desk.jsonl"))
    assert before[1][0] == "Tax"
    for path in Path("mlruns/store/blobs").iterdir():
        os.utime(path, (0, 0))
    Registry().gc()
    assert behaviour() == before
    stored = [path for folder in ("blobs", "ledgers") for path in Path("mlruns/store", folder).iterdir()]
    assert [path for path in stored if re.search(rb'"(packed|words)":[\["{]', path.read_bytes())] == []


@fourth
def test_its_batches_labels_and_kept_rows_are_what_they_were(release, old, tvec):
    answers = surface.pinned(release, "answers")
    assert tvec("batches", "desk", "--json").json == answers["batches"]
    assert tvec("labels", "desk", "--json").json == answers["labels"]
    with looking_at(backend_of(None), Query("desk")) as series:
        kept = series.rows().table
    assert len(kept) == answers["kept_rows"]
    assert not kept["text"].isin(row["text"] for row in rows_in("erased.jsonl")).any()


@fourth
def test_a_rollback_and_a_staged_version_stand_and_nothing_is_trained(old, capfd):
    before = vectors()
    assert pipelines.update("desk", "desk.jsonl").trained == []
    assert vectors() == before
    assert trained(capfd.readouterr().err) == []


@fourth
def test_a_series_that_was_cut_to_2000_rows_stays_so_and_a_new_one_is_not(old, capfd):
    before = vectors()
    pipelines.train("texts.jsonl", task="news")
    assert vectors() == before
    assert trained(capfd.readouterr().err) == []
    first, _ = pipelines.train("texts.jsonl", task="more", kind="lm", base="gpt2", promote="always")
    assert Registry().list("news")[0].origin.rows == 2000 < first.origin.rows
    assert "Training will take roughly 1 minute" in capfd.readouterr().err


@fourth
def test_dvc_repro_trains_nothing_after_an_edit_that_changes_no_setting(old, warm_stages, tvec):
    before = vectors()
    Path("params.yaml").write_text(Path("params.yaml").read_text() + "domain: default\n")
    assert trained(projects.dvc(old, "repro")) == []
    assert tvec("init", ".").code == 0
    assert Project().task("lm").data.max_rows.train == 2000
    assert trained(projects.dvc(old, "repro")) == []
    assert vectors() == before
