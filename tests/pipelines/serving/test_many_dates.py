"""Rows of any dates in one batch, against each plan's own export; the queue, the metrics, and ONNX."""

import asyncio
import csv
import json
import random
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
import transformers
from prometheus_client.parser import text_string_to_metric_families
from starlette.exceptions import HTTPException
from starlette.testclient import TestClient

import pipelines
from benchmarks.servers import free_port, running
from pipelines.serving.batching import Batcher
from pipelines.serving.onnx_predicting import OnnxPredictor
from pipelines.serving.predicting import Predictor
from pipelines.serving.requests import read_request
from pipelines.serving.server import application
from registry import RegistryError
from registry.api import backend_of
from registry.data.settings import Data
from registry.export import onnx_model as onnx_export
from registry.planning.query import Query
from registry.tasks.runner import Runner
from registry.values.period import Period
from registry.weights.merge import apply
from tests import tiny
from tests.pipelines.training.test_current_models import saved
from tests.registry.weights.test_architectures import SMALL

FOUR = ("tax", "farm", "army", "school")
DAYS = ["2011-03-01", "2012-05-05", "2013-02-01", "2013-11-20", "2015-07-01", "2016-01-01", "2019-09-09"]
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used")


def predictor_of(registry, task="side"):
    return Predictor(backend_of(registry), Query(task))


def body(text="w1 w5", date="2013", **params):
    return {"dataframe_records": [{"text": text, "date": date}], "params": params}


@pytest.mark.parametrize(("kind", "task"), [*((k, "classification") for k in tiny.ENCODERS), ("bert", "multilabel")])
def test_each_row_gets_what_its_own_export_gives_from_one_loaded_model(kind, task, reg, tmp_path, monkeypatch):
    rows = tiny.topics(2012, rows=80) + tiny.topics(2014, FOUR, 80) + tiny.topics(2016, FOUR[1:], 80)
    base = tiny.save_encoder(kind, tmp_path / kind, num_hidden_layers=2)
    pipelines.train(
        rows,
        task="side",
        kind=task,
        base=base,
        training=tiny.FAST,
        promote="always",
        periods=[2012, 2014, 2016],
        data={"max_rows": {"train": 40, "test": 4}},
    )
    pipelines.relabel("side", rename={"farm": "tax"})
    predictor = predictor_of(reg)
    rng = random.Random(0)
    predictor.warm_up()
    asked = [(" ".join(rng.sample(tiny.WORDS[8:], rng.randint(1, 12))), day) for day in DAYS * 3]
    plans = predictor.plans(map(Period.parse, DAYS))
    with monkeypatch.context() as patch:
        patch.delattr(apply, "_write")
        found = predictor.answer([text for text, _ in asked], [plans[Period.parse(day)] for _, day in asked], True)
        onnx = OnnxPredictor(backend_of(reg), Query("side"), int8=False)
        by_onnx = onnx.answer([text for text, _ in asked], [plans[Period.parse(day)] for _, day in asked], True)
    assert len(list(Path("cache/onnx").iterdir())) == 1
    assert [each.probabilities for each in by_onnx] == [pytest.approx(each.probabilities, abs=1e-4) for each in found]
    for day in DAYS:
        theirs = transformers.pipeline("text-classification", str(reg.resolve("side", day).save("model")), device="cpu")
        for (text, _), own in (pair for pair in zip(asked, found, strict=True) if pair[0][1] == day):
            assert own.probabilities == pytest.approx(
                {a["label"]: a["score"] for a in theirs(text, top_k=None)}, abs=1e-5
            )


def test_waiting_requests_share_a_pass_a_bad_one_fails_alone_and_the_queue_has_a_bound(chain, monkeypatch):
    predictor = predictor_of(chain)
    sizes = []
    free = threading.Event()
    answer = predictor.answer

    def watched(texts, *more):
        free.wait()
        sizes.append(len(texts))
        if "w7" in texts:
            raise RegistryError("A bad row.")
        return answer(texts, *more)

    async def ask(texts):
        batcher = Batcher(predictor, most_waiting=4)
        asked = [
            batcher.ask(read_request(json.dumps(body(text)).encode(), "application/json", Data(), False, None))
            for text in texts
        ]
        asyncio.get_running_loop().call_later(0.1, free.set)
        return await asyncio.gather(*asked, return_exceptions=True)

    monkeypatch.setattr(predictor, "answer", watched)
    first, bad, *others, refused = asyncio.run(ask(["w0", "w7", "w1", "w1", "w0"]))
    assert sizes[0] == 4
    assert str(bad) == "A bad row."
    assert [len(reply.answers) for reply in (first, *others)] == [1, 1, 1]
    assert isinstance(refused, HTTPException)
    assert refused.status_code == 503
    assert "limit of 4 rows" in refused.detail


def test_ping_tells_the_truth_after_the_device_has_failed(chain, monkeypatch):
    client = TestClient(application(predictor_of(chain)))
    assert client.post("/invocations", json=body()).status_code == 200
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "head", lambda *_: exec("raise RuntimeError('device-side assert triggered')"))
        assert client.post("/invocations", json=body()).status_code == 500
        assert "device-side assert" in client.get("/ping").json()["message"]
    assert client.get("/ping").status_code == 200


def test_a_token_beyond_the_embeddings_never_reaches_the_device(chain):
    found = chain.resolve("side, 2013")
    found.tokenizer.add_tokens(["unheard"])
    with pytest.raises(RegistryError, match="'unheard', which the model's 64 embeddings lack"):
        found.predict(["w1 unheard"])


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_the_server_abstains_and_counts(runtime, chain, tmp_path):
    rows = tiny.labelled([2013], 24, seed=4)
    url = f"http://127.0.0.1:{(port := free_port())}"
    with running(["tvec", "serve", "side", "--port", port, "--runtime", runtime], tmp_path / "log", f"{url}/ping"):
        with ThreadPoolExecutor(8) as pool:
            replies = list(
                pool.map(lambda row: requests.post(f"{url}/invocations", json=body(row["text"])).json(), rows)
            )
        unsure = requests.post(f"{url}/invocations", json=body(min_accuracy=0.9999)).json()
        families = text_string_to_metric_families(requests.get(f"{url}/metrics").text)
    assert [reply["predictions"][0]["prediction"] for reply in replies] == chain.resolve("side, 2013").predict(rows)
    assert unsure["predictions"][0]["prediction"] is None
    assert unsure["answered"] == 0
    seen = {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}
    assert seen["tvec_requests_total", "200"] == seen[("tvec_request_seconds_count",)] == 25
    assert seen["tvec_predictions_total", "Left"] + seen["tvec_predictions_total", "Right"] == 24
    assert seen[("tvec_abstentions_total",)] == 1
    assert 0 < seen[("tvec_newest_vector_age_seconds",)] < 3600


@pytest.mark.parametrize("int8", [False, True])
def test_an_onnx_folder_runs_by_its_card(int8, chain, tvec, monkeypatch):
    texts = [row["text"] for row in tiny.labelled([2015], 30, seed=2)] + ["w0", "w1 " * 300]
    assert tvec("resolve", "side, 2016", "--onnx", *["--int8"] * int8, "--out", "model").code == 0
    wanted = chain.resolve("side, 2016").predict(texts)
    code = Path("model/README.md").read_text().split("```")[1]
    rows = tiny.write_jsonl(Path("in.jsonl"), [{"date": 2016, "text": text} for text in texts])
    assert tvec("predict", "side", rows, "--out", "out.csv", "--runtime", "onnx", *["--int8"] * int8).code == 0
    assert [row["prediction"] for row in csv.DictReader(Path("out.csv").read_text().splitlines())] == wanted
    monkeypatch.chdir("model")
    exec(code.removeprefix("python").replace('["Your text here."]', repr(texts)), names := {})
    assert names["answers"] == wanted
    assert "torch" not in code
    assert "transformers" not in code


def test_an_onnx_export_that_answers_otherwise_is_not_kept(chain, monkeypatch):
    logits = onnx_export.OnnxModel.logits
    monkeypatch.setattr(onnx_export.OnnxModel, "logits", lambda *given: -logits(*given))
    with pytest.raises(RegistryError, match="is not kept"):
        chain.resolve("side, 2013").save_onnx("model")
    assert not Path("model").exists()


def test_int8_leaves_the_head_in_float32(chain):
    import onnx

    nodes = onnx.load(chain.resolve("side, 2013").save_onnx("model", int8=True) / "model.onnx").graph.node
    quantised = [node.name for node in nodes if node.op_type == "MatMulInteger"]
    assert len(quantised) == 6
    assert [name for name in quantised if "encoder" not in name] == []


def test_a_cached_graph_runs_without_torch_and_a_damaged_one_is_written_again(chain, tvec):
    rows = tiny.write_jsonl(Path("in.jsonl"), tiny.labelled([2013, 2017], 5))
    command = ["predict", "side", str(rows), "--out", "out.csv", "--runtime", "onnx"]
    assert tvec(*command).code == 0
    wanted = Path("out.csv").read_text()
    script = "import sys; sys.modules['torch'] = None; from pipelines.cli import main; main()"
    subprocess.run([sys.executable, "-c", script, *command], check=True)
    assert Path("out.csv").read_text() == wanted
    next(Path("cache/onnx").glob("*/model.onnx")).write_text("damaged")
    assert tvec(*command).code == 0
    assert Path("out.csv").read_text() == wanted


def test_a_sum_of_full_finetunes_is_not_exported_for_each_day(reg, encoder, tvec):
    rows = tiny.labelled([2012, 2014])
    pipelines.train(rows, task="side", base=encoder, training={"method": "full", "epochs": 1}, promote="always")
    reg.withdraw("side")  # So that each day has the calendar's weights.
    days = ["2012-03-01", "2013-02-01", "2013-09-09"]
    tiny.write_jsonl(Path("in.jsonl"), [{"date": day, "text": "w5 w1"} for day in days])
    assert tvec("predict", "side", "in.jsonl", "--out", "out.jsonl", "--runtime", "onnx", "--probabilities").code == 0
    found = [json.loads(line)["probability_Left"] for line in Path("out.jsonl").read_text().splitlines()]
    assert found == pytest.approx(
        [reg.resolve("side", day).predict_proba("w5 w1")[0]["Left"] for day in days], abs=1e-4
    )
    assert len(list(Path("cache/onnx").iterdir())) == 1


def test_an_encoder_that_shares_a_layer_among_its_rows_is_not_mixed(reg, tmp_path):
    """DeBERTa projects its relative positions through the layers that LoRA adapts, once for all rows."""
    config = SMALL | {"relative_attention": True, "share_att_key": True, "pos_att_type": ["p2c", "c2p"]}
    base = saved("DebertaV2Model", config | {"pooler_hidden_size": 16}, tmp_path / "base")
    pipelines.train(tiny.labelled([2012, 2014], 200), task="side", base=base, training=tiny.FAST, promote="always")
    predictor = predictor_of(reg)
    plans = predictor.plans(map(Period.parse, DAYS[:4]))
    found = predictor.answer(["w1 w5"] * 4, list(plans.values()), True)
    wanted = [reg.build(plan).predict_proba("w1 w5")[0] for plan in plans.values()]
    assert [each.probabilities for each in found] == [pytest.approx(each, abs=1e-5) for each in wanted]
