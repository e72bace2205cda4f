"""All that is needed to open what earlier releases stored. Nothing else in the code knows of their formats."""

import json
import os
import re
import shutil
from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from registry.errors import DamagedError
from registry.files import file_digest
from registry.store.objects import Store
from registry.values.documents import digest, overlaid, parse_json
from registry.values.lineage import calibration_of
from registry.values.version import Version

EARLIER_TAGS = ("base", "base_id", "vector_id", "variant", "retired", "created", "lineage", "run_id", "details")
_PRIVATE_BLOBS = ("fingerprints", "reference")
_FINGERPRINT = np.dtype([("text_hash", "<u8"), ("answer", "<u4"), ("trained", "?")])
_LABELLED_KINDS = ("classification", "multilabel")
_SIGMOID_KINDS = ("multilabel",)
_PROJECT_HEADER = b"# Generated from params.yaml. After"
_SECOND_PROJECT_HEADER = b"# Generated from params.yaml, format 2."


def details_in_tags(tags: Mapping[str, str], run: str | None) -> dict[str, Any]:
    """The details of a model version whose tags have format 1 or 2."""
    if "details" in tags:
        return dict(json.loads(tags["details"]))
    return {
        "base": tags["base_id"],
        "base_name": tags["base"],
        "variant": tags.get("variant"),
        "retired": json.loads(tags["retired"]),
        "created": tags.get("created", ""),
        "lineage": json.loads(tags["lineage"]),
        "run": tags.get("run_id") or run or None,
    }


def private_blobs(versions: Iterable[Version]) -> list[str]:
    """The blobs with hashes of rows and words, which release 80364e2 kept in the store."""
    return [version.lineage[key] for version in versions for key in _PRIVATE_BLOBS if version.lineage.get(key)]


def fingerprinted_rows(version: Version, store: Store) -> Any:
    """A version's fingerprints as the rows of a record, or None if it has none."""
    if not (fingerprints := _blob(version, "fingerprints", [store])):
        return None
    import pandas

    rows = pandas.DataFrame(np.frombuffer(b64decode(fingerprints["packed"]), _FINGERPRINT))
    labels = {xxh3_64_intdigest(label.encode()) >> 32: label for label in fingerprints["labels"]}
    return rows.assign(origin=rows["text_hash"], answer=rows["answer"].map(lambda code: labels.get(code, str(code))))


def public_lineage(version: Version, stores: Sequence[Store]) -> dict[str, Any]:
    """A version's lineage without hashes of its rows and words. What abstaining needs of its logits is summed up."""
    lineage = {key: value for key, value in version.lineage.items() if key not in _PRIVATE_BLOBS}
    if not lineage.get("profile"):
        return lineage
    profile = lineage["profile"] = {key: value for key, value in lineage["profile"].items() if key != "words"}
    reference = _blob(version, "reference", stores)
    for outputs in reference.get("outputs", ())[:1]:
        logits = np.frombuffer(b64decode(outputs["packed"]), "<f4").reshape(-1, len(outputs["labels"]))
        logits = logits[: len(reference["answers"])].astype(float)
        if version.origin.parameters.get("kind") in _SIGMOID_KINDS:
            said = logits > 0
            confidence = np.exp(-np.logaddexp(0, -np.abs(logits)).sum(1))
        else:
            said = logits == logits.max(1, keepdims=True)
            confidence = np.exp(logits.max(1) - np.logaddexp.reduce(logits, axis=1))
        labels = np.char.lower(outputs["labels"])
        answers = zip(said, reference["answers"], strict=True)
        right = [set(labels[marks]) == set(map(str.lower, answer)) for marks, answer in answers]
        lineage["profile"] = profile | {"calibration": calibration_of(confidence.tolist(), right)}
    return lineage


def _blob(version: Version, key: str, stores: Sequence[Store]) -> dict[str, Any]:
    """A version resolves without these blobs, so one that is lost counts as empty."""
    for store in stores if version.lineage.get(key) else ():
        with suppress(DamagedError):
            return parse_json(store.small_blob(version.lineage[key]), f"The {key} of {version.name}")
    return {}


def recorded_settings(version: Version, encoder: bool) -> dict[str, Any]:
    """The keys of a version's task as this release takes them. The first release recorded only flat parameters."""
    settings = version.origin.settings
    if "identity_pooler" in settings.get("training", {}) or not version.origin.parameters:
        return settings
    if not settings:
        flat = version.origin.parameters
        names = "method epochs batch_size accumulation learning_rate schedule dropout precision max_examples seed"
        training = {name: flat[name] for name in (*names.split(), "tokens_per_pass") if name in flat}
        lora = {name.removeprefix("lora_"): value for name, value in flat.items() if name.startswith("lora_")}
        settings = {"kind": flat["kind"], "training": training | {"lora": lora}}
    # The first edition's rates do not matter here, since a version recorded those that it was trained with.
    return written_out(settings, 384 if encoder else None)


def is_earlier_project(root: Path, params: Any) -> bool:
    """Whether a project's `params.yaml` was written for the defaults of an earlier release."""
    pipeline = root / "dvc.yaml"
    if pipeline.is_file() and pipeline.read_bytes().startswith(_PROJECT_HEADER):
        return True
    return any(f'"{key}":' in json.dumps(params, default=str, skipkeys=True) for key in ("edition", "label_case"))


def trained_under_format_2(root: Path) -> set[str]:
    """The tasks that a project has run, if its `dvc.yaml` has format 2."""
    pipeline = root / "dvc.yaml"
    if not (pipeline.is_file() and pipeline.read_bytes().startswith(_SECOND_PROJECT_HEADER)):
        return set()
    lock = (root / "dvc.lock").read_text() if (root / "dvc.lock").is_file() else ""
    return {
        *re.findall(r"^  split-(\S+):", lock, re.MULTILINE),
        *(path.name for path in root.glob("outputs/vectors/*")),
    }


def keep_format_2_defaults(typed: Any, shared: Any, task: Any, config_of: Callable[[Any], dict[str, Any]]) -> None:
    """Write the defaults of format 2 into a task of a `params.yaml`, whose top level is `shared`.

    `task` is that task, validated. `config_of` gives a base's config, with `is_encoder` added.
    """
    base = task.base
    if not (typed.get("base") or shared.get("base")) and task.kind in _LABELLED_KINDS:
        base = typed["base"] = "sentence-transformers/all-MiniLM-L6-v2"
    config = config_of(base)
    training = {**(shared.get("training") or {}), **(typed.get("training") or {})}
    classifies = config["is_encoder"] and task.kind in _LABELLED_KINDS
    if not classifies and "train" not in task.data.max_rows.model_fields_set:
        typed.setdefault("data", {}).setdefault("max_rows", {})["train"] = 2000
    if task.experiments and "start" not in training and (classifies or not config["is_encoder"]):
        typed.setdefault("training", {})["start"] = "previous"
    if classifies and "classifier_pooling" in config and "pooling" not in training:
        typed.setdefault("training", {})["pooling"] = None


def upgrade_params(params: Any, encoder_width: Callable[[Any], int | None]) -> None:
    """Write an earlier release's defaults into each task of a `params.yaml`. A mistake there is left for its reader."""
    with suppress(AttributeError, KeyError, TypeError):
        shared = {section: params.get(section) or {} for section in ("training", "data")}
        for task in params["tasks"].values():
            before = overlaid(shared, dict(task))
            after = written_out(before, encoder_width(task.get("base") or params["base"]))
            for section in shared:
                added = {key: value for key, value in after[section].items() if before[section].get(key, ...) != value}
                task.setdefault(section, {}).update(added)
            task.setdefault("prompt", "")
            task.setdefault("chat_template", False)
            task.pop("label_case", None)
            task["training"].pop("edition", None)
        shared["training"].pop("edition", None)


def written_out(task: Mapping[str, Any], encoder_width: int | None) -> dict[str, Any]:
    """An earlier release's keys of a task, with the defaults of that time for those that it leaves out."""
    keys = {name: value for name, value in task.items() if name != "label_case"}
    training = keys["training"] = dict(keys.get("training") or {})
    classifies = encoder_width and keys.get("kind", "lm") != "lm"
    first_edition = training.pop("edition", 1) == 1
    defaults: dict[str, Any] = {"start": "base", "identity_pooler": bool(classifies) and not first_edition}
    if not encoder_width:
        defaults |= {"batch_size": 2, "accumulation": 8, "learning_rate": 8e-4, "min_steps": 0}
    elif classifies and first_edition:
        narrow = encoder_width <= 384
        rate = (3e-3 if narrow else 1e-3) if training.get("method", "lora") == "lora" else 1e-4
        defaults |= {
            "lora": {"rank": 8, "targets": None},
            "epochs": 2 if narrow else 4,
            "learning_rate": rate * min(1, 768 / encoder_width),
            "head_learning_rate": 1e-2 if narrow else None,
            "balance": True,
            "token_dropout": None,
        }
    else:
        lora = training.get("lora", {})
        training["lora"] = {**lora, "targets": lora.get("targets") or "all-linear"}
        defaults |= {} if classifies else {"epochs": "auto"}
    data = {"repeats": "drop", "max_rows": dict.fromkeys(("train", "validation", "test"))}
    return dict(overlaid({"training": defaults, "data": data}, keys))


def set_aside_finetunes(vectors: Path, aside: Path) -> None:
    """Link an earlier release's finetunes into another folder, since DVC deletes a stage's outputs before it runs."""
    for record in vectors.glob("*/run.json"):
        if _is_earlier_run(json.loads(record.read_bytes())["parameters"]) and not (aside / record.parent.name).exists():
            shutil.copytree(record.parent, aside / record.parent.name, copy_function=os.link)


def is_earlier_result(ran: Mapping[str, Any], wanted: Mapping[str, Any]) -> bool:
    """Whether an earlier release trained with these flat parameters, as far as it had them."""
    incidental = {"edition", "labels", "lora_targets", "start", "identity_pooler", "head_rows", "min_steps"}
    incidental.add("tokens_per_pass")
    return _is_earlier_run(ran) and all(wanted.get(n) == ran.get(n) for n in {*ran, *wanted} if n not in incidental)


def digest_of_files(base: Path) -> str:
    """What stood for a base in the key of a finetune up to release 206c760."""
    return digest({path.name: file_digest(path) for path in base.iterdir()})


def _is_earlier_run(parameters: Mapping[str, Any]) -> bool:
    return "identity_pooler" not in parameters
