"""Each experiment against values worked out without the product."""

import csv
import json
import re
from pathlib import Path
from statistics import correlation, linear_regression, mean

import numpy as np
import pytest
import torch

from pipelines.cli.stages import stage
from pipelines.experiments import similarity
from pipelines.experiments.soups import greedy
from pipelines.project.yaml_files import read_yaml, to_yaml
from pipelines.scoring.scorer import Scorer
from registry.tasks import summarization
from registry.tasks.bootstrap import Estimate, resampled
from tests import tiny
from tests.pipelines import oracle

YEARS = ["2012", "2013", "2014", "2015"]


def values(project, entry, name):
    return json.loads((project.results(entry) / f"{name}.json").read_text())["values"]


def close(value):
    return pytest.approx(value, rel=1e-4)


def lm_score(project, terms, periods, split="test"):
    model = oracle.model(project, *((weight, f"lm/{name}") for weight, name in terms))
    return mean(oracle.perplexity(model, oracle.rows(project, "lm", period, split)) for period in periods)


def cosine(project, first, second, part=""):
    return float(torch.cosine_similarity(oracle.delta(project, first, part), oracle.delta(project, second, part), 0))


def test_the_matrix_and_its_td_score(project):
    models = {year: oracle.model(project, (1, f"side/{year}")) for year in YEARS[:3]}
    wanted = {(a, b): oracle.macro_f1(models[a], oracle.rows(project, "side", b)) for a in models for b in YEARS}
    with (project.results("side") / "scores.csv").open() as file:
        assert {(r["train_period"], r["eval_period"]): float(r["macro_f1"]) for r in csv.DictReader(file)} == close(
            wanted
        )
    slopes = [
        linear_regression([abs(int(a) - int(b)) for a in models], [wanted[a, b] for a in models]).slope for b in YEARS
    ]
    assert values(project, "side", "misalignment")["td_score"] == pytest.approx(-mean(slopes), abs=1e-6)


def test_similarity(project):
    found = values(project, "lm", "similarity")
    assert found["cosines"]["feed-forward"][0][2] == close(cosine(project, "lm/2012", "lm/2014", ".mlp."))
    scores = {(a, b): lm_score(project, [(1, a)], [b]) for a in YEARS for b in YEARS}
    degradation = [score / mean(scores[other, b] for other in YEARS) for (_, b), score in scores.items()]
    assert found["pearson_r"] == close(
        correlation([cosine(project, f"lm/{a}", f"lm/{b}") for a, b in scores], degradation)
    )
    assert found["pearson_r"] < -0.5


@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_umap_keeps_clusters_apart_and_leaves_torch_its_threads(monkeypatch):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")  # Compiling takes far longer than these few points do.
    groups = np.arange(12) // 6
    threads = torch.get_num_threads()
    points = similarity.umap(np.where(np.equal.outer(groups, groups), 0.9, 0.1) + 0.1 * np.eye(12))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    assert distances[:6, :6].mean() < distances[:6, 6:].mean()
    assert torch.get_num_threads() == threads


def test_interpolation_chooses_on_validation_and_reports_on_test(project):
    def score(alpha, period, split="test"):
        return lm_score(project, [(alpha, "2012"), (1 - alpha, "2015")], [period], split)

    found = values(project, "lm", "interpolation")
    best = {year: min((0, 0.5, 1), key=lambda alpha: score(alpha, year, "validation")) for year in YEARS[1:3]}
    assert found["best_alpha"] == best
    assert found["test"]["α tuned on each period's validation rows"][0] == close(
        mean(score(a, y) for y, a in best.items())
    )
    assert found["test"]["α by the calendar"][0] == close(mean([score(2 / 3, "2013"), score(1 / 3, "2014")]))


def test_analogy_and_its_ablations(project):
    found = values(project, "side", "analogy")
    assert found["periods"] == YEARS[1:]
    for name, zeros in (("analogy", 0), ("task addition", 1), ("scaling only", 2)):
        a1, a2, a3 = found["coefficients"][name][-1]
        assert [a1, a2, a3].count(0) == zeros
        model = oracle.model(project, (a1, "side/2012"), (a2, "lm/2015"), (-a3, "lm/2012"))
        assert found["test"][f"{name} (tuned)"][-1][0] == close(
            oracle.macro_f1(model, oracle.rows(project, "side", "2015"))
        )


def test_soups_are_scored_and_can_be_saved(project, tvec):
    found = values(project, "lm", "soups")["test"]
    best = min(YEARS, key=lambda year: lm_score(project, [(1, year)], YEARS, "validation"))
    assert found["best single period"][0] == close(lm_score(project, [(1, best)], YEARS))
    assert found["uniform soup"][0] == close(lm_score(project, [(0.25, year) for year in YEARS], YEARS))
    assert found["trained on all periods"][0] == close(lm_score(project, [(1, "all-periods")], YEARS))
    assert tvec("soup", "lm", "--out", "soup").code == 0
    saved = tiny.load(Path("soup"))
    assert found["greedy soup"][0] == close(
        mean(oracle.perplexity(saved, oracle.rows(project, "lm", y)) for y in YEARS)
    )


def test_a_greedy_soup_adds_only_what_helps_and_may_repeat():
    places = [-1, 1.2, -9, 1.5]
    assert greedy(
        range(4), lambda members: -abs(mean(places[m] for m in members) - 0.05) - 0.01 * (members[0] != 0)
    ) == [0, 1]
    assert greedy(range(2), lambda members: -abs(mean(members) - 0.7) - 9 * (members[0] != 0)) == [0, 1, 1]


def test_online(project):
    found = values(project, "lm", "online")
    assert found["test"]["2012"][found["scored"].index("2014-08")] == close(
        lm_score(project, [(1, "online/2014-08")], ["2012"])
    )
    assert found["cosines"]["2013"][2] == close(cosine(project, "lm/2013", "lm/online/2013-02"))


def test_swaps(project):
    found = values(project, "lm", "swaps")["test"]
    for group, pattern in (("attention", r"\.attn\."), ("embeddings", "wte|wpe"), ("non-embedding", r"\.h\.|ln_f")):
        model, donor = (oracle.model(project, (1, f"lm/{year}")) for year in ("2012", "2015"))
        model.load_state_dict({n: p for n, p in donor.named_parameters() if re.search(pattern, n)}, strict=False)
        assert found[group][0] == close(oracle.perplexity(model, oracle.rows(project, "lm", "2015")))


def test_change_by_layer(project):
    name = "transformer.h.1.mlp.c_fc.weight"
    steps = torch.stack([oracle.delta(project, f"lm/{year}", name) for year in YEARS]).diff(dim=0)
    assert values(project, "lm", "layers")["change"][name] == close(float(steps.square().mean(1).sqrt().mean()))


def test_a_new_period_costs_only_its_row_and_column_and_an_interruption_nothing(project, monkeypatch):
    fields = read_yaml(Path("params.yaml"))
    fields["tasks"]["side"]["periods"].append("2015")
    Path("params.yaml").write_text(to_yaml(fields))
    measured = []
    measure = Scorer.measure

    def counted(scorer, trial):
        measured.append(trial.key)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return measure(scorer, trial)

    monkeypatch.setattr(Scorer, "measure", counted)
    stage("train", "side", "2015")
    with pytest.raises(KeyboardInterrupt):
        stage("evaluate", "side")
    stage("evaluate", "side")
    assert len(measured) == 5
    assert len(set(measured)) == 4


def test_bootstrap_intervals_are_those_of_a_mean_and_are_paired():
    scores = np.random.default_rng(0).random(400)
    first, second = (
        resampled(summarization.KIND, np.stack([s, np.ones(400)], 1), "ab" * 8) for s in (scores, scores + 0.01)
    )
    error = 100 * 1.96 * scores.std() / 20
    assert Estimate.of(first) == pytest.approx(100 * scores.mean() + np.array([0, -error, error]), abs=0.3)
    assert Estimate.of(second - first) == pytest.approx((1, 1, 1))


def test_the_report_is_one_page_and_keeps_names_as_text(project, tvec):
    name = "<script>$\\frac$.csv"
    Path(name).write_text((project.results("lm") / "scores.csv").read_text().replace("perplexity", "<b>$\\x$loss"))
    assert tvec("report", name).code == 0
    page = Path("report.html").read_text()
    assert "&lt;script&gt;" in page
    assert re.findall("<script|<b>", page) == ["<script"]  # The page's own, which makes its links work in MLflow.
    page = project.report.read_text()
    assert all(link.startswith(("data:image/png", "#")) for link in re.findall(r'(?:src|href)="([^"]*)', page))
    assert page.partition('id="paper"')[2].partition('id="methods"')[0].count("<h3>") == 11
    assert "(tuned)" in page
