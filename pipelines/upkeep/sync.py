"""The one path from kept rows to served vectors, for `train`, `update`, `dvc repro` and Ray."""

import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

from pipelines.gate import Verdict
from pipelines.publishing import Candidate, register, why_staged
from pipelines.training.jobs import Job
from pipelines.training.trainer import Finetune
from pipelines.upkeep.needs import Need, Needs
from pipelines.upkeep.series import Upkeep
from pipelines.upkeep.summary import UpdatedPeriod
from registry.errors import say, warn
from registry.history import History
from registry.values.lineage import Lineage
from registry.values.period import Period
from registry.values.timeline import Timeline
from registry.values.version import Version, now


@dataclass
class Sync:
    """Brings a series' periods up to date with its kept rows."""

    upkeep: Upkeep
    whole: Collection[str] = ()
    exact: bool = False
    """`whole` and `exact` are as for `Needs`."""
    run: Callable[[Job], Finetune] | None = None
    """Does a job somewhere else than in this process."""
    registers: bool = True
    """Whether to write to the registry. If not, the verdicts hold only for this call."""
    version_of: dict[str, Version] = field(default_factory=dict)
    """For each period that was done, the version that stands for its rows, live or not."""

    def __post_init__(self) -> None:
        self.needs = Needs(self.upkeep, self.whole, self.exact)
        self._opening = self.upkeep.history.index

    def periods(self, periods: Sequence[str]) -> list[UpdatedPeriod]:
        """Do what each period needs, in order of time. Each step is registered before the next begins."""
        done = []
        for period in periods:
            if fallback := self.needs.fallback(period):
                done.append(self._publish(Need("restore", self.needs.difference(fallback), fallback), period))
            need = self.needs.of(period, self.chain())
            if need.action == "wait":
                self.version_of |= {period: need.version} if need.version else {}
                done.append(self.unchanged(need, period))
            elif need.action == "retire" and need.version:
                self.retire([need.version], "Too few of its rows are left.")
                done.append(UpdatedPeriod.of(period, need, "retired", need.version))
            else:
                done.append(self._publish(need, period, with_baselines=period == periods[-1] or self._is_last(period)))
        if any(step.status in ("promoted", "staged") for step in done) and not self.upkeep.project:
            self.upkeep.scorer.prune()
            shutil.rmtree(self.upkeep.scratch / "training", ignore_errors=True)
        return done

    def unchanged(self, need: Need, period: str) -> UpdatedPeriod:
        """What to say of a period for which nothing is done."""
        version = need.version
        if need.blocked and version and version.status == "kept" and not version.origin.staged:
            return UpdatedPeriod.of(period, need, "held", version, reason=need.blocked)
        changed = self.needs.difference(version) if version else need.difference
        missing = self.needs.least_changes(period) - changed.new - changed.corrected
        if changed.matters:
            missing = max(missing, self.needs.rows_to_judge(period) - len(self.upkeep.rows_of(period)))
        return UpdatedPeriod.of(period, need._replace(difference=changed), "waiting", None, missing=max(missing, 1))

    def chain(self) -> Timeline:
        """The vectors that a period may start from: the current ones, or if nothing goes live, this call's own."""
        if not self.upkeep.task.chained:
            return Timeline()
        staged = [v for v in self.version_of.values() if self.upkeep.stage_reason and not v.retired]
        return (
            Timeline.of({v.period: v for v in (*self.upkeep.current, *staged)}.values())
            if staged
            else self.upkeep.current
        )

    def job(self, period: str, amends: Version | None = None) -> Job:
        """A period's finetune."""
        chain = self.chain()
        skipped_by_head = [version.period for version in chain if self.needs.has_rejected_successor(version)]
        return self.upkeep.trainer.job(period, after=chain, amends=amends, skipped_by_head=skipped_by_head)

    def retire(self, versions: Sequence[Version], reason: str) -> None:
        """Take versions out of service for good."""
        retired = [v.noting(Lineage(withdrawn=reason)).but(current=False, retired=True) for v in versions]
        if self.registers:
            with self.upkeep.backend.location.editing() as (index, commit):
                commit(index.with_versions(retired))
        self._note(retired)

    def _is_last(self, period: str) -> bool:
        later = (p for p in self.upkeep.periods if Period.parse(p) > Period.parse(period))
        return all(self.needs.of(p, self.chain()).action == "wait" for p in later)

    def _publish(self, need: Need, period: str, with_baselines: bool = False) -> UpdatedPeriod:
        upkeep = self.upkeep
        trainer = upkeep.trainer
        index = upkeep.history.index
        current = next((v for v in upkeep.current if v.period == period), None)
        # Whatever replaces a vector that has learnt from undone or forgotten rows goes live.
        forced = upkeep.rule == "always" or bool(current and self.needs.is_tainted(current))
        run = None
        if need.action == "restore" and need.version:
            version = need.version
        else:
            job = self.job(period, need.version)
            if job.training.replay and job.parent and not (job.earlier or job.amends):
                warn(f"`training.replay` does nothing for {period}, since no earlier period's rows are kept.")
            if current and not trainer.finished(job):
                say(f"Training {period} again: {_cause(need, job, current)}.")
            run, (version,) = (self.run or trainer.finish)(job)
            record = upkeep.record_of_job(job)
            upkeep.records.put(version, record)
            self.needs.forget(version)
            batches = [source for source in record.header.sources if source in upkeep.kept.batches]
            version = version.noting(Lineage(batch=max(batches, default=None)))
        version = version.noting(Lineage(replaces=self._places_taken(version, current)))
        candidate = Candidate(version, upkeep.backend, trainer, upkeep.scorer, upkeep.history)
        if run:
            past = [p for p in upkeep.periods if Period.parse(p) <= version.span]
            version = version.noting(candidate.measured(past if with_baselines and not upkeep.project else ()))
        verdict = Verdict(upkeep.stage_reason or need.blocked)
        if not (verdict.objection or forced):
            verdict = candidate.verdict(version.flags)
            if upkeep.rule == "better" and not verdict.objection:
                verdict = verdict._replace(objection=candidate.beats(self._opening))
        version = version.noting(Lineage(registered=now(), staged=verdict.objection, withdrawn=None))
        if self.registers:
            version = register(upkeep.backend, trainer, version, run, index)
            if run and not upkeep.project:
                trainer.discard(run)
                trainer.drafts.held.pop(version.vector, None)
        else:
            version = version.but(current=not verdict.objection)
        self._note([version])
        self.version_of[period] = version
        if version.current:
            return UpdatedPeriod.of(period, need, "promoted", version, gain=verdict.gain)
        return UpdatedPeriod.of(period, need, "staged", version, gain=verdict.gain, reason=why_staged(version))

    def _places_taken(self, version: Version, current: Version | None) -> tuple[str, ...]:
        """The vector that a version replaces, and the one that the next period started from."""
        timeline = self.upkeep.current
        following = next((v for v in timeline if v.span.start >= version.span.end), None)
        before = following and timeline.preceding(following.span)
        link = following.link if following and before and before.leads_to(following) else None
        return tuple(dict.fromkeys(filter(None, (current.vector if current else None, link))))

    def _note(self, versions: Sequence[Version]) -> None:
        upkeep = self.upkeep
        index = upkeep.backend.index() if self.registers else upkeep.history.index.with_versions(versions)
        upkeep.history = History(index, upkeep.records)


def _cause(need: Need, job: Job, current: Version) -> str:
    if need.difference.matters:
        return "its data has changed"
    return "its settings have changed" if job.parent == current.link else "the vector that it starts from has changed"
