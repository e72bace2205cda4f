"""Run the benchmarks that are named, or all of them."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import (
    analysis,
    chat,
    clients,
    coverage,
    dates,
    decision,
    figure,
    gpu,
    interpolation,
    journal,
    large,
    learning,
    living,
    merging,
    months,
    natural,
    precision,
    ray_tasks,
    second_look,
    serving,
    vetting,
    year,
)
from benchmarks.harness import HOME
from registry.weights.architecture import quietly

JOBS = {
    job.__name__: job
    for job in (
        *(merging.startup, merging.build, merging.apply, merging.load, large.large, large.billion),
        *(learning.sizes, learning.training, learning.scoring, learning.busy),
        *(analysis.split, analysis.cosine, analysis.sweep, analysis.stages, ray_tasks.ray),
        *(serving.serving, serving.planning, serving.predicting, decision.decision),
        *(coverage.coverage, living.living, vetting.vetting, natural.natural, chat.chat, chat.engine),
        *(dates.dates, dates.throughput, dates.onnx_start, interpolation.interpolation, figure.figure),
        *(clients.clients, gpu.gpu, precision.precision),
        *(learning.encoder, months.months, months.nights, journal.journal, year.year, second_look.second_look),
    )
}

if unknown := set(sys.argv[1:]) - JOBS.keys() - gpu.PARTS.keys():
    sys.exit(f"There is no benchmark {min(unknown)!r}. Choose from: {', '.join(JOBS | gpu.PARTS)}.")
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
HOME.mkdir(parents=True, exist_ok=True)
for name in sys.argv[1:] or JOBS:
    print(name, flush=True)
    with TemporaryDirectory(dir=HOME) as work, quietly():
        for line in (JOBS | gpu.PARTS)[name](Path(work)):
            print(f"  {line}", flush=True)
