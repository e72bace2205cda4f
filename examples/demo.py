"""After `dvc repro`: three ways to get a date's model, a score for every year without a vector, and one `update`."""

import sys
import warnings
from pathlib import Path

import pandas
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.metrics import f1_score
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

import pipelines
import registry

ADVISORY = "SQL injection vulnerability in login.php allows remote attackers to run SQL commands via the id parameter."
SPLITS = Path("outputs/splits/weakness")
TRAINED = (2012, 2014, 2016, 2018)
NEW = sum(len(path.read_text().splitlines()) for path in SPLITS.glob("2020/*.jsonl"))
HIDDEN = (2013, 2015, 2017, 2019, 2020)


def rows(year: int, split: str) -> pandas.DataFrame:
    """One split of one year."""
    return pandas.read_json(SPLITS / f"{year}/{split}.jsonl", lines=True)


def show_plans() -> None:
    """An exact answer, an interpolation and an analogy."""
    print(f"Text: {ADVISORY}")
    for period, method in ((2014, None), (2015, None), (2020, "analogy")):
        found = registry.resolve("weakness", period, method=method)
        print(f"\n{found.plan}\n  Prediction: {found.predict([ADVISORY])[0]}", flush=True)


def show_scores() -> None:
    """The resolved model beside the closest earlier vector, and a linear model that has all the training rows."""
    known = pandas.concat(rows(year, "train") for year in TRAINED)
    words = TfidfVectorizer(ngram_range=(1, 2), min_df=2, sublinear_tf=True)
    linear = make_pipeline(words, LinearSVC(C=0.5, class_weight="balanced")).fit(known.text, known.label)
    scores = {}
    for year in HIDDEN:
        models = {
            "TF-IDF + SVM": linear,
            "earlier vector": registry.resolve("weakness", max(y for y in TRAINED if y < year)),
            "resolved": registry.resolve("weakness", year),
        } | ({"analogy": registry.resolve("weakness", year, method="analogy")} if year == 2020 else {})
        test = rows(year, "test")
        scores[year] = {
            name: 100 * f1_score(test.label, model.predict(list(test.text)), average="macro")
            for name, model in models.items()
        }
    print("\nMacro F1 in each year that has no vector. One year's is uncertain by about 7 points.")
    table = pandas.DataFrame(scores).T
    table.loc["mean"] = table.mean(skipna=False)
    print(table.to_string(float_format="{:.1f}".format, na_rep=""), flush=True)


def updates(status: str) -> list[int]:
    """The batches that an earlier run of this demo left."""
    batches = pipelines.batches("weakness").batches
    return [batch.batch for batch in batches if (batch.command, batch.new, batch.status) == ("update", NEW, status)]


def show_update() -> None:
    """The served model answers the new rows, and then learns from them."""
    print("\nThe labels of 2020 arrive, and `update` takes them in:", flush=True)
    undone = updates("undone")
    print(pipelines.accept("weakness", undone[0]) if undone else pipelines.update("weakness", SPLITS / "2020"))
    print(f"\n{pipelines.status('weakness')}")


warnings.showwarning = lambda message, *_, **__: print(f"Warning: {message}", file=sys.stderr)
for batch in updates("accepted")[:1]:
    pipelines.undo("weakness", batch, why="The demo starts again.")
show_plans()
with warnings.catch_warnings(action="ignore", category=registry.RegistryWarning):  # They were shown with the plans.
    show_scores()
show_update()
