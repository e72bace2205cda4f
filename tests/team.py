"""Three teammates and a bucket, who act at random, with an oracle that knows only who has heard of what.

`Team` does the acting and the checking. A subclass supplies the registries: values in memory, or real ones on S3.
"""

import random
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from registry.errors import ConflictError, DamagedError, StoreError

PEOPLE = ("ann", "bob", "cat")
BUCKET = "bucket"
PERIODS = ("2015", "2016")
ACTS = ["add"] * 5 + ["promote", "retire", "alias", "gc"] * 2 + ["push", "pull"] * 4 + ["back_up", "restore"]


class InterruptError(Exception):
    """The command was killed, or the reply to its last request was lost."""


class Event(NamedTuple):
    """One person's answer to one question, and the events that they had heard of by then."""

    question: tuple
    answer: object
    heard: frozenset


class Team:
    def __init__(self, seed):
        self.rng = random.Random(seed)
        self.events = []
        self.heard = {who: frozenset() for who in (*PEOPLE, BUCKET)}
        self.backup = None

    def play(self, acts):
        for _ in range(acts):
            who = self.rng.choice(PEOPLE)
            act = self.rng.choice(ACTS)
            held = {place: self.guarded(place) for place in self.heard}
            with suppress(InterruptError):
                getattr(self, f"_{act}")(who)
            for place in (who, BUCKET):
                self.check(place, set() if act == "restore" else held[place])
        self.exchange_everything()

    def check(self, who, held_before):
        expected = self.standing(self.heard[who])
        assert all(len(answers) == 1 for answers in expected.values()), "a conflict went unreported"
        wanted = {question: answer for question, (answer,) in expected.items() if answer is not None}
        assert self.answers(who) == wanted, "a choice was lost"
        for version in self.versions(who):
            if version.current or version.aliases:
                assert version.vector not in held_before or self.has_weights(who, version), "guarded weights were lost"
            if who == BUCKET and version.current and not self.backup:
                assert self.has_weights(who, version), "the bucket serves what it lacks"

    def exchange_everything(self):
        for who in (*PEOPLE, *PEOPLE):
            self._pull(who, whole=True, prefer="ours")
            with suppress(StoreError):  # Weights may be gone for good after a restored index.
                self._push(who, prefer="ours", fault=None)
        if len(set(self.heard.values())) == 1:
            orders = [[(v.period, v.vector, v.status, v.aliases) for v in self.versions(who)] for who in self.heard]
            assert all(order == orders[0] for order in orders), "the same choices gave other versions"
            assert all(self.plans(who) == self.plans(BUCKET) for who in PEOPLE), "the same choices gave other plans"
        else:
            assert self.backup, "an exchange was left unfinished"

    def standing(self, heard):
        """For each question, the answers of the events that no other event on it had heard of."""
        by_question = defaultdict(list)
        for number in heard:
            by_question[self.events[number].question].append(number)
        return {
            question: {self.events[n].answer for n in own if not any(n in self.events[m].heard for m in own)}
            for question, own in by_question.items()
        }

    def answers(self, who):
        found = {}
        for version in self.versions(who):
            found["status", version.period, version.vector] = "retired" if version.retired else "kept"
            found |= {("current", version.period): version.vector} if version.current else {}
            found |= {("alias", name): (version.period, version.vector) for name in version.aliases}
        return found

    def guarded(self, who):
        return {v.vector for v in self.versions(who) if (v.current or v.aliases) and self.has_weights(who, v)}

    def decide(self, who, answers, also_unchanged=False):
        now = self.standing(self.heard[who])
        for question, answer in answers.items():
            if also_unchanged or now.get(question, {None}) != {answer}:
                self.events.append(Event(question, answer, self.heard[who]))
                self.heard[who] |= {len(self.events) - 1}

    def _some_version(self, who):
        return self.rng.choice(self.versions(who) or [None])

    def _add(self, who):
        period = self.rng.choice(PERIODS)
        promote = self.rng.random() < 0.8
        vector = self.add(who, period, self.rng.randrange(self.finetunes), promote)
        self.decide(who, {("status", period, vector): "kept"} | ({("current", period): vector} if promote else {}))

    def _promote(self, who):
        if version := self._some_version(who):
            with suppress(DamagedError):
                self.promote(who, version)
                assert self.has_weights(who, version), "a version without weights was promoted"
                status = ("status", version.period, version.vector)
                self.decide(who, {status: "kept", ("current", version.period): version.vector})

    def _retire(self, who):
        if version := self._some_version(who):
            self.retire(who, version)
            vacated = {("current", version.period): None} if version.current else {}
            self.decide(who, {("status", version.period, version.vector): "retired"} | vacated)

    def _alias(self, who):
        if version := self._some_version(who):
            name = self.rng.choice(["audited", "champion"])
            self.alias(who, name, version)
            self.decide(who, {("alias", name): (version.period, version.vector)})

    def _gc(self, who):
        self.gc(self.rng.choice([who, who, BUCKET]) if self.heard[BUCKET] else who)

    def _back_up(self, who):
        if self.heard[BUCKET] and self.rng.random() < 0.3:
            self.backup = (self.read_index(), self.heard[BUCKET])

    def _restore(self, who):
        if self.backup:
            self.write_index(self.backup[0])
            self.heard[BUCKET] = self.backup[1]

    def _push(self, who, prefer=..., fault=...):
        prefer = self.rng.choice([None, "ours", "theirs"]) if prefer is ... else prefer
        fault = self.rng.choice([None] * 4 + ["killed", "reply lost"]) if fault is ... else fault
        settled = self._settled(who, prefer)
        try:
            with suppress(InterruptError):
                self.push(who, prefer, fault)
        except ConflictError:
            assert settled is None, "a conflict was reported where there is none"
            return
        except StoreError:
            assert self.backup, "a push was refused"
            if fault is None and prefer == "ours":
                raise
            return
        assert settled is not None, "a conflict went unreported"
        both = self.heard[who] | self.heard[BUCKET]
        made = frozenset(range(len(self.events), len(self.events) + len(settled)))
        self.events += [Event(question, answer, both) for question, answer in settled.items()]
        if prefer == "ours":
            self.heard[who] |= made | {number for number in both if self.events[number].question in settled}
        if fault != "killed":
            self.heard[BUCKET] = both | made

    def _pull(self, who, whole=None, prefer=...):
        prefer = self.rng.choice([None, "ours", "theirs"]) if prefer is ... else prefer
        served = [version.period for version in self.versions(BUCKET) if version.current]
        period = None if whole or not served or self.rng.random() < 0.6 else self.rng.choice(served)
        if not self.heard[BUCKET]:
            return
        settled = self._settled(who, prefer)
        try:
            self.pull(who, prefer, period)
        except ConflictError:
            assert settled is None, "a conflict was reported where there is none"
            return
        except DamagedError:
            assert self.backup, "the bucket lacks what its index names"
            return
        assert settled is not None, "a conflict went unreported"
        self.heard[who] |= self.heard[BUCKET]
        self.decide(who, settled, also_unchanged=True)

    def _settled(self, who, prefer):
        """The answers with which a preference settles an exchange, or None for a conflict that nothing settles."""
        both = self.standing(self.heard[who] | self.heard[BUCKET])
        winner = {q: answer for q, (answer,) in self.standing(self.heard[who if prefer == "ours" else BUCKET]).items()}
        settled = {question: winner.get(question) for question, answers in both.items() if len(answers) > 1}
        outcome = {question: min(answers, key=str) for question, answers in both.items()} | settled
        for period in PERIODS:
            if outcome.get(("status", period, outcome.get(("current", period)))) == "retired":
                chosen = settled["current", period] = winner.get(("current", period))
                settled |= {("status", period, chosen): "kept"} if chosen else {}
        return settled if prefer or not settled else None
