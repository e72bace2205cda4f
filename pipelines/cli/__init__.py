"""The `tvec` command."""

import atexit
import gc
import sys
from collections.abc import Callable, Sequence

import typer

from pipelines.cli import adding, measuring, projects, serving, stages, studies, upkeep
from registry.cli import evidence, models, options, sharing, shell, versions

_EXTRAS = {
    "ray": "ray",
    **dict.fromkeys(("datasets", "dvc", "python_calamine", "rouge_score", "ruamel", "umap"), "pipeline"),
}
_COMMANDS: list[Callable[..., object]] = [
    *(upkeep.train, upkeep.update, upkeep.batches, upkeep.undo, upkeep.accept, upkeep.forget, upkeep.labels),
    *(upkeep.status, upkeep.log, upkeep.pause, upkeep.resume, upkeep.adopt),
    *(models.resolve, models.build, models.export, models.merge, adding.add),
    *(
        versions.list_versions,
        versions.show,
        versions.history,
        versions.diff,
        upkeep.then_published(versions.promote),
        upkeep.then_published(versions.retire),
    ),
    *(sharing.push, sharing.pull, sharing.verify, sharing.gc, sharing.recover, sharing.ui),
    *(serving.serve, serving.predict),
    *(projects.init, projects.split, projects.repro),
    *(
        evidence.score,
        measuring.check,
        measuring.changes,
        measuring.backtest,
        measuring.tune,
        measuring.compact,
        evidence.evidence,
        evidence.withdraw,
    ),
    *(studies.analyze, studies.report, studies.soup),
]


def main(arguments: Sequence[str] | None = None) -> None:
    """Run `tvec` with these arguments, or with those of the process."""
    gc.set_threshold(100_000)  # By default, a fifth of importing torch or MLflow goes to looking for garbage.
    atexit.register(gc.freeze)  # Nor is any looked for on the way out.
    app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
    app.callback()(options.before_any_command)
    for command in _COMMANDS:
        app.command(command.__name__.partition("_")[0])(shell.command(command))
    app.command(hidden=True)(stages.stage)
    try:
        shell.run(app, arguments)
    except ModuleNotFoundError as error:
        if not (extra := _EXTRAS.get(str(error.name).partition(".")[0])):
            raise
        sys.exit(f"Error: this needs {error.name}. Install time-vectors with its `{extra}` extra.")
