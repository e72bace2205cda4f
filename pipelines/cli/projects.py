"""Commands that start a project, split its data and run it."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from pipelines.cli.adding import Kind, Preset, Size
from pipelines.cli.options import SOURCE, By, DateColumn, DateFormat, IdColumn, data_at
from registry.cli.shell import Domain, Encoding, Json, LabelColumn, SummaryColumn, TextColumn, emit
from registry.errors import InputError, say

Cap = Annotated[int | None, Option(help="The most rows that each period keeps of this split.", min=1)]


def init(
    folder: Annotated[Path, Argument(help="The project's folder. In an existing project, dvc.yaml is regenerated.")],
    data: Annotated[str | None, Option(help=SOURCE)] = None,
    by: By = "year",
    task: Annotated[str | None, Option(help="The task's name.")] = None,
    kind: Kind = None,
    base: Annotated[str | None, Option(help="A hub name or a folder. Default: MiniLM or t5-small.")] = None,
    domain: Domain = None,
    periods: Annotated[str | None, Option(help="As in 2019,2020. Default: all that have enough rows.")] = None,
    max_train: Cap = None, max_validation: Cap = None, max_test: Cap = None,
    input_tokens: Annotated[int | None, Option(help="Texts are cut to this length.")] = None,
    target_tokens: Annotated[int | None, Option(help="The longest answer.")] = None,
    date: DateColumn = None, text: TextColumn = None, label: LabelColumn = None, summary: SummaryColumn = None,
    row_id: IdColumn = None, date_format: DateFormat = None, encoding: Encoding = "utf-8-sig",
    preset: Preset = None, size: Size = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Write a DVC project that trains, scores and registers time vectors."""
    from pipelines.project import paper, scaffold, starter
    from pipelines.project.layout import Project

    caps = {"train": max_train, "validation": max_validation, "test": max_test}
    tokens = {"input_tokens": input_tokens, "target_tokens": target_tokens}
    own = any((data, task, kind, base, domain, periods, date, text, label, summary, *caps.values(), *tokens.values()))
    params, found = None, {}
    if (preset and own) or (size and not preset):
        raise InputError("--preset takes --size and no other setting, and --size needs --preset.")
    if (folder / "params.yaml").exists():
        if preset or own:
            raise InputError(
                f"{folder} has a params.yaml. Edit it and run `tvec init` with no options, or choose a new folder."
            )
    elif preset:
        params = paper.params_text(size or "small")
    else:
        source = data and data_at(
            data, date_format, encoding, date=date, text=text, label=label, summary=summary, id=row_id
        )
        keys: dict[str, Any] = {
            "name": task,
            "kind": kind,
            "base": base,
            "domain": domain,
            "periods": periods and periods.split(","),
        }
        keys = {name: value for name, value in (keys | tokens).items() if value is not None}
        capped = {"data": {"max_rows": {name: n for name, n in caps.items() if n}}}
        params, findings = starter.starter(folder, source or None, by, keys | capped)
        found = findings.to_dict() if findings else {}
        say(findings or "There is no data yet. Put yours in data.csv, and its periods in params.yaml.")
    scaffold.write_project(folder, params)
    tasks = {entry: listed.periods for entry, listed in Project(folder).params.tasks.items()}
    advice = f"Check {folder / 'params.yaml'}, then run `dvc repro` in that folder."
    emit(as_json, {"folder": str(folder), "tasks": tasks, **found}, advice)


def split(
    file: Annotated[str, Argument(help=SOURCE)],
    out: Annotated[Path, Option(help="Gets PERIOD/train.jsonl, validation.jsonl and test.jsonl.")],
    by: By = "year",
    date: DateColumn = None,
    text: TextColumn = None,
    label: LabelColumn = None,
    summary: SummaryColumn = None,
    date_format: DateFormat = None,
    encoding: Encoding = "utf-8-sig",
    max_train: Cap = None,
    max_validation: Cap = None,
    max_test: Cap = None,
    balance: Annotated[bool, Option("--balance", help="Within a cap, take the labels in turn.")] = False,
    repeats: Annotated[
        Literal["drop", "keep", "correct"],
        Option(help="The later copies of a text: with `correct`, one with another label counts."),
    ] = "correct",
    as_json: Json = False,
) -> None:
    """Split dated text by period, and into train, validation and test."""
    from datetime import date as day

    from pipelines.data import split as splitting
    from pipelines.data.periods import period_of
    from registry.files import new_folder
    from registry.rows.reader import Reader
    from registry.rows.settings import MaxRows

    period_of(by, day(2000, 1, 1))  # Refuse a bad length before a long read.
    data = data_at(file, date_format, encoding, date=date, text=text, label=label, summary=summary)
    caps = MaxRows(train=max_train, validation=max_validation, test=max_test)
    named = {"label": label, "summary": summary}
    reader = Reader(
        data.but(max_rows=caps, balance=balance, repeats=repeats),
        needs=[role for role, column in named.items() if column],
        may_have=[role for role, column in named.items() if not column],
    )
    with new_folder(out, ".tvec-splits") as temporary:
        done = splitting.write_splits(splitting.read_splits(reader, by), reader, temporary)
    splitting.doubt(done, by, reader.data)
    emit(as_json, done.counts, done)
    if as_json:
        say(done)


def repro(
    ray: Annotated[str | None, Option(help="The address of a Ray cluster, or `local`.")] = None,
    store: Annotated[
        str | None, Option(help="s3://bucket/prefix for the workers. Default: ray.store, TVEC_STORE.")
    ] = None,
) -> None:
    """Run `dvc repro`; with --ray, its finetunes, evaluations and sweeps as Ray tasks."""
    from pipelines.project.layout import Project
    from pipelines.project.scaffold import dvc

    project = Project()
    if ray:
        from pipelines.cluster.driver import run_on

        run_on(project, ray, store)
    dvc(project.root, "repro")
