"""Exports that appear whole, and what an interrupted one leaves."""

import os
import signal
from pathlib import Path

from pipelines.cli import main
from registry.store import files
from registry.weights.merge import export
from tests import processes


def test_sigterm_leaves_nothing(add, monkeypatch):
    add(0, 2015)
    monkeypatch.setattr(export, "write_tensors", lambda *_: os.kill(os.getpid(), signal.SIGTERM))
    ended = processes.started(main, ["resolve", "news, 2015", "--out", "exports/model"])
    assert processes.exit_code(ended) == 143
    assert list(Path("exports").iterdir()) == []


def test_what_a_kill_left_is_removed_once_it_is_abandoned(tmp_path, monkeypatch):
    for name in ("young", "old"):
        (tmp_path / name / f".partial-{'0' * 32}").mkdir(parents=True)
        (tmp_path / name / ".partial-mine").touch()
    files.write_file(tmp_path / "young/file", b"")
    monkeypatch.setattr(files, "ABANDONED_SECONDS", -1)
    files.write_file(tmp_path / "old/file", b"")
    assert [len(list((tmp_path / name).iterdir())) for name in ("young", "old")] == [3, 2]


def test_of_many_exports_to_one_folder_one_wins(tmp_path):
    def write(number):
        for _ in range(60):
            with files.new_folder(tmp_path / "exports/out", ".marker") as folder:
                for name in "ab":
                    (folder / name).write_text(str(number))

    assert list(map(processes.exit_code, [processes.started(write, n) for n in range(3)])) == [0] * 3
    assert Path("exports/out/a").read_text() == Path("exports/out/b").read_text()
    assert list(Path("exports").iterdir()) == [Path("exports/out")]


def test_an_export_is_flushed_before_it_appears(add, reg, monkeypatch):
    add(0, 2015)
    flushed = set()
    monkeypatch.setattr(os, "fsync", lambda fd: Path("out").exists() or flushed.add(os.fstat(fd).st_ino))
    assert {path.stat().st_ino for path in reg.resolve("news, 2015").save("out").iterdir()} <= flushed
