"""What makes an experiment fit to publish: a noise floor, intervals, figures for print, and its methods."""

import json
from pathlib import Path
from statistics import correlation, mean
from xml.etree import ElementTree

import numpy as np
import pandas
import pytest
import torch

import pipelines
from pipelines.experiments.findings import Heatmap
from pipelines.report.figures import files_of
from pipelines.scoring.matrix import Cell, Matrix
from registry.values.period import Period
from tests import projects, tiny
from tests.pipelines import oracle


def finding(project, name, entry="lm"):
    return json.loads((project.results(entry) / f"{name}.json").read_text())


@pytest.mark.parametrize("start", ["base", "previous"])
def test_another_seed_is_the_noise_floor(reg, bases, start):
    training = {"start": start, "method": "full", "learning_rate": 0.004}
    lm = {"periods": ["2012", "2014"], "test_periods": ["2013"], "training": training, "variants": ["reseeded"]}
    lm |= {"experiments": ["similarity", "interpolation"], "promote": "always"}
    project = projects.run_stages(projects.write(Path.cwd(), projects.params(bases["gpt2"], lm=lm)))
    twins = reg.list("lm", variant="reseeded")
    assert [(v.period, v.origin.parameters["seed"]) for v in twins] == [("2012", 43), ("2014", 43)]
    assert twins[1].parent == (twins[0].vector if start == "previous" else None)
    deltas = [[oracle.delta(project, f"lm/{own}{year}", "") for own in ("", "reseeded/")] for year in (2012, 2014)]
    similarity = finding(project, "similarity")
    floor = mean(float(torch.cosine_similarity(*pair, 0)) for pair in deltas)
    assert similarity["values"]["cosines_between_seeds"]["all"] == pytest.approx(floor, rel=1e-4)
    assert ("chain" in similarity["sentence"]) == (start == "previous")
    swept = finding(project, "interpolation")
    assert list(swept["figures"][0]["lines"]) == ["2013"]
    assert swept["reseeded"]["values"]["test"] != swept["values"]["test"]
    page = project.report.read_text()
    assert page.count("With another seed") == 3
    assert "<td>42, 43</td>" in page


def test_a_classifier_with_experiments_starts_from_the_base_and_counts_no_fixed_layer(reg, encoder):
    side = {"kind": "classification", "periods": ["2012", "2013"], "experiments": ["similarity"]}
    fields = projects.params(encoder, side=side | {"variants": ["reseeded"]}) | {"training": tiny.FAST}
    project = projects.run_stages(projects.write(Path.cwd(), fields))
    assert [version.parent for version in reg.list("side")] == [None] * 4
    cosines = {group: rows[0][1] for group, rows in finding(project, "similarity", "side")["values"]["cosines"].items()}
    assert cosines.pop("all") <= max(cosines.values()) < 0.95
    texts = [row["text"] for row in tiny.corpus([2015], 50, seed=1)]
    answers = [[reg.resolve("side", y, variant=v).predict(texts) for v in (None, "reseeded")] for y in (2012, 2013)]
    noise = pipelines.changes("side", 2012, 2013, [{"text": text} for text in texts]).noise
    assert noise == pytest.approx(np.mean([np.not_equal(*pair) for pair in answers]))


def test_figures_for_print_and_methods(project, tvec):
    folder = project.outputs / "report-figures"
    numbers = pandas.read_csv(folder / "lm-perplexity.csv", index_col=0)
    scores = pandas.read_csv(project.results("lm") / "scores.csv")
    assert numbers.to_numpy().ravel() == pytest.approx(scores["perplexity"].to_numpy())
    assert (folder / "lm-perplexity.pdf").read_bytes().startswith(b"%PDF")
    assert ElementTree.parse(folder / "lm-perplexity.svg").getroot().tag.endswith("svg")
    assert len(list(folder.iterdir())) == 3 * project.report.read_text().count("<img")
    methods = project.report.read_text().partition('id="methods"')[2]
    rows = len(oracle.rows(project, "lm", "2012", "train"))
    assert all(fact in methods for fact in (f"torch {torch.__version__}", "2312.13401", f"2012</td><td>{rows}<", "CPU"))
    assert "name it heat.html" in tvec("report", project.results("lm") / "scores.csv", "--out", "heat.pdf").error


def test_a_figure_is_the_same_file_each_time_and_has_its_labels_whole():
    label = "Improper neutralization of special elements in a command, or injection"
    figure = Heatmap(title="Shares", rows=[label, "b"], columns=["2012"], values=[[1], [2]])
    files = files_of(figure)
    assert files == files_of(figure)
    assert all(word.encode() in files["svg"] for word in label.split())


def test_intervals_hold_the_true_slope_and_r_comes_both_ways():
    years = range(2001, 2009)
    held = []
    for seed in range(40):
        random = np.random.default_rng(seed)
        luck = dict(zip(years, random.normal(0, 2, len(years)), strict=True))
        cells = {
            (Period.parse(a), Period.parse(b)): Cell(
                80 - 1.5 * abs(a - b) + luck[a] + random.normal(), cosine=1 if a == b else random.random() / 10
            )
            for a in years
            for b in years
        }
        matrix = Matrix.of("f1", True, cells)
        low, high = matrix.intervals["td_score"]
        held.append(low < 1.5 < high and high - low < 3)
    assert mean(held) >= 0.85
    apart = ~np.eye(len(years), dtype=bool)
    wanted = correlation(matrix.grid("cosine")[apart].tolist(), matrix.degradation[apart].tolist())
    assert matrix.summary()["pearson_r_off_diagonal"] == pytest.approx(wanted)
