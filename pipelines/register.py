"""The last stage: put the project's runs and vectors in the registry. Repeating it changes nothing."""

import json
from pathlib import Path

from tqdm import tqdm

from pipelines.project import Project
from pipelines.tracking import Tracker, experiment_of, location_of
from pipelines.trained import Trained
from pipelines.training.jobs import read_run
from registry.cli.versions import version_table
from registry.files import file_digest, read_json, write_file
from registry.importing import now
from registry.index import Index
from registry.vector import Version


def register(project: Project) -> None:
    location, trained = location_of(project), Trained(project)
    tracker = Tracker(location)
    jobs = [(entry, name) for entry, task in project.params.tasks.items() for name in (*task.periods, *task.variants)]
    versions = [v for job in tqdm(jobs, "Registering", leave=False) for v in _logged(trained, tracker, *job)]
    log_report(tracker, project, project.report)
    last = read_json(project.receipt).get("vectors", {}) if project.receipt.exists() else {}
    with location.editing() as (index, commit):
        changes = [change for v in versions if (change := _settled(v, index, last.get(_slot(v))))]
        for object_id in dict.fromkeys([trained.base.manifest.id, *(version.vector for version in changes)]):
            trained.open(object_id).write(location.origin)
        after = commit(index.with_versions(changes))
    receipt = {"format": 1, "vectors": last | {_slot(version): version.vector for version in versions}}
    write_file(project.receipt, json.dumps(receipt, indent=2, sort_keys=True).encode())
    print(version_table([found for version in versions if (found := after.find(version))]))


def log_report(tracker: Tracker, project: Project, path: Path) -> None:
    tracker.log_file(f"{project.params.domain}.reports", file_digest(path), "report", path, {})


def _logged(trained: Trained, tracker: Tracker, entry: str, name: str) -> list[Version]:
    """A finetune's versions, linked to its run in MLflow."""
    project = trained.project
    record = read_run(project.vectors(entry) / name)
    run = tracker.finetune(experiment_of(project, entry), record)
    if run.info.status != "FINISHED":
        tracker.log_losses(run.info.run_id, record)
        tracker.end(run.info.run_id, when=record.started + int(record.seconds * 1000))
    ((metric, by_period),) = read_json(project.results(entry) / "metrics.json").items()
    scores = by_period.get(name, {})
    tracker.log(run, {}, {f"{metric}/{period}": score for period, score in scores.items()})
    lineage = {
        "data_hash": record.data_hash,
        "git_commit": record.git_commit,
        "parameters": record.parameters,
    }
    lineage |= {"metric": metric, "scores": scores}
    return [version.but(created=now(), lineage=lineage, run=run.info.run_id) for version in trained.of(entry, name)]


def _settled(version: Version, index: Index, last: str | None) -> Version | None:
    """A vector is promoted only if it is news: a promotion, rollback or retirement made by hand stands."""
    known = index.find(version)
    if known is None:
        return version.but(current=True)
    known = known.but(lineage=known.lineage | version.lineage, run=version.run)
    vacant = not known.retired and not any(other.current for other in index.slots[version.slot])
    if vacant or last not in (None, version.vector):
        return known.but(current=True, retired=False)
    return None if known.retired else known


def _slot(version: Version) -> str:
    return f"{version.name}@{version.period}"
