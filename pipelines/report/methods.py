"""What a methods section needs to say of a task's finetunes."""

from collections.abc import Iterable

from pipelines.experiments.findings import Finding, TextTable
from pipelines.project.layout import Project
from pipelines.scoring.study import Study
from pipelines.training.jobs import read_run
from registry.data.file_names import SPLITS

_CITATION = (
    "Kai Nylund, Suchin Gururangan and Noah A. Smith. Time is Encoded in the Weights of Finetuned Language Models. "
    "ACL 2024. arXiv:2312.13401."
)
_SHOWN_APART = ("base", "base_revision", "seed", "period", "parent", "labels")


def methods(project: Project, entry: str, study: Study) -> Finding:
    """The base, seeds, settings, rows, hardware and versions, as each run recorded them."""
    task = project.task(entry)
    runs = [
        read_run(project.vectors(entry) / name) for each in (*task.periods, *task.variants) for name in task.jobs(each)
    ]

    def setting(name: str) -> str:
        return _distinct(run.parameters.get(name) for run in runs)

    others = [name for name in runs[0].parameters if name not in _SHOWN_APART and setting(name)]
    facts = {
        "base": setting("base"),
        "revision": setting("base_revision"),
        "seeds": setting("seed"),
        "settings": "; ".join(f"{name} {setting(name)}" for name in others),
        "hardware": _distinct(run.hardware or run.device for run in runs),
        "precision": _distinct(run.precision for run in runs),
        "versions": _distinct(f"{name} {version}" for run in runs for name, version in run.libraries.items()),
        "commit": _distinct(run.git_commit for run in runs),
        "citation": _CITATION,
    }
    counts = [
        [period.name, *(str(_lines(study, period.name, split)) for split in SPLITS)] for period in task.all_periods
    ]
    return Finding(
        title=entry,
        sentence=f"Scores are the {study.metric.name} of test rows, with 95% intervals from resampling those rows.",
        tables=[
            TextTable(header=["", ""], rows=[[name, value or "not recorded"] for name, value in facts.items()]),
            TextTable(header=["rows of", *SPLITS], rows=counts),
        ],
    )


def _distinct(values: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(str(value) for value in values if value not in (None, "")))


def _lines(study: Study, period: str, split: str) -> int:
    path = study.splits.path(period, split)
    return path.read_bytes().count(b"\n") if path.is_file() else 0
