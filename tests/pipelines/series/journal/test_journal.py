"""The pure core of the loop, played by thousands of owners with no model.

A model here is the set of row revisions that it has learnt from. The owner keeps notes of its own, and checks the
registry against those, and not against the journal.
"""

import random
from contextlib import suppress

import pytest

from pipelines.series.journal import following, state, steps
from pipelines.series.journal.alerts import alerts_of
from pipelines.series.journal.entries import (
    Batch,
    Called,
    Decided,
    Forgot,
    Looked,
    Paused,
    Relabelled,
    Resumed,
    Retired,
    Served,
    Settings,
    Trained,
)
from registry.catalog.choices import recorded
from registry.catalog.holdings import after_gc
from registry.values.documents import digest
from registry.values.index import Index
from registry.values.version import Version

PERIODS = ("2001", "2002", "2003")
ENOUGH = 3
FIRST = Version(domain="d", task="t", base=digest(0), base_name="b", period="2001", vector=digest(0))
ACTS = ["send"] * 7 + ["decide"] * 3 + ["forget", "relabel", "promote", "promote", "retire", "pause", "resume", "gc"]


class KilledError(Exception):
    pass


class Series:
    """The loop of `series/running`, with rows as numbers and a gate that tosses a coin."""

    def __init__(self, rng):
        self.rng = rng
        self.state = state.State()
        self.index = Index()
        self.payloads = {}
        self.own_rows = {}
        self.learnt = {None: frozenset()}
        self.passed = set()
        self.write(Settings(series=FIRST.series, task={"training": {"start": "previous"}}, period="2001"))

    def write(self, entry):
        number = len(self.state.entries) + 1
        self.state.apply(entry.model_copy(update={"number": number, "hash": f"entry {number}"}))

    def may_die(self):
        if self.rng.random() < 0.03:
            raise KilledError

    def append(self, *entries):
        for entry in entries:
            self.write(entry)
        self.may_die()

    def catch_up(self):
        self.append(*following.unentered(self.state, self.index))
        self.follow()

    def follow(self, *new):
        index = self.index.with_versions(new) if new else self.index
        if changed := following.followed(self.state, index):
            index = index.with_versions(changed)
        if index is not self.index:
            self.index = recorded(index, entry=self.state.entries[-1].hash)
            self.may_die()

    def settle(self):
        self.append(Called(command="update"))
        for _ in range(60):
            if not (step := steps.next_step(self.state, self)):
                return
            self.run(step)
        raise AssertionError("it never comes to rest")

    def run(self, step):
        period = step.period
        if step.action == "restore":
            self.append(Served(period=period, vector=step.version.vector, trained=step.version.number))
        elif step.action == "look":
            self.append(self.look(period))
        elif step.action == "retire":
            self.append(Served(period=period, vector=None), Retired(period=period, vector=step.version.vector))
        else:
            entry = step.version if step.action == "judge" else self.train(step)
            outcome = "blocked" if steps.is_blocked(self.state, period) else self.rng.choice(["live"] * 3 + ["staged"])
            live = self.state.periods[period].live
            is_live_already = live and live.vector == entry.vector and self.has(live)
            outcome = "repair" if step.action == "repair" or is_live_already else outcome
            if outcome == "live":
                self.passed |= self.own_rows[entry.vector] | self.ever_before(period, entry.reach)
            self.append(entry.model_copy(update={"outcome": outcome}))
            new = FIRST.but(period=period, vector=entry.vector, lineage={"registered": "now"})
            if (known := self.index.find(new)) and known.absent:
                self.index = self.index.with_versions([known.but(absent=None)])
            return self.follow(*([] if self.index.find(new) else [new]))
        return self.follow()

    def look(self, period):
        line = [tenure.version for tenure in self.state.periods[period].line]
        verdicts = [("close", None)] * 4
        if staged := steps.challenger(self.state, self, period):
            verdicts += [("ahead", staged), ("dismissed", staged)]
        if line:
            verdicts += [("confirmed", self.rng.choice([None, *line[1:-1]]))]
        verdicts += [("behind", v) for v in line[:-1] if not v or (self.has(v) and self.state.is_sound(v))][-2:]
        verdict, version = self.rng.choice(verdicts)
        if verdict == "ahead":
            self.passed |= self.own_rows[version.vector] | self.ever_before(period, version.reach)
        return Looked(period=period, verdict=verdict, vector=version and version.vector)

    def ever_before(self, period, reach):
        """The gate passes a period's table as it stood, with the earlier revisions that an undo would bring back."""
        arrivals = (arrival for arrival in self.state.periods[period].arrivals if arrival.was_accepted(reach))
        return {(key, arrival.batch) for arrival in arrivals for key in self.payloads[arrival.batch]}

    def train(self, step):
        length = len(self.state.entries)
        reach = step.version.reach if step.version else length
        starts = [version for name, version in sorted(steps.chain(self.state).items()) if name < step.period]
        parent = starts[-1].vector if starts else None
        reads = tuple(period for period in PERIODS if period <= step.period)
        labels = [a for a in self.state.arrivals if isinstance(a.entry, Relabelled) and a.status == "accepted"]
        learnt = self.learnt[parent].union(
            *(self.rows(period, reach) for period in reads), {("labels", arrival.batch) for arrival in labels}
        )
        vector = digest([step.period, parent, sorted(map(str, learnt)), sorted(self.rows(step.period, reach))])
        self.own_rows[vector] = self.rows(step.period, reach)
        self.learnt[vector] = learnt
        fields = {"period": step.period, "vector": vector, "parent": parent, "reads": reads}
        return Trained(**fields, reach=reach, as_of=length, outcome="live")

    def rows(self, period, reach=None):
        latest = {}
        for arrival in self.state.periods[period].arrivals:
            if arrival.status == "accepted" and (reach is None or arrival.was_accepted(reach)):
                latest |= {key: (arrival.batch, own) for key, own in self.payloads[arrival.batch].items()}
        forgotten = {key for forgot in self.state.forgotten for key in forgot.ids}
        return {(key, batch) for key, (batch, own) in latest.items() if own and key not in forgotten}

    def has(self, version):
        found = self.index.find(FIRST.but(period=version.period, vector=version.vector))
        return bool(found and not found.absent)

    def difference(self, period, version):
        now = self.rows(period)
        forgotten = {key for forgot in self.state.forgotten for key in forgot.ids}
        had = {row for row in self.own_rows[version.vector] if row[0] not in forgotten} if version else set()
        deleted = {key for key, _ in had} - {key for key, _ in now}
        return steps.Difference(len(now - had), 0, len(deleted), now != had)

    def least_changes(self, period):
        return ENOUGH

    def shortfall(self, period, reach, to_judge):
        return max(ENOUGH - len(self.rows(period, reach)), 0)


class Owner:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.series = Series(self.rng)
        self.batches = []
        self.barred = set()
        self.forgotten = set()
        self.rejected = {}
        """For each pinned period: the rows that may serve there, and the last batch by then."""
        self.paused_with = None

    def play(self, acts):
        for _ in range(acts):
            with suppress(KilledError):
                act = self.rng.choice(ACTS) if self.batches else "send"
                period = self.rng.choice(PERIODS)
                if act in ("promote", "retire", "gc"):  # These happen in the registry, or in MLflow, with no journal.
                    getattr(self, act)(period)
                    if self.rng.random() < 0.5:
                        continue
                    self.series.catch_up()
                else:
                    self.series.catch_up()
                    getattr(self, act)(period)
                self.series.follow()
                self.series.settle()
                self.check()

    def send(self, period):
        keys = [100 * int(period) + key for key in self.rng.sample(range(20), self.rng.randint(1, 7))]
        self.batches.append({key: self.rng.choice([period] * 9 + [None]) for key in keys})
        self.series.payloads[len(self.batches)] = self.batches[-1]
        if held := self.rng.random() < 0.15:
            self.barred.add(len(self.batches))
        self.series.append(Batch(id="", command="update", periods=(period,), held=held))

    def relabel(self, period):
        self.batches.append({})
        self.series.append(Relabelled(id="", change=""))

    def decide(self, period):
        batch = self.rng.randint(max(len(self.batches) - 3, 1), len(self.batches))
        self.barred ^= {batch}
        # A rollback has done its work once what it turned down is undone, so its later rows may then go live.
        for period, (allowed, last) in list(self.rejected.items()):
            is_turned_down = batch <= last and batch not in {number for _, number in allowed}
            if is_turned_down and any(key // 100 == int(period) for key in self.batches[batch - 1]):
                del self.rejected[period]
        self.series.append(Decided(batch=batch, status="undone" if batch in self.barred else "accepted"))

    def forget(self, period):
        keys = {100 * int(period) + key for key in self.rng.sample(range(20), 2)}
        self.forgotten |= keys
        learnt = self.series.learnt
        vectors = tuple(vector for vector in learnt if any(key in keys for key, _ in learnt[vector]))
        self.series.append(Forgot(ids=tuple(keys), vectors=vectors))

    def pause(self, period):
        self.paused_with = set(self.series.passed) if self.paused_with is None else self.paused_with
        self.series.append(Paused())

    def resume(self, period):
        self.rejected = {}
        self.paused_with = None
        self.series.append(Resumed())

    def promote(self, period):
        versions = [v for v in self.series.index.versions if v.period == period and not (v.absent or v.current)]
        if versions := [version for version in versions if self.is_clean(version.vector)]:
            chosen = self.rng.choice(versions)
            entry = self.series.state.periods[period].find(chosen.vector)
            approved = self.series.ever_before(period, entry.reach)
            self.series.passed |= approved
            self.paused_with = None if self.paused_with is None else self.paused_with | approved
            later = self.series.state.periods[period].versions[::-1]
            is_newest = next(v.vector for v in later if self.is_clean(v.vector)) == chosen.vector
            self.choose(chosen.but(current=True, retired=False), None if is_newest else approved)

    def retire(self, period):
        if live := self.live(period):
            self.choose(live.but(current=False, retired=True), set())

    def choose(self, version, allowed):
        self.rejected.pop(version.period, None)
        if allowed is not None:
            self.rejected[version.period] = (allowed, len(self.batches))
        self.series.index = recorded(self.series.index.with_versions([version]))

    def gc(self, period):
        self.series.index = after_gc(self.series.index, superseded_too=True)

    def live(self, period):
        return next((v for v in self.series.index.versions if v.period == period and v.current), None)

    def is_clean(self, vector):
        return not any(key in self.forgotten or batch in self.barred for key, batch in self.series.learnt[vector])

    def table(self, period):
        latest = {}
        for number, batch in enumerate(self.batches, 1):
            latest |= {} if number in self.barred else {key: (number, own) for key, own in batch.items()}
        return {(key, number) for key, (number, own) in latest.items() if own == period and key not in self.forgotten}

    def check(self):
        series = self.series
        alerts = list(alerts_of(series.state, series, "t", lambda version: version.vector))
        for version in series.index.versions:
            has_learnt = any(key in self.forgotten for key, _ in series.learnt[version.vector])
            assert version.retired or not has_learnt, "a vector that has learnt from a forgotten row is not retired"
        for period in PERIODS:
            live = self.live(period)
            own = series.own_rows[live.vector] if live else set()
            assert not live or self.is_clean(live.vector), "a live model has learnt from what was undone or forgotten"
            assert not live or not live.absent, "a live model has no weights"
            assert own <= series.passed, "rows went live that neither the gate nor a person passed"
            assert self.paused_with is None or own <= self.paused_with, "new rows went live during a pause"
            if period in self.rejected:
                allowed, _ = self.rejected[period]
                assert own <= allowed, "a person's choice was lifted"
            rows = self.table(period)
            if len(rows - own) >= 2 * ENOUGH and period not in self.rejected:
                is_named = any(period in alert.message or alert.kind == "paused" for alert in alerts)
                assert is_named or series.state.periods[period].retired, "the live model is behind, and nothing says so"


def play(seeds):
    for seed in seeds:
        Owner(seed).play(25)


@pytest.mark.parametrize("first", [0, 1000])
def test_every_owner_gets_sound_models_and_keeps_their_choices(first):
    play(range(first, first + 1000))


def repair_on_all_rows(self, step):
    return TRAIN(self, step._replace(version=None))


def due_whatever_a_person_chose(state, facts, period):
    own = state.periods[period]
    return own.touched > own.looked and bool(steps.challenger(state, facts, period))


def write_without_the_entry(self, entry):
    WRITE(self, entry.model_copy(update={"trained": None}) if isinstance(entry, Served) else entry)


TRAIN = Series.train
WRITE = Series.write
FAULTS = {
    "ancestors are not looked at": (state.State, "_ancestry", lambda self, version: [version], "undone or forgotten"),
    "an erasure is not seen": (state.State, "is_erased", lambda self, version: False, "forgotten"),
    "a repair takes the newest rows": (Series, "train", repair_on_all_rows, "neither the gate|choice was lifted"),
    "a rollback pins nothing": (state.PeriodState, "is_pinned", False, "choice was lifted"),
    "moved aliases are not entered": (following, "unentered", lambda *_: [], "choice was lifted"),
    "a staged version is not remembered": (
        steps,
        "last_tried",
        lambda s, _, p: s.periods[p].live,
        "never comes to rest",
    ),
    "a second look overturns a pin": (steps, "_is_due_a_look", due_whatever_a_person_chose, "choice was lifted"),
    "a restore names only its vector": (Series, "write", write_without_the_entry, "never comes to rest"),
    "a pause blocks nothing": (Paused, "__bool__", lambda self: False, "during a pause"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    *where, complaint = FAULTS[fault]
    monkeypatch.setattr(*where, raising=False)
    with pytest.raises(AssertionError, match=complaint):
        play(range(1000))
