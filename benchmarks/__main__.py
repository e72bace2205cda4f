"""Run the benchmarks that are named, or all of them."""

import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import (
    chat,
    clients,
    coverage,
    decision,
    gpu,
    interpolation,
    journal,
    large,
    learning,
    living,
    merging,
    natural,
    second_look,
    splitting,
    throughput,
    year,
)
from benchmarks.harness import HOME
from registry.weights.architecture import quietly

JOBS = {
    job.__name__: job
    for job in (
        *(merging.startup, merging.build, merging.apply, learning.training, learning.encoder, learning.sizes),
        *(throughput.throughput, clients.clients, large.billion, splitting.split, journal.journal, gpu.gpu),
        *(coverage.coverage, decision.decision, natural.natural, interpolation.interpolation, chat.chat),
        *(living.living, year.year, second_look.second_look),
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
