"""What a backtest may see, and when it acts."""

from pathlib import Path

import numpy as np
import pytest

import pipelines
from pipelines.data.samples import Sample
from pipelines.evidence.inputs import registered
from pipelines.project.params import Evaluation
from pipelines.scoring.scorer import Scorer
from pipelines.training.trainer import Trainer
from registry import Registry, RegistryWarning
from registry.api import backend_of
from registry.planning.query import Query
from registry.tasks.comparison import PROMISING, outcome, over_periods
from tests import projects, tiny

ROWS = tiny.labelled(range(2012, 2016))
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used")


def table(found, scope):
    return {row["method"]: row for row in found.to_dict()[scope]["details"]["table"]}


def test_no_hidden_period_is_scored_with_a_vector_that_descends_from_it(chain, monkeypatch):
    jobs = []
    trials = []
    train = Trainer.train
    counts = Scorer.counts
    monkeypatch.setattr(Trainer, "train", lambda self, job: jobs.append(job) or train(self, job))
    monkeypatch.setattr(Scorer, "counts", lambda self, asked: trials.extend(asked) or counts(self, asked))
    found = pipelines.backtest("side", ROWS, retrain=True)
    years = {v.vector: v.period for v in chain.list()}
    assert [(list(job.data), years.get(job.parent)) for job in jobs if job.parent] == [
        (["2014"], "2012"),
        (["2015"], "2013"),
    ]
    assert {tuple(job.data) for job in jobs if not job.parent} == {("2012", "2013"), ("2012", "2013", "2014")}
    for trial in trials:
        hidden = trial.sample.rows[0]["date"][:4]
        used = [years.get(term.vector, "") for term in trial.plan.terms]
        assert max(used) < hidden or used == [hidden]
    rows = table(found, "future")
    assert {"commonest label", "nearest", "recent", "scale", "hidden vector"} <= rows.keys()
    assert rows["commonest label"]["score"] < 45 < 90 < rows["nearest"]["score"]
    assert rows["retrained on all earlier periods"]["examples"] > 1.5 * rows["hidden vector"]["examples"] > 0
    assert chain.resolve("side").plan.evidence.id == found.to_dict()["future"]["id"]


def test_a_real_gain_is_confirmed_and_resolve_follows_it(reg, bases):
    """Each year shares words with the years on both sides, so their midpoint beats either."""
    rows = tiny.corpus(range(2010, 2017), 200)
    training = {"start": "base", "method": "full", "learning_rate": 0.004, "epochs": 2, "precision": "fp32"}
    pipelines.train(
        rows, task="lm", base=bases["gpt2"], periods=[2010, 2011, 2012, 2013, 2014, 2016], training=training
    )
    pipelines.backtest("lm", rows, budget=1)
    plan = reg.resolve("lm, 2015").plan
    assert plan.method == "interpolate"
    assert plan.evidence.interval[0] > 0


def draws(gain, noise):
    return gain + noise * np.append(0, np.random.default_rng(round(100 * abs(gain))).standard_normal(500))


@pytest.mark.parametrize(
    ("gains", "noise", "wanted"),
    [
        ([2.0] * 19 + [-1.0], 1, True),
        ([0.3], 1, False),
        ([9, -8, 7, -6], 0.1, False),
        ([-1, -1], 0.1, False),
    ],
    ids=["worse in one of twenty", "within noise", "scattered", "a loss"],
)
def test_the_rule(gains, noise, wanted):
    mean = over_periods([draws(gain + number / 100, noise) for number, gain in enumerate(gains)])
    assert (outcome(mean, PROMISING) == "better") == wanted


@pytest.fixture
def imported(chain, encoder):
    """The chain's models as a stranger's, with new heads of which nothing else is known."""
    for year in range(2012, 2016):
        chain.resolve("side", year).save(f"runs/{year}")
    return lambda **keys: chain.add("runs/{period}", task="theirs", base=encoder, **keys)


def test_what_cannot_apply_to_an_imported_head_is_skipped_and_named_splits_are_kept(imported, monkeypatch):
    imported(parent="base")
    for number, name in enumerate(("train", "validation", "test")):
        tiny.write_jsonl(Path(f"data/{name}.jsonl"), tiny.labelled(range(2012, 2016), 10 + number, seed=number))
    scored = []
    counts = Scorer.counts
    monkeypatch.setattr(Scorer, "counts", lambda self, asked: scored.extend(asked) or counts(self, asked))
    found = pipelines.backtest("theirs", "data")
    assert "scale" not in table(found, "gap")
    assert "interpolate" in table(found, "gap")
    assert {len(trial.sample.rows) for trial in scored} == {11, 12}
    assert found.to_dict()["future"]["examples"] == 3 * 12


def test_imported_finetunes_name_their_parents(imported, chain):
    versions = imported(parent="previous")
    assert [version.parent for version in versions] == [None, *(version.vector for version in versions[:-1])]
    with pytest.warns(RegistryWarning, match="Gaps are not backtested"):
        assert pipelines.backtest("theirs", ROWS, max_rows=10).to_dict().keys() == {"future"}


def test_unsure_tuning_records_nothing_and_evidence_can_be_withdrawn(chain, tvec):
    backtest = pipelines.backtest("side", ROWS, max_rows=20).to_dict()["future"]["id"]
    found = pipelines.tune("side, 2017", tiny.labelled([2017], 10), budget=3)
    assert found.recorded is False
    assert found.plan.evidence.id == backtest
    assert len(tvec("evidence", "side", "--json").json) == 2
    assert tvec("withdraw", backtest[:12], "--json").json == [backtest]
    assert chain.resolve("side, 2017").plan.evidence is None
    assert [evidence.scope for evidence in chain.evidence("side")] == ["gap"]


def test_evidence_that_lapses_says_so(chain):
    """It runs on the kept rows."""
    pipelines.backtest("side", max_rows=20)
    for year in (2012, 2013, 2014):
        chain.retire("side", period=year)
    with pytest.warns(RegistryWarning, match="backtest of the future has lapsed, since the vector for side 2012"):
        assert chain.resolve("side").plan.evidence is None


def test_the_future_has_its_own_lm_vector_only_if_the_real_future_does(project):
    def lm_terms():
        rows = table(pipelines.backtest("side", "data.jsonl", max_rows=8, budget=1), "future").values()
        return {
            (hidden, p)
            for row in rows
            for hidden, c in row["periods"].items()
            for task, p, _ in c["terms"]
            if task == "lm"
        }

    assert ("2014", "2014") in lm_terms()
    Registry().retire("lm, 2015")
    assert all(period < hidden for hidden, period in lm_terms())


def test_scores_of_two_precisions_never_share_a_key(project, monkeypatch):
    from dataclasses import replace

    from pipelines.project import precision
    from pipelines.scoring.scorer import Scorer
    from pipelines.scoring.series import alone

    study = registered(backend_of(None), Query.of("lm"))
    found = []
    study = replace(study, task=study.task.model_copy(update={"evaluation": Evaluation(precision="auto")}))
    for bf16 in (True, False):
        monkeypatch.setattr(precision, "for_training", lambda *_, bf16=bf16: "bf16" if bf16 else "fp32")
        scorer = Scorer(study.scorer.objects, study.scorer.cache)
        found += replace(study, scorer=scorer).scores([(alone(study.vectors[0]), Sample(tiny.corpus([2012], 5)))])
    assert found[0] != found[1] == pytest.approx(found[0], rel=0.05)


def test_a_backtest_stage_with_a_base_of_its_own(reg, bases, encoder, tmp_path):
    training = tiny.FAST | {"start": "previous"}
    side = {
        "kind": "classification",
        "base": str(encoder),
        "periods": projects.YEARS,
        "backtest": True,
        "training": training,
    }
    project = projects.run_stages(projects.write(tmp_path, projects.params(bases["gpt2"], side=side)))
    assert "backtest of the future" in reg.resolve("side").plan.evidence.summary
    assert "Backtest of gaps" in project.report.read_text()
