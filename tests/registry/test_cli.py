import json
import shutil
import subprocess
import sys

import pytest

import registry
from tests import tiny


def test_add_list_resolve(bases, finetunes, tvec, tmp_path):
    for period, folder in zip((2015, 2020), finetunes, strict=False):
        shutil.copytree(folder, tmp_path / f"runs/poliaff-{period}")
    added = tvec(
        "add", "runs/poliaff-{period}", "--task", "PoliAff", "--base", bases["t5"], "--domain", "twitter", "--json"
    ).json
    assert added == tvec("list", "--json").json
    plan = tvec("resolve", "poli_aff, 2018", "--json").json
    assert plan == {
        "format": 1,
        "domain": "twitter",
        "task": "poliaff",
        "period": "2018",
        "method": "interpolate",
        "base": added[0]["base"],
        "terms": [
            {"vector": added[0]["vector"], "task": "poliaff", "period": "2015", "weight": 0.4},
            {"vector": added[1]["vector"], "task": "poliaff", "period": "2020", "weight": 0.6},
        ],
        "reason": "No vector for 2018; it lies between 2015 and 2020. "
        'The sum is untried; `tvec tune "poliaff, 2018"` tries it.',
        "evidence": None,
    }
    assert "twitter.poliaff.t5" in tvec("show", "poliaff, 2015").out
    assert sorted(path.name for path in tmp_path.iterdir()) == ["mlruns", "runs"]


def test_a_refused_checkpoint_creates_no_registry(bases, tvec, tmp_path):
    refused = tvec("add", "./nothing", "--task", "news", "--period", "2015", "--base", bases["t5"], "--registry", "new")
    assert refused.error.count("\n") == 1
    assert not ((tmp_path / "new").exists())


def test_a_pattern_adds_all_or_none(bases, finetunes, reg, tvec, tmp_path):
    shutil.copytree(finetunes[0], tmp_path / "run-2015")
    (tmp_path / "run-2016").mkdir()
    assert "run-2016 holds no" in tvec("add", "run-{period}", "--task", "news", "--base", bases["t5"]).error
    assert reg.history() == []


def test_the_base_can_be_left_out_once_the_series_has_one(add):
    assert add(0, 2015).base == add(1, 2016, base=None).base == add(2, 2016, base="t5", task="other").base


def test_the_nearest_registry_above_is_the_default(add, tmp_path, monkeypatch):
    version = add(0, 2015)
    (tmp_path / "deep/mlruns").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "deep")
    assert registry.resolve(task="news", period="2015").plan.terms[0].vector == version.vector
    monkeypatch.setenv("TVEC_REGISTRY", str(tmp_path / "elsewhere"))
    with pytest.raises(registry.RegistryError, match="elsewhere is empty"):
        registry.resolve("news, 2015")


@pytest.mark.parametrize("command", [["resolve", "news, 2015"], ["verify"], ["gc"], ["promote", "news, 2015"]])
def test_a_read_creates_no_registry(command, tvec, tmp_path):
    assert "is empty or does not exist" in tvec(*command).error
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["resolve", "news, 2015-13"], "'2015-13' is not a period"),
        (["resolve", "newz, 2015"], "Did you mean 'news'?"),
        (["resolve", "--period", "2015"], "Name a task and a period"),
        (["resolve", "news, 2015", "--adapter"], "--out"),
        (["build", "nothing.json", "--out", "out"], "no plan file"),
        (["add", "./nothing", "--task", "news", "--period", "2015"], "no folder ./nothing"),
        (["add", ".", "--task", "news", "--period", "2015", "--codec", "lzma"], "raw, zstd"),
        (["push", "https://key:secret@example.invalid"], "s3://bucket/prefix"),
    ],
)
def test_a_mistake_is_one_message(arguments, message, add, tvec):
    add(0, 2015)
    error = tvec(*arguments).error
    assert message in error
    assert error.count("\n") == 1
    assert "secret" not in error


def test_warnings_go_to_stderr(add, tvec):
    add(0, 2015)
    done = tvec("resolve", "news, 2019", "--json")
    assert done.json["method"] == "nearest"
    assert done.err == "Warning: The vector used, 2015, is 4 years from 2019.\n"


def test_resolving_and_building_load_neither_torch_nor_mlflow(add, finetunes, tmp_path, monkeypatch):
    add(0, 2015)
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    script = """
import atexit, json, os, sys
from pipelines.cli import main
heavy = lambda: sorted({"torch", "mlflow", "transformers", "boto3"} & set(sys.modules))
atexit.register(lambda: print(json.dumps([heavy(), os.environ["MLFLOW_DISABLE_TELEMETRY"]])))
main(sys.argv[1:])
"""
    for arguments in (["--help"], ["resolve", "news, 2015", "--out", "a"], ["build", "a/plan.json", "--out", "b"]):
        done = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, check=True)
        assert json.loads(done.stdout.splitlines()[-1]) == [[], "true"]
    tiny.assert_same_weights(tiny.load(tmp_path / "b"), tiny.load(finetunes[0]), tolerance=0)
