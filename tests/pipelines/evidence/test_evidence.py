"""backtest and tune."""

import random
import re
import shutil
from itertools import product
from pathlib import Path
from statistics import mean

import mlflow
import numpy as np
import pytest

from pipelines.evidence import backtest
from pipelines.scoring.search import best, search
from registry import Registry
from tests import projects, tiny
from tests.pipelines import oracle

# The tiny base is random, so its finetunes move far from it.


def texts(year, rows=80, *fields):
    found = [{name: row[name] for name in ("text", *fields)} for row in tiny.corpus([year], rows, seed=7)]
    return tiny.write_jsonl(Path(f"{year}.jsonl"), found)


@pytest.mark.parametrize("seed", range(3))
def test_the_search_finds_a_smooth_optimum_beside_a_cliff(seed):
    grid = np.array(list(product(np.arange(0.6, 2.3, 0.2), np.arange(7) / 10, np.arange(7) / 10)))
    gains = -np.square((grid - grid[np.random.default_rng(seed).integers(250)]) / (1.6, 0.6, 0.6)).sum(1) - 1000 * (
        grid[:, 0] > 1.9
    )
    tried = search(grid, 98, gains.__getitem__, 24)
    assert len(tried) == 24
    assert next(iter(tried)) == 98
    assert gains[best(tried)] >= np.sort(gains)[-4]


def test_a_backtest_measures_what_the_oracle_does_and_resolve_cites_it(project, tvec):
    def score(period, *terms):
        model = oracle.model(project, *((weight, f"lm/{year}") for weight, year in terms))
        return oracle.perplexity(model, oracle.rows(project, "lm", str(period)))

    found = tvec("backtest", "lm", "--budget", "8", "--json").json
    assert [found[scope]["details"]["periods"] for scope in found] == [["2013", "2014"], ["2013", "2014", "2015"]]
    table = {row["method"]: row for row in found["gap"]["details"]["table"]}
    nearest, own = (mean(score(year, (1, year - back)) for year in (2013, 2014)) for back in (1, 0))
    mixed = mean(score(year, (0.5, year - 1), (0.5, year + 1)) for year in (2013, 2014))
    assert table["interpolate"]["gain"][0] == pytest.approx(nearest - mixed, rel=1e-3)
    assert table["interpolate"]["gap_closed"][0] == pytest.approx((nearest - mixed) / (nearest - own), rel=1e-3)
    for scope, row in ((name, row) for name in found for row in found[name]["details"]["table"][:-1]):
        for hidden, case in row["periods"].items():
            assert all(period < hidden or (scope == "gap" and period > hidden) for _, period, _ in case["terms"])

    plan = tvec("resolve", "lm, 2019", "--json").json
    assert plan["method"] == found["future"]["method"]
    assert plan["evidence"]["id"] == found["future"]["id"]
    uri = Registry()._location.catalog.uri
    client = mlflow.MlflowClient(uri, uri)
    (run,) = client.search_runs([client.get_experiment_by_name("tiny.lm").experiment_id], "run_name = 'backtest gap'")
    assert run.data.metrics["gain"] == found["gap"]["gain"]
    assert re.search(r"hidden vector.*  \d+ rows, \d+ s$", tvec("backtest", "lm", "--budget", "8").out, re.MULTILINE)
    assert tvec("report").code == 0
    assert "Backtest of gaps" in project.report.read_text()
    assert Registry().gc().files == []
    for year in projects.YEARS:
        Registry().add(project.vectors("lm") / "all-periods", task="lm", domain="tiny", period=year)
    lapsed = tvec("resolve", "lm, 2019", "--json")
    assert lapsed.json["evidence"] is None
    assert "has lapsed" in lapsed.err


class Known:
    """A hidden period whose gains are given."""

    def __init__(self, on_validation, on_test, noise=0.1):
        self.on_validation = on_validation
        self.draws = on_test + np.append(0, np.linspace(-noise, noise, 100))

    def validation_gains(self, options):
        return [self.on_validation * (option != backtest.NEAREST) for option in options]

    def gain(self, option):
        return self.draws * (option != backtest.NEAREST)


@pytest.mark.parametrize(
    ("cases", "wins"),
    [
        ([Known(1, 1), Known(1, 0.5)], True),
        ([Known(1, 1, noise=4)], False),
        ([Known(-1, 5)], False),
        ([Known(1, 5), Known(1, -4)], False),
        ([], False),
    ],
    ids=["confirmed", "within noise", "only the test split likes it", "scattered", "no other period"],
)
def test_a_method_replaces_nearest_only_when_other_data_confirms_it(cases, wins):
    assert backtest.decided(cases, backtest.PLAIN[:2]) == backtest.PLAIN[wins]


def test_a_backtest_takes_a_file(project, tvec):
    Path("params.yaml").unlink()
    shutil.rmtree("mlruns-rows")
    assert "--data" in tvec("backtest", "side").error
    found = tvec("backtest", "side", "--data", "data.jsonl", "--rows", "12", "--budget", "2", "--json").json["future"]
    table = {row["method"]: row["score"] for row in found["details"]["table"]}
    assert {"scale", "analogy"} <= set(table)
    assert found["examples"] == 24
    for method, back in (("nearest", 1), ("hidden vector", 0)):
        models = {year: oracle.model(project, (1, f"side/{year - back}")) for year in (2013, 2014)}
        scores = [
            oracle.macro_f1(model, oracle.rows(project, "side", str(year))[:12]) for year, model in models.items()
        ]
        assert table[method] == pytest.approx(mean(scores))
    assert "no column 'label'" in tvec("tune", "side, 2015", "--data", texts(2015)).error


def test_tuning_a_language_model_beats_the_stale_model_on_text_it_never_saw(project, tvec):
    """The closest vector is one that never saw the text of 2015."""
    Registry().add(project.vectors("lm") / "2012", task="lm", domain="tiny", period=2019)
    found = tvec("tune", "lm, 2018", "--data", texts(2015), "--json").json
    assert found["plan"]["method"] == "fitted"
    assert found["plan"]["evidence"]["examples"] == 40
    unseen = oracle.rows(project, "lm", "2015")
    stale = oracle.model(project, (1, "lm/2012"))
    assert oracle.perplexity(Registry().resolve("lm, 2018").model, unseen) < 0.7 * oracle.perplexity(stale, unseen)
    assert tvec("resolve", "lm, 2018", "--method", "nearest", "--json").json["evidence"] is None
    assert tvec("resolve", "lm, 2018", "--as-of", "2017", "--json").json["evidence"] is None


def test_tuning_on_labels_keeps_the_current_plan_unless_held_out_rows_confirm_a_gain(project, tvec):
    coin = random.Random(0)
    noise = [row | {"date": "2016", "label": coin.choice(["left", "right"])} for row in tiny.corpus([2014], 60)]
    kept = tvec(
        "tune", "side, 2016", "--data", tiny.write_jsonl(Path("noise.jsonl"), noise), "--budget", "5", "--json"
    ).json
    assert not (kept["recorded"])
    assert kept["plan"] == tvec("resolve", "side, 2016", "--json").json
    assert "period" not in {evidence.scope for evidence in Registry().evidence()}
    assert kept["details"]["evaluations"] == 5
    # The closest vector to 2010 is now one that never learnt the task.
    Registry().add(project.vectors("lm") / "2013", task="side", domain="tiny", period=2009)
    found = tvec("tune", "side, 2010", "--data", texts(2012, 120, "label"), "--json").json
    assert found["plan"]["method"] == "fitted"
    assert found["details"]["evaluations"] == 24
    assert oracle.macro_f1(Registry().resolve("side, 2010").model, oracle.rows(project, "side", "2012")) > 85


@pytest.mark.parametrize(("period", "rows", "message"), [(2013, 40, "has its own vector"), (2016, 4, "at least 10")])
def test_what_cannot_be_tuned(period, rows, message, project, tvec):
    assert message in tvec("tune", f"side, {period}", "--data", texts(2014, rows, "label")).error


def test_the_search_benchmark_replays_a_sweep():
    from benchmarks import search as replay

    rows = [f"m,t,2012,2013,{a1},{a2},0,{10 - (a1 - 1.5) ** 2 - a2}" for a1 in (0.5, 1, 1.5) for a2 in (0, 1)]
    Path("sweeps.csv").write_text("\n".join(["model,task,source_period,target_period,a1,a2,a3,score", *rows]))
    for budget, share in ((1, 0.975), (6, 1)):
        assert replay.main(Path("sweeps.csv"), budget).json["worst"] == share

    rows = [rows[0].upper(), rows[1].upper(), *rows[2:], "Total,,,,6,3,0,54.5"]
    Path("sweeps.csv").write_text("\n".join(["model,task,source_period,target_period,a1,a2,a3,score", *rows]))
    with pytest.warns(match="one row are left out.*total"):
        found = replay.main(Path("sweeps.csv"), 1)
    assert found.json == {"sweeps": 1, "budget": 1, "mean": 0.975, "worst": 0.975}
