from datetime import date
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

from registry import RegistryError
from registry.planning import planner
from registry.planning.query import Query
from registry.planning.rules import term
from registry.values.documents import digest
from registry.values.evidence import Evidence, Measured
from registry.values.index import Index
from registry.values.period import Period
from registry.values.version import Version


def vectors(periods, task="news", **fields):
    fields = {"domain": "default", "base": digest("base"), "base_name": "t5", "current": True} | fields
    return [
        Version(**{"task": task, "period": str(period), "vector": digest([task, period])} | fields)
        for period in periods
    ]


def plan(versions, period, evidence=(), task="news", **options):
    return planner.Planner(Index().with_versions(versions), lambda _: evidence).plan(Query.of(task, period, **options))


def terms(found):
    return [(t.task, t.period, round(t.weight, 9)) for t in found.terms]


@pytest.mark.parametrize(
    ("known", "asked", "method", "weights"),
    [
        ([2015, 2016], 2015, "exact", {"2015": 1}),
        (["2014-2016", 2015, "2015-03"], "2015-03-09", "exact", {"2015-03": 1}),
        (["2014-2016", "2015-2017"], 2015, "exact", {"2014-2016": 1}),
        (
            ["2015-Q1", "2015-04", "2015-05", "2015-06", 2020],
            2015,
            "soup",
            {"2015-Q1": 1 / 2, **dict.fromkeys(["2015-04", "2015-05", "2015-06"], 1 / 6)},
        ),
        (["2015-Q1", "2015-02", "2015-Q3"], 2015, "soup", {"2015-Q1": 0.5, "2015-Q3": 0.5}),
        ([2010, 2015, 2020, 2021], 2018, "interpolate", {"2015": 0.4, "2020": 0.6}),
        (["2015-01", "2015-12"], 2015, "interpolate", {"2015-01": 0.5, "2015-12": 0.5}),
        ([2010, 2015, 2020], "2014-2016", "interpolate", {"2015": 1}),
        ([2012, 2014], 2020, "nearest", {"2014": 1}),
        ([2012, 2014], 2001, "nearest", {"2012": 1}),
    ],
)
def test_the_first_rule_that_applies(known, asked, method, weights):
    found = plan(vectors(known), asked)
    assert found.method == method
    assert {t.period: t.weight for t in found.terms} == pytest.approx(weights)


def test_an_analogy_moves_the_closest_vector():
    known = vectors([2012, 2016]) + vectors([2016, 2020], "lm")
    assert terms(plan(known, 2020)) == [("news", "2016", 1), ("lm", "2020", 0.2), ("lm", "2016", -0.2)]
    assert "untried" in plan(known, 2020).reason
    assert "the newest, 2020, stands for it" in plan(known, 2023).warnings[0]
    given = plan(known, 2020, coefficients="1.5,0.3,0.1")
    assert [t.weight for t in given.terms] == [1.5, 0.3, -0.1]
    assert given.warnings == ()


@pytest.mark.parametrize(
    "lm",
    [vectors([2020], "lm"), vectors(["2016-2020"], "lm"), vectors([2016, 2020], "lm", domain="other")],
    ids=["none for the source", "one for both", "another domain"],
)
def test_without_two_fitting_lm_vectors_the_nearest_is_used(lm):
    found = plan(vectors([2016]) + lm, 2020)
    assert found.method == "nearest"
    assert found.warnings == ("The vector used, 2016, is 4 years from 2020.",)


@pytest.mark.parametrize(
    ("known", "options", "message"),
    [
        ([], {}, "registry is empty"),
        (vectors([2015]), {"task": "nwes"}, "Did you mean 'news'"),
        (vectors([2015]) + vectors([2015], domain="b"), {}, r"several series: b\.news\.t5, default\.news\.t5"),
        (vectors([2015], variant="online"), {}, "only variants"),
        (vectors([2015]), {"method": "interpolate"}, "needs a vector on each side"),
        (vectors([2015]), {"method": "fitted"}, "tvec tune"),
        (vectors([2015]), {"method": "neerest"}, "Did you mean 'nearest'"),
        (vectors([2015, 2020]), {"coefficients": (1, 1, 1)}, "takes no coefficients"),
        (vectors([2015]), {"coefficients": "1,nan,1"}, "not finite"),
        (vectors([2015]), {"as_of": 2014}, "as of 2014"),
    ],
)
def test_a_query_without_one_answer_is_an_error(known, options, message):
    with pytest.raises(RegistryError, match=message):
        plan(known, 2018, **options)


def test_a_variant_is_resolved_only_when_asked_for():
    known = vectors([2012]) + vectors([2015], variant="all-periods")
    assert [plan(known, 2015, variant=v).terms[0].period for v in (None, "All Periods")] == ["2012", "2015"]


def test_two_bases_never_share_a_name():
    index = Index().with_versions(vectors([2015]) + vectors([2015], base=digest("other")))
    assert len({version.name for version in index.versions}) == 2


years = st.integers(2010, 2016)
periods = st.one_of(
    years.map(str),
    st.builds("{}-{:02}".format, years, st.integers(1, 12)),
    st.builds("{}-Q{}".format, years, st.integers(1, 4)),
    years.map(lambda year: f"{year}-{year + 2}"),
    st.dates(date(2010, 1, 1), date(2016, 12, 31)).map(str),
)
series = st.lists(periods, min_size=1, max_size=10, unique=True)


@given(series, periods)
def test_weights_are_positive_and_sum_to_one(known, asked):
    found = plan(vectors(known), asked)
    assert sum(t.weight for t in found.terms) == pytest.approx(1)
    assert all(t.weight > 0 for t in found.terms)
    if found.method == "interpolate":
        centre = sum(t.weight * float(Period.parse(t.period).position) for t in found.terms)
        assert centre == pytest.approx(float(Period.parse(asked).position), abs=1e-6)


@given(series, series, periods, st.randoms())
def test_the_order_of_registration_is_irrelevant(known, lm, asked, random):
    versions = vectors(known) + vectors(lm, "lm")
    assert plan(versions, asked) == plan(random.sample(versions, len(versions)), asked)


@given(series, series, periods, periods)
def test_as_of_is_as_if_later_vectors_did_not_exist(known, lm, asked, as_of):
    versions = vectors([*known, 2000]) + vectors(lm, "lm")
    earlier = [version for version in versions if version.span.end <= Period.parse(as_of).end]
    assert plan(versions, asked, as_of=as_of) == plan(earlier, asked)


KNOWN = vectors([2012, 2014, 2018])


def evidence(scope, method, **fields):
    return Evidence(
        series=KNOWN[0].series,
        scope=scope,
        method=method,
        data_end=date(2019, 1, 1),
        metric="macro_f1",
        examples=9,
        measured=[Measured(task=v.task, period=v.period, vector=v.vector) for v in KNOWN],
        gain=1,
        interval=(0.5, 2),
        summary="Measured.",
        **{"created": "1"} | fields,
    )


def test_evidence_decides_its_own_scope_and_is_cited():
    recorded = [evidence("gap", "nearest"), evidence("future", "scale", coefficients=[0.8])]
    assert terms(plan(KNOWN, 2015, recorded)) == [("news", "2014", 1)]
    assert terms(plan(KNOWN, 2021, recorded)) == [("news", "2018", 0.8)]
    assert plan(KNOWN, 2021, recorded).evidence.id == recorded[1].id
    assert [plan(KNOWN, period, recorded).evidence for period in (2014, 2005)] == [None, None]


def test_the_newest_evidence_wins_and_tuning_beats_a_backtest():
    default = plan(KNOWN, 2015).terms
    tuned = evidence("period", "fitted", period="2015", terms=[term(KNOWN[0], 0.7)], default_terms=default, created="0")
    recorded = [evidence("gap", "nearest", created="2"), tuned, evidence("gap", "interpolate")]
    assert [plan(KNOWN, period, recorded).method for period in (2015, 2016)] == ["fitted", "nearest"]
    assert plan(KNOWN + vectors([2016]), 2015, [tuned]).evidence is None


@pytest.mark.parametrize(
    ("known", "options"),
    [
        (KNOWN, {"method": "interpolate"}),
        (KNOWN + vectors([2012, 2014], vector=digest("retrained")), {}),
    ],
    ids=["forced", "most measured vectors were replaced"],
)
def test_evidence_gives_way(known, options):
    found = plan(known, 2015, [evidence("gap", "nearest")], **options)
    assert found.method == "interpolate"
    assert found.evidence is None


@pytest.mark.parametrize("later", [vectors([2016, 2020]), vectors([2018], vector=digest("retrained"))])
def test_a_backtests_method_lasts_when_a_period_arrives_or_is_retrained(later):
    recorded = [evidence("gap", "nearest"), evidence("future", "scale", coefficients=[0.8])]
    assert [plan(KNOWN + later, period, recorded).method for period in (2015, 2022)] == ["nearest", "scale"]


def test_as_of_hides_evidence_that_saw_later_data():
    recorded = [evidence("gap", "nearest")]
    assert [plan(KNOWN, 2013, recorded, as_of=as_of).method for as_of in (2017, 2018)] == ["interpolate", "nearest"]


def chained(*periods):
    versions = vectors(periods)
    return [versions[0], *(v.but(lineage={"parent": before.vector}) for before, v in pairwise(versions))]


@pytest.mark.parametrize(
    ("known", "options", "weights"),
    [
        (chained(2012, 2013, 2014), {}, {"2014": 1}),
        (chained(2012, 2013, 2014), {"method": "recent"}, {"2014": 4 / 7, "2013": 2 / 7, "2012": 1 / 7}),
        (chained(2012, 2013, 2014), {"method": "recent", "as_of": 2013}, {"2013": 2 / 3, "2012": 1 / 3}),
        ([*vectors([2011]), *chained(2013, 2014)], {"method": "recent"}, {"2014": 2 / 3, "2013": 1 / 3}),
        (vectors([2013, 2014]), {}, {"2014": 1}),
        (vectors([2013, 2014]), {"method": "recent", "coefficients": [0.25]}, {"2014": 0.8, "2013": 0.2}),
    ],
    ids=["by default", "a chain", "as of", "it ends where the chain began", "no chain", "forced"],
)
def test_the_future_is_the_newest_vector_or_an_average_that_decays(known, options, weights):
    assert {t.period: t.weight for t in plan(known, 2020, **options).terms} == pytest.approx(weights)
