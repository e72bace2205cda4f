"""Each release's interface, and a project as it wrote one. Never regenerate a release's folder."""

import subprocess
from pathlib import Path

import pytest

import pipelines
from registry import Registry
from tests import projects, tiny
from tests.releases import surface

every_release = pytest.mark.parametrize("release", surface.SESSIONS)
first, second = (pytest.mark.parametrize("release", [name]) for name in surface.SESSIONS)
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used")


@pytest.fixture
def old(release, tmp_path):
    surface.unpack(release, tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    return tmp_path


def vectors():
    return {(v.name, v.period, v.vector, v.status) for v in Registry().history()}


@every_release
def test_every_function_takes_what_it_took(release):
    now = surface.functions()
    for name, parameters in surface.pinned(release, "surface")["functions"].items():
        by_position = [p for p in parameters if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(by_position)] == by_position, name
        assert [p for p in parameters if p not in now[name]] == [], name
        assert [p for p in now[name] if p not in parameters and p[2] == "required"] == [], name


@every_release
def test_every_command_takes_the_flags_that_it_took(release, monkeypatch):
    now, released = surface.commands(monkeypatch), surface.pinned(release, "surface")["commands"]
    assert released.keys() <= now.keys()
    assert {flag: now[flag] for flag in released if released[flag] not in ("required", now[flag])} == {}
    assert [f for f in now.keys() - released.keys() if now[f] == "required" and f.split()[0] in released] == []


@every_release
def test_json_output_keeps_its_keys(release, old, tvec):
    for command in surface.SESSIONS[release]:
        lost = set(surface.pinned(release, "surface")["json"][" ".join(command)]) - surface.keys(
            tvec(*command, "--json").json
        )
        assert lost == set(), command


@every_release
def test_the_registry_gives_the_answers_that_it_gave(release, old, tvec):
    answers = surface.pinned(release, "answers")
    assert tvec("history", "--json").json == answers["history"]
    assert {query: tvec("resolve", query, "--json").json for query in answers["plans"]} == answers["plans"]
    assert Registry().verify() == []


@first
def test_dvc_repro_keeps_the_vectors_and_trains_only_a_new_period(old):
    before, pipeline = vectors(), Path("dvc.yaml").read_text()
    assert projects.repro(old) == []
    params = Path("params.yaml").read_text()
    Path("params.yaml").write_text(params.replace("- '2012'\n    - '2014'", "- '2012'\n    - '2013'\n    - '2014'"))
    assert [name for name in projects.repro(old) if name.startswith(("train", "variant", "base"))] == [
        "train-side@2013"
    ]
    assert [(name, period, status) for name, period, _, status in vectors() - before] == [
        ("tiny.side.base", "2013", "current")
    ]
    assert before < vectors()
    assert "parent" not in Registry().show("side, 2013")["lineage"]
    assert Path("dvc.yaml").read_text() == pipeline


@second
def test_its_evidence_and_its_models_are_what_they_were(release, old, tvec):
    answers = surface.pinned(release, "answers")
    assert tvec("evidence", "--json").json == answers["evidence"]
    for query, rows in answers["probabilities"].items():
        assert Registry().resolve(query).predict_proba(answers["texts"]) == [pytest.approx(r, abs=1e-5) for r in rows]


@second
def test_a_projects_chain_goes_on_from_its_last_vector(old, warm_stages):
    before, params = vectors(), Path("params.yaml").read_text()
    Path("params.yaml").write_text(params.replace("- '2014'", "- '2014'\n    - '2015'"))
    log = projects.dvc(old, "repro")
    assert [f"Training {year}:" in log for year in range(2012, 2016)] == [False, False, False, True]
    assert [(period, status) for _, period, _, status in vectors() - before] == [("2015", "current")]
    *_, parent, new = Registry().list("side")
    assert (before < vectors(), new.parent) == (True, parent.vector)


@second
def test_the_call_that_trained_a_series_trains_nothing_again(old):
    before = vectors()
    pipelines.train(
        "desk.jsonl", task="desk", base="base", by="quarter", periods=["2020-Q1", "2020-Q3", "2021-Q1"],
        input_tokens=24, data={"columns": {"date": "when", "text": "body"}},
        labels={"Left": "port", "Right": "starboard"},
        training=tiny.FAST | {"method": "full", "learning_rate": 0.002},
    )  # fmt: skip
    assert vectors() == before
