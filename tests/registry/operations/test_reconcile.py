"""The three-way merge behind push and pull."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry.errors import ConflictError
from registry.operations.reconcile import reconcile
from registry.values.documents import digest
from registry.values.index import Index
from registry.values.version import Version


def after(index, *moves):
    for period, name, status in moves:
        version = Version(
            domain="d",
            task="t",
            base=digest(0),
            base_name="b",
            period=period,
            vector=digest(name),
            created=name,
            current=status == "current",
            retired=status == "retired",
        )
        index = index.with_versions([version])
    return index


def state(index):
    return {(v.period, v.created): v.status for v in index.versions}


def moves(*periods):
    return st.lists(st.tuples(*map(st.sampled_from, (periods, "abc", ["current", "kept", "retired"]))), max_size=5)


@given(moves("2015", "2016"), moves("2015"), moves("2016"))
def test_changes_to_different_periods_are_all_kept(shared, ours, theirs):
    seen = after(Index(), *shared)
    assert state(reconcile(after(seen, *ours), after(seen, *theirs), seen)) == state(after(seen, *ours, *theirs))


@given(moves("2015"), moves("2015"), moves("2015"))
def test_a_settled_merge_loses_no_version_and_is_the_same_from_either_side(shared, ours, theirs):
    seen = after(Index(), *shared)
    mine = after(seen, *ours)
    other = after(seen, *theirs)
    merged = state(reconcile(mine, other, seen, "target"))
    assert merged.keys() == state(mine).keys() | state(other).keys()
    assert merged == state(reconcile(other, mine, seen, "incoming"))


def test_two_promotions_of_one_period_conflict():
    seen = after(Index(), ("2015", "a", "current"))
    with pytest.raises(ConflictError, match=r"d\.t\.b for 2015"):
        reconcile(after(seen, ("2015", "b", "current")), after(seen, ("2015", "c", "current")), seen)
