"""What a base model can do, judged from its config, and the settings that follow from that."""

import shutil
from pathlib import Path
from typing import Any

from pipelines.project.params import Base, Task, Training
from registry import tasks
from registry.data.settings import MaxRows
from registry.errors import InputError
from registry.store.files import read_json, write_json
from registry.tasks.base import Kind
from registry.values.documents import overlaid
from registry.weights.ingest.checkpoint import config_of, fetch, locate
from registry.weights.merge.export import write_base
from registry.weights.reader import StoredModel

ORIGIN = "origin.json"
"""The file that says where a fetched base came from."""
# These two settle the usual cases without the seconds that importing transformers takes.
_USUAL_ENCODERS = ("bert", "distilbert", "roberta", "xlm-roberta", "modernbert", "mpnet", "deberta-v2")
_POOLING = "pooling_of_its_publisher"
_POOLING_MODES = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens"}
"""The keys that sentence-transformers has for them."""
_MOST_ROWS = {"train": None, "validation": 200, "test": 400}
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def is_encoder(config: dict[str, Any]) -> bool:
    """Whether a model only reads text, as BERT does."""
    if config.get("model_type") in ("xlm", "flaubert"):  # Their class for masked tokens is named as a generator's.
        return not config.get("causal")
    if config.get("is_encoder_decoder") or config.get("is_decoder") or _named_as_generator(config):
        return False
    if config.get("model_type") in _USUAL_ENCODERS:
        return True
    from transformers.models.auto import modeling_auto

    return config.get("model_type") in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES


def check_can_do(task_kind: Kind, config: dict[str, Any], name: str) -> None:
    """Refuse a base that cannot be trained for this kind of task."""
    encoder = is_encoder(config)
    kind = task_kind.name
    masked_generator = encoder and _named_as_generator(config) and not task_kind.problem_type
    if masked_generator or (not encoder and _sees_later_tokens(config)):
        raise InputError(
            f"base.model: {name} reads neither as a decoder nor as BERT does, so it cannot do {kind} here."
        )
    if not (encoder or task_kind.generative):
        raise InputError(f"base.model: {kind} needs an encoder, such as {task_kind.default_base}, and {name} is none.")
    if _named_as_generator(config):
        return
    if encoder and not task_kind.for_encoders:
        raise InputError(
            f"base.model: {name} is an encoder, which can classify but not do {kind}. "
            "Give the task a base that generates text, such as google-t5/t5-small."
        )
    if encoder and config.get("model_type") in _USUAL_ENCODERS:
        return
    from transformers.models.auto import modeling_auto

    heads = (
        ["SEQUENCE_CLASSIFICATION" if task_kind.problem_type else "MASKED_LM"]
        if encoder
        else ["CAUSAL_LM", "SEQ_TO_SEQ_CAUSAL_LM"]
    )
    if not any(config.get("model_type") in getattr(modeling_auto, f"MODEL_FOR_{head}_MAPPING_NAMES") for head in heads):
        raise InputError(
            f"base.model: {name}, of the type {config.get('model_type')!r}, is no text model that "
            f"transformers can train "
            f"for {kind}. Name an encoder, an encoder-decoder or a decoder-only language model."
        )


def described(model: str, revision: str | None = None) -> dict[str, Any]:
    """A base's config. Where a classifier has a choice of pooling, it also says how the publisher trained the base."""
    config = config_of(model, revision)
    if "classifier_pooling" not in config:
        return config
    folder = locate(model, revision, weights=False)
    if (folder / ORIGIN).is_file():
        return config | {_POOLING: read_json(folder / ORIGIN).get("pooling")}
    modes = next(map(read_json, folder.glob("*_Pooling/config.json")), {})
    chosen = [mode for mode, key in _POOLING_MODES.items() if modes.get(key) or modes.get("pooling_mode") == mode]
    return config | {_POOLING: chosen[0] if len(chosen) == 1 else None}


def encoder_width(config: dict[str, Any]) -> int | None:
    """The size of an encoder's hidden states. Another model has none."""
    return int(config.get("hidden_size") or config.get("dim") or 768) if is_encoder(config) else None


def with_base_defaults(task: Task, config: dict[str, Any]) -> Task:
    """The task, with its base's own defaults for the keys that it leaves out."""
    task_kind = tasks.kind(task.kind)
    check_can_do(task_kind, config, task.base.model)
    width = encoder_width(config)
    for name in ("token_dropout", "head_rows"):
        if getattr(task.training, name) and not width:
            raise InputError(f"`training.{name}` is for encoders, and {task.base.model} is none. Remove it.")
    defaults: dict[str, Any] = {}
    if width:
        rate = min(1, 384 / width)  # The rates suit MiniLM, and shrink for a wider encoder.
        defaults = {
            "lora": {"rank": 16, "dropout": 0, "targets": "all-linear"},
            "batch_size": 16,
            "dropout": False,
            "learning_rate": rate * (1e-3 if task.training.method == "lora" else 1.5e-4),
            "head_learning_rate": rate * 5e-3,
        }
        if task_kind.problem_type:
            defaults |= {"epochs": "auto", "balance": 0.8, "token_dropout": 0.5, "identity_pooler": True}
            defaults["pooling"] = config.get(_POOLING)
            defaults["head_rows"] = "auto" if task.chained else 0
        else:
            # An analogy subtracts one encoder's `lm` vector from another. From one start, all that they share cancels.
            defaults["start"] = "base"
    elif task_kind.answer and "epochs" not in task.training.model_fields_set:
        defaults["min_steps"] = 32
    if task_kind.converses:
        sizes = config.get("text_config") or config
        rate = min(1, 1024 / (sizes.get("hidden_size") or sizes.get("n_embd") or 1024))
        defaults["lora"] = {"rank": 16, "dropout": 0, "targets": "all-linear"}
        defaults["learning_rate"] = rate * (5e-4 if task.training.method == "lora" else 5e-5)
    training = Training.model_validate(overlaid(defaults, task.training.model_dump(exclude_unset=True)))
    max_rows = MaxRows(**_MOST_ROWS | task.data.max_rows.model_dump(exclude_unset=True))
    changes: dict[str, Any] = {"training": training, "data": task.data.model_copy(update={"max_rows": max_rows})}
    if "chat_template" not in task.model_fields_set:
        is_decoder = not (width or config.get("is_encoder_decoder"))
        changes["chat_template"] = is_decoder and task_kind.uses_template(task.prompt)
    return task.model_copy(update=changes)


def fetch_base(base: Base, folder: Path, link: bool = False) -> None:
    """Put a base's files in a new folder: copies, or with `link`, links to them."""
    files = fetch(base.model, base.revision)
    folder.mkdir(parents=True)
    for path in files:
        if link:
            (folder / path.name).symlink_to(path.resolve())
        else:
            shutil.copyfile(path, folder / path.name)
    snapshot = files[0].parent
    revision = snapshot.name if snapshot.parent.name == "snapshots" else None
    pooling = described(str(snapshot)).get(_POOLING)
    write_json(folder / ORIGIN, {"model": base.model, "revision": revision} | ({"pooling": pooling} if pooling else {}))


def write_stored_base(stored: StoredModel, base: Base, folder: Path) -> None:
    """Put a base from the registry in a new folder, as if it had been fetched."""
    folder.mkdir()
    write_base(stored, folder)
    write_json(folder / ORIGIN, base.model_dump())


def _sees_later_tokens(config: dict[str, Any]) -> bool:
    """Whether a decoder's architecture attends both ways, as embedding models that are made from decoders do."""
    text = config.get("text_config") or config
    both_ways = text.get("use_bidirectional_attention") in (True, "all") or text.get("is_causal") is False
    return both_ways or config.get("model_type") == "xlnet"


def _named_as_generator(config: dict[str, Any]) -> bool:
    hears_or_sees = "num_mel_bins" in config or "encoder" in config
    return any(str(name).endswith(_GENERATORS) for name in config.get("architectures") or ()) and not hears_or_sees
