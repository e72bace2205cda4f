"""The paper's preset, on tiny stand-ins with the names and layouts of the authors' repositories."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
from huggingface_hub import constants

import registry
from pipelines.project.layout import Project
from pipelines.stages import prepare
from registry.store.files import write_json
from tests import tiny


@pytest.fixture
def hub(bases, tmp_path, monkeypatch):
    """Puts folders in a hub cache, where the real client finds them by name."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))

    def publish(name, folder):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(folder, repository / "snapshots" / ("a" * 40))
        (repository / "refs").mkdir()
        (repository / "refs/main").write_text("a" * 40)

    for size in ("small", "large"):
        publish(f"google-t5/t5-{size}", bases["t5"])
    return publish


def test_the_released_models_resolve_with_no_training(hub, reg, bases, finetunes, tvec, tmp_path):
    for year in range(2012, 2017):
        hub(f"KaiNylund/t5-60M-news_sum-{year}", finetunes[year % 4])
    for year in range(2015, 2021):
        hub(f"KaiNylund/t5-770M-poli_aff-{year}", tiny.save_adapter(bases["t5"], tmp_path / str(year), year))
    assert len(tvec("add", "--preset", "paper", "--task", "newssum", "--json").json) == 5
    assert tvec("add", "--preset", "paper", "--task", "PoliAff", "--size", "large").code == 0
    summaries = registry.resolve(task="newssum", period="2015")
    sides = registry.resolve("PoliAff, 2018")
    assert [(f.plan.domain, f.task.prompt) for f in (summaries, sides)] == [
        ("news", "summarize: "),
        ("twitter", "lm:"),
    ]
    assert summaries.task.input_tokens == 1024
    assert sides.task.labels == ("0", "1")
    tiny.assert_same_weights(summaries.model, tiny.load(finetunes[3]), tolerance=0)
    tiny.assert_same_logits(sides.model, tiny.with_adapter(bases["t5"], tmp_path / "2018"))


def test_their_months_count_from_zero(hub, reg, finetunes, tvec):
    hub("KaiNylund/t5-60M-lm-wmt-2016-9", finetunes[0])
    command = ["add", "--preset", "paper", "--task", "lm"]
    assert tvec(*command, "--domain", "news", "--period", "October 2016", "--json").json[0]["period"] == "2016-10"
    assert "no model for 2012-08" in tvec(*command, "--domain", "news", "--period", "2012-08").error
    hub("KaiNylund/t5-60M-poli_aff-2020-11", finetunes[1])
    assert tvec(*command[:-1], "poliaff", "--period", "2020-12", "--json").json[0]["period"] == "2020-12"
    assert "--domain" in tvec(*command).error


def test_the_preset_reads_their_data_and_says_where_to_get_it(tvec):
    tasks = tvec("init", ".", "--preset", "paper", "--size", "3b", "--json").json["tasks"]
    assert len(tasks) == 8
    assert len(tasks["wmt-monthly"]) == 58
    assert tasks["aic"][-1] == "2018-2020"
    project = Project()
    training = project.task("newssum").training
    assert training.method == "lora"
    assert training.learning_rate == 2e-4
    assert training.epochs == 3
    assert training.batch_size == 2
    assert training.accumulation == 8
    assert "data/newsroom.jsonl.gz, which is missing. Request Newsroom at https://" in tvec("stage", "configure").error

    def rows(*origin, **fields):
        return [
            {"text": f"{origin} {n}", **{name: options[n % len(options)] for name, options in fields.items()}}
            for n in range(80)
        ]

    for year in range(2015, 2021):
        for split in ("train", "dev", "test"):
            tiny.write_jsonl(
                Path(f"data/poliaff/{split}/indivs/{year}.poli_tweets.{split}.forlabels.scores"),
                rows(year, split, label=[0, 1]),
            )
    for period in tasks["aic"]:
        for name in (f"dev/{period}.dev", f"test/{period}.test", f"train/indivs/{period}.train.indivs"):
            tiny.write_jsonl(Path(f"data/aic/{name}.forlabels.scores"), rows(name, label=["a", "b"]))
    urls = ["http://www.foxnews.com/a", "https://nytimes.com/b"]
    articles = [row for year in range(2012, 2017) for row in rows(year, date=[f"{year}0305120000"], url=urls)]
    tiny.write_jsonl(Path("data/newsroom.jsonl"), articles)
    stand_in = Path("KaiNylund/WMT-month-splits")
    names = [f"2016_9_{split}" for split in ("train", "test")]
    for name in names:
        tiny.write_jsonl(stand_in / f"{name}.jsonl", rows(name))
    files = [{"split": name, "path": f"{name}.jsonl"} for name in names]
    (stand_in / "README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'default', 'data_files': files}])}\n---\n"
    )
    project.params.tasks["wmt-monthly"] = project.task("wmt-monthly").model_copy(update={"periods": ("2016-10",)})
    news = project.task("newscls")
    project.params.tasks["newscls"] = news.model_copy(
        update={"data": news.data.model_copy(update={"path": "data/newsroom.jsonl"})}
    )
    write_json(project.base / "origin.json", {"model": "google-t5/t5-3b"})
    write_json(project.base / "config.json", {"model_type": "t5", "architectures": ["T5ForConditionalGeneration"]})
    for entry, labels in (
        ("poliaff", ("0", "1")),
        ("wmt-monthly", ()),
        ("aic", ("a", "b")),
        ("newscls", ("0", "1", "2")),
    ):
        with pytest.warns(registry.RegistryWarning) if entry == "newscls" else contextlib.nullcontext():
            prepare.split(project, entry)
        assert project.spec(entry).labels == labels
    assert (project.splits("poliaff") / "2016/validation.jsonl").read_text().count("(2016, 'dev')") == 80
    assert (project.splits("wmt-monthly") / "2016-10/test.jsonl").read_text().count("2016_9_test") == 80
