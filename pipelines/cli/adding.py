"""The command that takes finetunes in."""

from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from pipelines.cli.options import Preset, Size, Spec
from registry.cli.options import Domain, Opened, Period, Variant
from registry.cli.shell import Printed
from registry.cli.versions import listed
from registry.errors import InputError


def add(
    task: Annotated[str, Option(help="The task.")],
    spec: Spec,
    registry: Opened,
    checkpoint: Annotated[
        str | None, Argument(help="A folder, a hub name, or a pattern: 'runs/poliaff-{period}'.")
    ] = None,
    period: Period = None,
    base: Annotated[str | None, Option(help="The model it was finetuned from, unless an adapter names it.")] = None,
    domain: Domain = None,
    variant: Variant = None,
    codec: Annotated[str, Option(help="raw (fastest) or zstd (smallest). Both are bit-exact.")] = "raw",
    promote: Annotated[bool, Option(help="Make it the period's current version.")] = True,
    parent: Annotated[
        str | None, Option(help="What it was finetuned from: a period, a version, `previous` or `base`.")
    ] = None,
    ignore_unknown_options: Annotated[
        bool, Option("--ignore-unknown-options", help="Merge an adapter without the options that PEFT does not know.")
    ] = False,
    preset: Preset = None,
    size: Size = None,
    monthly: Annotated[
        bool, Option("--monthly", help="With --preset: the months of the news lm or of PoliAff.")
    ] = False,
) -> Printed:
    """Add a finetune, full or PEFT, as the vector for a period."""
    placing: dict[str, Any] = {"variant": variant, "codec": codec, "promote": promote, "parent": parent}
    placing["ignore_unknown_options"] = ignore_unknown_options
    if preset:
        from pipelines.project.paper import released
        from registry.api import backend_of

        wanted = released(task, domain, size or "small", period, monthly, checkpoint)
        wanted = replace(wanted, base=base or wanted.base, spec={**wanted.spec, **spec}, **placing)
        return listed(backend_of(registry).add(wanted))
    if checkpoint is None or size or monthly:
        raise InputError("Name a checkpoint, or give --preset paper, to which --size and --monthly belong.")
    return listed(registry.add(checkpoint, task=task, period=period, base=base, domain=domain, **placing, **spec))
