"""The command that takes finetunes in."""

from dataclasses import replace
from typing import Annotated, Literal

from typer import Argument, Option

from registry.cli.shell import Domain, Json, Period, Variant, Where, opened
from registry.cli.versions import print_version, print_versions
from registry.errors import InputError

Preset = Annotated[Literal["paper"] | None, Option(help="The paper's own models, data and settings.")]
Size = Annotated[Literal["small", "large", "3b"] | None, Option(help="The size of T5, with --preset. Default: small.")]
Kind = Annotated[str | None, Option(help="The kind of task, such as classification, multilabel, summarization or lm.")]


def add(
    task: Annotated[str, Option(help="The task.")],
    checkpoint: Annotated[
        str | None, Argument(help="A folder, a hub name, or a pattern: 'runs/poliaff-{period}'.")
    ] = None,
    period: Period = None,
    base: Annotated[str | None, Option(help="The model it was finetuned from, unless an adapter names it.")] = None,
    domain: Domain = None,
    variant: Variant = None,
    codec: Annotated[str, Option(help="raw (fastest) or zstd (smallest). Both are bit-exact.")] = "raw",
    promote: Annotated[bool, Option(help="Make it the period's current version.")] = True,
    kind: Kind = None,
    prompt: Annotated[str | None, Option(help="What goes before the text, or around {text}.")] = None,
    labels: Annotated[str | None, Option(help="A classifier's answers, as in left,right.")] = None,
    input_tokens: Annotated[int | None, Option(help="Texts are cut to this length.")] = None,
    target_tokens: Annotated[int | None, Option(help="The longest answer.")] = None,
    parent: Annotated[
        str | None, Option(help="The period or version that it was finetuned from, or `previous`, if not the base.")
    ] = None,
    preset: Preset = None,
    size: Size = None,
    monthly: Annotated[
        bool, Option("--monthly", help="With --preset: the months of the news lm or of PoliAff.")
    ] = False,
    registry: Where = None,
    as_json: Json = False,
) -> None:
    """Add a finetune, full or PEFT, as the vector for a period."""
    where = opened(registry)
    spec = {
        "kind": kind,
        "prompt": prompt,
        "labels": labels,
        "input_tokens": input_tokens,
        "target_tokens": target_tokens,
    }
    if preset:
        from pipelines.project.paper import released
        from registry.api import backend_of

        given = {field: value for field, value in spec.items() if value is not None}
        wanted = released(task, domain, size or "small", period, monthly, checkpoint)
        versions = backend_of(where).add(
            replace(
                wanted,
                base=base or wanted.base,
                variant=variant,
                codec=codec,
                promote=promote,
                parent=parent,
                spec={**wanted.spec, **given},
            )
        )
        print_versions(versions, as_json)
        return
    if checkpoint is None or size or monthly:
        raise InputError("Name a checkpoint, or give --preset paper, to which --size and --monthly belong.")
    added = where.add(
        checkpoint, task=task, period=period, base=base, domain=domain, variant=variant, codec=codec, promote=promote,
        kind=kind, prompt=prompt, labels=labels, input_tokens=input_tokens, target_tokens=target_tokens, parent=parent,
    )  # fmt: skip
    if period is None:
        print_versions(added, as_json)
    else:
        print_version(added, as_json)
