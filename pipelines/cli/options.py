"""The options of every command that reads a user's data."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

if TYPE_CHECKING:
    from pipelines.data.settings import Data

SOURCE = "A table, a folder or a pattern ('data/{period}.csv') with a file for each period, or hf:DATASET."
By = Annotated[str, Option(help="year, quarter, month, day, or a number of years as in 3y.")]
DateColumn = Annotated[str | None, Option("--date", help="The column of dates.")]
TextColumn = Annotated[str | None, Option("--text", help="The column of texts.")]
LabelColumn = Annotated[str | None, Option("--label", help="The column of labels.")]
SummaryColumn = Annotated[str | None, Option("--summary", help="The column of summaries.")]
DateFormat = Annotated[str | None, Option(help="As for strptime, such as %d/%m/%Y.")]
Encoding = Annotated[str, Option(help="Of a text file.")]


def data_at(source: str, date_format: str | None, encoding: str, **columns: str | None) -> "Data":
    from pipelines.data.settings import Columns, Data

    where: dict[str, str] = {"path": source}
    if source.startswith("hf:"):
        where = {"dataset": source.removeprefix("hf:").lstrip("/")}
    elif "{" in source and not Path(source).exists():
        folder = Path(source.partition("{")[0] + "_").parent
        where = {"path": str(folder), "pattern": Path(source).relative_to(folder).as_posix()}
    named = Columns(**{role: name for role, name in columns.items() if name is not None})
    return Data.model_validate(where | {"columns": named, "date_format": date_format, "encoding": encoding})
