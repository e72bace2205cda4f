"""One finetune in several processes of this machine, each with a GPU of its own."""

import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from pipelines.training.finetune import finetune
from pipelines.training.jobs import Job, Run
from pipelines.training.models import ResidentBase
from registry.errors import InputError, RegistryError, WeightsError
from registry.store.files import read_json, write_json
from registry.values.labels import same_label
from registry.weights.device import free_unused_memory
from registry.weights.ingest.draft import draft_base
from registry.weights.merge.heads import output_tensors, relabelled
from registry.weights.merge.resident import Resident
from registry.weights.reader import StoredModel
from registry.weights.tensor import InMemory, Tensor
from registry.weights.tensorfile import read_tensors, write_tensors

_PARENT = "parent.safetensors"


def run(
    job: Job,
    base: ResidentBase,
    splits: Path,
    work: Path,
    git_commit: str | None,
    watch: Callable[[Run], None] = lambda _: None,
    parent: StoredModel | None = None,
) -> None:
    """Do a job as `finetune` does, in as many processes as it asks for. Several are not watched."""
    count = job.training.processes
    gpus = torch.cuda.device_count() if base.resident.device.type == "cuda" else 0
    free_unused_memory(base.resident.device)
    if count == 1:
        finetune(job, base, splits, work, git_commit, watch, start_of(parent, job) if parent else None)
        free_unused_memory(base.resident.device)
        return
    if 0 < gpus < count:
        raise InputError(f"training.processes is {count}, and this process sees {gpus} GPUs. Ask for one for each.")
    base.resident.clear()  # Each process reads the base for itself.
    free_unused_memory(base.resident.device)
    work.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=work.parent) as name:
        folder = Path(name).resolve()
        paths = [str(path.resolve()) for path in (base.draft.source.folder, splits, work)]
        write_json(folder / "job.json", {"job": job.model_dump(mode="json"), "paths": paths, "commit": git_commit})
        if parent:
            write_tensors(folder / _PARENT, start_of(parent, job))
        _torchrun(folder, count, "cuda" if gpus else "cpu")


def start_of(parent: StoredModel, job: Job) -> dict[str, Tensor]:
    """The trained tensors of a vector, with its head's rows under the job's labels. A label that it lacks gets NaN."""
    tensors: dict[str, Tensor] = {n: parent.tensor(n) for n in parent.manifest.stored if not n.endswith("/start")}
    for name in tensors.keys() & output_tensors(parent.manifest):
        values = tensors[name].whole().astype(np.float32)
        rows = relabelled(values, parent.manifest.head_labels, job.changes, constant=values.ndim == 1)
        wanted = [rows.get(same_label(label), values[0] * np.nan) for label in job.spec.labels]
        tensors[name] = InMemory(np.array(wanted, np.float32))
    return tensors


def _torchrun(folder: Path, count: int, device: str) -> None:
    """The processes meet through files, so that no port is opened to the network."""
    defaults = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    environment = defaults | dict(os.environ) | {"OMP_NUM_THREADS": str(max(torch.get_num_threads() // count, 1))}
    environment["TVEC_DEVICE"] = device
    options = [f"--nproc-per-node={count}", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    options += [f"--rdzv-endpoint={folder / 'rendezvous'}", "--rdzv-conf=store_type=file", f"--log-dir={folder}"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, "-m", __name__, str(folder)]
    with subprocess.Popen(command, env=environment) as launcher:
        try:
            launcher.wait()
        finally:
            launcher.terminate()  # Unlike a kill, this ends its workers too.
    if launcher.returncode:
        said = [path.read_text() for path in folder.glob("error-*")]
        raise WeightsError(said[0] if said else "A training process failed; its message is above.")


def _take_part(folder: Path) -> None:
    fields = read_json(folder / "job.json")
    number = int(os.environ["RANK"])
    gpu = os.environ["TVEC_DEVICE"] == "cuda"
    job = Job.model_validate(fields["job"])
    (base, splits, work) = map(Path, fields["paths"])
    if gpu:
        torch.cuda.set_device(number)
    meeting = (folder / "meeting").as_uri()
    torch.distributed.init_process_group(
        "nccl" if gpu else "gloo", meeting, rank=number, world_size=job.training.processes
    )
    try:
        parent = read_tensors(folder / _PARENT) if job.parent else None
        # A model that is to be sharded may not fit one GPU whole.
        resident = Resident(torch.device("cpu") if job.training.shard else None)
        finetune(job, ResidentBase(draft_base(base), resident), splits, work, fields["commit"], parent=parent)
    except RegistryError as error:
        (folder / f"error-{number}").write_text(str(error))
        sys.exit(1)
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _take_part(Path(sys.argv[1]))
