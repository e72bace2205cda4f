"""A series' settings, as its versions recorded them. A later call inherits them."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from pipelines.project.bases import is_encoder, with_base_defaults
from pipelines.project.migration import recorded_settings
from pipelines.project.params import Task
from registry.tasks.model import spec_of
from registry.values.documents import parse_json
from registry.values.manifest import Manifest, TaskSpec
from registry.values.version import Version
from registry.weights.reader import ObjectReader


def settings_source(versions: Sequence[Version]) -> Version:
    """The one whose settings stand for its series: the last that was trained here and is in service, if any is."""
    return max(versions, key=lambda v: (bool(v.origin.parameters), v.current, not v.retired, v.number or 0, v.span))


def recorded_keys(version: Version, objects: ObjectReader) -> dict[str, Any]:
    """The keys of a version's task in `params.yaml`."""
    flat = version.origin.parameters
    if flat:  # It has them even after its vector was collected.
        keys = {name: flat[name] for name in TaskSpec.model_fields if name in flat}
    else:
        vector = objects.open(version.vector)
        keys = spec_of(vector).model_dump() | {"training": _imported_training(vector.manifest)}
    keys.pop("labels", None)
    keys.setdefault("chat_template", False)
    keys |= recorded_settings(version, is_encoder(base_config(objects, version.base)))
    model = flat.get("base") or version.origin.base_model or version.base_name
    keys |= {"name": version.task, "domain": version.domain}
    keys["base"] = {"model": model, "revision": flat.get("base_revision")}
    return keys_in(keys)


def keys_in(recorded: Mapping[str, Any]) -> dict[str, Any]:
    """What a task has recorded, as the keys of `params.yaml`."""
    keys = dict(recorded)
    if keys.get("promote") == "always":  # That was a decision about one call's vectors.
        del keys["promote"]
    if listed := keys.pop("label_map", None):
        keys["labels"] = listed
    return keys


def recorded_task(version: Version, objects: ObjectReader) -> Task:
    """The task that a version was trained for."""
    return with_base_defaults(Task.model_validate(recorded_keys(version, objects)), base_config(objects, version.base))


def _imported_training(manifest: Manifest) -> dict[str, Any]:
    """The settings with which a finetune can go on from an imported vector."""
    pooling = {"pooling": manifest.settings.get("classifier_pooling")}
    adapted = {name: weight.lora for name, weight in manifest.weights.items() if weight.lora}
    if not adapted:
        return pooling | {"method": "full", "identity_pooler": False}
    name, first = next(iter(adapted.items()))
    rank = manifest.stored[f"{name}/A"].shape[0]
    targets = [name.removesuffix(".weight") for name in adapted]
    own_pooler = any(name.endswith("pooler.dense.weight") for name in manifest.stored)
    return pooling | {
        "lora": {"rank": rank, "alpha": first.scale * rank, "targets": targets},
        "identity_pooler": own_pooler,
    }


@lru_cache(maxsize=8)
def base_config(objects: ObjectReader, base: str) -> dict[str, Any]:
    """The config of a stored base."""
    return parse_json(objects.open(base).file("config.json"), "The base's config")


def overrides(recorded: Mapping[str, Any], wanted: Mapping[str, Any], path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Each setting that differs, with its recorded and its wanted value."""
    for name in sorted(recorded.keys() | wanted.keys()):
        old = recorded.get(name)
        new = wanted.get(name)
        if isinstance(old, dict) and isinstance(new, dict) and name != "label_map":
            yield from overrides(old, new, f"{path}{name}.")
        elif old != new:
            yield path + name, old, new
