"""Kept rows: what is held, deleted, undone and forgotten."""

import json
import random
import shutil
import stat
from pathlib import Path

import mlflow
import pandas
import pytest

import pipelines
from pipelines.series.gate.candidate import Candidate
from pipelines.series.gate.comparing import Verdict
from registry import Registry, RegistryError, RegistryWarning
from registry.data.sampling import text_hash
from registry.errors import HeldError
from tests import tiny
from tests.tiny import kept_rows, misjoined, topics, with_ids

TABLE = with_ids(topics(2019) + topics(2020))
FOUR = ("tax", "farm", "army", "school")
pytestmark = pytest.mark.filterwarnings("ignore:The (newest )?vector used", "ignore:Dropped", "ignore:Thin")


def more(year, rows, seed=1, labels=FOUR[:3]):
    return with_ids(topics(year, labels, rows, seed))


def did(report):
    return [(p.period, p.action, p.status) for p in report.periods]


def served(registry):
    return [version.vector for version in registry.list()]


def as_kept(rows):
    return sorted((row["date"], row["text"], row["label"]) for row in rows)


def test_one_row_a_night_is_kept_and_trained_on_once_there_are_twenty(desk):
    rows = more(2020, 20)
    reports = [pipelines.update("desk", [row]) for row in rows]
    assert [report.promoted for report in reports] == [[]] * 19 + [["2020"]]
    assert "2020: at least 15. Those so far are kept" in str(reports[4])
    assert kept_rows(desk) == as_kept(TABLE + rows)
    assert [batch.versions for batch in pipelines.batches("desk").batches[-2:]] == [(), (3,)]


@pytest.mark.parametrize("seed", range(3))
def test_any_order_and_size_of_batch_ends_with_the_same_rows(seed, desk):
    """Copies of a text, on other days, are among them."""
    rng = random.Random(seed)
    rows = [row | {"ticket": None} for year in (2018, 2019, 2021) for row in topics(year, rows=6, seed=7)]
    rows += [row | {"date": row["date"].replace("06-01", "09-30")} for row in rows[::3]]
    wanted = as_kept(TABLE + [row for number, row in enumerate(rows) if number % 3 or number >= 18])
    rng.shuffle(rows)
    while rows:
        size = rng.randint(1, 8)
        pipelines.update("desk", [TABLE[0], *rows[:size]])
        rows = rows[size:]
    assert kept_rows(desk) == wanted


SPOILT = {
    "off by one row": (misjoined(more(2020, 60)), "dealt out at random"),
    "one label": ([row | {"label": "tax"} for row in more(2021, 60)], "have the label 'tax'"),
    "unknown labels": ([row | {"label": row["ticket"]} for row in more(2021, 60)], "has never had"),
    "a year to come": (more(2099, 30), "lie in the future"),
    "a year long past": (more(1970, 30), "years before all other rows"),
    "reused ids": ([r | {"ticket": t["ticket"]} for r, t in zip(more(2021, 30), TABLE, strict=False)], "id of a kept"),
}


@pytest.mark.parametrize("fault", SPOILT)
def test_a_spoilt_batch_is_held_each_time_it_comes(fault, desk, tvec):
    rows, cause = SPOILT[fault]
    for _ in range(2):
        done = tvec("update", "desk", "--data", tiny.write_jsonl(Path("batch.jsonl"), rows))
        assert done.code == 4
        assert cause in done.out
    assert [batch["status"] for batch in tvec("batches", "desk", "--json").json["batches"]] == ["accepted", "held"]
    assert kept_rows(desk) == as_kept(TABLE)
    assert len(desk.history()) == 2


def test_later_rows_go_on_beside_held_ones_and_a_mended_batch_is_taken_whole(desk):
    right = [row | {"label": "tax" if number % 2 else row["label"]} for number, row in enumerate(more(2021, 90))]
    good = more(2021, 90)
    later = more(2020, 40, seed=2)
    assert pipelines.update("desk", TABLE + misjoined(right)).held == [2]
    report = pipelines.update("desk", TABLE + misjoined(right) + later)
    assert report.held == [2]
    assert report.promoted == ["2020"]
    assert pipelines.update("desk", good).promoted == ["2021"]
    assert kept_rows(desk) == as_kept(TABLE + later + good)


def test_stray_dates_are_held_apart_from_the_rest(desk):
    report = pipelines.update("desk", more(2021, 120) + more(2099, 2))
    assert report.promoted == ["2021"]
    assert report.held == [3]


def test_train_holds_what_update_holds(desk, tvec):
    done = tvec("train", "desk", "--data", tiny.write_jsonl(Path("batch.jsonl"), misjoined(more(2021, 120))))
    assert done.code == 4
    assert "Batch 2 is held" in done.err
    with pytest.raises(HeldError, match="It deletes 200 of 240 rows"):
        pipelines.train(TABLE[-40:], task="desk")
    assert len(desk.history()) == 2


def test_a_real_change_of_meaning_goes_live_once_it_is_accepted(desk, tvec):
    rows = misjoined(more(2021, 300))
    assert pipelines.update("desk", rows).held == [2]
    assert tvec("accept", "desk", 2, "--json").json["promoted"] == ["2021"]
    assert desk.resolve("desk, 2021").score(misjoined(more(2021, 90, seed=5))).accuracy > 90


def test_an_id_carries_a_row_through_a_new_label_text_and_date(desk):
    first, second, third = TABLE[:3]
    changed = [first | {"label": "army"}, second | {"text": second["text"] + " w30"}, third | {"date": "2020-01-01"}]
    assert pipelines.update("desk", changed).batches[0].corrected == 3
    assert kept_rows(desk) == as_kept(changed + TABLE[3:])


def test_the_revisions_of_a_row_share_a_split(desk):
    before = tiny.series_of(desk).rows().used.set_index("id")["split"]
    pipelines.update("desk", [row | {"text": row["text"] + " w30"} for row in TABLE[:15]])
    assert tiny.series_of(desk).rows().used.set_index("id")["split"].to_dict() == before.to_dict()


def test_edited_copies_share_a_split_even_if_nobody_names_their_id(tvec):
    rows = [row | {"id": row["ticket"], "text": row["text"] + " w30" * edit} for row in TABLE[:99] for edit in range(3)]
    tvec("split", tiny.write_jsonl(Path("rows.jsonl"), rows), "--out", "out")
    splits = [pandas.read_json(path, lines=True)["text"] for path in Path("out/2019").glob("*.jsonl")]
    assert sum(texts.str.replace(" w30", "").nunique() for texts in splits) == 99


def test_a_text_that_returns_with_another_label_leaves_its_first_period_alone(chain):
    row = tiny.labelled([2012])[0]
    returned = row | {"date": "2013-01-01", "label": {"Left": "Right", "Right": "Left"}[row["label"]]}
    pipelines.update("side", [row, returned])
    used = tiny.series_of(chain).rows().used
    copies = used[used["text"] == row["text"]]
    assert copies[["period", "label"]].to_numpy().tolist() == [["2012", row["label"]], ["2013", returned["label"]]]
    assert copies["split"].nunique() == 1


def test_only_whole_deletes_and_a_table_that_looks_whole_says_so(desk):
    table = TABLE[:-20]
    assert "lacks 20 kept rows of 2020" in str(pipelines.update("desk", table))
    assert "--whole" in str(pipelines.update("desk", table + more(2020, 3)))
    assert "--whole" not in str(pipelines.update("desk", more(2021, 3)))
    report = pipelines.update("desk", table, whole=True)
    assert did(report) == [("2020", "retrain", "promoted")]
    assert kept_rows(desk) == as_kept(table)
    assert desk.resolve("desk, 2020").score(TABLE[-20:]).rows == 20


def test_a_period_that_is_deleted_is_retired_and_comes_back_with_its_rows(desk):
    before = served(desk)
    assert did(pipelines.update("desk", TABLE[:240], whole=True)) == [("2020", "retire", "retired")]
    pipelines.undo("desk")
    assert served(desk) == before


def test_a_truncated_or_empty_table_deletes_nothing(desk):
    assert pipelines.update("desk", TABLE[:100], whole=True).held == [2]
    with pytest.raises(RegistryError, match="would delete every row"):
        pipelines.update("desk", [], whole=True)
    assert kept_rows(desk) == as_kept(TABLE)


def test_undoing_the_last_batch_brings_back_the_version_before_it_without_training(desk, tvec):
    before = served(desk)
    rows = more(2020, 60)
    pipelines.update("desk", rows)
    assert did(pipelines.undo("desk")) == [("2020", "restore", "promoted")]
    assert served(desk) == before
    assert "Batch 2 was undone" in str(pipelines.update("desk", TABLE + rows))
    assert served(desk) == before
    assert "was undone already" in tvec("undo", "desk").out
    assert "no model would be left" in tvec("undo", "desk", 1).error
    assert "has no batch 7" in tvec("undo", "desk", 7).error


def test_after_an_undo_the_series_is_what_it_would_have_been_without_that_batch(desk):
    other = tiny.copy_registry("mlruns", "other")
    good = [more(2020, 120, seed=2, labels=FOUR), more(2021, 240, labels=FOUR)]
    for rows in (more(2020, 60), *good):
        pipelines.update("desk", rows)
    for rows in good:
        pipelines.update("desk", rows, registry=other)
    assert pipelines.undo("desk", 2).promoted == ["2020", "2021"]
    assert served(desk) == served(other)


def test_a_rollback_stands_and_its_good_rows_come_back_with_an_undo_and_a_resume(desk):
    good = more(2020, 120, seed=2, labels=FOUR)
    pipelines.update("desk", more(2020, 60))
    pipelines.update("desk", good)
    desk.promote("desk, 2020@2")
    report = pipelines.update("desk", good)
    assert report.exit_status == 4
    assert "rolled back from version 4" in str(report)
    with pytest.warns(RegistryWarning, match="rolled back from version 4"):
        assert pipelines.update("desk", more(2020, 40, seed=3)).staged == ["2020"]
    with pytest.warns(RegistryWarning, match="tvec resume desk"):
        assert pipelines.undo("desk", 2).staged == ["2020"]
    assert did(pipelines.resume("desk")) == [("2020", "restore", "promoted")]
    assert "school" in desk.resolve("desk, 2020").task.labels


def test_forgotten_rows_leave_the_disk_and_every_model(desk, tvec):
    secret = [row for row in TABLE[:12] if text_hash(row["text"]) % 10 not in (1, 2)]
    before = served(desk)
    pipelines.update("desk", [secret[0] | {"text": secret[0]["text"] + " w30"}])
    Path("ids.csv").write_text("ticket\n" + "\n".join(row["ticket"] for row in secret))
    assert tvec("forget", "desk", "--data", "ids.csv", "--json").json["promoted"] == ["2019", "2020"]
    assert [version.vector for version in desk.history() if version.retired] == before
    stored = pandas.concat(map(pandas.read_parquet, Path("mlruns-rows").rglob("*.parquet")))
    assert not stored["text_hash"].isin([text_hash(row["text"]) for row in secret]).any()
    assert not stored["id"].isin([row["ticket"] for row in secret]).any()
    assert kept_rows(desk) == as_kept(row for row in TABLE if row not in secret)


def test_rows_are_private_and_nothing_in_the_registry_tells_of_one(desk):
    pipelines.update("desk", more(2021, 1))
    (folder,) = Path("mlruns-rows").iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(path.stat().st_mode) for path in folder.rglob("*.parquet")} == {0o600}
    public = b"".join(path.read_bytes() for path in Path("mlruns").rglob("*") if path.is_file())
    assert [row for row in TABLE if row["text"].encode() in public] == []
    blobs = [path.read_bytes() for path in Path("mlruns/store/blobs").iterdir()]
    documents = [json.loads(blob) for blob in blobs if blob.startswith(b'{"')]
    assert [d for d in documents if {"packed", "words"} & {*d, *d.get("profile", ())}] == []
    assert desk.gc().files == desk.verify() == []


def test_a_damaged_batch_is_named(desk):
    (path,) = Path("mlruns-rows").glob("*/batches/*")
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(RegistryError, match=f"{path.name} cannot be read"):
        pipelines.update("desk", more(2021, 60))


def test_without_its_rows_a_period_goes_on_gently_until_it_is_given_the_whole_table(desk):
    shutil.rmtree("mlruns-rows")
    with pytest.raises(RegistryError, match=r"Set TVEC_ROWS.*`tvec adopt desk`"):
        pipelines.update("desk", more(2020, 30))
    assert pipelines.adopt("desk").periods == []
    anchor = desk.list()[1]
    late = more(2020, 180)
    assert pipelines.update("desk", late[:30]).waiting == ["2020"]
    for rows in (late[30:150], late[150:]):
        report = pipelines.update("desk", rows)
        assert did(report) == [("2020", "retrain", "promoted")]
        assert "--whole" in str(report)
        assert desk.list()[1].parent == anchor.vector
    assert did(pipelines.update("desk", TABLE + late, whole=True)) == [("2020", "retrain", "promoted")]
    assert desk.list()[1].parent == desk.list()[0].vector
    assert did(pipelines.update("desk", more(2019, 30))) == [("2019", "retrain", "promoted")]


@pytest.mark.parametrize("export", ["save", "save_adapter"])
def test_an_imported_vector_goes_on_gently(export, desk, encoder):
    desk.add(getattr(desk.resolve("desk, 2019"), export)("theirs"), task="theirs", period=2019, base=encoder)
    assert did(pipelines.update("theirs", more(2019, 150))) == [("2019", "retrain", "promoted")]
    assert Registry().resolve("theirs, 2019").score(more(2019, 90, seed=5)).accuracy > 90


def test_gc_frees_superseded_versions_but_the_latest_three(desk):
    for night in range(5):
        pipelines.update("desk", more(2020, 24, seed=night + 1))
    client = mlflow.MlflowClient(desk._location.catalog.uri, desk._location.catalog.uri)
    first = desk.history("desk, 2020")[0]
    client.set_registered_model_alias(first.name, "champion", str(first.number))
    desk.gc()
    assert desk.history("desk, 2020")[0].absent is None
    client.delete_registered_model_alias(first.name, "champion")
    planned = desk.gc(dry_run=True)
    assert desk.history("desk, 2020")[0].absent is None
    assert desk.gc() == planned
    assert [version.absent for version in desk.history("desk, 2020")] == ["freed"] * 2 + [None] * 4
    assert len(list(Path("mlruns-rows").glob("*/trained/*"))) == 5
    assert desk.verify() == []
    assert pipelines.update("desk", more(2020, 24, seed=9)).promoted == ["2020"]


def test_ids_are_read_as_tools_export_them(desk):
    rows = [row | {"ticket": str(number)} for number, row in enumerate(topics(2020, rows=6, seed=1))]
    pipelines.update("desk", rows)
    assert not pipelines.update("desk", [row | {"ticket": row["ticket"] + ".0"} for row in rows]).batches
    unnamed = [row | {"ticket": "n/a"} for row in topics(2020, rows=3, seed=2)]
    assert pipelines.update("desk", rows + unnamed).batches[0].new == 3
    with pytest.raises(RegistryError, match=r"The id 1.23E\+15 has lost digits"):
        pipelines.update("desk", [rows[0] | {"ticket": "1.23E+15"}])


def test_accept_after_undo_brings_the_versions_back_without_training(desk):
    pipelines.update("desk", more(2019, 60))
    pipelines.update("desk", more(2020, 60))
    before = served(desk)
    assert "60 new, 0 corrected and 0 deleted rows" in str(pipelines.undo("desk", 2))
    assert served(desk)[0] != before[0]
    assert pipelines.accept("desk", 2).trained == []
    assert served(desk) == before


def test_a_version_that_is_trained_again_after_gc_comes_back_whatever_the_gate_says_now(desk, monkeypatch):
    pipelines.update("desk", more(2021, 90))
    before = served(desk)
    pipelines.undo("desk", 2)
    desk.gc()
    monkeypatch.setattr(Candidate, "verdict", lambda *_: Verdict("It was unlucky."))
    report = pipelines.accept("desk", 2)
    assert (served(desk), list(report.alerts)) == (before, [])


def test_a_row_that_gains_or_loses_its_id_is_still_one_row(chain):
    rows = tiny.labelled(range(2012, 2016))
    named = [row | {"id": f"r{number}"} for number, row in enumerate(rows)]
    assert pipelines.update("side", named, columns={"id": "id"}).trained == []
    assert pipelines.update("side", named).batches == []
    assert pipelines.update("side", [named[0], rows[1]]).batches == []
    assert pipelines.update("side", [named[0] | {"text": "w1 w2 w3"}]).batches[0].corrected == 1
    assert len(kept_rows(chain)) == len(rows)


def test_a_mended_batch_replaces_the_held_one_however_common_one_label_is(desk):
    rows = more(2021, 500, labels=("tax",) * 24 + ("farm",) + ("tax",) * 24 + ("army",))
    assert pipelines.update("desk", misjoined(rows)).held == [2]
    assert pipelines.update("desk", rows).exit_status == 0
    assert [batch.status for batch in pipelines.batches("desk").batches] == ["accepted", "replaced", "accepted"]
    assert kept_rows(desk) == as_kept(TABLE + rows)


def test_what_is_said_of_a_held_row_later_outlasts_the_accept(desk):
    assert pipelines.update("desk", misjoined(TABLE[240:])).held == [2]
    pipelines.update("desk", TABLE[240:243])
    pipelines.accept("desk", 2)
    assert kept_rows(desk) == as_kept(TABLE[:243] + misjoined(TABLE[240:])[3:])


def test_a_correction_between_merged_labels_outlasts_the_merge(desk):
    pipelines.relabel("desk", rename={"army": "tax"})
    corrected = TABLE[0] | {"label": "army"}
    pipelines.update("desk", [corrected])
    pipelines.undo("desk", 2)
    assert kept_rows(desk) == as_kept([corrected, *TABLE[1:]])


def test_only_what_is_surely_absent_is_deleted(desk):
    table = [TABLE[0] | {"date": "soon"}, TABLE[1] | {"label": None}, *TABLE[3:]]
    assert pipelines.update("desk", table, whole=True).batches[0].deleted == 1
    path = Path("rows.csv")
    path.write_text(pandas.DataFrame(TABLE[5:]).to_csv(index=False) + "2019-06-01,a,cell,too,many\n")
    with pytest.warns(RegistryWarning, match="No row is deleted, since line 477"):
        assert pipelines.update("desk", path, whole=True).batches == []


def test_neither_a_stray_row_nor_another_table_deletes_a_period(desk):
    with pytest.warns(RegistryWarning, match="Left out until"):
        pipelines.train(more(2021, 120) + more(2019, 1), task="desk")
    assert pipelines.update("desk", more(2021, 700, seed=2), whole=True).held == [3]
    assert len(kept_rows(desk)) == len(TABLE) + 121


def test_a_missing_or_joined_label_does_not_become_a_class_in_an_update(desk):
    rows = more(2021, 150)
    odd = [row | {"label": label} for row, label in zip(rows, ["NA"] * 5 + ["tax;farm"] * 5, strict=False)]
    with pytest.warns(RegistryWarning, match="NA is taken for a missing one"):
        report = pipelines.update("desk", odd + rows[10:])
    assert (report.unlabelled, report.batches[1].status, report.batches[1].new) == (5, "held", 5)
    assert desk.resolve("desk, 2021").task.labels == ("army", "farm", "tax")
