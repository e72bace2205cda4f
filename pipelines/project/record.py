"""A series' settings, as its versions recorded them. A later call inherits them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pipelines.project.params import Lora, Training, overlaid
from registry.values.manifest import TaskSpec
from registry.values.version import Version


def settling_version(versions: Sequence[Version]) -> Version:
    """The one whose settings stand for its series: the last that was trained here and is in service, if any is."""
    return max(
        versions, key=lambda v: (bool(v.origin.parameters), v.current, not v.retired, v.origin.registered or v.created)
    )


def recorded_keys(version: Version, spec: TaskSpec) -> dict[str, Any]:
    """The keys of a task in `params.yaml`. What an earlier release did not record follows from what it did."""
    origin, flat = version.origin, version.origin.parameters
    keys = spec.model_dump(exclude={"labels"}) | {"name": version.task, "domain": version.domain}
    keys |= {"label_case": "own" if any(label != label.lower() for label in spec.labels) else None}
    if flat and not origin.settings:
        lora = {name: flat[f"lora_{name}"] for name in Lora.model_fields if f"lora_{name}" in flat}
        keys["training"] = {"start": "base", "lora": lora} | {n: flat[n] for n in Training.model_fields if n in flat}
    base = {"model": flat.get("base") or origin.base_model or version.base_name, "revision": flat.get("base_revision")}
    keys = overlaid(keys, origin.settings) | {"base": base}
    listed = keys.pop("label_map", None)
    return dict(keys | ({"labels": listed} if listed else {}))


def overrides(recorded: Mapping[str, Any], wanted: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each setting that differs, with its recorded and its wanted value."""
    for name in sorted(recorded.keys() | wanted.keys()):
        old, new = recorded.get(name), wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict) and name != "label_map":
            yield from overrides(old, new, f"{path}{name}.")
        elif old != new:
            yield path + name, old, new
