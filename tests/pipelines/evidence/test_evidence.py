"""backtest and tune."""

import json
import random
import re
from itertools import product
from pathlib import Path
from statistics import mean

import mlflow
import numpy as np
import pytest
from pipelines.evidence.fit_weights import WeightFitter
from pipelines.evidence.mixture import slopes

from pipelines.data.samples import Sample
from pipelines.evidence import backtest
from pipelines.evidence.inputs import registered
from pipelines.scoring.search import best, search
from registry import Registry
from registry.api import backend_of
from registry.planning.query import Query
from registry.planning.rules import term
from registry.tasks import lm
from registry.values.evidence import Evidence
from registry.values.version import now
from registry.weights.merge.layout import Merge, Part
from tests import tiny
from tests.pipelines import oracle

# The tiny base is random, so its finetunes move far from it.
pytestmark = pytest.mark.filterwarnings("ignore:The delta of .* is implausibly large")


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
    assert (len(tried), next(iter(tried))) == (24, 98)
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
    assert (plan["method"], plan["evidence"]["id"]) == (found["future"]["method"], found["future"]["id"])
    uri = Registry()._location.catalog.uri
    client = mlflow.MlflowClient(uri, uri)
    (run,) = client.search_runs([client.get_experiment_by_name("tiny.lm").experiment_id], "run_name = 'backtest gap'")
    assert run.data.metrics["gain"] == found["gap"]["gain"]
    assert re.search(r"hidden vector.*  \d+ rows, \d+ s$", tvec("backtest", "lm", "--budget", "8").out, re.MULTILINE)
    assert tvec("report").code == 0
    assert "Backtest of gaps" in Path("report.html").read_text()
    assert Registry().gc().files == []
    Registry().add(project.vectors("lm") / "all-periods", task="lm", domain="tiny", period=2012)
    lapsed = tvec("resolve", "lm, 2019", "--json")
    assert (lapsed.json["evidence"], "has lapsed" in lapsed.err) == (None, True)


class Known:
    """A hidden period whose gains are given."""

    def __init__(self, on_validation, on_test, noise=0.1):
        self.on_validation, self.draws = on_validation, on_test + np.append(0, np.linspace(-noise, noise, 100))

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


def test_a_backtest_takes_a_file_and_tuning_on_raw_text_follows_it(project, tvec):
    Path("params.yaml").unlink()
    assert "--data" in tvec("backtest", "side").error
    found = tvec("backtest", "side", "--data", "data.jsonl", "--rows", "12", "--budget", "2", "--json").json["future"]
    table = {row["method"]: row["score"] for row in found["details"]["table"]}
    assert {"scale", "analogy", "lm loss of mixtures", "geometry of its lm vector"} <= set(table)
    assert found["examples"] == 24
    for method, back in (("nearest", 1), ("hidden vector", 0)):
        models = {year: oracle.model(project, (1, f"side/{year - back}")) for year in (2013, 2014)}
        scores = [
            oracle.macro_f1(model, oracle.rows(project, "side", str(year))[:12]) for year, model in models.items()
        ]
        assert table[method] == pytest.approx(mean(scores))
    newest = Registry().evidence("side")[0]
    for approach, recorded in ((None, False), ("vote", True)):
        details = newest.details | {"text_approach": approach}
        backend_of(None).record([Evidence.model_validate(newest.model_dump() | {"details": details, "created": now()})])
        tuned = tvec("tune", "side, 2015", "--data", texts(2015), "--budget", "2", "--json").json
        assert (tuned["recorded"], tuned["plan"]["method"] == "fitted") == (recorded, recorded)


@pytest.mark.parametrize("lora", [False, True])
def test_slopes_are_those_of_finite_differences(lora, project):
    folders = [project.vectors("lm") / year for year in ("2012", "2014")]
    if lora:
        folders = [tiny.save_adapter(project.base, project.root / str(seed), seed, size=0.2) for seed in range(2)]
    for year, folder in enumerate(folders, 2000):
        Registry().add(folder, task="other", kind="lm", period=year, base=project.base)
    study, rows, weights = registered(backend_of(None), Query.of("other")), tiny.corpus([2013], 6), np.array([0.3, 0.5])
    model = study.model(list(map(term, study.vectors, weights)))
    merges = [Merge([Part(study.scorer.objects.open(version.vector))]) for version in study.vectors]

    def loss(at):
        return np.log(oracle.perplexity(tiny.summed(project.base, zip(at, folders, strict=True)), rows))

    wanted = [(loss(weights + step) - loss(weights - step)) / 0.02 for step in 0.01 * np.eye(2)]
    assert slopes(model, merges, lm.KIND.examples(model, rows), "fp32") == pytest.approx(wanted, rel=0.01, abs=1e-4)


@pytest.mark.parametrize("approach", ["mixture", "vote", "geometry"])
def test_text_is_placed_by_its_looks_and_not_by_the_calendar(approach, project):
    Registry().add(project.vectors("lm") / "2012", task="lm", domain="tiny", period=2030)
    backend, query = backend_of(None), Query.of("side, 2030")
    weights = WeightFitter(registered(backend, query), backend.planner().choices(query)).weights(
        approach, Sample(tiny.corpus([2012], 40, 3)).texts(), 16
    )
    assert weights[0] > 0.7
    assert weights.sum() == pytest.approx(1)


def test_tuning_on_raw_text_beats_the_stale_model_on_text_it_never_saw(project, tvec):
    found = tvec("tune", "lm, 2020", "--data", texts(2012), "--json").json
    assert (found["plan"]["method"], found["plan"]["evidence"]["examples"]) == ("fitted", 40)
    unseen, stale = oracle.rows(project, "lm", "2012"), oracle.model(project, (1, "lm/2015"))
    assert oracle.perplexity(Registry().resolve("lm, 2020").model, unseen) < 0.7 * oracle.perplexity(stale, unseen)
    assert tvec("resolve", "lm, 2020", "--method", "nearest", "--json").json["evidence"] is None
    assert tvec("resolve", "lm, 2020", "--as-of", "2019", "--json").json["evidence"] is None


def test_tuning_on_labels_keeps_the_current_plan_unless_held_out_rows_confirm_a_gain(project, tvec):
    coin = random.Random(0)
    noise = [row | {"date": "2016", "label": coin.choice(["left", "right"])} for row in tiny.corpus([2014], 60)]
    kept = tvec(
        "tune", "side, 2016", "--data", tiny.write_jsonl(Path("noise.jsonl"), noise), "--budget", "5", "--json"
    ).json
    assert (kept["recorded"], kept["plan"]["evidence"], kept["details"]["evaluations"]) == (False, None, 5)
    # The closest vector to 2010 is now one that never learnt the task.
    Registry().add(project.vectors("lm") / "2013", task="side", domain="tiny", period=2009)
    found = tvec("tune", "side, 2010", "--data", texts(2012, 120, "label"), "--json").json
    assert (found["plan"]["method"], found["details"]["evaluations"]) == ("fitted", 24)
    assert oracle.macro_f1(Registry().resolve("side, 2010").model, oracle.rows(project, "side", "2012")) > 85


@pytest.mark.parametrize(("period", "rows", "message"), [(2013, 40, "has its own vector"), (2016, 4, "at least 10")])
def test_what_cannot_be_tuned(period, rows, message, project, tvec):
    assert message in tvec("tune", f"side, {period}", "--data", texts(2014, rows)).error


def test_the_search_benchmark_replays_a_sweep(capsys):
    from benchmarks import search as replay

    rows = [f"m,t,2012,2013,{a1},{a2},0,{10 - (a1 - 1.5) ** 2 - a2}" for a1 in (0.5, 1, 1.5) for a2 in (0, 1)]
    Path("sweeps.csv").write_text("\n".join(["model,task,source_period,target_period,a1,a2,a3,score", *rows]))
    for budget, share in ((1, 0.975), (6, 1)):
        replay.main(Path("sweeps.csv"), budget, True)
        assert json.loads(capsys.readouterr().out)["worst"] == share

    rows = [rows[0].upper(), rows[1].upper(), *rows[2:], "Total,,,,6,3,0,54.5"]
    Path("sweeps.csv").write_text("\n".join(["model,task,source_period,target_period,a1,a2,a3,score", *rows]))
    with pytest.warns(match="one row are left out.*total"):
        replay.main(Path("sweeps.csv"), 1, True)
    assert json.loads(capsys.readouterr().out) == {"sweeps": 1, "budget": 1, "mean": 0.975, "worst": 0.975}
