"""The options of every command that reads a user's data."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from registry.cli.shell import named

if TYPE_CHECKING:
    from registry.rows.sources import Source

SOURCE = "A table, a folder or a pattern ('data/{period}.csv') with a file for each period, or hf:DATASET."
By = Annotated[str, Option(help="year, quarter, month, week, day, or a number of years as in 3y.")]
DateColumn = Annotated[str | None, Option("--date", help="The column of dates.")]
IdColumn = Annotated[str | None, Option("--id", help="The column that names a row, whatever becomes of its text.")]
DateFormat = Annotated[str | None, Option(help="As for strptime, such as %d/%m/%Y.")]


def data_at(source: str, date_format: str | None, encoding: str, **columns: str | list[str] | None) -> "Source":
    """The data that a command's options name."""
    from registry.rows.sources import Source

    return Source.of(source, reading(date_format, encoding, **columns))


def reading(date_format: str | None, encoding: str, **columns: str | list[str] | None) -> dict[str, Any]:
    """A command's options, as the keys of `data` in `params.yaml`."""
    given = {"columns": named(**columns), "date_format": date_format, "encoding": encoding != "utf-8-sig" and encoding}
    return {name: value for name, value in given.items() if value}
