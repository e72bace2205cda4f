"""Commands that take models out."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from registry.cli.options import AnySeries, Dtype, Int8, Opened, Query, Task, Which
from registry.cli.shell import Printed
from registry.errors import InputError, say

Adapter = Annotated[bool, Option("--adapter", help="Write one PEFT adapter.")]
MaxRank = Annotated[int | None, Option(help="Truncate the adapter to this rank, and print the error.")]


def _writer(
    out: Annotated[Path | None, Option(help="Write the model here.")] = None,
    adapter: Adapter = False,
    max_rank: MaxRank = None,
    delta: Annotated[bool, Option("--delta", help="Write the summed vector as one safetensors file.")] = False,
    onnx: Annotated[bool, Option("--onnx", help="Write an encoder for onnxruntime.")] = False,
    int8: Int8 = False,
    dtype: Dtype = None,
) -> Callable[[Any], Any]:
    """The function that writes a model as these options say, and returns its plan."""
    if adapter + delta + onnx > 1:
        raise InputError(
            "Give --adapter or --delta, not both." if not onnx else "Give --onnx without --adapter and --delta."
        )
    if int8 and not onnx:
        raise InputError("--int8 applies to ONNX. Add --onnx.")
    _check_rank(max_rank, adapter)
    if (adapter or delta or onnx) and not out:
        raise InputError("Say where to write it with --out.")

    def write(resolved: Any) -> Any:
        found = resolved.to(dtype=dtype)
        if adapter:
            found.save_adapter(out, max_rank=max_rank)
        elif onnx:
            found.save_onnx(out, int8=int8)
        elif delta:
            found.save_delta(out)
        elif out:
            found.save(out)
        if out:
            say(f"Wrote {out}")
        return found.plan

    return write


Write = Annotated[Any, _writer]


def resolve(
    write: Write,
    which: Which,
    registry: Opened,
    query: Query = None,
    method: Annotated[
        str | None, Option(help="exact, soup, interpolate, recent, analogy, nearest, scale or fitted.")
    ] = None,
    as_of: Annotated[str | None, Option(help="Use nothing that saw data from after this period.")] = None,
    coefficients: Annotated[
        str | None, Option(help="A1,A2,A3 of an analogy, or the one of `scale` or `recent`.")
    ] = None,
) -> Printed:
    """Print the plan for a task and a period; with --out, build it."""
    found = registry.resolve(query, method=method, as_of=as_of, coefficients=coefficients, **which)
    plan = write(found)
    versions = ", ".join(f"{v.task} {v.period}@{v.number or v.vector[:12]}" for v in found.versions)
    return Printed(plan.to_dict(), f"{plan}\n  Versions: {versions}")


def build(
    plan: Annotated[Path, Argument(help="What `tvec resolve --json` printed.")], write: Write, registry: Opened
) -> object:
    """Build a saved plan into --out, whatever was registered since."""
    return write(registry.build(plan))


def export(
    task: Task,
    series: AnySeries,
    registry: Opened,
    out: Annotated[Path, Option(help="Gets a folder TASK-PERIOD for each; for an adapter, TASK-PERIOD-HASH.")],
    periods: Annotated[str | None, Option(help="As in 2019,2020,today. Default: each that has a vector.")] = None,
    adapter: Adapter = False,
    max_rank: MaxRank = None,
    dtype: Dtype = None,
) -> Printed:
    """Write a model for each period; with --adapter, a LoRA adapter for llama.cpp, Ollama or vLLM."""
    _check_rank(max_rank, adapter)
    paths = registry.export(task, out, periods, adapter=adapter, max_rank=max_rank, dtype=dtype, **series)
    return Printed(
        {period: str(path) for period, path in paths.items()}, "\n".join(f"Wrote {p}" for p in paths.values())
    )


def merge(
    checkpoints: Annotated[list[str], Argument(help="Full finetunes of one base: folders or hub names.")],
    out: Annotated[Path, Option(help="Write the model here.")],
    weights: Annotated[str | None, Option(help="As in 0.4,0.6. They sum to 1. Default: equal ones.")] = None,
) -> Printed:
    """Write a weighted mean of some checkpoints, without a registry."""
    from registry.planning.query import numbers_in
    from registry.resolved import EXPORT_MARKER
    from registry.store.files import new_folder
    from registry.weights.ingest.checkpoint import locate
    from registry.weights.one_off import write_mean

    shares = numbers_in(weights) if weights else [1 / len(checkpoints)] * len(checkpoints)
    folders = list(map(locate, checkpoints))
    if any(out.resolve() == folder.resolve() for folder in folders):
        raise InputError(f"{out} is one of the checkpoints. Name a new folder.")
    with new_folder(out, EXPORT_MARKER) as temporary:
        write_mean(folders, shares, temporary)
    return Printed({"out": str(out), "checkpoints": checkpoints, "weights": shares}, f"Wrote {out}")


def _check_rank(max_rank: int | None, adapter: bool) -> None:
    if max_rank is not None and not adapter:
        raise InputError("--max-rank applies to an adapter. Add --adapter.")
