"""One finetune in two processes, against the same in one. On CPUs, they run in a namespace that has only loopback."""

import contextlib
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from benchmarks import cluster
from pipelines.cli.stages import stage
from pipelines.training.jobs import read_run
from tests import projects

WAYS = {
    "copies": {"method": "lora", "lora": {"dropout": 0}, "gradient_checkpointing": True},
    "shards": {"method": "full", "learning_rate": 0.002, "tokens_per_pass": 30, "batch_size": 1, "accumulation": 8},
}


@pytest.mark.gpu
@pytest.mark.services
@pytest.mark.xdist_group("processes")
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="each process needs a GPU of its own")
@pytest.mark.skipif(not cluster.can_isolate(), reason="a network namespace cannot be made here")
@pytest.mark.parametrize("way", WAYS)
def test_two_processes_give_the_vectors_of_one(way, bases, tmp_path):
    def project(name, **more):
        # The last step has one example, so one process has none of its own.
        training = {"start": "previous", "max_examples": 33, "checkpoint_seconds": 0, **WAYS[way], **more}
        fields = projects.params(bases["gpt2"], lm={"periods": ["2012", "2013"], "training": training})
        return projects.run_stages(projects.write(tmp_path / name, fields), until="split" if more else "train")

    one = project("one")
    two = project("two", processes=2, shard=way == "shards")
    done = cluster.isolated("tests.services.test_distributed", two.root)
    assert done.returncode == 0, done.stderr[-5000:]
    folders = [each.vectors("lm") / "2013" for each in (one, two)]
    assert read_run(folders[1]).losses == pytest.approx(read_run(folders[0]).losses, rel=1e-4)
    tensors = [load_file(next(folder.glob("*model.safetensors"))) for folder in folders]
    torch.testing.assert_close(*tensors, atol=2e-4, rtol=0)


if __name__ == "__main__":
    cluster.loopback_only()
    sys.modules["mlflow"] = None  # Live logging is beside the point, and slow to start.
    with contextlib.chdir(Path(sys.argv[1])):
        stage("train", "lm")
