"""How a function becomes a command: its groups of options, its output, and how a mistake is reported."""

import inspect
import io
import json
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer

from registry.errors import InputError, RegistryError, RegistryWarning, explaining_a_full_disk, printable, say

_JSON = inspect.Parameter(
    "as_json",
    inspect.Parameter.KEYWORD_ONLY,
    default=False,
    annotation=Annotated[bool, typer.Option("--json", help="Print JSON.")],
)


class Printed(NamedTuple):
    """What a command gives back, where its result has no `to_dict` to say that."""

    json: Any
    text: object
    exit_status: int = 0


def command(function: Callable[..., Any]) -> Callable[..., None]:
    """A function as typer takes it: with its groups of options written out, and printing what it returns."""
    prints = inspect.signature(function).return_annotation is not None

    def run_and_print(as_json: bool = False, **options: Any) -> None:
        result = _call(function, options)
        if prints:
            if not isinstance(result, Printed):
                result = Printed(result.to_dict(), result, getattr(result, "exit_status", 0))
            if as_json or result.text:
                print(json.dumps(result.json, indent=2, allow_nan=False) if as_json else printable(result.text))
            raise typer.Exit(result.exit_status)

    parameters = [*_options_of(function), _JSON] if prints else _options_of(function)
    vars(run_and_print)["__signature__"] = inspect.Signature(parameters)
    run_and_print.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run_and_print.__doc__ = function.__doc__
    return run_and_print


def _group_of(parameter: inspect.Parameter) -> Callable[..., Any] | None:
    return next(filter(inspect.isfunction, getattr(parameter.annotation, "__metadata__", ())), None)


def _options_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """A function's options in order, with those of a group in its place."""
    options = []
    for parameter in inspect.signature(function).parameters.values():
        group = _group_of(parameter)
        options += _options_of(group) if group else [parameter.replace(kind=parameter.KEYWORD_ONLY)]
    return options


def _call(function: Callable[..., Any], options: dict[str, Any]) -> Any:
    groups = {name: _group_of(parameter) for name, parameter in inspect.signature(function).parameters.items()}
    return function(**{name: _call(group, options) if group else options[name] for name, group in groups.items()})


def check_new(path: Path | None) -> None:
    """Refuse to write over a file, to which a person may have added."""
    if path and path.exists():
        raise InputError(f"{path} exists. Name a new file.")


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
            with explaining_a_full_disk():
                app(args=arguments, prog_name="tvec")
        except (RegistryError, OSError) as error:
            say(f"Error: {error}")
            sys.exit(getattr(error, "exit_status", 1))


@contextmanager
def _exiting_on_sigterm() -> Iterator[None]:
    """Turn SIGTERM into an exception, so that unfinished files are removed and locks are given back."""
    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            before = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
            undo.callback(signal.signal, signal.SIGTERM, before)
        yield
