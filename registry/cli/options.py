"""The options that several commands share. A function here is a group of them, which a command gets as one value."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

if TYPE_CHECKING:
    from registry.api import Registry

Where = Annotated[
    str | None,
    Option(
        "--registry",
        help="A folder, an s3:// URL or an MLflow server. Default: TVEC_REGISTRY, else the nearest mlruns/.",
    ),
]
Task = Annotated[str, Argument(help="The task.")]
Query = Annotated[str | None, Argument(help='A task and a period, as in "PoliAff, 2018".')]
Period = Annotated[str | None, Option(help="Such as 2015, 2015-Q1, 2015-03, 2015-03-14, 2006-2008 or today.")]
Domain = Annotated[str | None, Option(help="The domain.")]
Base = Annotated[str | None, Option(help="The base model's name, where a task has several.")]
Variant = Annotated[str | None, Option(help="Such as online or all-periods.")]
Dtype = Annotated[str | None, Option(help="float32, bfloat16 or float16. Default: that of the finetunes.")]
DryRun = Annotated[bool, Option("--dry-run", help="Only say what would be done.")]
Why = Annotated[str | None, Option(help="The reason, for `tvec log`.")]
Int8 = Annotated[bool, Option("--int8", help="With ONNX: quantise the weights, for speed.")]
Host = Annotated[str, Option(help="The address to listen on.")]
Port = Annotated[int, Option(help="The port to listen on.", min=1, max=65535)]

_shared: dict[str, str | None] = {}


def _print_version(is_wanted: bool) -> None:
    if is_wanted:
        from importlib.metadata import version

        print(f"time-vectors {version('time-vectors')}")
        raise Exit


def before_any_command(
    registry: Where = None,
    _: Annotated[bool, Option("--version", callback=_print_version, is_eager=True, help="Print the release.")] = False,
) -> None:
    """Time vectors: the right model for any date."""
    _shared["registry"] = registry


def given(**options: Any) -> dict[str, Any]:
    """The options that were not left out."""
    return {name: value for name, value in options.items() if value is not None}


def _opened(registry: Where = None) -> "Registry":
    """`--registry` may come before or after the command."""
    from registry.api import Registry

    return Registry(registry or _shared.get("registry"))


def _any_series(domain: Domain = None, base: Base = None, variant: Variant = None) -> dict[str, Any]:
    return given(domain=domain, base=base, variant=variant)


AnySeries = Annotated[Any, _any_series]
"""The keywords that pick a series, which may be a variant."""


def _which(
    series: AnySeries, task: Annotated[str | None, Option(help="The task.")] = None, period: Period = None
) -> dict[str, Any]:
    return given(task=task, period=period, **series)


def _series(domain: Domain = None, base: Base = None, registry: Where = None) -> dict[str, Any]:
    return given(domain=domain, base=base, registry=_opened(registry))


def _columns(
    text: Annotated[list[str] | None, Option(help="The column of texts. Repeat it to join several.")] = None,
    label: Annotated[list[str] | None, Option(help="The column of labels, or one for each label.")] = None,
    summary: Annotated[str | None, Option(help="The column of summaries.")] = None,
    encoding: Annotated[str | None, Option(help="Of a text file, if it is not UTF-8.")] = None,
) -> dict[str, Any]:
    listed = given(text=text, label=label)
    columns = {role: names[0] if len(names) == 1 else names for role, names in listed.items() if names}
    return given(columns=columns | given(summary=summary), encoding=encoding)


Undated = Annotated[Any, _columns]
"""The `columns` and `encoding` of a table whose dates do not matter."""


def _reading(
    undated: Undated,
    date: Annotated[str | None, Option(help="The column of dates.")] = None,
    date_format: Annotated[str | None, Option(help="As for strptime, such as %d/%m/%Y.")] = None,
    row_id: Annotated[str | None, Option("--id", help="The column that names a row, whatever its text.")] = None,
) -> dict[str, Any]:
    return given(**undated, date_format=date_format) | {"columns": undated["columns"] | given(date=date, id=row_id)}


Opened = Annotated[Any, _opened]
"""The `Registry`."""
Which = Annotated[Any, _which]
"""The keywords that pick a series and a period."""
InSeries = Annotated[Any, _series]
"""The keywords that pick a series of a registry, for the functions of `pipelines`."""
Reading = Annotated[Any, _reading]
"""How a table is read, as the keys of `data` in `params.yaml`."""
