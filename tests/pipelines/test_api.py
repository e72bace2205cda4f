"""Training from Python, and vectors that build on each other."""

import json
from pathlib import Path

import datasets
import pandas
import pytest
import torch
from safetensors.torch import load_file

import pipelines
from pipelines.project.yaml_files import read_yaml, to_yaml
from registry import Registry, RegistryError, RegistryWarning
from registry.data.reader import Reader
from registry.tasks.encoded import Encoded
from tests import projects, tiny

ROWS = tiny.labelled(range(2012, 2016))


@pytest.fixture
def train(encoder):
    return lambda rows, **keys: pipelines.train(rows, **{"task": "side", "base": encoder, "training": tiny.FAST} | keys)


def ids(versions):
    return {version.period: version.vector for version in versions}


@pytest.mark.parametrize(
    "form",
    [
        lambda rows: pandas.DataFrame(rows[::-1]).astype({"date": "datetime64[ns]", "label": "category"}),
        lambda rows: datasets.Dataset.from_list(rows).class_encode_column("label"),
        lambda rows: tiny.write_jsonl(Path("rows.jsonl"), rows),
    ],
    ids=["DataFrame", "Dataset", "path"],
)
def test_every_form_of_table_gives_the_vectors_of_a_list(form, train, chain, new_registry, tmp_path):
    Path("params.yaml").write_text("an: [unrelated, broken file")
    versions = train(form(ROWS[:480]), registry=new_registry(tmp_path / "other"))
    assert ids(versions) == ids(chain.list()[:2])
    assert list(versions.to_frame()["period"]) == ["2012", "2013"]
    assert "current" in repr(versions)


def test_dvc_repro_gives_the_same_vectors_and_trains_only_what_changed(chain, encoder, tvec, warm_stages):
    def set_periods(*periods):
        fields = read_yaml(Path("new/params.yaml"))
        fields["training"] |= tiny.FAST
        fields["tasks"]["side"]["periods"] = list(periods)
        Path("new/params.yaml").write_text(to_yaml(fields))

    tiny.write_jsonl(Path("rows.jsonl"), ROWS)
    assert tvec("init", "new", "--data", "rows.jsonl", "--task", "side", "--base", encoder).code == 0
    set_periods("2012", "2013")
    projects.dvc("new", "repro")
    set_periods("2012", "2013", "2014")
    log = projects.dvc("new", "repro")
    assert [f"Training {year}" in log for year in (2012, 2013, 2014)] == [False, False, True]
    assert ids(Registry("new/mlruns").list()) == ids(chain.list()[:3])


@pytest.mark.parametrize("rows", [range(2012, 2017), [2016]], ids=["all the rows", "the new rows alone"])
def test_one_more_period_trains_only_that_period(rows, train, chain, capfd):
    before = chain.list()
    every = tiny.labelled(range(2012, 2017))
    train([row for row in every if int(row["date"][:4]) in rows])
    assert {line[:13] for line in capfd.readouterr().err.splitlines() if line.startswith("Training")} == {
        "Training 2016"
    }
    assert [(v.vector, v.number) for v in chain.history()[:4]] == [(v.vector, v.number) for v in before]
    assert [version.parent for version in chain.list()] == [None, *(version.vector for version in before)]


def test_changing_a_period_trains_its_descendants_again_and_says_so(train, chain, capfd):
    before = ids(chain.list())
    after = ids(train([*ROWS, *tiny.labelled([2014], 30, seed=5)]))
    assert [after[year] == before[year] for year in before] == [True, True, False, False]
    said = capfd.readouterr().err
    assert "Training 2014 again: its data has changed." in said
    assert "Training 2015 again: the vector that it starts from has changed." in said


@pytest.mark.parametrize(("method", "file"), [("lora", "adapter_model.safetensors"), ("full", "model.safetensors")])
def test_a_link_starts_from_its_parents_very_weights(method, file, bases, tmp_path):
    """AdamW's first step moves no weight by more than the learning rate."""
    training = {"start": "previous", "method": method, "learning_rate": 1e-3, "max_examples": 8}
    fields = projects.params(bases["gpt2"], lm={"periods": projects.YEARS, "training": training})
    project = projects.run_stages(projects.write(tmp_path, fields), until="train")
    first, second, third = (load_file(project.vectors("lm") / year / file) for year in projects.YEARS)

    def distance(a, b):
        return max(float((a[name] - b[name]).abs().max()) for name in a)

    assert distance(first, second) == pytest.approx(1e-3, rel=0.01) == distance(second, third)
    assert distance(first, third) == pytest.approx(2e-3, rel=0.01)
    assert all(isinstance(third[name], torch.Tensor) and third[name].shape == first[name].shape for name in first)


def test_replayed_rows_are_trained_on(train, reg):
    first, second = train(ROWS[:480], training=tiny.FAST | {"replay": 0.5})
    plain = train(ROWS[:480], training=tiny.FAST, task="other")[1]
    assert second.lineage["examples"] == pytest.approx(1.5 * plain.lineage["examples"], abs=2)
    assert second.parent == first.vector


def test_stray_rows_make_no_period(train, chain, tvec, encoder):
    rows = [*ROWS, *tiny.labelled([2019], 2)]
    with pytest.warns(RegistryWarning, match=r"Left out.*2019 \(2\)"):
        assert list(ids(train(rows))) == ["2012", "2013", "2014", "2015"]
    done = tvec("init", "new", "--data", tiny.write_jsonl(Path("rows.jsonl"), rows), "--base", encoder, "--json")
    assert done.json["tasks"] == {"classify": ["2012", "2013", "2014", "2015"]}
    assert "2019 (2)" in done.err


def test_a_model_that_gives_one_answer_is_flagged_and_staged(train, reg, tvec):
    rows = [row | {"label": "Left" if number % 8 else "Right"} for number, row in enumerate(ROWS[:240])]
    with pytest.warns(RegistryWarning, match="2012 is staged, not promoted. It gives the same answer"):
        (version,) = train(rows, training={"learning_rate": 1e-7, "head_learning_rate": 1e-3, "balance": False})
    assert not version.current
    assert "same answer" in tvec("history").out
    assert "same answer" in tvec("show", "side, 2012@1").out
    assert 'tvec promote "side, 2012@1"' in tvec("resolve", "side").error
    with pytest.warns(RegistryWarning, match="Left out 199 of 240 rows"):
        assert reg.resolve("side, 2012@1").score(rows).flags == ("It gives the same answer for every text.",)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"training": {"epoch": 2}}, "Did you mean 'epochs'"),
        ({"experiments": ["soups"]}, "is for projects"),
        ({"variants": ["online"]}, "is for projects"),
        ({"by": "decade"}, "cannot be split by 'decade'"),
        ({"text": "body"}, "Write columns={'text': ...}"),
    ],
)
def test_a_mistake_is_named_before_any_training(keys, message, train):
    with pytest.raises(RegistryError, match=message):
        train(ROWS, **keys)
    assert list(Path().glob("mlruns*")) == []


def test_a_first_call_that_fails_in_training_registers_nothing_and_can_be_mended(train):
    with pytest.raises(RegistryError, match="is an encoder, which can classify but not do lm"):
        train(ROWS, kind="lm")
    assert list(Path().glob("mlruns*")) == [Path("mlruns-rows")]
    assert train(ROWS[:240])[0].score > 85


def test_a_result_says_the_same_as_json_as_a_frame_and_in_print(chain):
    found = pipelines.backtest("side", ROWS, max_rows=20)
    plain = json.loads(json.dumps(found.to_dict()))
    frame = found.to_frame()
    for scope in ("gap", "future"):
        stored = {row["method"]: (row["score"], row["gain"][0]) for row in plain[scope]["details"]["table"]}
        assert {row.method: (row.score, row.gain) for row in frame[frame.hidden_as == scope].itertuples()} == stored
        assert stored["commonest label"][0] < 45 < 90 < stored["hidden vector"][0]
        assert stored["nearest"][1] == 0
        assert f"{stored['commonest label'][0]:.1f} (" in str(found)


def test_a_label_stays_text_in_a_notebook(train, reg):
    rows = [row | {"label": f"<b>{row['label']}"} for row in ROWS[:240]]
    train(rows)
    page = reg.resolve("side, 2012").score([row | {"text": f"w9 {row['text']}"} for row in rows])._repr_html_()
    assert "&lt;b&gt;Left" in page
    assert "<b>" not in page


def test_train_reads_its_table_once_and_runs_each_held_out_row_once(train, reg, monkeypatch):
    reads = []
    texts = []
    batches = Reader.batches
    logits = Encoded.logits
    monkeypatch.setattr(Reader, "batches", lambda *a, **k: reads.append(1) or batches(*a, **k))
    monkeypatch.setattr(
        Encoded, "logits", lambda own, runner: texts.extend(map(tuple, own.sources)) or logits(own, runner)
    )
    train(ROWS[:240], kind="classification", promote="better")
    assert len(reads) == 1
    assert 30 < len(texts) == len(set(texts))
