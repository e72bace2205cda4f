"""A two-node cluster, which exists only inside a namespace that has nothing but loopback."""

import json
import os
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest

import pipelines
from benchmarks import cluster
from benchmarks.servers import running, wait_for
from registry import Registry
from registry.store.s3 import Bucket
from tests import projects

pytestmark = [pytest.mark.services, pytest.mark.xdist_group("processes")]


def fields(base):
    chained = {"kind": "lm", "periods": projects.YEARS[:2], "training": {"start": "previous", "replay": 0.5}}
    chained["data"] = {"max_rows": {"validation": 4, "test": 4}}  # Too few to pass the gate.
    return projects.params(base, lm={"periods": projects.YEARS, "experiments": ["interpolation"]}, chain=chained)


@pytest.mark.filterwarnings("ignore:chain 2013 is staged")
@pytest.mark.skipif(not cluster.can_isolate(), reason="a network namespace cannot be made here")
def test_a_run_survives_a_killed_worker_and_driver_and_matches_the_sequential_one(bases, reg, tmp_path):
    alone = projects.run_stages(projects.write(tmp_path / "alone", fields(bases["gpt2"])))
    spread = projects.write(tmp_path / "spread", fields(bases["gpt2"]), dvc=True)
    done = cluster.isolated("tests.services.test_ray", spread.root, tmp_path)
    assert done.returncode == 0, done.stderr[-5000:]

    log = (tmp_path / "second.log").read_text()
    assert "Ray tasks" in log
    assert "Training" not in log
    assert "Scoring" not in log
    assert "up to date" in projects.dvc(spread.root, "status")
    for name, path in (("metrics", ["perplexity", "2013"]), ("interpolation", ["values", "test", "half of each"])):
        found = [json.loads((project.results("lm") / f"{name}.json").read_text()) for project in (alone, spread)]
        for key in path:
            found = [value[key] for value in found]
        assert found[1] == pytest.approx(found[0], rel=1e-5)
    assert [(v.period, v.status) for v in Registry(spread.root / "mlruns").history("lm")] == [
        (year, "current") for year in projects.YEARS
    ]
    keys = fields(bases["gpt2"])
    chain = keys["tasks"]["chain"]
    chain["training"] = keys["training"] | chain["training"]
    pipelines.train(alone.root / "data.jsonl", task="chain", base=bases["gpt2"], registry=reg, **chain)
    registries = [reg, *(Registry(project.root / "mlruns") for project in (alone, spread))]
    outcomes = [[(v.vector, v.status) for v in registry.history("chain")] for registry in registries]
    assert outcomes[0] == outcomes[1] == outcomes[2]
    assert [status for _, status in outcomes[0]] == ["current", "kept"]
    assert len(list(tmp_path.glob("127.0.0.*/bases/*"))) == 2


def finetuning_workers():
    """This namespace holds no process but those that the test started."""
    return [
        int(path.parent.name)
        for path in Path("/proc").glob("[0-9]*/cmdline")
        if path.read_bytes().startswith(b"ray::finetune")
    ]


def check_workers():
    import ray

    from pipelines.cluster.pool import Pool
    from pipelines.project.params import Ray

    def seen():
        time.sleep(0.3)
        return os.getpid(), os.environ.get("CUDA_VISIBLE_DEVICES")

    ray.init(cluster.ADDRESS, log_to_driver=False)
    assert Pool(Ray()).submit(seen).result()[1] == ""
    pool = Pool(Ray(gpus=1))
    workers = {call.result() for call in [pool.submit(seen) for _ in range(8)]}
    assert [device for _, device in workers] == ["0", "0"]  # One on each node.
    ray.shutdown()


def inside(project, logs):
    command = ["tvec", "repro", "--ray", cluster.ADDRESS, "--store", cluster.STORE]

    def delivered():
        bucket = Bucket(f"{cluster.STORE}/ray")
        return {key: bucket.read(key, 1 << 20) for key in bucket.listing() if key.startswith("results/")}

    with cluster.two_nodes(project, logs):
        check_workers()
        with running(command, logs / "first.log", cwd=project) as driver:
            os.kill(wait_for(finetuning_workers)[0], signal.SIGKILL)
            # All five, so the lost task was retried. Then the driver is killed, with the scores still to do.
            wait_for(lambda: driver.poll() is not None or len(delivered()) >= 5)
            assert driver.poll() is None, (logs / "first.log").read_text()
        before = delivered()
        for leftover in (project / ".tvec/training", project / "outputs/vectors"):
            shutil.rmtree(leftover, ignore_errors=True)
        # No process here reaps a killed DVC, so its lock would seem to be held.
        (project / ".dvc/tmp/rwlock").unlink(missing_ok=True)
        with running(command, logs / "second.log", cwd=project) as driver:
            assert driver.wait() == 0, (logs / "second.log").read_text()
        assert before.items() < delivered().items()

        # Without S3 or a cluster, the same scores come from workers on this host.
        shutil.rmtree(project / ".tvec/scores")
        with running(["tvec", "repro", "--ray", "local"], logs / "local.log", cwd=project) as driver:
            assert driver.wait() == 0, (logs / "local.log").read_text()
        local = {f"results/{path.name}" for path in project.glob(".tvec/ray/results/*")}
        assert len(delivered().keys() - local) == 5
        assert local < delivered().keys()


if __name__ == "__main__":
    inside(*map(Path, sys.argv[1:]))
