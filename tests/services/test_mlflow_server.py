"""A shared MLflow server on PostgreSQL, with its objects in S3."""

import uuid

import mlflow
import pytest

from benchmarks.servers import free_port, running
from registry import Registry, RegistryError
from registry.store import lease
from tests import processes, projects, tiny

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("servers")]


@pytest.fixture
def task():
    return f"t{uuid.uuid4().hex[:8]}"


def test_the_same_api_and_pyfunc(shared, server, task, add, other_texts, finetunes, url, reg, monkeypatch):
    first = add(0, 2014, to=shared, task=task, labels=tiny.WORDS[10:40])
    second = add(1, 2014, to=shared, task=task)
    assert shared.resolve(task, 2014).plan.terms[0].vector == second.vector
    mlflow.MlflowClient(server[0], server[0]).set_registered_model_alias(first.name, "2014", str(first.number))
    tiny.assert_same_weights(shared.resolve(task, 2014).model, tiny.load(finetunes[0]), tolerance=0)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server[0])
    assert mlflow.pyfunc.load_model(f"models:/{first.name}@2014").predict(other_texts) == shared.resolve(
        task, 2014
    ).predict(other_texts)

    watcher = Registry()
    assert len(watcher.history(task)) == 2
    shared.retire(f"{task}, 2014@2")
    assert [version.status for version in watcher.history(task)] == ["current", "retired"]
    assert f"manifests/{second.vector}.json" in shared.gc().files
    assert shared.verify() == []
    shared.push(url)
    reg.pull(url, task)
    assert reg.resolve(task, 2014).plan == shared.resolve(task, 2014).plan


@pytest.fixture
def other_texts():
    return [row["text"] for row in tiny.corpus([2014], 5)]


def test_writers_on_several_machines_make_no_duplicate(shared, task, add):
    add(0, 2000)
    work = [processes.started(lambda n=n: add(n % 2, 2010 + n % 2, to=Registry(), task=task)) for n in range(4)]
    assert list(map(processes.exit_code, work)) == [0] * 4
    assert sorted((v.number, v.current) for v in shared.history(task)) == [(1, True), (2, True)]


def test_the_lock_of_a_killed_writer_is_taken_over(shared, task, add, monkeypatch):
    add(0, 2000)
    monkeypatch.setattr(lease, "EXPIRE_SECONDS", 1)
    assert processes.killed_at(1, lambda: add(2, 2015, to=Registry(), task=task))
    assert add(2, 2015, to=shared, task=task).current


def test_a_pipeline_logs_and_registers_there(shared, task, bases, tmp_path):
    projects.run_stages(
        projects.write(tmp_path, projects.params(bases["gpt2"], **{task: {"kind": "lm", "periods": ["2012"]}}))
    )
    (version,) = shared.list(task)
    assert shared._location.catalog.client.get_run(version.run).data.metrics.keys() == {"loss", "perplexity/2012"}
    assert not (tmp_path / "mlruns/mlflow.db").exists()


def test_one_workspaces_gc_touches_nothing_of_anothers(add, reg, url, monkeypatch, tmp_path):
    address = f"http://127.0.0.1:{(port := free_port())}"
    command = ["mlflow", "server", "--backend-store-uri", reg._location.catalog.uri, "--enable-workspaces"]
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    monkeypatch.setenv("TVEC_STORE", url)

    def workspace(name):
        monkeypatch.setenv("MLFLOW_WORKSPACE", name)
        return Registry(address)

    with running(
        [*command, "--host", "127.0.0.1", "--port", port, "--workers", 1], tmp_path / "log", f"{address}/health"
    ):
        for name, runs in (("theirs", (0, 1)), ("ours", (1, 2))):
            mlflow.MlflowClient(address, address).create_workspace(name)
            for run in runs:
                add(run, 2015 + run, to=workspace(name))
        ours = workspace("ours")
        ours.retire("news, 2016")
        ours.retire("news, 2017")
        assert len(ours.gc().files) == 2
        assert workspace("theirs").verify() == []
        assert len(workspace("theirs").list()) == 2


def test_a_deleted_model_is_named_and_recovered(shared, task, add, tvec):
    versions = [add(0, 2015, to=shared, task=task), add(1, 2015, to=shared, task=task, promote=False)]
    shared._location.catalog.client.delete_registered_model(versions[0].name)
    assert "tvec recover" in tvec("resolve", f"{task}, 2015").err
    assert [version for version in shared.recover() if version.task == task] == versions


def test_a_server_that_is_down_gives_one_message():
    with pytest.raises(RegistryError, match="cannot be reached") as caught:
        Registry("http://user:hidden@127.0.0.1:1").list()
    assert "hidden" not in str(caught.value)
