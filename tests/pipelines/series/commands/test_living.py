"""A series under any order of arrivals, deletions, bad batches, undos, changes of labels and calls that overlap."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import datetime, timedelta
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import pipelines
from registry import Registry
from registry.data.sampling import text_hash
from registry.errors import ConflictError, InputError
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::registry.errors.RegistryWarning")
CUED = ("tax", "farm", "army", "school", "sea")
START = tiny.with_ids(tiny.topics(2001))


class Clock(datetime):
    offset = timedelta()

    @classmethod
    def now(cls, tz=None):
        return datetime.now(tz) + cls.offset


@pytest.fixture(autouse=True)
def _own_clock(monkeypatch):
    monkeypatch.setattr("registry.values.version.datetime", Clock)


class Owner(RuleBasedStateMachine):
    """The model is a dict of rows by id, which is replayed from a list of what each batch changed."""

    def __init__(self, trained, folder):
        super().__init__()
        self.folder = folder
        self.registry = tiny.copy_registry(trained, folder)
        self.batches = {1: {row["ticket"]: row for row in START}}
        self.year = 2001
        self.seed = 0
        self.names = {label: label for label in CUED[:3]}
        self.founding = 1
        """The last batch that brought a label. To undo it would be to lose that label."""
        self.withdrawn = set()
        """The texts that only undone or held batches have."""

    @property
    def table(self):
        latest = {ticket: row for changes in self.batches.values() for ticket, row in changes.items()}
        return {ticket: row for ticket, row in latest.items() if row}

    def rows(self, year, count):
        self.seed += 1
        return tiny.with_ids(tiny.topics(year, list(self.names), count, self.seed))

    def update(self, rows, whole=False, deleted=()):
        changes = {row["ticket"]: row for row in rows} | dict.fromkeys(deleted)
        given = list(filter(None, (self.table | changes).values())) if whole else rows
        report = pipelines.update("desk", given, whole=whole, registry=self.registry)
        assert report.held == []
        self.batches[report.batches[-1].batch] = changes
        assert pipelines.update("desk", given, whole=whole, registry=self.registry).trained == []
        return report

    @rule(count=st.sampled_from([5, 45, 240]), whole=st.booleans())
    def next_period(self, count, whole):
        self.year += 1
        self.update(self.rows(self.year, count), whole)

    @precondition(lambda self: len(self.names) < len(CUED))
    @rule()
    def new_label(self):
        self.year += 1
        self.names[CUED[len(self.names)]] = CUED[len(self.names)]
        assert str(self.year) in self.update(self.rows(self.year, 300)).promoted
        self.founding = max(self.batches)

    @rule(age=st.integers(0, 2), count=st.sampled_from([1, 50]), whole=st.booleans())
    def late_rows(self, age, count, whole):
        self.update(self.rows(max(self.year - age, 2001), count), whole)

    @rule()
    def mistakes_that_are_corrected(self):
        rows = self.rows(self.year, 12)
        self.update([*self.rows(self.year, 100), *(row | {"label": "tax"} for row in rows)])
        self.update([row for row in rows if row["label"] != "tax"])

    @rule(step=st.sampled_from([9, 40]))
    def deletions(self, step):
        deleted = {ticket: self.table[ticket] for ticket in list(self.table)[::step]}
        report = self.update([], whole=True, deleted=deleted)
        for period in report.promoted:
            own = {text_hash(row["text"]) for row in deleted.values() if row["date"].startswith(period)}
            (version,) = self.registry.list("desk", period=period)
            assert own.isdisjoint(tiny.series_of(self.registry).records.get(version).rows["text_hash"])

    @rule(fault=st.sampled_from(["off by one", "one label", "a future date"]))
    def a_bad_batch(self, fault):
        rows = self.rows(2099 if fault == "a future date" else self.year, 90)
        if fault != "a future date":
            rows = tiny.misjoined(rows) if fault == "off by one" else [row | {"label": "tax"} for row in rows]
        assert pipelines.update("desk", rows, registry=self.registry).exit_status == 4
        self.withdrawn |= {row["text"] for row in rows}

    @precondition(lambda self: max(self.batches) > self.founding)
    @rule(back=st.integers(1, 3))
    def undo(self, back):
        number = [number for number in self.batches if number > self.founding][-back:][0]
        pipelines.undo("desk", number, registry=self.registry)
        undone = {row["text"] for row in self.batches.pop(number).values() if row}
        known = {row["text"] for changes in self.batches.values() for row in changes.values() if row}
        self.withdrawn |= undone - known

    @rule(label=st.sampled_from(CUED[:3]), undone=st.booleans())
    def rename(self, label, undone):
        self.seed += 1
        new = self.names["tax"] if label == "farm" and self.names["farm"] != self.names["tax"] else f"name {self.seed}"
        old = self.names[label]
        pipelines.relabel("desk", rename={old: new}, registry=self.registry)
        if undone:
            pipelines.undo("desk", registry=self.registry)
        else:
            self.names = {cued: new if name == old else name for cued, name in self.names.items()}

    @rule()
    def a_second_machine_that_only_pulled(self):
        """It has the registry and none of the rows."""
        other = Registry(shutil.copytree(self.folder, self.folder.with_name(uuid.uuid4().hex)))
        year = other.list()[-1].period
        rows = self.rows(int(year), 180)
        pipelines.adopt("desk", registry=other)
        assert pipelines.update("desk", rows, registry=other).promoted == [year]
        assert other.resolve("desk", year).score(self.rows(2040, 150)).accuracy > 85
        pipelines.update("desk", [*self.table.values(), *rows], whole=True, registry=other)
        assert len(tiny.kept_rows(other)) == len(self.table) + len(rows)

    @rule(other=st.sampled_from(["update", "train", "compact", "gc"]))
    def two_at_once(self, other):
        self.year += 1
        rows = self.rows(self.year, 240)

        def call(name):
            registry = Registry(self.folder)
            if name == "compact":
                with suppress(InputError):  # Nothing may be left to compact.
                    pipelines.compact("desk", list(self.table.values()), size=0.9, tolerance=50, registry=registry)
            elif name == "gc":
                registry.gc()
            else:
                getattr(pipelines, name)(task="desk", rows=rows, registry=registry)

        with ThreadPoolExecutor(2) as pool:
            list(pool.map(call, ["update", other]))
        self.batches[len(pipelines.batches("desk", registry=self.registry).batches)] = {r["ticket"]: r for r in rows}
        assert self.registry.list("desk", period=self.year)

    @rule(hours=st.sampled_from([-100, 100]))
    def the_clock_jumps(self, hours):
        Clock.offset += timedelta(hours=hours)

    @rule()
    def a_backup_of_the_rows_is_restored_by_mistake(self):
        rows = Path(f"{self.folder}-rows")
        backup = shutil.copytree(rows, self.folder.with_name(uuid.uuid4().hex))
        self.update(self.rows(self.year, 3))
        latest = rows.rename(self.folder.with_name(uuid.uuid4().hex))
        backup.rename(rows)
        with pytest.raises(ConflictError, match="is older than the one that it has followed"):
            pipelines.update("desk", self.rows(self.year, 50), registry=self.registry)
        shutil.rmtree(rows)
        latest.rename(rows)

    @invariant()
    def the_kept_rows_are_the_models(self):
        assert tiny.kept_rows(self.registry) == sorted((r["date"], r["text"], r["label"]) for r in self.table.values())

    @invariant()
    def the_served_model_is_good_and_knows_nothing_that_was_withdrawn(self):
        found = self.registry.resolve("desk", self.year + 1)
        assert set(found.task.labels) == set(self.names.values())
        assert found.score(self.rows(2040, 150)).accuracy > 85
        seen = tiny.series_of(self.registry).history.seen(self.registry.list())
        assert set(map(text_hash, self.withdrawn)).isdisjoint(seen.tolist())
        assert self.registry.verify() == []


def test_no_row_is_lost_and_the_served_model_stays_good(encoder, reg, tmp_path):
    training = {"method": "full", "learning_rate": 0.002, "epochs": 4}
    pipelines.train(START, task="desk", base=encoder, training=training, columns={"id": "ticket"})
    quick = settings(
        max_examples=3, stateful_step_count=10, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(lambda: Owner(reg._location.address, tmp_path / uuid.uuid4().hex), settings=quick)


def test_every_rule_holds_in_one_life(encoder, reg, tmp_path):
    """A few random lives may leave some rules out."""
    pipelines.train(START, task="desk", base=encoder, training=tiny.FAST, columns={"id": "ticket"})
    owner = Owner(reg._location.address, tmp_path / "life")
    steps = [
        lambda: owner.late_rows(0, 50, whole=False),
        lambda: owner.a_bad_batch("off by one"),
        lambda: owner.next_period(240, whole=True),
        lambda: owner.the_clock_jumps(-100),
        lambda: owner.deletions(9),
        lambda: owner.undo(back=3),
        lambda: owner.rename("farm", undone=True),
        owner.a_second_machine_that_only_pulled,
        owner.a_backup_of_the_rows_is_restored_by_mistake,
    ]
    for step in steps:
        step()
        owner.the_kept_rows_are_the_models()
        owner.the_served_model_is_good_and_knows_nothing_that_was_withdrawn()
