"""Rows, files and models that are unusual, and must give the right result or a clear refusal."""

import gc
import os
import random
import re
import resource
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import transformers

import pipelines
from pipelines.project.yaml_files import read_yaml
from pipelines.scoring.baselines import TFIDF
from pipelines.training.learner import Learner
from registry import Plan, RegistryError
from registry.catalog.ledger import Ledger
from registry.data.tables.read import read_table
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore:The vector used", "ignore:Thin")
QUICK = {"training": {"epochs": 1}, "promote": "always"}


def test_true_and_1_are_one_label(reg, encoder):
    def rows(year, convert):
        return [row | {"label": convert(row["label"] == "Left")} for row in tiny.labelled([year])]

    pipelines.train(rows(2020, bool), task="side", base=encoder, training=tiny.FAST)
    assert pipelines.update("side", rows(2021, int)).promoted == ["2021"]
    assert reg.resolve("side").task.labels == ("False", "True")


def test_a_stored_plan_still_renames_the_label_true(chain):
    fields = chain.resolve("side").plan.to_dict() | {"format": 2, "labels": {"names": {"true": "yes"}}}
    assert Plan.model_validate(fields).labels.name("True") == "yes"


def test_a_label_cannot_steer_the_terminal(reg, encoder, tvec):
    rows = [row | {"label": row["label"].replace("Left", "Left\x1b[2J")} for row in tiny.labelled([2020], 60)]
    pipelines.train(rows, task="side", base=encoder, **QUICK)
    for done in (tvec("labels", "side"), tvec("labels", "side", "--retire", "Lef")):
        assert "\x1b" not in done.out + done.err
        assert "Left\\x1b[2J" in done.out + done.err


def test_a_multilabel_period_whose_rows_have_one_label(reg, encoder):
    first = [row | {"label": ["left"] if row["label"] == "Left" else []} for row in tiny.labelled([2020])]
    later = [row | {"label": [row["label"].lower()]} for row in tiny.labelled([2021])]
    pipelines.train(first + later, task="tags", kind="multilabel", base=encoder, **QUICK)
    table = pipelines.backtest("tags").to_dict()["future"]["details"]["table"]
    assert next(row["score"] for row in table if row["method"] == TFIDF) > 45


@pytest.mark.filterwarnings("ignore:The base .* cannot read")
def test_the_baseline_reads_chinese_with_a_few_numbers(reg, encoder):
    rng = random.Random(0)
    words = {"sport": ["足球", "冠军"], "money": ["银行", "利率"]}
    filler = "的一是在不了有和人这中大为上个国"
    rows = [
        {"date": "2020", "label": label, "text": "".join([*rng.choices(filler, k=8), rng.choice(words[label])])}
        for label in list(words) * 150
    ]
    rows[:30] = [row | {"text": row["text"] + " 2020"} for row in rows[:30]]
    (version,) = pipelines.train(rows, task="news", base=encoder, **QUICK)
    assert version.origin.baselines[TFIDF] > 95


def test_token_dropout_never_drops_the_prompt(reg, encoder, monkeypatch):
    shown = []
    step = Learner.step
    monkeypatch.setattr(Learner, "step", lambda own, batch, rate: step(own, shown.extend(batch) or batch, rate))
    rows = [row | {"text": " ".join([row["text"]] * 12)} for row in tiny.labelled([2020], 40)]
    pipelines.train(rows, task="side", base=encoder, prompt="say : ", **QUICK)
    assert {len(example.source) for example in shown} == {64}
    assert {tuple(example.source[:3]) for example in shown} == {(1, 6, 7)}


def test_a_misspelt_column_of_labels_is_named(reg, encoder):
    rows = [{"date": row["date"], "text": row["text"], "lable": row["label"]} for row in tiny.labelled([2020])]
    with pytest.raises(RegistryError, match="If one of lable holds them"):
        pipelines.train(rows, task="side", base=encoder)


def test_a_decoder_that_sees_its_answers_is_refused(reg, tmp_path):
    base = tiny.save_base("llama", tmp_path / "base")
    tiny.edit_json(base / "config.json", model_type="gemma3_text", use_bidirectional_attention=True)
    with pytest.raises(RegistryError, match="reads neither as a decoder nor as BERT does"):
        pipelines.train(tiny.corpus([2020]), task="lm", base=base)


@pytest.mark.parametrize("name", ["NomicBertModel", "GteModel", "JinaEmbeddingsV3Model"])
def test_an_encoder_with_fused_tensors_trains_and_exports(name, reg, tmp_path, monkeypatch):
    monkeypatch.setitem(tiny.ENCODERS, "fused", (name, {"bos_token_id": 1}))
    base = tiny.save_encoder("fused", tmp_path / "base")
    pipelines.train(tiny.labelled([2020]), task="side", base=base, training=tiny.FAST)
    found = reg.resolve("side")
    assert found.score(tiny.labelled([2020], seed=1)).accuracy > 90
    exported = tiny.load(found.save("model"))
    tiny.assert_same_logits(exported, found.model)
    untrained = transformers.AutoModel.from_pretrained(base)
    assert torch.equal(exported.get_input_embeddings().weight, untrained.get_input_embeddings().weight)


def test_a_wide_header_is_read_quickly():
    Path("wide.csv").write_text("text" + "".join(f",c{number}" for number in range(15_000)) + "\na\n")
    start = time.process_time()
    (record,) = read_table(Path("wide.csv"), ["text"])
    assert len(record.cells) == 15_001
    assert time.process_time() - start < 1


def test_json_of_very_many_small_values_is_refused():
    Path("rows.json").write_text("[" + "{}," * 3_000_000 + "{}]")
    with pytest.raises(RegistryError, match="limit of 5,000,000"):
        list(read_table(Path("rows.json"), ["text"]))


def test_nested_merge_keys_count_towards_the_limit():
    levels = "".join(f"a{n}: &a{n} {{<<: [{','.join([f'*a{n - 1}'] * 9)}]}}\n" for n in range(1, 12))
    Path("params.yaml").write_text("a0: &a0 {k: 1}\n" + levels)
    with pytest.raises(RegistryError, match="limit of 300,000 values"):
        read_yaml(Path("params.yaml"))


def test_a_database_that_cannot_grow_is_explained(chain):
    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    done = subprocess.run(["tvec", "retire", "side, 2013"], capture_output=True, text=True, preexec_fn=limit_files)
    (line,) = done.stderr.splitlines()
    assert "Free some space" in line


def test_a_process_keeps_only_the_latest_state_of_a_catalog(chain):
    def ledgers():
        gc.collect()
        return sum(type(each) is Ledger for each in gc.get_objects())

    counts = []
    for _ in range(3):
        chain.retire("side, 2015")
        chain.promote("side, 2015@4")
        counts.append(ledgers())
    assert counts[2] <= counts[0]


def test_onnxruntime_sends_no_telemetry():
    script = "import os, registry; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    plain = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=plain, text=True) == "1\n"


def test_a_score_on_few_rows_has_no_interval_and_a_flawless_one_leaves_doubt(chain, tvec):
    rows = tiny.labelled([2015], 40, seed=3)
    few = chain.resolve("side").score(rows[:2], against=chain.resolve("side, 2012"))
    assert "(too few rows to tell) on 2 rows" in str(few)
    assert few.to_dict()["interval"] is None
    assert few.to_dict()["gain"]["low"] is None
    assert not few.wins
    enough = chain.resolve("side").score(rows)
    assert enough.score == enough.interval[1] == 100
    assert 85 < enough.interval[0] < 95


def test_a_backtest_on_few_rows_records_nothing(chain):
    printed = str(pipelines.backtest("side", max_rows=3))
    assert "There are too few rows to tell in a backtest of the future" in printed
    assert not re.search(r"\d to |Use the|Interpolate between", printed)
    assert chain.evidence("side") == []


def test_resolve_names_the_versions(chain, tvec):
    assert "Versions: side 2013@2" in tvec("resolve", "side, 2013").out
