"""The options of the commands that read a user's data, or start a task."""

from typing import Annotated, Any, Literal

from typer import Option

from registry.cli.options import Domain, given

SOURCE = "A table, a folder or a pattern ('data/{period}.csv') with a file for each period, or hf:DATASET."
Data = Annotated[str, Option(help=SOURCE)]
By = Annotated[str | None, Option(help="year, quarter, month, week, day, or as in 3y. Default: the series', or year.")]
Cap = Annotated[int | None, Option(help="The most rows that each period uses of this split.", min=1)]
MaxDrop = Annotated[
    float | None, Option(help="Exit with 3 past this many points of accuracy, or percent of perplexity.")
]
Preset = Annotated[Literal["paper"] | None, Option(help="The paper's own models, data and settings.")]
Size = Annotated[Literal["small", "large", "3b"] | None, Option(help="The size of T5, with --preset. Default: small.")]


def _caps(max_train: Cap = None, max_validation: Cap = None, max_test: Cap = None) -> dict[str, Any]:
    return given(train=max_train, validation=max_validation, test=max_test)


def _spec(
    kind: Annotated[str | None, Option(help="classification, multilabel, summarization, chat or lm.")] = None,
    prompt: Annotated[str | None, Option(help="What goes before the text, or around {text}.")] = None,
    labels: Annotated[str | None, Option(help="A classifier's answers, as in left,right.")] = None,
    input_tokens: Annotated[int | None, Option(help="Texts are cut to this length.")] = None,
    target_tokens: Annotated[int | None, Option(help="The longest answer.")] = None,
) -> dict[str, Any]:
    listed = labels and labels.split(",")
    return given(kind=kind, prompt=prompt, labels=listed, input_tokens=input_tokens, target_tokens=target_tokens)


Caps = Annotated[Any, _caps]
"""The keys of `data.max_rows`."""
Spec = Annotated[Any, _spec]
"""The keys that say how a task's model is asked."""


def _task_keys(
    spec: Spec,
    base: Annotated[str | None, Option(help="A hub name or a folder. Default: one for the kind.")] = None,
    periods: Annotated[str | None, Option(help="As in 2019,2020. Default: all that have enough rows.")] = None,
    domain: Domain = None,
) -> dict[str, Any]:
    return given(base=base, periods=periods and periods.split(","), domain=domain, **spec)


TaskKeys = Annotated[Any, _task_keys]
"""Keys of a task in `params.yaml`."""
