"""Versions, and their life in MLflow."""

import shutil
from pathlib import Path

import mlflow
import pandas
import pytest
import torch
from packaging.requirements import Requirement

from registry import Registry, RegistryError, RegistryWarning
from tests import crowd, tiny

MODEL = "default.news.t5"


def current(reg, period=2015):
    return reg.resolve("news", period).plan.terms[0].vector


def test_new_weights_make_a_version_and_old_ones_come_back(add, reg):
    first = add(0, 2015)
    second = add(1, 2015)
    assert [(v.number, v.status) for v in reg.history()] == [(1, "kept"), (2, "current")]
    before = reg.history()
    assert add(1, 2015) == second
    assert reg.history() == before
    assert add(0, 2015).number == 1
    assert current(reg) == first.vector
    assert len(reg.history()) == 2


def test_a_staged_candidate_waits_for_its_promotion(add, reg, tvec):
    first = add(0, 2015)
    candidate = add(1, 2015, promote=False)
    assert current(reg) == first.vector
    assert tvec("promote", "news, 2015", "--json").json["vector"] == candidate.vector == current(reg)
    assert tvec("promote", "news, 2015", "--version", "1", "--json").json["vector"] == first.vector == current(reg)
    assert "There is no version '7'" in tvec("promote", "news, 2015@7").error


def test_a_plan_builds_until_its_vector_is_retired_and_collected(add, reg, tvec, finetunes):
    add(0, 2015)
    plan = reg.resolve("news, 2015").plan
    add(1, 2015)
    assert tvec("gc", "--json").json["files"] == []
    assert tvec("retire", "news, 2015@1", "--json").json["status"] == "retired"
    dry = tvec("gc", "--dry-run", "--json").json
    assert len(dry["files"]) == 2
    tiny.assert_same_weights(reg.build(plan).model, tiny.load(finetunes[0]), tolerance=0)
    assert reg.gc().bytes == dry["bytes"]
    assert reg.verify() == []
    for attempt in (lambda: reg.build(plan).model, lambda: reg.promote("news, 2015@1")):
        with pytest.raises(RegistryError, match="retired and collected"):
            attempt()
    assert add(0, 2015).status == "current"
    tiny.assert_same_weights(reg.build(plan).model, tiny.load(finetunes[0]), tolerance=0)


def test_a_vector_that_another_period_uses_is_not_collected(add, reg):
    add(0, 2015)
    add(0, 2016)
    reg.retire("news, 2015")
    assert reg.gc().files == []


def test_diff_matches_torch(add, bases, finetunes, tvec, tmp_path, reg):
    adapters = [tiny.save_adapter(bases["t5"], tmp_path / str(seed), seed, r=seed) for seed in (2, 3)]
    folders = dict(zip((2015, 2016, 2017), (finetunes[0], *adapters), strict=True))
    base = dict(tiny.load(bases["t5"]).named_parameters())
    deltas = {}
    for period, folder in folders.items():
        reg.add(folder, task="news", period=period, base=bases["t5"])
        state = tiny.weights64(bases["t5"], folder)
        deltas[period] = {name: (state[name] - tensor.detach()).flatten() for name, tensor in base.items()}
    for pair in ((2015, 2016), (2016, 2017)):
        found = tvec("diff", *(f"news, {period}" for period in pair), "--json").json
        for row, part in ((found, ""), (found["groups"]["attention"], "Attention.")):
            a, b = (torch.cat([t for name, t in deltas[period].items() if part in name]) for period in pair)
            assert row["cosine"] == pytest.approx(float(torch.cosine_similarity(a, b, 0)), abs=1e-6)
            assert [*row["norms"], row["distance"]] == pytest.approx([float(t.norm()) for t in (a, b, a - b)], rel=1e-5)


def test_mlflow_holds_the_names_and_an_alias_moved_there_is_obeyed(add, reg, client):
    first = add(0, 2015)
    _ = add(1, 2015)
    version = client.get_model_version(MODEL, "1")
    assert {"domain": "default", "task": "news", "period": "2015"}.items() <= version.tags.items()
    assert version.source == f"tvec://vectors/{first.vector}"
    exec(version.description.split("```")[1].removeprefix("python"), pasted := {})
    assert pasted["found"].plan.terms[0].vector == first.vector != current(reg)
    client.set_registered_model_alias(MODEL, "2015", "1")
    client.set_registered_model_alias(MODEL, "champion", "2")
    assert current(reg) == first.vector


def test_pyfunc_predicts_from_a_moved_registry(add, reg, tmp_path, monkeypatch):
    add(0, 2014, labels=tiny.WORDS[10:40])
    texts = [row["text"] for row in tiny.corpus([2014], 5)]
    wanted = reg.resolve("news, 2014").predict(texts)
    moved = shutil.move(tmp_path / "mlruns", tmp_path / "my 100% moved registry")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Registry(moved)._location.catalog.uri)
    assert mlflow.pyfunc.load_model(f"models:/{MODEL}@2014").predict(texts) == wanted
    assert not (tmp_path / "mlruns").exists()


@pytest.fixture
def uri(chain, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", chain._location.catalog.uri)
    return "models:/default.side.bert@2014"


def test_a_model_has_a_signature_an_example_and_its_requirements(uri):
    signature = mlflow.models.get_model_info(uri).signature
    assert (signature.inputs.input_types(), signature.outputs.input_types()) == ([mlflow.types.DataType.string],) * 2
    model = mlflow.pyfunc.load_model(uri)
    assert model.predict(model.input_example)[0] in ("Left", "Right")
    names = [
        Requirement(line).name for line in Path(mlflow.pyfunc.get_model_dependencies(uri)).read_text().splitlines()
    ]
    assert {"time-vectors", "torch", "transformers"} <= set(names)


def test_pyfunc_gives_probabilities_on_request_and_never_reads_another_column(uri, chain):
    texts = ["w0 w1", "w30 w31"]
    model = mlflow.pyfunc.load_model(uri)
    wanted = [pytest.approx(row, abs=1e-5) for row in chain.resolve("side", 2014).predict_proba(texts)]
    for given in (texts, {"text": texts}, pandas.DataFrame({"text": texts})):
        assert model.predict(given, params={"probabilities": True}) == wanted
    with pytest.raises(RegistryError, match="Put `text` first"):
        model.predict(pandas.DataFrame({"id": ["1", "2"], "text": texts}))


def test_the_models_page_lists_the_aliases_that_load(add, reg, client):
    add(0, "2005-2006")
    add(1, 2007, promote=False)
    client.update_registered_model(MODEL, client.get_registered_model(MODEL).description + "\n\nOurs.")
    add(2, 2008)
    assert client.get_registered_model(MODEL).description.endswith("one of: `2008`, `2005-2006`.\n\nOurs.")


def test_a_name_with_quotes_and_markup_stays_text(add, reg, client):
    name = "<b>O'Brien\"; DROP TABLE runs; --"
    add(0, 2015, task=name, domain="Économie")
    assert reg.resolve(task=name, period=2015).plan.task == "bobriendroptableruns"
    assert [model.name for model in client.search_registered_models()] == ["économie.bobriendroptableruns.t5"]


@pytest.mark.timed
def test_five_thousand_vectors(reg):
    crowd.fill(reg._location.catalog.uri)
    assert crowd.planning_seconds(reg) < 0.1


@pytest.mark.parametrize("fate", ["deleted", "moved", "restored"])
def test_a_folder_that_is_replaced_under_a_running_program_gets_the_next_write(add, reg, tmp_path, fate):
    folder = reg._location.catalog.root
    old = tmp_path / "old"
    add(0, 2015)
    folder.rename(old)
    if fate == "deleted":
        shutil.rmtree(old)
    if fate == "restored":
        shutil.copytree(old, folder)
    add(1, 2016)
    assert [v.period for v in Registry(folder).history()] == (["2015", "2016"] if fate == "restored" else ["2016"])
    if fate != "deleted":
        assert [v.period for v in Registry(old).history()] == ["2015"]


def test_a_checkpoint_of_another_base_is_staged(reg, add, bases, tmp_path):
    first = add(0, 2015)
    tiny.model("t5", seed=7).save_pretrained(tmp_path / "other")
    with pytest.warns(RegistryWarning, match="is staged, not promoted"):
        wrong = reg.add(tmp_path / "other", task="news", period=2015, base=bases["t5"])
    assert not wrong.current
    assert reg.list() == [first]


def test_a_finetune_that_moved_far_from_its_own_base_goes_live(reg, bases, tmp_path):
    far = tiny.save_finetune(bases["gpt2"], tmp_path / "far", 0, size=0.025)
    assert reg.add(far, task="news", period=2015, base=bases["gpt2"]).current
