"""The command that `dvc.yaml` runs."""

from importlib import import_module
from typing import Annotated, Literal

from typer import Argument

Name = Literal["configure", "base", "split", "train", "evaluate", "experiment", "backtest", "report", "register"]
_MODULES = dict.fromkeys(("configure", "base", "split"), "prepare") | dict.fromkeys(
    ("experiment", "backtest"), "evaluate"
)


def stage(name: Name, entry: Annotated[str, Argument()] = "", item: Annotated[str, Argument()] = "") -> None:
    """Run one stage of the project in the working directory."""
    from pipelines.project.layout import Project

    run = getattr(import_module(f"pipelines.stages.{_MODULES.get(name, name)}"), name)
    run(Project(), *filter(None, (entry, item)))
