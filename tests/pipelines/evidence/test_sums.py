"""Default sums are tried on held-out rows before they are served."""

from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import f1_score

import pipelines
from pipelines.cli.stages import stage
from pipelines.scoring.series import SeriesScorer
from registry import Registry
from registry.api import backend_of
from registry.data.sampling import is_held_out
from tests import projects, tiny

pytestmark = pytest.mark.filterwarnings("ignore:The vector used", "ignore:Thin", "ignore:No lm vector")
APART = tiny.FAST | {"start": "base"}
ENDS = tiny.topics(2019) + tiny.topics(2023)


@pytest.fixture(scope="module")
def _gap(encoder, new_registry, tmp_path_factory):
    registry = new_registry(tmp_path_factory.mktemp("gap") / "mlruns")
    pipelines.train(ENDS, task="gap", base=encoder, training=APART, registry=registry)
    return registry._location.address


@pytest.fixture
def gap(_gap):
    return tiny.copy_registry(_gap, "mlruns")


@pytest.fixture
def sums_fail(monkeypatch):
    """Has every sum of two or more vectors score as the base does."""
    trials = SeriesScorer._trials

    def ruined(study, pairs):
        pairs = [
            ([t.model_copy(update={"weight": 0.0}) for t in terms] if len(terms) > 1 else terms, sample)
            for terms, sample in pairs
        ]
        return trials(study, pairs)

    monkeypatch.setattr(SeriesScorer, "_trials", ruined)


@pytest.fixture
def masked():
    """An encoder that can also learn `lm`."""
    base = tiny.save_encoder("roberta", Path("masked"))
    tiny.edit_json(base / "tokenizer_config.json", mask_token="far")
    return base


def weights(plan):
    return {term.period: term.weight for term in plan.terms}


def test_a_sound_sum_keeps_the_calendars_weights_and_cites_its_trial(gap):
    plan = gap.resolve("gap", 2020).plan
    assert (plan.method, weights(plan)) == ("interpolate", {"2019": 0.75, "2023": 0.25})
    held_out = [[r for r in tiny.topics(year) if is_held_out(r["text"])] for year in (2019, 2023)]
    means = []
    for year in range(2019, 2024):
        model = gap.resolve("gap", year)
        answers = [([r["label"] for r in rows], model.predict([r["text"] for r in rows])) for rows in held_out]
        means.append(100 * np.mean([f1_score(*pair, average="macro") for pair in answers]))
    assert plan.evidence.examples == sum(map(len, held_out))
    assert plan.evidence.gain == pytest.approx(means[2] - max(means[0], means[4]))
    assert plan.evidence.summary.endswith(", ".join(f"{mean:.1f}" for mean in means) + ".")


def test_a_real_barrier_gives_way_to_an_end(reg, tmp_path):
    base = tiny.save_encoder("bert", tmp_path / "deep", num_hidden_layers=4, initializer_range=0.2)
    labels = ("tax", "farm", "army", "school")
    test = tiny.topics(2020, labels, seed=1)

    def accuracy(task, year, **how):
        said = reg.resolve(task, year, **how).predict([row["text"] for row in test])
        return np.mean([answer == row["label"] for answer, row in zip(said, test, strict=True)])

    rows = tiny.topics(2019, labels, 400) + tiny.topics(2021, labels, 400)
    for seed in range(12):  # Not every seed has a barrier.
        training = APART | {"method": "full", "learning_rate": 0.02, "epochs": 8, "seed": seed}
        pipelines.train(rows, task=(task := f"t{seed}"), base=base, training=training, promote="always")
        worse_end = min(accuracy(task, 2019), accuracy(task, 2021))
        if accuracy(task, 2020, method="interpolate") < worse_end - 0.15:
            break
    else:
        pytest.fail("No seed has a barrier.")
    assert accuracy(task, 2020) >= worse_end - 0.05
    assert "lost" in reg.resolve(task, 2020).plan.reason


def test_a_lost_sum_yields_to_a_method_and_can_be_withdrawn(reg, encoder, sums_fail):
    pipelines.train(ENDS, task="gap", base=encoder, training=APART)
    assert [len(reg.resolve("gap", year).plan.terms) for year in (2020, 2021, 2022)] == [1, 1, 1]
    assert weights(reg.resolve("gap", 2021, method="interpolate").plan) == {"2019": 0.5, "2023": 0.5}
    reg.withdraw("gap")
    pipelines.update("gap", ENDS)
    assert "untried" in reg.resolve("gap", 2021).plan.reason


def test_a_trial_follows_its_vectors_through_a_correction_and_an_undo(gap):
    first = gap.resolve("gap", 2021).plan
    assert not pipelines.update("gap", ENDS).trained
    assert len(gap.evidence("gap")) == 1
    assert pipelines.update("gap", tiny.topics(2023, seed=1)).promoted == ["2023"]
    second = gap.resolve("gap", 2021).plan
    assert second.evidence.id != first.evidence.id
    pipelines.undo("gap")
    assert gap.resolve("gap", 2021).plan == first


def test_update_tries_what_a_killed_call_left_untried(reg, encoder, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("pipelines.series.gate.trying.tried", lambda *_: (_ for _ in ()).throw(KeyboardInterrupt))
        pipelines.train(ENDS, task="gap", base=encoder, training=APART)
    assert "untried" in reg.resolve("gap", 2021).plan.reason
    pipelines.update("gap", ENDS)
    assert reg.resolve("gap", 2021).plan.evidence


def test_a_series_without_gaps_pays_nothing(chain):
    assert not backend_of(chain).index().evidence


def test_a_soup_that_loses_gives_way_to_the_nearest_vector(reg, encoder, sums_fail):
    rows = [row | {"date": f"2019-0{month}-01"} for month in (1, 2, 3) for row in tiny.topics(2019, seed=month)]
    pipelines.train(rows, task="soup", base=encoder, by="month", training=APART)
    plan = reg.resolve("soup", "2019-Q1").plan
    assert (plan.method, weights(plan)) == ("nearest", {"2019-02": 1})
    assert plan.evidence.interval[1] < 0


@pytest.mark.parametrize(("labelled", "judged_on"), [((2012,), "2012"), ((2012, 2013), "2013")])
def test_lm_vectors_that_come_later_have_the_analogy_tried(reg, masked, sums_fail, labelled, judged_on):
    pipelines.train(tiny.labelled(labelled), task="side", base=masked, training=APART)
    texts = [{"date": row["date"], "text": row["text"]} for row in tiny.corpus(range(2012, 2016), 100)]
    pipelines.train(texts, task="lm", base=masked, training={"precision": "fp32"}, promote="always")
    plan = reg.resolve("side", 2015).plan
    assert weights(plan) == {judged_on: 1}
    assert pipelines.changes("lm", 2012, 2014).words["change"].abs().max() > 0
    assert f"rows of {judged_on}, the analogy" in plan.evidence.summary
    assert reg.resolve("side", 2015, method="analogy").plan.method == "analogy"


def test_a_trial_is_hidden_before_its_data(reg, masked, sums_fail):
    pipelines.train(tiny.labelled([2012, 2014, 2015]), task="side", base=masked, training=APART)
    texts = [{"date": row["date"], "text": row["text"]} for row in tiny.corpus(range(2012, 2017), 100)]
    pipelines.train(texts, task="lm", base=masked, training={"precision": "fp32"}, promote="always")
    assert reg.resolve("side", 2016).plan.method == "nearest"
    earlier = reg.resolve("side", 2013, as_of=2013).plan
    assert (earlier.method, earlier.evidence) == ("analogy", None)


def test_a_project_tries_its_sums_once(reg, bases):
    fields = projects.params(bases["gpt2"], lm={"periods": ["2012", "2014"]}) | {"promote": "always"}
    project = projects.run_stages(projects.write(Path.cwd(), fields))
    stage("register")
    (trial,) = Registry(project.registry).evidence("lm")
    assert (trial.metric, trial.id) == ("perplexity", reg.resolve("lm", 2013).plan.evidence.id)
