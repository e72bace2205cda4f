"""Finetunes and evidence as MLflow runs: logged while they happen, or replayed from their records."""

import platform
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pipelines.project.params import Task
from pipelines.training.jobs import Run
from registry.backend import Backend
from registry.errors import RegistryError, warn
from registry.operations.tracker import Tracker
from registry.values.documents import digest
from registry.values.evidence import Evidence

_LOG_SECONDS = 5
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#7f3c8d", "#999900")


def run_of(tracker: Tracker, task: Task, record: Run) -> Any:
    """A finetune's run, with its parameters."""
    commit = {"mlflow.source.git.commit": record.git_commit} if record.git_commit else {}
    tags = {"domain": task.domain, "task": task.name, "period": record.parameters["period"]}
    tags |= {
        "data_hash": record.data_hash,
        "device": record.device,
        **({"precision": record.precision} if record.precision else {}),
        "mlflow.runColor": _colour(task, record.name),
        **commit,
    }
    run = tracker.run(f"{task.domain}.{task.name}", record.id, record.name, tags, record.started)
    tracker.log(run, record.parameters | {"data_hash": record.data_hash, "git_commit": record.git_commit}, {})
    return run


def replay(tracker: Tracker, task: Task, record: Run) -> Any:
    """A finished finetune's run, with whatever was not logged while it trained."""
    run = run_of(tracker, task, record)
    if run.info.status != "FINISHED":
        tracker.log_losses(run.info.run_id, record.losses, record.ended)
        tracker.end(run.info.run_id, when=record.ended)
    if "mlflow.note.content" not in run.data.tags:
        tracker.attach(run.info.run_id, "finetune.json", record.model_dump_json(indent=2).encode())
    return run


def record_evidence(backend: Backend, findings: Sequence[Evidence]) -> None:
    """Give evidence to the registry, and show each piece as a run. What is from too few rows is left out."""
    findings = [evidence for evidence in findings if evidence.has_enough_rows]
    backend.record(findings)
    tracker = backend.tracker()
    for evidence in findings:
        series = evidence.series
        tracker.log_result(
            f"{series.domain}.{series.task}",
            evidence.id,
            {"period": f"tune {evidence.period}", "sum": evidence.subject}.get(
                evidence.scope, f"backtest {evidence.scope}"
            ),
            {"evidence.json": evidence.to_bytes()},
            dict(zip(("gain", "gain_low", "gain_high"), (evidence.gain, *evidence.interval), strict=True)),
            {
                "domain": series.domain,
                "task": series.task,
                **({"period": evidence.period} if evidence.period else {}),
                "mlflow.note.content": evidence.summary,
            },
        )


@contextmanager
def live(backend: Backend, task: Task, scratch: Path) -> Iterator[Callable[[Run], None]]:
    """Log a finetune as it goes. Training does not depend on it, since registering replays what is missing."""
    logger = _Live(backend, task, digest([platform.node(), str(scratch.resolve())]))
    try:
        yield logger.watch
    except BaseException:
        logger.send("FAILED")
        raise
    logger.send("FINISHED")


def _colour(task: Task, name: str) -> str:
    """Neighbouring periods get colours that lie far apart. MLflow would pick them at random."""
    return _COLOURS[sorted(task.periods).index(name) % len(_COLOURS)] if name in task.periods else "#555555"


class _Live:
    """Sends a running finetune's new losses every few seconds."""

    def __init__(self, backend: Backend, task: Task, owner: str) -> None:
        self.backend = backend
        self.task = task
        self.owner = owner
        self.enabled = find_spec("mlflow") is not None
        self.record: Run | None = None
        self.open: tuple[Tracker, str] | None = None
        self.sent: int | None = None
        self.due = 0.0

    def watch(self, record: Run) -> None:
        self.record = record
        if time.monotonic() >= self.due:
            self.send()
            self.due = time.monotonic() + _LOG_SECONDS

    def send(self, status: str | None = None) -> None:
        if not (self.enabled and self.record):
            return
        try:
            if not self.open:
                tracker = self.backend.tracker()
                run = run_of(tracker, self.task, self.record)
                tracker.take_over(run, self.owner)
                self.open = (tracker, run.info.run_id)
            tracker, run_id = self.open
            tracker.log_losses(run_id, self.record.losses, self.record.ended, self.sent)
            self.sent = len(self.record.losses)
            if status:
                tracker.end(run_id, status)
        except RegistryError as error:
            self.enabled = False
            warn(f"Training goes on without live logging. {error}")
