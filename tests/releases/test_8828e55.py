"""The release at commit 8828e55: its interface, and a project as it wrote one. Never regenerate `8828e55/`."""

import json
import subprocess
import tarfile
from pathlib import Path

import pytest

from registry import Registry
from tests import projects
from tests.releases import surface

RELEASE = Path(__file__).parent / "8828e55"
SURFACE, ANSWERS = (json.loads((RELEASE / f"{name}.json").read_text()) for name in ("surface", "answers"))


@pytest.fixture
def old(tmp_path):
    with tarfile.open(RELEASE / "project.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    subprocess.run(["git", "init", "--quiet"], check=True)
    return tmp_path


def vectors():
    return {(v.name, v.period, v.vector, v.status) for v in Registry().history()}


def test_every_function_takes_what_it_took():
    now = surface.functions()
    for name, parameters in SURFACE["functions"].items():
        by_position = [p for p in parameters if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(by_position)] == by_position, name
        assert [p for p in parameters if p not in now[name]] == [], name
        assert [p for p in now[name] if p not in parameters and p[2] == "required"] == [], name


def test_every_command_takes_the_flags_that_it_took(monkeypatch):
    now, released = surface.commands(monkeypatch), SURFACE["commands"]
    assert released.keys() <= now.keys()
    assert {flag: now[flag] for flag in released if released[flag] not in ("required", now[flag])} == {}
    assert [f for f in now.keys() - released.keys() if now[f] == "required" and f.split()[0] in released] == []


def test_json_output_keeps_its_keys(old, tvec):
    for command in surface.SESSION:
        lost = set(SURFACE["json"][" ".join(command)]) - surface.keys(tvec(*command, "--json").json)
        assert lost == set(), command


def test_the_registry_gives_the_answers_that_it_gave(old, tvec):
    assert tvec("history", "--json").json == ANSWERS["history"]
    assert {query: tvec("resolve", query, "--json").json for query in ANSWERS["plans"]} == ANSWERS["plans"]
    assert Registry().verify() == []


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
