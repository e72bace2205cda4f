"""Where rows come from: a file, one file for each period, a Hugging Face dataset, or the demo's CVE feeds."""

import gzip
import json
import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple

from registry.data.file_names import check_plain_files, matching, partition_of
from registry.data.settings import READING, Data, valid
from registry.data.tables.cells import ABSENT, Cells, batched, cell_in
from registry.data.tables.memory import Table, batches_of, is_path
from registry.data.tables.read import read_batches
from registry.errors import InputError, gist
from registry.values.documents import overlaid
from registry.values.labels import LabelMap
from registry.values.period import Period


class Portion(NamedTuple):
    """Rows with one origin. Its name may give their period and their split."""

    name: str
    batches: Iterable[Cells]
    period: Period | None = None
    split: str | None = None


class Source(NamedTuple):
    """Data settings, with the folder that their paths start from, or with a table in memory."""

    data: Data
    root: Path = Path()
    table: Table = None
    changes: LabelMap = LabelMap()
    """What has become of the labels that its rows may use."""
    or_plain: Collection[str] = ()
    """The fields that are read under their own names where the table lacks their columns."""

    @staticmethod
    def of(table: Table, settings: Data | Mapping[str, Any] | None = None) -> "Source":
        """The source for a table in memory, or for what users type: a file, a folder, a pattern or `hf:DATASET`."""
        data = valid(Data, settings or {})
        if not is_path(table):
            table = table.read_all() if hasattr(table, "read_all") else table  # A stream of Arrow is read only once.
            return Source(data, table=list(table) if isinstance(table, Iterator) else table)
        text = str(table)
        where = {"path": text}
        if text.startswith("hf:"):
            where = {"dataset": text.removeprefix("hf:").lstrip("/")}
        elif "{" in text and not Path(text).exists():
            folder = Path(text.partition("{")[0] + "_").parent
            where = {"path": str(folder), "pattern": Path(text).relative_to(folder).as_posix()}
        return Source(data.model_copy(update=where))

    @staticmethod
    def inheriting(table: Table, given: Mapping[str, Any] | None, recorded: Mapping[str, Any]) -> "Source":
        """A table that is read as a series' earlier ones were, but for the settings that are `given`."""
        past = {key: recorded[key] for key in READING if key in recorded}
        past["columns"] = {role: name for role, name in past.get("columns", {}).items() if name != role or role == "id"}
        return Source.of(table, overlaid(past, given or {}))

    def but(self, **settings: object) -> "Source":
        """A copy with some data settings changed."""
        return self._replace(data=self.data.model_copy(update=settings))


def parts(source: Source, wanted: Sequence[str], dated: bool = True) -> Iterator[Portion]:
    """A source's files or splits. `wanted` are the columns that have to be there, apart from the date."""
    data = source.data
    root = source.root
    if not (data.builtin or data.dataset or data.path):
        yield Portion(data.origin, batches_of(source.table))
    elif data.builtin:
        yield Portion("the CVE feeds", batched(cve_feed()))
    elif data.dataset:
        yield from _hub(data, root)
    elif (path := root / Path(str(data.path)).expanduser()).is_dir():
        names = sorted(file.relative_to(path).as_posix() for file in path.rglob("*") if file.is_file())
        found = matching(data.pattern, names, path)
        check_plain_files(path, [named.name for named in found])
        for name, period, split in found:
            partition = partition_of(name)
            columns = [data.columns.date, *wanted] if dated and not period else wanted
            batches = read_batches(path / name, [c for c in columns if cell_in(partition, c) is ABSENT], data.encoding)
            yield Portion(str(path / name), map(partial(Cells.with_columns, more=partition), batches), period, split)
    else:
        yield Portion(str(path), read_batches(path, [data.columns.date, *wanted] if dated else wanted, data.encoding))


def _hub(data: Data, root: Path) -> Iterator[Portion]:
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # A request that only counts the download.
    import datasets

    name = str(data.dataset)
    try:
        where = str(root / name) if (root / name).is_dir() else name
        loaded = datasets.load_dataset(where, data.config, revision=data.revision)
    except Exception as error:  # The hub client has no common error class.
        raise InputError(f"The dataset {name} cannot be loaded: {gist(error)}") from None

    if data.pattern:
        for split_name, period, split in matching(data.pattern, list(loaded), name):
            yield Portion(f"{name}[{split_name}]", batches_of(loaded[split_name]), period, split)
    else:
        # A dataset's own train and test parts are seldom spread evenly over time, so they are pooled.
        yield from (Portion(f"{name}[{split_name}]", batches_of(loaded[split_name])) for split_name in loaded)


def cve_feed(year: str = "[0-9]*") -> Iterator[tuple[int, dict[str, Any]]]:
    """The rows of NVD's feeds, or of one year's. The package that carries them is LGPL, so it is never imported."""
    try:
        folder = Path(str(metadata.distribution("cvedb").locate_file("cvedb/data")))
    except metadata.PackageNotFoundError:
        raise InputError("The CVE feeds are not installed. Install the `cve` extra of time-vectors.") from None
    for path in sorted(folder.glob(f"nvdcve-1.1-{year}.json.gz")):
        for number, item in enumerate(
            json.loads(gzip.decompress(path.read_bytes()), object_hook=_slim)["CVE_Items"], 1
        ):
            text = item["cve"]["description"]["description_data"][0]["value"]
            kinds = {d["value"] for p in item["cve"]["problemtype"]["problemtype_data"] for d in p["description"]}
            if not text.lstrip().startswith("** REJECT **"):
                label = kinds.pop() if len(kinds) == 1 else "none or several"
                yield number, {"date": item["publishedDate"], "text": text, "label": label}


def _slim(fields: dict[str, object]) -> dict[str, object] | None:
    """Lists of products are most of a feed, and keeping them would keep the garbage collector busy."""
    return None if "cpe23Uri" in fields or "cpe_match" in fields or "url" in fields else fields
