"""`format-1/` is a registry as the first release wrote it. Never regenerate it: every release has to open it."""

import hashlib
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from registry import Registry
from registry.values.index import Index
from tests import tiny

FIXTURE = Path(__file__).parent / "format-1"


@pytest.fixture
def old(tmp_path):
    folder = shutil.copytree(FIXTURE / "registry", tmp_path / "old")
    with closing(sqlite3.connect(folder / "mlflow.db")) as connection:
        connection.executescript((FIXTURE / "mlflow.sql").read_text())
    return Registry(folder)


def test_the_catalog_and_the_pushed_index_open_whole(old):
    wanted = [("2012", "current"), ("2014", "retired"), ("2014", "current"), ("2016", "current")]
    assert [(version.period, version.status) for version in old.history()] == wanted
    pushed = Index.unseal((FIXTURE / "index.json").read_bytes(), "index.json", "")
    assert [v.but(number=None) for v in old.history()] == list(pushed.versions)
    assert old.verify() == []
    assert old.resolve("news, 2030").plan.evidence.id == pushed.evidence[0].id


def test_a_plan_over_raw_zstd_and_lora_builds_the_same_model(old):
    found = old.build(FIXTURE / "plan.json")
    torch.testing.assert_close(
        load_file(found.save("out") / "model.safetensors"), load_file(FIXTURE / "expected.safetensors")
    )
    likelihoods = tiny.label_likelihoods(Path("out"), f"{found.task.prompt}w1", ["left", "right"])
    assert found.predict_proba(["w1"]) == [pytest.approx(likelihoods, abs=1e-4)]


def test_it_can_still_be_changed(old):
    old.retire("news, 2016")
    assert [version.period for version in old.list()] == ["2012", "2014"]


def test_ids_are_what_the_docs_say():
    def sha256(value):
        return hashlib.sha256(json.dumps(value, sort_keys=True, separators=(",", ":")).encode()).hexdigest()

    paths = list(FIXTURE.glob("registry/store/manifests/*.json"))
    assert len(paths) == 5
    for path in paths:
        fields = json.loads(path.read_text())
        assert fields.pop("checksum") == sha256(fields)
        identity = {"tensors": {name: [t["dtype"], t["shape"], t["sha256"]] for name, t in fields["stored"].items()}}
        if fields["base"]:
            identity |= {name: fields[name] for name in ("base", "weights", "ties", "settings", "vocabulary", "task")}
            identity["files"] = {name: file["meaning"] for name, file in fields["files"].items()}
        assert sha256(identity) == path.stem


def test_it_gains_a_ledger_by_being_read(old, tmp_path):
    before = old.history()
    evidence = old.evidence()
    (tmp_path / "old/mlflow.db").unlink()
    assert Registry("old").recover() == before
    assert Registry("old").evidence() == evidence


def test_a_write_gives_its_models_the_present_tags_and_mends_an_edited_one(old):
    client = old._location.catalog.client
    before = old.history()
    evidence = old.evidence()
    client.delete_model_version_tag(before[0].name, "1", "base_id")
    assert old.resolve("news, 2012").plan.base == before[0].base
    assert "edited in MLflow" in old.verify()[0].problem
    old.recover()
    assert client.get_model_version(before[0].name, "1").tags.keys() == {"period", "domain", "task", "vector_details"}
    assert client.get_registered_model(before[0].name).tags["time_vectors_format"] == "4"
    assert old.history() == before
    assert old.evidence() == evidence
