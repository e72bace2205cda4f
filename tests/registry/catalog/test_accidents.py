"""Edits in MLflow, restored backups and lost databases."""

import os
import shutil
import time
from pathlib import Path

import pytest

from registry import Registry, RegistryError, RegistryWarning
from registry.values.index import Index
from tests import tiny

MODEL = "default.news.t5"
DATABASE = Path("mlruns/mlflow.db")


@pytest.fixture
def serving(add, reg):
    """2015 has a current version, 1, and a staged candidate, 2. 2014 and 2016 have one each."""
    first = add(0, 2015)
    add(1, 2015, promote=False)
    add(2, 2014)
    add(3, 2016)
    add(0, 2015, task="other")
    return first.vector


def state(registry):
    return [(v.name, v.period, v.vector, v.status, v.created, v.lineage) for v in registry.history()]


EDITS = {
    "alias removed": lambda c: c.delete_registered_model_alias(MODEL, "2015"),
    "alias misplaced": lambda c: c.set_registered_model_alias(MODEL, "2015", "3"),
    "version deleted": lambda c: c.delete_model_version(MODEL, "1"),
    "tag deleted": lambda c: c.delete_model_version_tag(MODEL, "1", "vector_details"),
    "tag spoilt": lambda c: c.set_model_version_tag(MODEL, "1", "vector_details", "[1"),
    "domain edited": lambda c: c.set_model_version_tag(MODEL, "1", "domain", "sport"),
    "period edited": lambda c: c.set_model_version_tag(MODEL, "1", "period", "2016"),
}


@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_that_is_no_choice_changes_no_answer_and_is_named_with_its_remedy(edit, serving, reg, client, tvec):
    before = state(reg)
    EDITS[edit](client)
    for query in ("news, 2014", "news, 2016", "other, 2015"):
        assert reg.resolve(query).plan.method == "exact"
    resolved = tvec("resolve", "news, 2015", "--json")
    assert resolved.json["terms"][0]["vector"] == serving
    assert ("`tvec recover`" in resolved.err) == edit.startswith(("alias", "version"))
    assert "`tvec recover`" in tvec("verify").out
    assert tvec("recover").code == 0
    assert client.get_model_version_by_alias(MODEL, "2015").source.endswith(serving)
    assert state(reg) == before
    assert reg.verify() == []


def test_a_blend_with_a_version_that_was_deleted_in_mlflow_stays_and_warns(add, reg, client):
    add(0, 2010)
    add(1, 2012)
    add(2, 2016)
    client.delete_model_version(MODEL, "2")
    with pytest.warns(RegistryWarning, match="alias 2012 .* was deleted"):
        assert [term.period for term in reg.resolve("news, 2014").plan.terms] == ["2012", "2016"]


def test_an_alias_that_was_moved_and_then_read_outlives_the_database(serving, reg, client):
    client.set_registered_model_alias(MODEL, "2015", "2")
    client.set_registered_model_alias(MODEL, "audited", "1")
    before = reg.history()
    DATABASE.unlink()
    assert Registry().recover() == before
    assert [(v.number, v.status, v.aliases) for v in before[1:3]] == [(1, "kept", ("audited",)), (2, "current", ())]


def test_a_restored_ledger_takes_from_mlflow_what_it_lacks(serving, reg, add):
    shutil.copytree("mlruns/store/ledgers", "backup")
    add(0, 2017)
    reg.retire("news, 2016")
    reg.promote("news, 2015@2")
    before = reg.history()
    shutil.rmtree("mlruns/store/ledgers")
    shutil.copytree("backup", "mlruns/store/ledgers")
    assert Registry().history() == before


def test_what_users_add_in_mlflow_is_theirs(serving, reg, client):
    before = state(reg)
    client.set_registered_model_tag(MODEL, "evidence.note", "see the wiki")
    client.set_model_version_tag(MODEL, "2", "reviewed", "yes")
    client.update_model_version(MODEL, "2", "Do not use before Monday.")
    client.create_model_version(MODEL, "s3://their/model")
    client.copy_model_version(f"models:/{MODEL}/1", "their.own.copy")
    assert state(reg) == before
    reg.promote("news, 2015@2")
    version = client.get_model_version(MODEL, "2")
    assert version.description == "Do not use before Monday."
    assert version.tags["reviewed"] == "yes"


LOSSES = {
    "database deleted": lambda c: DATABASE.unlink(),
    "all but the store deleted": lambda c: [path.unlink() for path in Path("mlruns").iterdir() if path.is_file()],
    "model deleted": lambda c: c.delete_registered_model("default.side.bert"),
    "model renamed": lambda c: c.rename_registered_model("default.side.bert", "mine"),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_the_store_alone_brings_the_catalog_back(loss, chain, tvec):
    import pipelines
    from registry.catalog.client import client_for

    chain.retire("side, 2012")
    pipelines.backtest("side", tiny.labelled(range(2013, 2016)), max_rows=20)
    before = state(chain)
    evidence = chain.evidence()
    LOSSES[loss](client_for(chain._location.catalog.uri))
    assert "tvec recover" in tvec("verify").out
    assert "tvec recover" in tvec("resolve", "side, 2014").err
    assert tvec("recover").code == 0
    shutil.rmtree("mlruns/store/ledgers")  # So that MLflow itself has to answer.
    again = Registry()
    assert state(again) == before
    assert again.evidence() == evidence
    assert again.verify() == []
    assert len(evidence) == 2


def test_a_restored_backup_is_no_rollback_and_the_next_write_mends_it(serving, reg, add, client):
    shutil.copy(DATABASE, "backup.db")
    candidate = reg.promote("news, 2015@2")
    reg.retire("news, 2016")
    shutil.copy("backup.db", DATABASE)
    with pytest.warns(RegistryWarning, match="lost the latest state"):
        assert reg.resolve("news, 2015").plan.terms[0].vector == candidate.vector
    add(1, 2016, task="other")
    assert [version.status for version in reg.history("news")] == ["current", "kept", "current", "retired"]
    assert client.get_registered_model(MODEL).aliases == {"2014": 3, "2015": 2}


def test_gc_needs_proof_even_when_the_ledgers_are_lost_too(serving, reg, add):
    objects = set(Path("mlruns/store").glob("[bm]*/*"))
    DATABASE.unlink()
    shutil.rmtree("mlruns/store/ledgers")
    assert "is missing" in reg.verify()[0].problem
    add(0, 2030, kind="lm")
    reg.retire("news, 2030")
    for path in objects:
        os.utime(path, (0, 0))
    assert len(reg.gc().files) == 1
    assert all(path.exists() for path in objects)
    with pytest.warns(RegistryWarning, match="No ledger names the objects"):
        reg.recover()


def test_gc_takes_a_blob_that_nothing_claims_only_once_it_is_stale(serving, reg):
    blob = Path("mlruns/store/blobs", reg._location.store.put_small_blob(b"left by a kill"))
    assert reg.gc().files == []
    os.utime(blob, (0, time.time() - 90_000))
    assert reg.gc().files == [f"blobs/{blob.name}"]


def test_a_long_lived_registry_follows_a_vector_that_is_collected_and_stored_anew(add, reg, finetunes):
    add(0, 2015)
    reg.resolve("news, 2015").save("first")
    other = Registry()
    other.retire("news, 2015")
    other.gc()
    add(0, 2015, to=other, codec="zstd")
    tiny.assert_same_weights(reg.resolve("news, 2015").model, tiny.load(finetunes[0]), tolerance=0)


def test_a_wait_for_the_lock_is_bounded(serving, reg, monkeypatch):
    monkeypatch.setenv("TVEC_LOCK_SECONDS", "0.1")
    with reg._location.store.lock(), pytest.raises(RegistryError, match="Another writer has held the lock"):
        reg.retire("news, 2015")


def test_nothing_that_grows_is_a_tag_and_a_wedged_registry_works_again(add, reg, client):
    """An earlier release left this journal, and MLflow refused its tag at every later write."""
    version = add(0, 2015)
    catalog = reg._location.catalog
    large = version.but(
        period="2016", number=None, lineage={"parameters": {"labels": [f"{n:055}" for n in range(2000)]}}
    )
    (journal := catalog.root / "journal.json").write_bytes(Index(format=1, versions=(large,)).sealed())
    reg.retire("news, 2015")
    assert not journal.exists()
    assert max(len(text) for v in client.search_model_versions() for text in v.tags.values()) < 500
    shutil.rmtree(catalog.root / "store/ledgers")
    assert reg.gc().files == []
    assert Registry(catalog.root).list()[0].lineage == large.lineage


def test_a_change_that_mlflow_refuses_counts_and_blocks_no_other(add, reg, client):
    version = add(0, 2015)
    with pytest.warns(RegistryWarning, match="does not show it"), reg._location.editing() as (index, commit):
        commit(index.with_versions([version.but(period="2016", number=None, created="x" * 200_000)]))
    with pytest.warns(RegistryWarning, match="does not show it"):
        add(1, 2017, task="other")
    assert [v.period for v in reg.list()] == ["2015", "2016", "2017"]
    assert client.get_registered_model("default.other.t5").aliases == {"2017": 1}
