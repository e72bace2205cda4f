"""Commands that start a project, split its data and run it."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from pipelines.cli.options import SOURCE, By, Caps, Preset, Size, TaskKeys
from registry.cli.options import Reading, given
from registry.cli.shell import Printed
from registry.errors import InputError, say


def init(
    folder: Annotated[Path, Argument(help="The project's folder. In an existing project, dvc.yaml is regenerated.")],
    keys: TaskKeys,
    caps: Caps,
    reading: Reading,
    data: Annotated[str | None, Option(help=SOURCE)] = None,
    by: By = None,
    task: Annotated[str | None, Option(help="The task's name.")] = None,
    preset: Preset = None,
    size: Size = None,
) -> Printed:
    """Write a DVC project that trains, scores and registers time vectors."""
    from pipelines.project import paper, scaffold, starter
    from pipelines.project.layout import Project
    from registry.data.sources import Source

    own = data or task or keys or caps or reading["columns"]
    params = None
    found = {}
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
        keys |= given(name=task, data={"max_rows": caps})
        params, findings = starter.starter(folder, Source.of(data, reading) if data else None, by or "year", keys)
        found = findings.to_dict() if findings else {}
        say(findings or "There is no data yet. Put yours in data.csv, and its periods in params.yaml.")
    scaffold.write_project(folder, params)
    tasks = {entry: listed.periods for entry, listed in Project(folder).params.tasks.items()}
    advice = f"Check {folder / 'params.yaml'}, then run `dvc repro` in that folder."
    return Printed({"folder": str(folder), "tasks": tasks, **found}, advice)


def split(
    file: Annotated[str, Argument(help=SOURCE)],
    out: Annotated[Path, Option(help="Gets PERIOD/train.jsonl, validation.jsonl and test.jsonl.")],
    caps: Caps,
    reading: Reading,
    by: By = None,
    balance: Annotated[bool, Option("--balance", help="Within a cap, take the labels in turn.")] = False,
    repeats: Annotated[
        Literal["drop", "keep", "correct"],
        Option(help="The later copies of a text: with `correct`, one with another label counts."),
    ] = "correct",
) -> object:
    """Split dated text by period, and into train, validation and test."""
    from pipelines.data import split as splitting
    from registry.data.reader import Reader
    from registry.data.sources import Source
    from registry.store.files import new_folder
    from registry.tasks import own_form_of

    source = Source.of(file, reading | {"max_rows": caps, "balance": balance, "repeats": repeats})
    named = [role for role in ("label", "summary") if role in reading["columns"]]
    reader = Reader(source, needs=named, may_have=[role for role in ("label", "summary") if role not in named])
    if conversing := own_form_of(source):
        reader = conversing.reader(source)
    with new_folder(out, ".tvec-splits") as temporary:
        done = splitting.split_into(temporary, reader, by or "year")
    splitting.warn_of_oddities(done, by or "year", reader.data)
    return done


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
