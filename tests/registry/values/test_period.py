from datetime import date, datetime

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import RegistryError
from registry.planning.query import Query
from registry.values.period import Period

SPELLINGS = {
    "2015": [2015, " 2015 ", np.int64(2015), "2015-2015"],
    "2015-Q1": ["Q1 2015", "2015q1", "2015 Q1"],
    "2015-03": ["March 2015", "2015/3", "mar 2015", "3/2015", "2015-3"],
    "2015-03-14": [date(2015, 3, 14), datetime(2015, 3, 14, 23), "March 14, 2015", "14 March 2015", "2015/3/14"],
    "2006-2008": ["2006–2008", "2006 - 2008", "2006 to 2008"],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    assert {Period.parse(spelling).name for spelling in (name, *SPELLINGS[name])} == {name}


@pytest.mark.parametrize(
    "bad", ["", "15", "2015-13", "2015-Q5", "2015-Q0", "2015-02-30", "2008-2006", "03/04/2015", 2015.5, None, True]
)
def test_a_bad_period_says_how_to_write_one(bad):
    with pytest.raises(RegistryError, match=r"is not a period.*2015-Q1"):
        Period.parse(bad)


def test_positions_are_midpoints_in_months():
    start = Period.parse("2015-01").position
    assert [Period.parse(name).position - start for name in ("2015", "2015-Q2", "2014-2016")] == [5.5, 4, 5.5]


@given(st.dates(date(1900, 1, 1), date(2100, 1, 1)))
def test_a_day_lies_in_its_month_quarter_and_year(day):
    names = (day, f"{day.year}-{day.month}", f"{day.year}-Q{(day.month + 2) // 3}", day.year)
    periods = list(map(Period.parse, names))
    assert all(outer.contains(inner) and not inner.contains(outer) for inner, outer in zip(periods, periods[1:]))  # noqa: B905, RUF007
    assert [Period.parse(period.name) for period in periods] == periods


@pytest.mark.parametrize(("text", "period"), [("PoliAff, 2018", "2018"), ("poli_aff,March 5, 2015", "2015-03-05")])
def test_a_query_is_a_task_and_a_period(text, period):
    assert Query.of(text) == Query(task="poliaff", period=Period.parse(period))
