"""The pure core of sharing, played by a team through thousands of histories."""

import pytest

from registry.catalog import choices, holdings
from registry.errors import DamagedError, ResolveError
from registry.planning.planner import Planner
from registry.planning.query import Query
from registry.planning.selection import versions_of
from registry.values.documents import digest
from registry.values.index import Index
from registry.values.version import Version
from tests.team import BUCKET, InterruptError, Team

BASE = digest("base")


class InMemory(Team):
    """Each registry is an index and a set of objects."""

    finetunes = 12

    def __init__(self, seed):
        super().__init__(seed)
        self.index = dict.fromkeys(self.heard, Index())
        self.objects = {who: set() for who in self.heard}

    def versions(self, who):
        return versions_of(self.index[who], Query())

    def has_weights(self, who, version):
        return {BASE, version.vector} <= self.objects[who]

    def plans(self, who):
        try:
            return [Planner(self.index[who]).plan(Query.of("t", period)).terms for period in ("2015-12", "2030")]
        except ResolveError:
            return None

    def change(self, who, *versions):
        self.index[who] = choices.recorded(self.index[who].with_versions(versions))

    def add(self, who, period, finetune, promote):
        clock = str(self.rng.random())
        names = {"domain": "d", "task": "t", "base": BASE, "base_name": "b", "period": period}
        new = Version(**names, vector=digest(finetune), created=clock, lineage={"registered": clock})
        known = self.index[who].find(new) or new
        self.objects[who] |= {BASE, new.vector}
        self.change(who, known.but(current=known.current or promote, retired=False, absent=None))
        return new.vector

    def promote(self, who, version):
        if not version.keeps_weights and not self.has_weights(who, version):
            raise DamagedError
        self.change(who, version.but(current=True, retired=False, absent=None))

    def retire(self, who, version):
        self.change(who, version.but(current=False, retired=True))

    def alias(self, who, name, version):
        others = [v.but(aliases=tuple(a for a in v.aliases if a != name)) for v in self.versions(who)]
        self.change(who, *others, version.but(aliases=tuple(sorted({*version.aliases, name}))))

    def gc(self, who):
        index = self.index[who] = holdings.after_gc(self.index[who], superseded_too=who != BUCKET)
        self.objects[who] -= holdings.unwanted_vectors(index, [index])

    def push(self, who, prefer, fault):
        ours = self.index[who]
        both = choices.merged(self.index[BUCKET], ours, {"ours": "incoming", "theirs": "target"}.get(prefer))
        index, missing = holdings.after_push(both, ours, lambda ids: set(ids) - self.objects[BUCKET])
        if prefer == "ours":
            self.index[who] = choices.settled_by_push(ours, self.index[BUCKET], both)
        self.copy(who, BUCKET, missing)
        if fault != "killed":
            self.index[BUCKET] = index
        if fault:
            raise InterruptError

    def pull(self, who, prefer, period):
        theirs = self.index[BUCKET]
        wanted = period and [version for version in theirs.versions if version.current and version.period == period]
        both = choices.merged(self.index[who], theirs, {"ours": "target", "theirs": "incoming"}.get(prefer))
        index, fetched = holdings.after_pull(both, self.index[who], theirs, wanted)
        self.copy(BUCKET, who, {i for version in fetched for i in (BASE, version.vector)} - self.objects[who])
        self.index[who] = index

    def copy(self, source, target, objects):
        if not self.objects[source].issuperset(objects):
            raise DamagedError
        self.objects[target].update(objects)

    def read_index(self):
        return self.index[BUCKET]

    def write_index(self, index):
        self.index[BUCKET] = index


def play(seeds):
    for seed in seeds:
        InMemory(seed).play(30)


@pytest.mark.parametrize("first", [0, 1000])
def test_no_choice_and_no_guarded_weights_are_lost_and_all_agree_in_the_end(first):
    play(range(first, first + 1000))


def latest_clock_wins(known):
    return {choice.question: [choice] for choice in sorted(known, key=lambda choice: choice.time)}


FAULTS = {
    "the later clock wins": (choices, "standing", latest_clock_wins, "conflict went unreported"),
    "an alias protects nothing": (Version, "is_protected", property(lambda v: v.current), "weights were lost"),
    "each registry has its own order": (
        choices,
        "_in_order",
        lambda versions, _: list(versions),
        "other versions",
    ),
    "a push forgets that it won": (choices, "settled_by_push", lambda ours, *_: ours, "a choice was lost"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(fault, monkeypatch):
    *where, complaint = FAULTS[fault]
    monkeypatch.setattr(*where)
    with pytest.raises(AssertionError, match=complaint):
        play(range(1000))
