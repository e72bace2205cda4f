"""What transformers knows of a config: the model's tensor names, its ties and its kinds of module.

The model is built on the meta device, so this takes no memory and needs no table of architectures.
"""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from copy import deepcopy
from functools import lru_cache
from typing import Any

from registry.errors import WeightsError, gist

_WRAPPERS = re.compile(r"(?<![^.])(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module|_forward_module)\.")
# Settings that only matter in training, or that say how the model was saved.
_INCIDENTAL = re.compile(
    r"^_|drop|dtype|version|use_cache|tie_word_embeddings|problem_type|label2id|task_specific_params|token_id"
    r"|initializer|init_std|gradient_checkpointing|^output_|return_dict|architectures|finetuning_task|name_or_path"
    r"|^(max|min)_length$|num_beams|early_stopping|penalty|ngram|chunk_size"
)

LOADING = threading.RLock()
"""Held while a model is built or loaded, for which transformers changes settings of the whole process."""


class Architecture:
    """A config's tensor names, ties and settings.

    Without a model (a config that transformers does not know), names are taken as they come.
    """

    def __init__(self, model: Any = None, config: dict[str, Any] | None = None) -> None:
        self.model = model
        self.state: dict[str, Any] = model.state_dict() if model else {}
        self.ties: dict[str, str] = dict(model.all_tied_weights_keys) if model else {}
        self.settings = settings_of(model.config.to_dict() if model else config or {})
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if model:
            from transformers.conversion_mapping import get_model_conversion_mapping
            from transformers.core_model_loading import WeightRenaming

            for step in get_model_conversion_mapping(model):
                (self._renamings if isinstance(step, WeightRenaming) else self._converters).append(step)

    def place(self, saved: str) -> tuple[str, str]:
        """The name to keep a saved tensor under, and the model's tensor that it loads into.

        The two differ where transformers converts on loading, as when it fuses experts.
        """
        if not self.model or saved in self.state:
            return saved, saved
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        name, converted = rename_source_key(saved, self._renamings, self._converters, prefix, self.state)
        return (saved if converted else name), name

    def saved_names(self, names: Iterable[str]) -> dict[str, str]:
        """What `save_pretrained` calls these tensors, where it only renames them."""
        if not (self.model and self._renamings):
            return {}
        from transformers.core_model_loading import revert_weight_conversion

        own = {name: self.state[name].detach() for name in names if name in self.state}
        saved = {id(tensor): name for name, tensor in revert_weight_conversion(self.model, dict(own)).items()}
        return {name: saved[id(tensor)] for name, tensor in own.items() if saved.get(id(tensor), name) != name}

    @property
    def can_convert(self) -> bool:
        """Whether the architecture's checkpoints come in two layouts."""
        return bool(self._converters)

    def converts(self, names: Iterable[str]) -> bool:
        """Whether loading has to convert any of these tensors, as it does experts that are saved one by one."""
        return bool(self._converters) and any(kept != target for kept, target in map(self.place, names))

    def is_fused(self, saved: str) -> bool:
        """Whether loading splits a saved tensor into several, as it does a joint query, key and value."""
        if not self._converters or saved in self.state:
            return False
        from transformers.core_model_loading import rename_source_key

        prefix = self.model.base_model_prefix
        _, pattern = rename_source_key(saved, self._renamings, self._converters, prefix, self.state)
        return any(pattern in step.source_patterns and len(step.target_patterns) > 1 for step in self._converters)

    def converted(self, tensors: Mapping[str, Any]) -> dict[str, Any]:
        """The model's tensors from the saved ones that load into one of them, by transformers' own conversion."""
        from transformers.core_model_loading import dot_natural_key, rename_source_key

        converter = None
        prefix = self.model.base_model_prefix
        for saved in sorted(tensors, key=dot_natural_key):
            name, pattern = rename_source_key(saved, self._renamings, self._converters, prefix, self.state)
            converter = converter or deepcopy(next(c for c in self._converters if pattern in c.source_patterns))
            converter.add_tensor(name, saved, pattern, tensors[saved])
        assert converter
        found = converter.convert(name, model=self.model, config=self.model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in found.items()}

    def knows(self, saved: str) -> bool:
        """Whether the model has a place for a saved tensor."""
        return self.place(saved)[1] in self.state

    def is_leftover(self, saved: str) -> bool:
        """Whether the model is known to ignore this tensor, as it does GPT-2's masks."""
        owner = saved.rpartition(".")[0]
        modules = dict(self.model.named_modules())
        return _matches(self.model._keys_to_ignore_on_load_unexpected, saved) or any(
            any(modules[name].children())
            for name in (owner, f"{self.model.base_model_prefix}.{owner}")
            if name in modules
        )

    def missing(self, present: Iterable[str]) -> list[str]:
        """The tensors that loading would leave to chance."""
        loaded = {self.place(name)[1] for name in present}
        return [
            name
            for name in self.state
            if name not in loaded
            and self.ties.get(name) not in loaded
            and not _matches(self.model._keys_to_ignore_on_load_missing, name)
        ]

    def unwrapped(self, saved: Iterable[str], known: Iterable[str] = ()) -> dict[str, str]:
        """Each saved name without what compiled or distributed training put around it."""
        also = set(known)
        attempts = [{name: _WRAPPERS.sub("", name) for name in saved}]
        while len({name.partition(".")[0] for name in attempts[-1].values()} - {""}) == 1 and len(attempts) < 5:
            attempts.append({old: name.partition(".")[2] for old, name in attempts[-1].items()})
        return max(attempts, key=lambda names: sum(n in also or self.knows(n) for n in names.values()))


def architecture_of(config: dict[str, Any]) -> Architecture:
    """The architecture that a config describes."""
    return (
        _built(json.dumps(config))
        if config.get("model_type") and config.get("architectures")
        else Architecture(None, config)
    )


def model_class(config: dict[str, Any]) -> Any:
    """The class in transformers itself. A checkpoint's own code is never run."""
    import transformers

    names = config.get("architectures")
    # FSDP renames the class that it wraps.
    name = str(names[0]).removeprefix("FSDP") if isinstance(names, list) and names else ""
    found = getattr(transformers, name, None) if name.isidentifier() else None
    return found if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel) else None


def settings_of(config: dict[str, Any]) -> dict[str, Any]:
    """The part of a config that bears on the output."""
    plain: dict[str, Any] = json.loads(json.dumps(config, default=str), parse_constant=str)
    return {
        key: settings_of(value) if isinstance(value, dict) and key != "id2label" else value
        for key, value in plain.items()
        if not _INCIDENTAL.search(key)
    }


@contextmanager
def quietly() -> Iterator[None]:
    """A context in which transformers is silent.

    Without the progress bars and advice of transformers, which are about files that the user never sees.
    """
    from transformers.utils import logging

    verbosity = logging.get_verbosity()
    bars = logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


@lru_cache(maxsize=8)
def _built(text: str) -> Architecture:
    import torch

    config = json.loads(text)
    if not (cls := model_class(config)):
        return Architecture(None, config)
    for key, value in config.items():
        if "layer" in key and isinstance(value, int) and value > 10_000:
            raise WeightsError(f"The config has {key} = {value}; the limit is 10,000.")
    # An attention implementation can name code on the hub.
    config = {key: value for key, value in config.items() if not key.endswith("_implementation")}
    try:
        with LOADING, quietly(), torch.device("meta"):
            return Architecture(cls(cls.config_class.from_dict(config)))
    except Exception as error:  # Each architecture validates its config in its own way.
        raise WeightsError(f"transformers cannot build a {cls.__name__} from this config: {gist(error)}") from None


def _matches(patterns: Iterable[str] | None, name: str) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
