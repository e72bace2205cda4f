"""Small files that expand hugely get one quick message, under a cap on memory."""

import gzip
import subprocess
import zipfile
from pathlib import Path

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest


def lines(path):
    path.write_bytes(gzip.compress(b"date,text\n") + 50 * gzip.compress(b"2015," + b"a" * 2**23 + "😀\n".encode()))


def repeated(path):
    texts = pyarrow.DictionaryArray.from_arrays([0] * 4096, ["a" * 2**21])
    table = pyarrow.table({"date": ["2015"] * 4096, "text": texts})
    pyarrow.parquet.write_table(table, path, compression="zstd", store_schema=False)


def sparse(path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["CL1000000"] = "date"
    book.save(path)


def array(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.json", "[" + "{}," * 30_000_000 + "{}]")


def aliases(path):
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 12)]
    path.write_text("\n".join(["a0: &a0 [x]", *levels]))


@pytest.mark.parametrize(
    ("name", "write"),
    [("a.csv.gz", lines), ("a.parquet", repeated), ("a.xlsx", sparse), ("a.zip", array), ("params.yaml", aliases)],
)
def test_it_is_refused(name, write):
    write(Path(name))
    command = ["init", "."] if name == "params.yaml" else ["split", name, "--out", "out"]
    done = subprocess.run(["prlimit", f"--as={2 << 30}", "--cpu=10", "tvec", *command], capture_output=True, text=True)
    assert done.returncode == 1
    assert "the limit of" in done.stderr
    assert "Traceback" not in done.stderr
