"""What all commands share: their options, their output, and how a mistake is reported."""

import io
import json
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from registry.errors import InputError, RegistryError, RegistryWarning, say

if TYPE_CHECKING:
    from registry.api import Registry, Which

Where = Annotated[
    str | None,
    typer.Option(
        "--registry",
        help="A folder, an s3:// URL or an MLflow server. Default: TVEC_REGISTRY, else the nearest mlruns/.",
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Query = Annotated[str | None, typer.Argument(help='A task and a period, as in "PoliAff, 2018".')]
Task = Annotated[str | None, typer.Option(help="The task.")]
Period = Annotated[str | None, typer.Option(help="Such as 2015, 2015-Q1, 2015-03, 2015-03-14, 2006-2008 or today.")]
Domain = Annotated[str | None, typer.Option(help="The domain.")]
Base = Annotated[str | None, typer.Option(help="The base model's name, where a task has several.")]
Variant = Annotated[str | None, typer.Option(help="Such as online or all-periods.")]
TextColumn = Annotated[list[str] | None, typer.Option("--text", help="The column of texts. Repeat it to join several.")]
LabelColumn = Annotated[list[str] | None, typer.Option("--label", help="The column of labels, or one for each label.")]
SummaryColumn = Annotated[str | None, typer.Option("--summary", help="The column of summaries.")]
Device = Annotated[str | None, typer.Option(help="Such as cpu or cuda:1. Default: the GPU, if there is one.")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16. Default: that of the finetunes.")]
Encoding = Annotated[str, typer.Option(help="Of a text file.")]

_shared: dict[str, str | None] = {}


def before_any_command(registry: Where = None) -> None:
    """Time vectors: the right model for any date."""
    _shared["registry"] = registry


def opened(where: str | None) -> "Registry":
    """The registry that `--registry` names, before or after the command."""
    from registry.api import Registry

    return Registry(where or _shared.get("registry"))


def which(task: str | None, period: str | None, domain: str | None, base: str | None, variant: str | None) -> "Which":
    """The options that pick a series and a period, as keywords."""
    return {"task": task, "period": period, "domain": domain, "base": base, "variant": variant}


def named(**columns: str | list[str] | None) -> dict[str, Any]:
    """The columns that were named by a flag."""
    return {role: name[0] if len(name) == 1 else name for role, name in columns.items() if name}


def check_new(path: Path | None) -> None:
    """Refuse to write over a file, to which a person may have added."""
    if path and path.exists():
        raise InputError(f"{path} exists. Name a new file.")


def emit(as_json: bool, result: Any, text: object) -> None:
    """Print a command's result."""
    print(json.dumps(result, indent=2, allow_nan=False) if as_json else text)


def megabytes(size: int) -> str:
    """A size, as it is printed."""
    return f"{size / 1e6:.1f} MB"


def run(app: typer.Typer, arguments: Sequence[str] | None = None) -> None:
    """Run a command. Our warnings and errors are printed as plain messages."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **named: Any) -> None:
        if issubclass(category, RegistryWarning):
            say(f"Warning: {message}")
        else:
            usual(message, category, *where, **named)

    with _exiting_on_sigterm(), warnings.catch_warnings():
        warnings.simplefilter("default", RegistryWarning)
        warnings.showwarning = show
        try:
            app(args=arguments, prog_name="tvec")
        except (RegistryError, OSError) as error:
            say(f"Error: {error}")
            sys.exit(getattr(error, "exit_status", 1))


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """As an exception, so that unfinished files are removed and locks are given back. Only the main thread can ask."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            undo.callback(signal.signal, signal.SIGTERM, before)
        yield
