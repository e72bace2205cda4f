from datetime import date

import pytest
from babel.dates import format_date
from hypothesis import given
from hypothesis import strategies as st

from registry.data.dates import DateColumn


def read(value):
    column = DateColumn()
    return None if column.code(value) is None else column.periods()[0].name


@pytest.mark.parametrize(
    "printed",
    [
        "Thu Mar 05 2015 23:30:00 GMT-0800 (Pacific Standard Time)",
        "2015-03-05 23:30:00.5 -0800 PST m=+0.001",
        "2015-03-05T23:30-08:00[America/Los_Angeles]",
        "Thu Mar  5 23:30:00 CET 2015",
        "[05/Mar/2015:23:30:00 -0800]",
        "05MAR2015:23:30:00",
        "2015:03:05 23:30:00",
        "Mar 5, 2015, 11:30:00\u202fPM",
        "Mar  5 2015 11:30PM",
        "/Date(1425598200000)/",
        "datetime.date(2015, 3, 5)",
        *("20150305.0", "2015030523.0", "1425598200000.0", "1.4255982E9", 20150305.0, 42068, "42068,98"),
        *("jeudi 5 mars 2015 à 23:30", "mar. 5 de marzo de 2015", "2015年3月5日", "2015. 03. 05."),
    ],
)
def test_a_day_as_programs_print_it(printed):
    assert read(printed) == "2015-03-05"


@given(
    st.dates(date(1900, 1, 1), date(2100, 1, 1)),
    st.sampled_from(["en", "de", "fr", "es", "pt", "it", "nl", "sv", "ru", "tr", "ja", "zh", "ko"]),
)
def test_a_day_as_languages_write_it(day, language):
    assert read(format_date(day, "long", language)) == day.isoformat()


@pytest.mark.parametrize("value", ["soon", "May or June 2015", "about 5 March 2015", "2.015e+07", 16500, [2015], True])
def test_what_is_no_date_or_may_be_several(value):
    assert read(value) is None
