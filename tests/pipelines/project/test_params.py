from pathlib import Path

import pytest

from pipelines.project import dvcfile, layout
from pipelines.project.layout import Project
from pipelines.project.params import parse_params
from registry import RegistryError
from tests import tiny

GOOD = """
base: {model: t5}
data: {path: data.csv, max_rows: {train: 5}}
training: {learning_rate: 3e-3, lora: {rank: 4}}
tasks:
  news: {kind: classification, labels: [yes, no], periods: [2015, "2016-03"], training: {lora: {alpha: 2}}}
  lm: {periods: ["2015"], data: {dataset: owner/name}}
"""


def parsed(text):
    Path("params.yaml").write_text(text)
    return Project().params


def test_a_task_inherits_and_overrides():
    news, lm = parsed(GOOD).tasks.values()
    assert news.training.learning_rate == 0.003
    assert news.training.lora.rank == 4
    assert news.training.lora.alpha == 2
    assert news.periods == ("2015", "2016-03")
    assert list(news.labels) == ["yes", "no"]
    assert lm.kind == "lm"
    assert lm.data.path is None
    assert lm.data.max_rows.train == 5


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("learning_rate", "learning_rat", "training: there is no key 'learning_rat'. Did you mean 'learning_rate'"),
        ("3e-3", "fast", "training.learning_rate: 'fast' will not do"),
        ('"2016-03"', "March 2016", 'tasks.news.periods: write March 2016 as "2016-03"'),
        ('"2016-03"', "2016-03-01", 'write 2016-03-01 as "2016-03-01", with the quotes'),
        ('"2016-03"', '"2015"', "2015 is listed twice"),
        ('["2015"]', "2015", "tasks.lm.periods: 2015 will not do. Write a list"),
        ("classification", "clasification", "tasks.news.kind: .*Did you mean 'classification'"),
        ("kind: classification, ", "", "tasks.news.kind is missing"),
        ("path: data.csv, ", "", "tasks.news: its data needs one source"),
        ("news:", "news; rm -rf x:", "use letters, digits"),
        ("  lm: {", "  other: {kind: lm, experiments: [analogy], ", "`analogy` needs another task, named lm"),
        ("  lm: {", "  lm: {experiments: [online], ", "Add `online` to `variants`"),
        ("  lm:", "  news:", "not valid YAML at line 7"),
    ],
)
def test_a_mistake_names_the_key_and_the_fix(old, new, message):
    with pytest.raises(RegistryError, match=message):
        parsed(GOOD.replace(old, new))


@pytest.mark.parametrize("fields", [None, [], {"base": {"model": "t5"}, "tasks": {"news": None}}])
def test_params_of_the_wrong_shape(fields):
    with pytest.raises(RegistryError, match="keys and values"):
        parse_params(fields)


def test_the_demos_dvc_file_is_current(monkeypatch):
    monkeypatch.setattr(layout, "described", lambda *_: {"model_type": "bert"})  # The demo's base is on the hub.
    root = Path(__file__).parents[3]
    assert (root / "dvc.yaml").read_text() == dvcfile.text(Project(root))


def test_init_lists_the_periods_that_it_finds_and_never_overwrites(tvec, tmp_path):
    rows = [
        {"when": row["date"], 'the "text": #1': row["text"], "label": row["label"]} for row in tiny.corpus([2014, 2015])
    ]
    tiny.write_jsonl(tmp_path / "my data.jsonl", rows)
    options = ["--data", "my data.jsonl", "--by", "month", "--date", "when", "--text", 'the "text": #1']
    assert tvec("init", "new", *options, "--json").json["tasks"] == {
        "classify": ["2014-02", "2014-08", "2015-02", "2015-08"]
    }
    data = Project(tmp_path / "new").task("classify").data
    assert data.path == str(tmp_path / "my data.jsonl")
    assert data.columns.text == 'the "text": #1'
    assert "analytics = false" in (tmp_path / "new/.dvc/config").read_text()
    assert "has a params.yaml" in tvec("init", "new", *options).error
    (tmp_path / "new/dvc.yaml").write_text("stages: {}")
    assert "was not written by" in tvec("init", "new").error


def test_init_takes_the_tasks_settings_and_says_what_it_found(tvec, encoder, tmp_path):
    tiny.write_jsonl(tmp_path / "rows.jsonl", tiny.labelled(range(2012, 2016)))
    options = ["--data", "rows.jsonl", "--base", encoder, "--task", "topic", "--max-train", 60, "--input-tokens", 16]
    assert "2019 has no train rows" in tvec("init", "new", *options, "--periods", "2013,2019").error
    done = tvec("init", "new", *options, "--periods", "2013, 2015", "--json")
    task = Project(tmp_path / "new").task("topic")
    assert task.periods == ("2013", "2015")
    assert task.data.max_rows.train == 60
    assert task.input_tokens == 16
    assert task.chained
    assert task.promote == "baseline"
    assert done.json["rows"]["2015"]["train"] == 60
    assert "It has 2 labels: Left, Right.\nTraining will take roughly" in done.err
