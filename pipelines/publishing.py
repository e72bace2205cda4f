"""Put a task's finetunes in a registry, with their scores and a record of their rows. Repeating it changes nothing."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import timedelta

from tqdm import tqdm

from pipelines.data.samples import Sample, Splits
from pipelines.gate import Gate
from pipelines.scoring.matrix import Matrix
from pipelines.scoring.profile import profile_of, reference_of
from pipelines.scoring.scorer import Scorer
from pipelines.scoring.series import Terms, alone
from pipelines.scoring.study import Study
from pipelines.tracking import replay
from pipelines.training.trainer import Finetune, Trainer
from registry.backend import Backend
from registry.errors import warn
from registry.history import History
from registry.operations.register import Arrival
from registry.planning.choices import Choices
from registry.rows.fingerprints import Fingerprints
from registry.values.index import Index
from registry.values.lineage import Lineage
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version, now

_MOST_HELD_OUT = 1000


@dataclass
class Publisher:
    """Measures a trainer's finetunes, asks the gate about them, and registers them."""

    backend: Backend
    trainer: Trainer
    gate: Gate
    scorer: Scorer
    matrix: Matrix | None = None
    """A project's scores. Without it, each vector is scored on its own period."""
    raw: Mapping[str, Sample] = field(default_factory=dict)
    """For a period of which few rows have labels, a fair sample of all its texts."""
    compared: str | None = None
    """The period that is set beside linear baselines, outside a project. By default it is the last."""

    def publish(
        self, finetunes: Sequence[Finetune], last: Callable[[Version], str | None] = lambda _: None
    ) -> list[Version]:
        """A vector is promoted only if it is news, so a promotion, rollback or retirement made by hand stands.

        `last` gives the vector that the caller last registered for a version's period.
        """
        tracker, before, arrivals = self.backend.tracker(), self.backend.index(), []
        index, self.trainer.drafts.behind = before, self.backend.objects
        for finetune in tqdm(finetunes, "Registering", leave=False, disable=len(finetunes) < 2):
            run = finetune.run and replay(tracker, self.trainer.task, finetune.run)
            for version in finetune.versions:
                known, study = before.find(version), self._study(version, before)
                version, records = self._measured(study, version, known, index, fresh=bool(run))
                if run:
                    version = version.but(created=now(), run=run.info.run_id)
                    tracker.log(
                        run, {}, {f"{study.metric.name}/{p}": score for p, score in version.origin.scores.items()}
                    )
                goes_live = None
                if not known or last(version) not in (None, version.vector):
                    objection = self.gate.objection(study, version, _held_out(study, version), index)
                    version, goes_live = version.noting(Lineage(registered=now(), staged=objection)), not objection
                    index = index.with_versions([version.but(current=goes_live)])
                draft = self.trainer.drafts.held.get(version.vector)
                arrivals.append(Arrival(version, draft, goes_live, version.origin, before, records))
        registered = self.backend.register(arrivals)
        for version, arrival in zip(registered, arrivals, strict=True):
            if version.run and arrival.draft and not version.retired:
                tracker.link(version)
            if arrival.live is not None and not version.current:
                warn(
                    f"{version.task} {version.period} is staged, not promoted. {why_staged(version)} "
                    f'To use it all the same, run `tvec promote "{version.task}, {version.period}@{version.number}"`.'
                )
        return registered

    def _study(self, version: Version, index: Index) -> Study:
        """Its history has no record yet of the version's own rows, which its held-out ones are not among."""
        trainer, history = self.trainer, self.backend.history(index)
        splits = Splits(trainer.splits, seen=history.seen([version.but(lineage={"parent": version.parent})]))
        return Study(
            Timeline([version]), Timeline(), trainer.spec, self.scorer, trainer.task, splits, (),
            changes=trainer.changes, history=history,
        )  # fmt: skip

    def _measured(
        self, study: Study, version: Version, known: Version | None, index: Index, fresh: bool
    ) -> tuple[Version, list[bytes]]:
        """A version with its scores and its flags, and the records that it names."""
        records, held_out = dict[str, bytes](), _held_out(study, version)
        if fresh or not (known and known.origin.fingerprints):
            records["fingerprints"] = self._fingerprints(version, study.history).to_bytes()
        if held_out and not version.variant and not (known and known.origin.reference):
            models = dict.fromkeys([tuple(alone(version)), tuple(_next_model(study, version, index))])
            records["reference"] = reference_of(
                study, list(models), held_out, self.raw.get(version.period, Sample([]))
            ).to_bytes()
            if not (version.origin.profile or (known and known.origin.profile)):
                version = version.noting(Lineage(profile=profile_of(study, alone(version), held_out)))
        named = {name: hashlib.sha256(data).hexdigest() for name, data in records.items()}
        version = version.noting(Lineage.model_validate(named | {"metric": study.metric.name}))
        if known and not self.matrix:
            return version, list(records.values())
        return version.noting(self._scores(study, version)), list(records.values())

    def _scores(self, study: Study, version: Version) -> Lineage:
        """Late and corrected rows are no fair sample of their period, so an amended vector has no score of its own."""
        if version.variant or version.origin.amended or not study.splits.has(version.period, "test"):
            return Lineage(scores={})
        matrix = self.matrix or study.matrix([(version, version.span)])
        cells = {tested.name: cell for (own, tested), cell in matrix.cells.items() if own == version.span}
        own, flags = cells[version.period], matrix.flags(version.span)
        fields: dict[str, object] = {"scores": {name: cell.score for name, cell in cells.items()}} | (
            {"flags": flags} if flags else {}
        )
        periods = sorted(self.trainer.task.periods, key=Period.parse)
        if not self.matrix and version.period == (self.compared or periods[-1]):
            fields["baselines"] = study.baseline_scores(periods[: periods.index(version.period) + 1], version.period)
        sample = {"test_rows": len(study.sample(version.period, "test").rows), "interval": (own.low, own.high)}
        return Lineage.model_validate(fields | (sample if own.low <= own.high else {}))

    def _fingerprints(self, version: Version, history: History) -> Fingerprints:
        own = Splits(self.trainer.splits).fingerprints(
            self.trainer.task.periods if version.variant else [version.period]
        )
        amended = (v for v in history.index.slots.get(version.slot, ()) if v.vector == version.parent)
        earlier = next(map(history.fingerprints, amended), None) if version.origin.amended else None
        return own.over(earlier) if earlier else own


def why_staged(version: Version) -> str:
    """The reason that a new version did not go live."""
    return version.origin.staged or "Another command changed its period, or the one before, while it was trained."


def _held_out(study: Study, version: Version) -> list[Sample]:
    parts = (study.splits.rows(version.period, split)[:_MOST_HELD_OUT] for split in ("validation", "test"))
    return [Sample(rows) for rows in parts if rows]


def _next_model(study: Study, version: Version, index: Index) -> Terms:
    """What will be served for the dates after a version's, once it is the newest."""
    earlier = [v for v in index.current(version.series) if v.span.end <= version.span.start]
    terms = Choices(Period.parse(version.span.end + timedelta(1)), Timeline.of([*earlier, version])).default().terms
    return terms if study.can_build(terms) else alone(version)
