"""A series under any order of arrivals, corrections, changes of labels, rollbacks and calls that overlap."""

import shutil
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule, run_state_machine_as_test

import pipelines
from registry import Registry
from registry.errors import InputError
from tests import tiny

pytestmark = pytest.mark.filterwarnings("ignore::registry.errors.RegistryWarning")
CUED = ("tax", "farm", "army", "school", "sea")


def test_the_served_model_stays_good_and_no_decision_is_undone(encoder, reg, tmp_path):
    start = tiny.topics(2020)
    pipelines.train(start, task="desk", base=encoder, training={"method": "full", "learning_rate": 0.002, "epochs": 4})

    class Owner(RuleBasedStateMachine):
        def __init__(self):
            super().__init__()
            self.folder = shutil.copytree(reg._location.address, tmp_path / uuid.uuid4().hex)
            self.registry, self.table, self.year, self.seed = Registry(self.folder), list(start), 2020, 0
            self.names, self.retired = {label: label for label in CUED[:3]}, set()

        def rows(self, year, count, labels=None):
            self.seed += 1
            found = tiny.topics(year, labels or list(self.names), count, self.seed)
            return [row | {"label": self.names.get(row["label"], row["label"])} for row in found]

        def update(self, rows, whole):
            self.table += rows
            report = pipelines.update("desk", self.table if whole else rows, registry=self.registry)
            assert pipelines.update("desk", self.table if whole else rows, registry=self.registry).trained == []
            return report

        @rule(count=st.sampled_from([5, 45, 240]), whole=st.booleans())
        def next_period(self, count, whole):
            self.year += 1
            self.update(self.rows(self.year, count), whole)

        @precondition(lambda self: len(self.names) < len(CUED))
        @rule(whole=st.booleans())
        def new_label(self, whole):
            self.year, label = self.year + 1, CUED[len(self.names)]
            self.names[label] = label
            assert str(self.year) in self.update(self.rows(self.year, 300), whole).promoted

        @rule(age=st.integers(0, 2), whole=st.booleans())
        def late_rows(self, age, whole):
            self.update(self.rows(max(self.year - age, 2020), 50), whole)

        @rule()
        def mistakes_that_are_corrected(self):
            rows = self.rows(self.year, 24)
            self.update([*self.rows(self.year, 100), *(row | {"label": self.names["tax"]} for row in rows)], False)
            self.update(rows, False)

        @rule(label=st.sampled_from(CUED[:3]), merge=st.booleans())
        def rename(self, label, merge):
            old, new = (
                self.names[label],
                self.names["tax"] if merge and label == "farm" else f"name {uuid.UUID(int=self.seed)}",
            )
            self.seed += 1
            pipelines.relabel("desk", rename={old: new}, registry=self.registry)
            self.names = {label: new if name == old else name for label, name in self.names.items()}

        @rule()
        def a_bad_period_is_rolled_back(self):
            self.year += 1
            names = list(self.names.values())
            rows = [row | {"label": next(n for n in names if n != row["label"])} for row in self.rows(self.year, 200)]
            if pipelines.update("desk", rows, registry=self.registry).promoted:
                self.retired.add(self.registry.retire("desk", period=self.year).vector)
            assert pipelines.update("desk", rows, registry=self.registry).trained == []

        @rule(other=st.sampled_from(["update", "train", "compact", "relabel"]))
        def two_at_once(self, other):
            self.year += 1
            self.table += (rows := self.rows(self.year, 240))

            def call(name):
                where = {"registry": Registry(self.folder)}
                if name == "compact":
                    with suppress(InputError):  # Nothing may be left to compact.
                        pipelines.compact("desk", self.table, size=0.9, tolerance=50, **where)
                elif name == "relabel":
                    pipelines.relabel("desk", rename={self.names["army"]: self.names["army"].swapcase()}, **where)
                else:
                    getattr(pipelines, name)(task="desk", rows=rows, **where)

            with ThreadPoolExecutor(2) as pool:
                list(pool.map(call, ["update", other]))
            assert self.registry.list("desk", period=self.year)

        @invariant()
        def all_is_well(self):
            current, rows = self.registry.list(), self.rows(2040, 150)
            assert self.registry.resolve("desk", self.year + 1).score(rows).accuracy > 85
            assert not self.retired & {vector for version in current for vector in (version.vector, version.parent)}
            assert self.registry.verify() == []

    quick = settings(
        max_examples=3, stateful_step_count=9, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(Owner, settings=quick)
