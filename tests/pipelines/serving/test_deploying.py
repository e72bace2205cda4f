"""A server that is left running beside the loop."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families
from starlette.testclient import TestClient

import pipelines
from pipelines.serving.onnx_predicting import OnnxPredictor
from pipelines.serving.predicting import Predictor
from pipelines.serving.server import application
from registry import Registry
from registry.api import backend_of
from registry.planning.query import Query
from tests import tiny
from tests.tiny import topics, with_ids

pytestmark = pytest.mark.filterwarnings("ignore::registry.RegistryWarning")
ROWS = [{"text": row["text"], "date": year} for year in ("2019", "2020") for row in topics(2020, rows=3, seed=50)]


def client(task="desk", runtime="torch"):
    own = (backend_of(None), Query(task))
    return TestClient(application(OnnxPredictor(*own, int8=False) if runtime == "onnx" else Predictor(*own)))


def samples(server, name):
    families = text_string_to_metric_families(server.get("/metrics").text)
    return {tuple(s.labels.values()): s.value for family in families for s in family.samples if s.name == name}


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_it_survives_gc_forget_and_undo(desk, runtime):
    def check():
        for rows in (ROWS, *[ROWS[3:]] * 4, ROWS):
            answers = server.post("/invocations", json={"dataframe_records": rows}).json()["predictions"]
            assert [answer["prediction"] for answer in answers] == ["tax", "farm", "army"] * (len(rows) // 3)
            assert answers[-1]["vectors"][0]["vector"] == desk.list()[-1].vector
        assert server.get("/ping").status_code == 200

    with client(runtime=runtime) as server:
        check()
        pipelines.forget("desk", topics(2019)[:9])
        desk.gc()
        check()
        pipelines.update("desk", with_ids(topics(2020, rows=30, seed=1)))
        check()
        pipelines.undo("desk")
        desk.gc()
        check()


def test_ping_fails_for_as_long_as_todays_model_cannot_answer(desk, monkeypatch):
    with client() as server:
        assert server.get("/ping").status_code == 200
        blobs = set(Path("mlruns/store/blobs").iterdir())
        pipelines.update("desk", with_ids(topics(2021)))
        lost = {path: path.read_bytes() for path in set(Path("mlruns/store/blobs").iterdir()) - blobs}
        largest = max(lost, key=lambda path: path.stat().st_size)
        largest.unlink()
        assert server.get("/ping").status_code == 503
        monkeypatch.setenv("TVEC_API_KEY", "s3cret")
        assert "mlruns" not in server.get("/ping").text
        largest.write_bytes(lost[largest])
        assert server.get("/ping").status_code == 200
        for version in desk.list():
            desk.retire(f"desk, {version.period}")
        assert server.get("/ping").status_code == 503


def test_metrics_cover_every_route_and_the_alerts(desk):
    with client() as server:
        server.post("/invocations", json={"dataframe_records": ROWS})
        for path in ("/ping", "/v1/models", "/v1/models/other", "/wp-admin"):
            server.get(path)
        assert samples(server, "tvec_route_requests_total") == {
            ("/invocations", "200"): 1,
            ("/ping", "200"): 1,
            ("/v1/models", "200"): 1,
            ("/v1/models/{model}", "404"): 1,
            ("other", "404"): 1,
        }
        assert samples(server, "tvec_requests_total") == {("200",): 2, ("404",): 2}
        assert set(samples(server, "tvec_alerts").values()) == {0}
        pipelines.update("desk", tiny.misjoined(with_ids(topics(2021))))
        assert {kind for (kind,), count in samples(server, "tvec_alerts").items() if count} == {"held"}


def test_a_key_guards_all_but_ping(desk, monkeypatch):
    monkeypatch.setenv("TVEC_API_KEY", "s3cret")
    with client() as server:
        for route in server.app.routes:
            for wrong in ({}, {"Authorization": "Bearer s3cre"}, {"Authorization": "Bearer é".encode()}):
                status = server.request(min(route.methods), route.path, headers=wrong).status_code
                assert status == (200 if route.path == "/ping" else 401)
        right = {"Authorization": "Bearer s3cret"}
        assert server.post("/invocations", json={"dataframe_records": ROWS}, headers=right).status_code == 200


def test_beyond_loopback_it_needs_a_key_or_a_proxy(desk, tvec, monkeypatch):
    started = []
    monkeypatch.setattr("pipelines.serving.server.run", lambda _, host, port: started.append(host))
    for host in ("0.0.0.0", "::", ""):
        assert "Set TVEC_API_KEY" in tvec("serve", "desk", "--host", host).error
    tvec("serve", "desk", "--host", "localhost")
    tvec("serve", "desk", "--host", "0.0.0.0", "--behind-proxy")
    monkeypatch.setenv("TVEC_API_KEY", "s3cret")
    tvec("serve", "desk", "--host", "::")
    assert started == ["localhost", "0.0.0.0", "::"]


def test_the_manuals_backup_restores_a_series_that_goes_on(desk):
    page = (Path(__file__).parents[3] / "docs/production.md").read_text()
    backup, restore = re.findall(r"```console\n(.*?)```", page, re.DOTALL)
    pipelines.update("desk", with_ids(topics(2020, rows=30, seed=1)))
    before = (pipelines.status("desk").to_dict() | {"as_of": None}, tiny.kept_rows(desk))
    subprocess.run(backup, shell=True, check=True)
    for folder in ("mlruns", "mlruns-rows"):
        shutil.rmtree(folder)
    subprocess.run(restore.replace("topic", "desk"), shell=True, check=True, executable="bash")
    assert (pipelines.status("desk").to_dict() | {"as_of": None}, tiny.kept_rows(Registry())) == before
    assert pipelines.update("desk", with_ids(topics(2021))).promoted == ["2021"]
