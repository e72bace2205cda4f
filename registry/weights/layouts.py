"""Conventions of checkpoint folders that reading and writing them share."""

import re
from collections.abc import Sequence

MODEL_CONFIG = "model_config.json"
"""The model's config, beside an adapter. Under its usual name, transformers would look for full weights there."""
HEAD_START = "head_start.safetensors"
"""The values that a new head had before any finetuning, beside a checkpoint or an adapter."""


def module_folder(name: str) -> str:
    """The subfolder of a sentence-transformers module's tensor, which is named as in `2_Dense/linear.weight`."""
    return match[1] if (match := re.fullmatch(r"(\d+_\w{1,100})/[^/]+\.[^/]+", name)) else ""


def is_saved_whole(name: str, modules_to_save: Sequence[str]) -> bool:
    """Whether PEFT saves this tensor in full: it does for every module whose name ends in one of these."""
    return any(f"{module}." in name for module in modules_to_save)
