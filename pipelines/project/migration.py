"""The settings, projects and finetunes of earlier releases."""

import json
import os
import re
import shutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from registry.store.files import file_digest
from registry.values.documents import digest, overlaid
from registry.values.version import Version

_LABELLED_KINDS = ("classification", "multilabel")
_PROJECT_HEADER = b"# Generated from params.yaml. After"
_SECOND_PROJECT_HEADER = b"# Generated from params.yaml, format 2."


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
    """What stood for a base in the key of a finetune up to release 0.4."""
    return digest({path.name: file_digest(path) for path in base.iterdir()})


def _is_earlier_run(parameters: Mapping[str, Any]) -> bool:
    return "identity_pooler" not in parameters
