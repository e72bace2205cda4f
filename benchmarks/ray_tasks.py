"""What Ray and S3 add to each task, on t5-small with LoRA. Tasks go one at a time, so that none waits for a core."""

import statistics
import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import cluster
from benchmarks.harness import advisories, seconds, t5_small


def ray(work: Path) -> Iterator[str]:
    """Measure the overhead inside a namespace that has only loopback."""
    if not cluster.can_isolate():
        yield "skipped: a network namespace cannot be made here"
        return
    done = cluster.isolated(__name__, work, t5_small())
    if done.returncode:
        raise RuntimeError(done.stderr[-3000:])
    yield from (line for line in done.stdout.splitlines() if line.startswith("a "))


def _inside(work: Path, base: str) -> None:
    import ray
    import torch
    from tqdm import tqdm

    from pipelines.cluster.driver import Cluster
    from pipelines.project.layout import Project
    from pipelines.project.yaml_files import to_yaml
    from pipelines.scoring.scorer import FloatTypes, Scorer, Trial
    from pipelines.scoring.series import alone
    from pipelines.scoring.study import Study
    from pipelines.stages import prepare
    from pipelines.stages.train import train
    from pipelines.training.jobs import read_run
    from registry.tables.write import write_table
    from registry.weights.ingest.draft import Drafts

    torch.set_num_threads(1)  # As a task has.
    project = Project(work / "project")
    years = [str(year) for year in range(2012, 2017)]
    write_table(project.root / "data.csv", [row | {"date": years[n % 5]} for n, row in enumerate(advisories(600))])
    data = {"path": "data.csv", "max_rows": {"train": 16, "test": 4}}
    tasks = {"news": {"kind": "classification", "input_tokens": 32, "periods": years}}
    (project.root / "params.yaml").write_text(to_yaml({"base": {"model": base}, "data": data, "tasks": tasks}))
    prepare.base(project)
    prepare.split(project, "news")
    with cluster.two_nodes(project.root, work / "caches"):
        ray.init(cluster.ADDRESS)
        remote = Cluster(project, cluster.STORE, tqdm(disable=True))
        extra = []
        for year in years:
            whole = seconds(partial(remote.train, [("news", year)]))
            train(project, "news", year)
            extra.append(whole - read_run(project.vectors("news") / year).seconds)
        print(f"a finetune: {statistics.median(extra):.1f} s beside its steps; {extra[0]:.0f} s for a node's first")
        local = Scorer(Drafts(), work / "scores")
        study = Study.of(project, "news", local)
        remote.objects = local.objects
        trials = [
            Trial(study.plan(alone(v)), study.spec, study.sample(y, "test"), FloatTypes())
            for y in years
            for v in study.vectors
        ]
        there, here = (statistics.median(seconds(partial(s.counts, [t])) for t in trials) for s in (remote, local))
        print(f"a score: {1000 * (there - here):.0f} ms more than without Ray")


if __name__ == "__main__":
    _inside(Path(sys.argv[1]), sys.argv[2])
