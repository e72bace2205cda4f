"""`tvec analyze`, on tables whose answers are known by construction."""

import statistics
from pathlib import Path

import pytest

HEADER = "train_period,eval_period"


@pytest.fixture
def analyze(tvec):
    def analyze(columns, rows, *options):
        Path("scores.csv").write_text("\n".join([f"{HEADER},{columns}", *(",".join(map(str, row)) for row in rows)]))
        return tvec("analyze", "scores.csv", "--json", *options)

    return analyze


@pytest.mark.parametrize(("metric", "sign"), [("perplexity", 1), ("Macro_F1", -1)])
def test_td_is_the_mean_slope_and_positive_is_worse(metric, sign, analyze):
    slopes = {2012: 1, 2014: 2, 2018: 6}
    years = (2012, 2014, 2018)
    columns = {b: [50 + sign * slopes[b] * abs(a - b) for a in years] for b in years}
    found = analyze(metric, [(a, b, score) for b in years for a, score in zip(years, columns[b], strict=True)]).json
    assert (found["td_score"], found["td_r2"]) == pytest.approx((3, 1))
    assert found["td_score_normalized"] == pytest.approx(
        statistics.mean(100 * slopes[b] / statistics.mean(columns[b]) for b in years)
    )
    assert found["pearson_r"] is None
    assert found["seasonality"]["aligned"] is None


def test_seasonality_and_correlation_with_gaps(analyze):
    months = ["2012-01", "2012-02", "2013-01", "2013-02"]
    score = {
        (a, b): 90 if a == b else 98 if a[5:] == b[5:] else 102 if a[:4] == b[:4] else 110
        for a in months
        for b in months
    }
    rows = [(a, b, value, (200 - value) / 110) for (a, b), value in score.items()]
    found = analyze("ppl,cosine", [*rows, ("2014-01", "2012-01", "", "")]).json
    assert found["seasonality"] == pytest.approx({"aligned": -10, "same_month": -2, "other": 10})
    assert found["pearson_r"] == pytest.approx(-1)
    assert analyze("ppl,cosine", rows[1:]).json["gaps"] == 1


@pytest.mark.parametrize(
    ("columns", "rows", "message"),
    [
        ("quality", [(2015, 2015, 1)], "--higher-is-better"),
        ("f1,rouge", [(2015, 2015, 1, 2)], "--metric"),
        ("f1", [(2015, 2015, 1), (2015, 2015, 2)], "Line 3 of scores.csv has a second score"),
        ("f1", [(2015, "later", 1)], "Line 2 of scores.csv: 'later' is not a period"),
        ("f1", [(2015, 2015, "inf")], "not a finite number"),
        ("f1", [(2015, 2015, '"1,234"')], "decimals or thousands"),
    ],
)
def test_an_ambiguous_table_names_the_cause(columns, rows, message, analyze):
    assert message in analyze(columns, rows).error
