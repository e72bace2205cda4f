"""The model card of an export, in the Hub's format: what the model is, what it scored, and how to run it."""

import json
import re
from collections.abc import Sequence
from pathlib import Path

from registry.export.snippets import snippet
from registry.store.files import read_json
from registry.values.manifest import TaskSpec
from registry.values.plan import Plan
from registry.values.version import Version


def model_card(folder: Path, plan: Plan, task: TaskSpec | None, versions: Sequence[Version]) -> str:
    """The `README.md` for a folder that has just been written."""
    adapter = _fields(folder / "adapter_config.json")
    config = _fields(folder / ("model_config.json" if adapter else "config.json"))
    base = adapter.get("base_model_name_or_path") or _base_of(versions)
    usage = snippet(folder, config, adapter, task)
    metadata = {"library_name": usage.library, "pipeline_tag": usage.pipeline, "tags": ["time-vectors"]}
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(base)) and not Path(str(base)).exists():
        metadata |= {"base_model": str(base), "base_model_relation": "adapter" if adapter else "finetune"}
    by_vector = {(version.period, version.vector): version for version in versions}
    rows = [
        f"| {term.task} | {term.period} | {term.weight:.4g} | {_score(by_vector.get((term.period, term.vector)))} "
        f"| `{term.vector[:12]}` |"
        for term in plan.terms
    ]
    paragraphs = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value), "---"]),
        f"# {plan.task}, {plan.period}",
        f"A model for text of {plan.period} in the domain {plan.domain}, made with time-vectors from the base "
        f"{_text(base or plan.base[:12])}.",
        "## How to use it",
        usage.note,
        f"```python\n{usage.code}```",
        "## How it was made",
        f"By the method `{plan.method}`: `{plan.formula}`. {_text(plan.reason)} `plan.json` holds the whole plan.",
        "\n".join(["| Task | Period | Weight | Score on its own period | Vector |", "| --- " * 5 + "|", *rows]),
        *(f"**Flagged, {version.period}:** {_text(flag)}" for version in versions for flag in version.flags),
        "## Evidence",
        _text(plan.evidence.summary) if plan.evidence else _without_evidence(plan),
    ]
    return "\n\n".join(filter(None, paragraphs)) + "\n"


def _fields(path: Path) -> dict[str, object]:
    return read_json(path) if path.is_file() else {}


def _base_of(versions: Sequence[Version]) -> object:
    named = (v.origin.base_model or v.origin.parameters.get("base") or v.base_name for v in versions)
    return next(named, None)


def _score(version: Version | None) -> str:
    return f"{version.score:.1f} {_text(version.origin.metric)}" if version and version.score else "not measured"


def _without_evidence(plan: Plan) -> str:
    if plan.method == "exact":
        return "None is needed: this is one finetune as it was trained."
    return "None: no backtest has measured this way of making a model for this task. Score it before you rely on it."


def _text(value: object) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"([\\`*\[\]<>|#])", r"\\\1", " ".join(str(value).split()))
