"""Commands that keep a series alive: train it, update it on a schedule, decide on batches, and change labels."""

from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

import pipelines
from pipelines.cli.options import SOURCE, By, Caps, Data, MaxDrop, TaskKeys
from registry.cli.options import DryRun, InSeries, Opened, Reading, Task, Why, given
from registry.cli.shell import Printed
from registry.cli.versions import listed
from registry.errors import InputError
from registry.values.documents import overlaid
from registry.values.names import suggestion


def train(
    task: Task,
    data: Data,
    keys: TaskKeys,
    caps: Caps,
    reading: Reading,
    registry: Opened,
    by: By = None,
    promote: Annotated[
        Literal["always", "baseline", "better", "never"] | None, Option(help="When a vector goes live.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", help="Any key of a task in params.yaml, as in training.epochs=2.")
    ] = None,
) -> Printed:
    """Train each period of a table, and keep its rows. Later calls, and `update`, inherit these settings."""
    keys |= given(promote=promote, data=reading | {"max_rows": caps})
    for setting in settings or ():
        keys = overlaid(keys, _nested(setting))
    return listed(pipelines.train(data, task=task, by=by, registry=registry, **keys))


def _nested(setting: str) -> dict[str, Any]:
    """`training.epochs=2` as `{"training": {"epochs": 2}}`. The value is read as params.yaml would be."""
    from ruamel.yaml import YAML
    from ruamel.yaml.error import YAMLError

    from pipelines.project.params import Task

    path, equals, text = setting.partition("=")
    names = path.strip().split(".")
    if not equals or names[0] not in Task.model_fields:
        hint = suggestion(names[0], Task.model_fields) if equals else "Write it as in training.epochs=2."
        raise InputError(f"--set cannot take {setting!r:.80}. {hint}")
    try:
        value: Any = text if names[-1] == "prompt" else YAML(typ="safe", pure=True).load(text)
    except YAMLError:
        raise InputError(f"The value in --set {setting!r:.80} is not valid YAML. Put it in quotes.") from None
    for name in reversed(names):
        value = {name: value}
    return dict(value)


def update(
    task: Task,
    reading: Reading,
    series: InSeries,
    data: Annotated[str | None, Option(help=f"{SOURCE} Without it, only what is left is done.")] = None,
    whole: Annotated[bool, Option("--whole", help="Also delete the kept rows that the table lacks.")] = False,
    dry_run: DryRun = False,
    max_drop: MaxDrop = None,
) -> object:
    """Take in new, late and corrected rows, and check those without labels.

    It exits with 4 for as long as something needs a person, or else with 3 while the model is stale.
    """
    return pipelines.update(task, data, whole=whole, dry_run=dry_run, max_drop=max_drop, data=reading, **series)


def status(series: InSeries, task: Annotated[str | None, Argument(help="Default: all.")] = None) -> object:
    """Say what is live, how good it is on arrival, and whether anything needs you. It exits as `update` does."""
    return pipelines.status(task, **series)


def batches(task: Task, series: InSeries) -> object:
    """List what arrived when, what became of it, and the versions that it made."""
    return pipelines.batches(task, **series)


def undo(
    task: Task,
    series: InSeries,
    batch: Annotated[int | None, Argument(help="Its number. Default: the last.")] = None,
    why: Why = None,
) -> object:
    """Leave out a batch or a change of labels, and replace what has learnt from it."""
    return pipelines.undo(task, batch, why=why, **series)


def accept(
    task: Task, batch: Annotated[int, Argument(help="Its number.")], series: InSeries, why: Why = None
) -> object:
    """Take in a batch that was held or undone."""
    return pipelines.accept(task, batch, why=why, **series)


def forget(task: Task, data: Data, reading: Reading, series: InSeries, why: Why = None) -> object:
    """Erase the kept rows that have a table's texts or ids, and train without them."""
    return pipelines.forget(task, data, data=reading, why=why, **series)


def pause(task: Task, series: InSeries, why: Why = None) -> Printed:
    """Stop training on new rows. They are still kept."""
    report = pipelines.pause(task, why=why, **series)
    return Printed(report.to_dict(), report)


def resume(
    task: Task,
    series: InSeries,
    period: Annotated[str | None, Option(help="Lift only this period's rollback or retirement.")] = None,
    why: Why = None,
) -> object:
    """Lift a pause, and every rollback or retirement, and do what has waited."""
    return pipelines.resume(task, period, why=why, **series)


def adopt(task: Task, series: InSeries) -> object:
    """Go on from the rows that are here, although the registry has followed a later journal, or another."""
    return pipelines.adopt(task, **series)


def log(task: Task, series: InSeries) -> object:
    """List what happened to a series, when, by whom and why."""
    return pipelines.log(task, **series)


def then_published(command: Callable[..., Printed]) -> Callable[..., Printed]:
    """A command that chooses a version, after which its series' report and page say so."""

    @wraps(command)
    def run(**options: Any) -> Printed:
        printed = command(**options)
        if printed.json["lineage"].get("data_hash") and not printed.json["variant"]:
            from pipelines.api import republish

            republish(registry=options["registry"], **{name: printed.json[name] for name in ("task", "domain", "base")})
        return printed

    return run


def labels(
    task: Task,
    series: InSeries,
    rename: Annotated[list[str] | None, Option(help="OLD=NEW. Two labels with one new name are merged.")] = None,
    retire: Annotated[list[str] | None, Option(help="A label that no model is to give any more.")] = None,
    restore: Annotated[list[str] | None, Option(help="A retired or merged label to bring back.")] = None,
    file: Annotated[Path | None, Option(help="YAML with the keys rename, retire and restore.")] = None,
    dry_run: DryRun = False,
) -> object:
    """List a classifier's labels; or rename, merge or retire some, with no training."""
    if wrong := [pair for pair in rename or () if pair.count("=") != 1]:
        raise InputError(f"--rename takes OLD=NEW, not {wrong[0]!r:.80}. For a name with =, use --file.")
    pairs = dict(pair.split("=") for pair in rename or ())
    rules = given(rename=pairs, retire=retire, restore=restore, file=file)
    return pipelines.relabel(task, dry_run=dry_run, **rules, **series)
