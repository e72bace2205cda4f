"""Backtest a registered series, and record the result: what Python and the command line both call."""

from pathlib import Path
from tempfile import TemporaryDirectory

from pipelines.data.samples import Splits
from pipelines.data.sources import Source
from pipelines.evidence.backtest import backtest
from pipelines.evidence.inputs import trainer_of, with_data, with_splits
from pipelines.evidence.results import Backtest
from pipelines.project import params
from pipelines.scoring.study import Study
from pipelines.tracking import record_evidence
from registry.interface import Backend


def backtest_registered(backend: Backend, study: Study, data: Source | Path, settings: params.Backtest) -> Backtest:
    """`data` is a user's table, or a project's folder of splits."""
    backend.location.check_writable()
    with TemporaryDirectory() as name:
        folder = Path(name)
        if isinstance(data, Source):
            study = with_data(study, data, folder, settings.rows)
        else:
            study = with_splits(study, Splits(data, dict.fromkeys(("validation", "test"), settings.rows)))
        scratch = study.scorer.cache.parent
        found = backtest(study, lambda: trainer_of(study, folder / "base", scratch), settings.budget, settings.retrain)
    record_evidence(backend, found)
    return Backtest.of(found)
