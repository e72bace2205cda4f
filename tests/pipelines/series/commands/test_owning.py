"""What the journal gives an owner: a log, a pause, a lasting exit status, erasure, and a rebuilt registry."""

import shutil
from pathlib import Path

import pandas
import pytest

import pipelines
from pipelines.series.commands import update
from registry import Registry, RegistryError, RegistryWarning
from tests import tiny
from tests.pipelines.series.intake.test_batches import FOUR, TABLE, did, more, served

pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used", "ignore:Dropped", "ignore:Thin")


def files_with(text):
    def has(path):
        return (
            text in pandas.read_parquet(path).to_csv()
            if path.suffix == ".parquet"
            else text.encode() in path.read_bytes()
        )

    return [path for path in Path().rglob("*") if path.is_file() and has(path)]


def test_a_pause_keeps_rows_trains_nothing_and_is_in_the_log(desk, tvec):
    assert tvec("pause", "desk", "--why", "An audit.").code == 0
    report = pipelines.update("desk", more(2021, 120))
    assert (report.trained, report.exit_status) == ([], 4)
    assert "An audit. Run `tvec resume desk`." in str(report)
    assert tvec("resume", "desk", "--json").json["promoted"] == ["2021"]
    told = [(entry["kind"], entry["why"]) for entry in tvec("log", "desk", "--json").json["entries"]]
    assert told[-4:] == [("paused", "An audit."), ("batch", None), ("resumed", None), ("trained", None)]


def test_the_exit_status_lasts_while_its_cause_does(desk):
    pipelines.update("desk", more(2020, 60))
    desk.promote("desk, 2020@2")
    assert [pipelines.update("desk", rows).exit_status for rows in (more(2020, 3, seed=2), None)] == [4, 4]
    assert pipelines.undo("desk", 2).exit_status == 0
    assert pipelines.update("desk", tiny.misjoined(more(2021, 90))).exit_status == 4
    assert pipelines.update("desk").exit_status == 4
    assert pipelines.undo("desk").exit_status == 0


def test_a_call_that_fails_is_entered(desk):
    with pytest.raises(RegistryError):
        pipelines.update("desk", "missing.csv")
    assert pipelines.log("desk").entries[-1]["kind"] == "failed"
    assert pipelines.update("desk").alerts == []


def test_forget_lifts_no_rollback(desk):
    pipelines.update("desk", more(2020, 120, labels=FOUR))
    desk.promote("desk, 2020@2")
    with pytest.warns(RegistryWarning, match="rolled back"):
        assert pipelines.forget("desk", TABLE[240:250]).exit_status == 4
    assert "school" not in desk.resolve("desk, 2020").task.labels


def test_forget_names_the_lines_that_match_nothing_and_keeps_the_rows_out(desk):
    shutil.copytree("mlruns-rows", backup := Path("..") / f"{Path.cwd().name}-backup")
    Path("erase.jsonl").write_text(f'{{"text": "{TABLE[0]["text"]}"}}\n{{"txet": "w1"}}\n{{"text": "w2"}}\n')
    assert "matches line 2 of erase.jsonl, line 3 of" in str(pipelines.forget("desk", "erase.jsonl"))
    Path("erase.jsonl").unlink()
    shutil.copytree(next(backup.glob("*/batches")), next(Path("mlruns-rows").glob("*/batches")), dirs_exist_ok=True)
    assert "1 rows were forgotten earlier" in str(pipelines.update("desk", TABLE))
    assert files_with(TABLE[0]["text"]) == []


@pytest.mark.parametrize("content", ["date,text\n", "date,text\n2020-01-01,\n"])
def test_forget_says_that_a_table_names_no_row(desk, content):
    Path("erase.csv").write_text(content)
    with pytest.raises(RegistryError, match=r"erase.csv names no row to forget: it has no value in 'text', 'ticket'"):
        pipelines.forget("desk", "erase.csv")


def test_forget_erases_a_reason_that_quotes_a_row(desk):
    shifted = [row | {"label": row["text"]} for row in more(2021, 30)]
    pipelines.update("desk", shifted)
    assert any(path.suffix == ".json" for row in shifted for path in files_with(row["text"]))
    pipelines.forget("desk", shifted)
    assert [path for row in shifted for path in files_with(row["text"])] == []


def test_after_forget_and_gc_no_vector_that_learnt_from_a_row_is_left(desk):
    client = desk._location.catalog.client
    before = desk.history()
    client.set_registered_model_alias(before[0].name, "audited", "1")
    desk.resolve("desk, 2020").save_adapter("cache/adapters/desk-for-an-engine")
    pipelines.forget("desk", TABLE[:10])
    desk.gc()
    assert [v for v in before if Path(f"mlruns/store/manifests/{v.vector}.json").exists()] == []
    assert list(Path("cache/adapters").iterdir()) == []


def test_a_vector_whose_rows_are_not_in_hand_goes_once_they_are(desk, encoder):
    theirs = desk.add(desk.resolve("desk, 2019").save_adapter("theirs"), task="theirs", period=2019, base=encoder)
    assert "--whole" in str(pipelines.forget("theirs", TABLE[:1]))
    assert desk.list("theirs") == [theirs]
    assert pipelines.update("theirs", TABLE[:240], whole=True).promoted == ["2019"]
    assert [version.status for version in desk.history("theirs")] == ["retired", "current"]


def test_one_command_rebuilds_a_lost_registry_with_its_labels_and_its_rollback(desk, tvec):
    pipelines.update("desk", more(2020, 120, labels=FOUR))
    desk.promote("desk, 2020@2")
    before = served(desk)
    pipelines.relabel("desk", retire="army")
    pipelines.undo("desk")
    pipelines.relabel("desk", rename={"tax": "revenue"})
    shutil.rmtree("mlruns")
    assert tvec("update", "desk").code == 4
    assert Registry().resolve("desk, 2020").task.labels == ("army", "farm", "revenue")
    assert len(served(Registry())) == len(before)


def test_train_after_a_lost_registry_deletes_no_row(desk):
    before = served(desk)
    shutil.rmtree("mlruns")
    pipelines.train(more(2021, 120), task="desk")
    assert served(Registry())[:2] == before
    assert len(tiny.kept_rows(Registry())) == len(TABLE) + 120


def test_an_unchanged_file_is_not_read_again_unless_something_has_happened(desk, monkeypatch):
    path = tiny.write_jsonl(Path("rows.jsonl"), TABLE + more(2020, 60))
    assert did(pipelines.update("desk", path)) == [("2020", "retrain", "promoted")]
    monkeypatch.setattr(update, "read_rows", None)
    assert pipelines.update("desk", path).exit_status == 0
    desk.promote("desk, 2020@2")
    with pytest.raises(TypeError):
        pipelines.update("desk", path)


def test_stray_files_among_the_rows_are_ignored_and_a_changed_entry_is_named(desk):
    for folder in Path("mlruns-rows").glob("*/*/"):
        (folder / ".DS_Store").write_bytes(b"\0")
    assert pipelines.forget("desk", TABLE[-1:]).exit_status == 0
    first = next(Path("mlruns-rows").glob("*/journal/000000002.json"))
    first.write_text(first.read_text().replace('"new": 480', '"new": 481'))
    with pytest.raises(RegistryError, match="does not follow the entry before"):
        pipelines.update("desk")


def test_many_small_batches_are_read_from_a_few_files(desk):
    for row in (rows := more(2021, 18)):
        pipelines.update("desk", [row])
    next(Path("mlruns-rows").glob("*/journal/000000001.json")).unlink()
    first = pipelines.batches("desk").batches[0].id
    next(Path("mlruns-rows").glob(f"*/batches/{first}.parquet")).unlink()
    assert len(tiny.kept_rows(desk)) == len(TABLE + rows)
