"""Two clones and a bucket, under any order of ordinary work and accidents, against a model of a few lines."""

import shutil
import uuid
from pathlib import Path

import pytest
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from registry import Registry

pytestmark = [
    pytest.mark.services,
    pytest.mark.xdist_group("servers"),
    pytest.mark.filterwarnings("ignore:MLflow has lost the latest state"),
]
CLONES = st.sampled_from("ab")
PERIODS = st.sampled_from(["2015", "2016"])
RUNS = st.integers(0, 2)


def test_no_vector_is_lost_and_no_decision_undone(add, new_registry, url, tmp_path):
    vectors = [add(number, 2000 + number).vector for number in range(3)]

    class Team(RuleBasedStateMachine):
        """Each period has one story of states. Each place knows it up to some point, and accidents change nothing."""

        def __init__(self):
            super().__init__()
            self.root = tmp_path / (name := uuid.uuid4().hex)
            self.url = f"{url}/{name}"
            self.clones = {clone: new_registry(self.root / clone) for clone in "ab"}
            self.story = {"2015": [{}], "2016": [{}]}
            self.knows = {place: dict.fromkeys(self.story, 0) for place in ("a", "b", "bucket")}
            self.add("a", "2015", 0, True)
            self.push("a")
            self.pull("b")
            self.backup("a")
            self.backup("b")

        def catch_up(self, clone, period):
            """Conflicts have tests of their own, so a clone fetches a period's news before it changes it."""
            if self.knows[clone][period] < len(self.story[period]) - 1:
                self.push("b" if clone == "a" else "a")
                self.pull(clone)
            return self.story[period][-1]

        def decide(self, clone, period, run, status):
            others = {n: "kept" if s == status == "current" else s for n, s in self.story[period][-1].items()}
            self.story[period].append(others | {run: status})
            self.knows[clone][period] += 1

        def learn(self, learner, teacher):
            self.knows[learner] = {p: max(self.knows[learner][p], self.knows[teacher][p]) for p in self.story}

        @rule(clone=CLONES, period=PERIODS, run=RUNS, promote=st.booleans())
        def add(self, clone, period, run, promote):
            was = self.catch_up(clone, period).get(run)
            add(run, period, to=self.clones[clone], promote=promote)
            self.decide(clone, period, run, "current" if promote or was == "current" else "kept")

        @rule(clone=CLONES, period=PERIODS, run=RUNS, retire=st.booleans())
        def promote_or_retire(self, clone, period, run, retire):
            if kept := [n for n, status in self.catch_up(clone, period).items() if status != "retired"]:
                run = kept[run % len(kept)]
                registry = self.clones[clone]
                (registry.retire if retire else registry.promote)(f"news, {period}@{vectors[run][:12]}")
                self.decide(clone, period, run, "retired" if retire else "current")

        @rule(clone=CLONES)
        def push(self, clone):
            self.clones[clone].push(self.url)
            self.learn("bucket", clone)

        @rule(clone=CLONES)
        def pull(self, clone):
            self.clones[clone].pull(self.url)
            self.learn(clone, "bucket")

        @rule(place=st.sampled_from(["a", "b", "bucket"]))
        def gc(self, place):
            self.clones.get(place, Registry(self.url)).gc()

        @rule(clone=CLONES)
        def backup(self, clone):
            if self.database(clone).exists():
                shutil.copy(self.database(clone), self.root / f"{clone}.db")

        @rule(clone=CLONES)
        def restore(self, clone):
            shutil.copy(self.root / f"{clone}.db", self.database(clone))

        @rule(clone=CLONES, recover=st.booleans())
        def lose_the_database(self, clone, recover):
            self.database(clone).unlink(missing_ok=True)
            if recover:
                self.clones[clone].recover()

        def database(self, clone):
            return Path(self.root, clone, "mlflow.db")

        @invariant()
        def every_place_has_what_it_knows_and_all_of_it_is_whole(self):
            for place, registry in {**self.clones, "bucket": Registry(self.url)}.items():
                known = {p: self.story[p][point] for p, point in self.knows[place].items()}
                wanted = {(p, vectors[run], status) for p in known for run, status in known[p].items()}
                assert {(v.period, v.vector, v.status) for v in registry.history()} == wanted
                assert [problem for problem in registry.verify() if problem.object] == []

    quick = settings(
        max_examples=4, stateful_step_count=25, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
    )
    run_state_machine_as_test(Team, settings=quick)
