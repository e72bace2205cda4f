"""Commands that take models out."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from registry.cli.shell import Base, Domain, Dtype, Json, Period, Query, Task, Variant, Where, emit, opened, which
from registry.errors import InputError, say

if TYPE_CHECKING:
    from registry.resolved import Resolved

Adapter = Annotated[bool, Option("--adapter", help="Write one PEFT adapter.")]
Delta = Annotated[bool, Option("--delta", help="Write the summed vector as one safetensors file.")]
Onnx = Annotated[bool, Option("--onnx", help="Write an encoder for onnxruntime.")]
Int8 = Annotated[bool, Option("--int8", help="With ONNX: quantise the weights, for speed.")]
MaxRank = Annotated[int | None, Option(help="Truncate the adapter to this rank, and print the error.")]


def resolve(
    query: Query = None,
    out: Annotated[Path | None, Option(help="Write the model here.")] = None,
    adapter: Adapter = False,
    delta: Delta = False,
    max_rank: MaxRank = None,
    onnx: Onnx = False,
    int8: Int8 = False,
    dtype: Dtype = None,
    method: Annotated[
        str | None, Option(help="exact, soup, interpolate, recent, analogy, nearest, scale or fitted.")
    ] = None,
    as_of: Annotated[str | None, Option(help="Use nothing that saw data from after this period.")] = None,
    coefficients: Annotated[
        str | None, Option(help="A1,A2,A3 of an analogy, or the one of `scale` or `recent`.")
    ] = None,
    task: Task = None,
    period: Period = None,
    domain: Domain = None,
    base: Base = None,
    variant: Variant = None,
    registry: Where = None,
    as_json: Json = False,
) -> None:
    """Print the plan for a task and a period; with --out, build it."""
    found = opened(registry).resolve(
        query,
        method=method,
        as_of=as_of,
        coefficients=coefficients,
        dtype=dtype,
        **which(task, period, domain, base, variant),
    )
    _write(found, out, adapter, delta, max_rank, onnx, int8)
    emit(as_json, found.plan.to_dict(), found.plan)


def build(
    plan: Annotated[Path, Argument(help="What `tvec resolve --json` printed.")],
    out: Annotated[Path, Option(help="Write the model here.")],
    adapter: Adapter = False,
    delta: Delta = False,
    max_rank: MaxRank = None,
    onnx: Onnx = False,
    int8: Int8 = False,
    dtype: Dtype = None,
    registry: Where = None,
    as_json: Json = False,
) -> None:
    """Build a saved plan, whatever was registered since."""
    found = opened(registry).build(plan).to(dtype=dtype)
    _write(found, out, adapter, delta, max_rank, onnx, int8)
    emit(as_json, found.plan.to_dict(), found.plan)


def export(
    task: Annotated[str, Argument(help="The task.")],
    out: Annotated[Path, Option(help="Gets a folder TASK-PERIOD for each period.")],
    periods: Annotated[str | None, Option(help="As in 2019,2020,today. Default: each that has a vector.")] = None,
    adapter: Adapter = False, max_rank: MaxRank = None, dtype: Dtype = None,
    domain: Domain = None, base: Base = None, variant: Variant = None, registry: Where = None, as_json: Json = False,
) -> None:  # fmt: skip
    """Write a model for each period; with --adapter, as vLLM's resolver for a folder of LoRA adapters expects."""
    if max_rank is not None and not adapter:
        raise InputError("--max-rank applies to an adapter. Add --adapter.")
    paths = opened(registry).export(
        task, out, periods, adapter=adapter, max_rank=max_rank, dtype=dtype, domain=domain, base=base, variant=variant
    )
    emit(
        as_json, {period: str(path) for period, path in paths.items()}, "\n".join(f"Wrote {p}" for p in paths.values())
    )


def merge(
    checkpoints: Annotated[list[str], Argument(help="Full finetunes of one base: folders or hub names.")],
    out: Annotated[Path, Option(help="Write the model here.")],
    weights: Annotated[str | None, Option(help="As in 0.4,0.6. They sum to 1. Default: equal ones.")] = None,
    as_json: Json = False,
) -> None:
    """Write a weighted mean of some checkpoints, without a registry."""
    from registry.files import new_folder
    from registry.planning.query import numbers_in
    from registry.resolved import EXPORT_MARKER
    from registry.weights.ingest.checkpoint import locate
    from registry.weights.one_off import write_mean

    shares = numbers_in(weights) if weights else [1 / len(checkpoints)] * len(checkpoints)
    folders = list(map(locate, checkpoints))
    if any(out.resolve() == folder.resolve() for folder in folders):
        raise InputError(f"{out} is one of the checkpoints. Name a new folder.")
    with new_folder(out, EXPORT_MARKER) as temporary:
        write_mean(folders, shares, temporary)
    emit(as_json, {"out": str(out), "checkpoints": checkpoints, "weights": shares}, f"Wrote {out}")


def _write(
    found: "Resolved", out: Path | None, adapter: bool, delta: bool, max_rank: int | None, onnx: bool, int8: bool
) -> None:
    if adapter + delta + onnx > 1:
        raise InputError(
            "Give --adapter or --delta, not both." if not onnx else "Give --onnx without --adapter and --delta."
        )
    if int8 and not onnx:
        raise InputError("--int8 applies to ONNX. Add --onnx.")
    if max_rank is not None and not adapter:
        raise InputError("--max-rank applies to an adapter. Add --adapter.")
    if out is None:
        if adapter or delta or onnx:
            raise InputError("Say where to write it with --out.")
        return
    if adapter:
        found.save_adapter(out, max_rank=max_rank)
    elif onnx:
        found.save_onnx(out, int8=int8)
    elif delta:
        found.save_delta(out)
    else:
        found.save(out)
    say(f"Wrote {out}")
