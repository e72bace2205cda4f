"""Ten years of nightly batches: how long `tvec update` takes when its file has not changed, or only a little."""

import os
import sys
import uuid
import warnings
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path
from unittest.mock import patch

import boto3
import pandas

import pipelines
from benchmarks.harness import MINILM, process, typical
from benchmarks.servers import KEYS, seaweedfs
from benchmarks.synthetic import texts
from pipelines.data.table import frame_of
from pipelines.series.journal.entries import Batch, Called, Rested
from pipelines.series.kept import UNSCORED
from pipelines.series.opened import OpenSeries
from pipelines.series.opening import changing, existing
from registry.api import backend_of
from registry.planning.query import Query
from registry.store.s3 import Bucket

_NIGHTS = 3650
_ROWS = 100_000


def journal(work: Path) -> Iterator[str]:
    """Whole processes, with the rows in a folder and on a loopback S3 server."""
    days = [date(2010, 1, 1) + timedelta(number * _NIGHTS // _ROWS) for number in range(_ROWS + 10)]
    table = pandas.DataFrame({"date": map(str, days), "text": texts(len(days), 12, 5000, 0)})
    table["label"] = table["text"].str[-1].isin([*"01234"]).map({True: "low", False: "high"})
    with warnings.catch_warnings(action="ignore"):
        yield f"a folder: {_timed(work / 'folder', table)}"
        with (
            seaweedfs(work) as endpoint,
            patch.dict(os.environ, KEYS, AWS_ENDPOINT_URL=endpoint, TVEC_ROWS="s3://rows/x"),
        ):
            boto3.client("s3").create_bucket(Bucket="rows")
            yield f"S3: {_timed(work / 's3', table)}"


def _timed(registry: Path, table: pandas.DataFrame) -> str:
    first = table["date"] < "2010-01-11"
    caps = {"max_rows": {"train": 40, "validation": 20, "test": 20}}
    pipelines.train(table[first], task="t", base=MINILM, data=caps, registry=registry)
    _append_nights(registry, table[:_ROWS][~first[:_ROWS]])
    table[:_ROWS].to_csv(file := registry.with_suffix(".csv"), index=False)
    pipelines.update("t", file, registry=registry)
    pipelines.pause("t", registry=registry)  # So that nothing but reading and keeping the rows is timed.
    command = [Path(sys.executable).with_name("tvec"), "update", "t", "--data", file, "--registry", registry]
    command = ["sh", "-c", '"$@" > /dev/null; test $? = 4', "sh", *command]
    process(*command)
    quiet = typical([process(*command) for _ in range(5)])
    with patch.object(Bucket, "read_tagged", autospec=True, side_effect=Bucket.read_tagged) as requests:
        pipelines.update("t", file, registry=registry)
    table.to_csv(file, index=False)
    return f"unchanged: {quiet}, {requests.call_count} GETs; ten more rows: {process(*command)}"


def _append_nights(registry: Path, table: pandas.DataFrame) -> None:
    """What an `update` of each day's rows would enter, without the hours that those calls would take."""
    backend = backend_of(registry)
    with changing(OpenSeries(backend, existing(backend, Query("t")), registry.with_suffix(".work"), True)) as series:
        kept = series.kept
        for day, rows in table.groupby("date"):
            own = {"period": day[:4], "day": date.fromisoformat(day).toordinal()}
            kept.write(
                name := uuid.uuid4().hex, frame_of(rows.assign(**own).to_dict("list")).assign(deleted=False, **UNSCORED)
            )
            series.journal.append(Batch(id=name, command="update", periods=(day[:4],), new=len(rows)))
            series.journal.append(Called(command="update"), Rested())
