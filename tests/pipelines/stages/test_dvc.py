"""The life of a project under real DVC."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import mlflow
import pandas
import pytest

from pipelines.cli.stages import stage
from pipelines.project import dvcfile
from pipelines.project.layout import Project
from pipelines.project.yaml_files import to_yaml
from registry import Registry
from tests import projects, tiny


def current():
    return {(version.name, version.period): version.vector for version in Registry().list()}


def client():
    uri = Registry()._location.catalog.uri
    return mlflow.MlflowClient(uri, uri)


def runs(experiment):
    return {
        run.info.run_name: run
        for run in client().search_runs([client().get_experiment_by_name(experiment).experiment_id])
    }


def test_repro_does_what_is_out_of_date_and_no_more(bases, tmp_path, tvec, warm_stages):
    fields = projects.params(bases["t5"], side={"kind": "classification", "periods": ["2012"]})
    projects.write(tmp_path, fields, dvc=True)
    assert projects.repro(tmp_path) == [
        "configure",
        "base",
        "split-side",
        "train-side@2012",
        "evaluate-side",
        "register",
    ]
    assert projects.repro(tmp_path) == []

    fields["tasks"]["side"]["periods"].append("2014")
    Path("params.yaml").write_text(to_yaml(fields))
    assert [name for name in projects.repro(tmp_path) if name.startswith("train")] == ["train-side@2014"]
    terms = [(0.5, tmp_path / "outputs/vectors/side" / period) for period in ("2012", "2014")]
    tiny.assert_same_weights(tiny.load(Registry().resolve("side, 2013").save("model")), tiny.summed(bases["t5"], terms))
    columns = projects.dvc(tmp_path, "metrics", "show", "--md").split("\n")[0].replace("|", " ").split()
    assert columns[:4] == ["Path", "latest_macro_f1", "macro_f1.2012.2012", "macro_f1.2012.2014"]
    assert len(json.loads(projects.dvc(tmp_path, "plots", "show", "--json"))["data"]) == 1

    before = current()
    shutil.rmtree("mlruns")
    assert projects.repro(tmp_path) == ["register"]
    assert current() == before

    assert tvec("retire", "side, 2014").code == tvec("report").code == 0
    assert [projects.repro(tmp_path), projects.repro(tmp_path)] == [["register"], []]
    assert "it was retired" in Project().report.read_text()

    fields["tasks"]["lm"] = {"periods": ["2012"]}
    Path("params.yaml").write_text(to_yaml(fields))
    assert "Run `tvec init .`" in projects.dvc(tmp_path, "repro", fails=True)


def test_a_run_has_its_parameters_loss_curve_and_scores_live_or_replayed(project, new_registry):
    record = json.loads((project.vectors("side") / "2013/run.json").read_text())
    scores = json.loads((project.results("side") / "metrics.json").read_text())["macro_f1"]["2013"]
    for _ in ("live", "replayed"):
        stage("register")
        run = runs("tiny.side")["2013"]
        assert sorted(runs("tiny.side")) == ["2012", "2013", "2014", "on arrival", "trial of the analogy of 2013"]
        assert run.info.status == "FINISHED"
        assert run.data.params["learning_rate"] == "0.004"
        assert run.data.params["data_hash"] == record["data_hash"]
        curve = [point.value for point in client().get_metric_history(run.info.run_id, "loss")]
        assert curve == pytest.approx(list(pandas.Series(record["losses"]).rolling(10, min_periods=1).mean()))
        assert run.data.metrics["macro_f1/2015"] == scores["2015"]
        shown = Registry().show("side, 2013")
        assert shown["run"] == run.info.run_id
        assert shown["scores"] == scores
        shutil.rmtree("mlruns")
        new_registry(project.root / "mlruns")


def test_choices_made_by_hand_survive_unless_the_periods_vector_changed(project):
    made = current()
    other = Registry().add(project.vectors("side") / "2014", task="side", domain="tiny", period=2012)
    Registry().retire("side, 2013")
    by_hand = current()
    stage("register")
    assert current() == by_hand != made

    params = Path("params.yaml").read_text() + "promote: always\n"  # The gate would stage one epoch after two.
    for text, is_original in ((params.replace("epochs: 2", "epochs: 1"), False), (params, True)):
        Path("params.yaml").write_text(text)
        stage("train", "side", "2012")
        stage("register")
        vector = current()["tiny.side.gpt2", "2012"]
        assert vector != other.vector
        assert (vector == made["tiny.side.gpt2", "2012"]) == is_original


def test_a_moved_project_still_has_its_run_artifacts(project, tmp_path):
    Path("note.txt").write_text("new")
    script = """
import sys, mlflow
client = mlflow.MlflowClient("sqlite:///mlruns/mlflow.db")
client.log_artifact(sys.argv[1], "note.txt")
client.download_artifacts(sys.argv[1], "report.html", ".")
"""
    subprocess.run([sys.executable, "-c", script, next(iter(runs("tiny.reports").values())).info.run_id], check=True)
    assert Path("report.html").read_bytes() == project.report.read_bytes()
    assert len(list((tmp_path / "mlruns").rglob("note.txt"))) == 1


def test_an_experiments_vectors_are_staged(project, monkeypatch):
    before = current()
    Path("params.yaml").write_text(Path("params.yaml").read_text().replace("epochs: 2", "epochs: 1"))
    Path("dvc.yaml").write_text(dvcfile.text(Project()))
    stage("configure")
    stage("train", "side", "2012")
    monkeypatch.setenv("DVC_EXP_BASELINE_REV", "0" * 40)
    with pytest.warns(match="is staged.*dvc exp run"):
        stage("register")
    assert current() == before


def test_an_older_commit_names_the_later_period_that_is_still_served(project, capfd):
    Path("params.yaml").write_text(Path("params.yaml").read_text().replace("    - '2014'\n", "", 1))
    stage("register")
    assert 'is still served. To stop that, run `tvec retire "side, 2014"`' in capfd.readouterr().err


def test_an_experiment_runs_in_a_copy_and_meets_the_gate_once_it_is_applied(encoder, tvec, warm_stages, monkeypatch):
    for role in ("AUTHOR", "COMMITTER"):
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    tvec("init", "new", "--data", tiny.write_jsonl(Path("rows.jsonl"), tiny.topics(2020)), "--base", encoder)
    monkeypatch.chdir("new")
    Path("params.yaml").write_text(Path("params.yaml").read_text().replace("promote: baseline", "promote: always"))
    projects.repro(".")
    for arguments in (["add", "."], ["commit", "-m", "Train"]):
        subprocess.run(["git", *arguments], check=True, capture_output=True)
    before = current()
    projects.dvc(".", "exp", "run", "--temp", "--name", "longer", "-S", "training.epochs=6")
    assert current() == before
    projects.dvc(".", "exp", "apply", "longer")
    assert projects.repro(".") == ["configure", "register"]
    assert Registry().list()[0].origin.parameters["epochs"] == 6
    projects.dvc(".", "exp", "run", "-S", "training.epochs=5")
    assert [version.status for version in Registry().history()] == ["kept", "current", "kept"]
    assert projects.repro(".") == ["configure", "register"]
    assert Registry().list()[0].origin.parameters["epochs"] == 5
