"""Manifests: what a stored base or vector consists of. docs/formats.md specifies them."""

import math
from functools import cached_property
from typing import Annotated, Any, Literal, Self

from pydantic import Field, StringConstraints, model_validator

from registry.values.documents import Document, Value, digest, is_none
from registry.values.names import Digest

FloatType = Literal["F64", "F32", "F16", "BF16"]
DType = Literal[FloatType, "I64", "I32", "I16", "I8", "U64", "U32", "U16", "U8", "BOOL"]
FileName = Annotated[
    str,
    StringConstraints(max_length=200, pattern=r"^([\w-][\w.-]*/)?[\w-][\w.-]*\.(json|model|txt|jinja|spm|codes|bpe)$"),
]
Size = Annotated[int, Field(ge=0, lt=1 << 48)]
Shape = Annotated[tuple[Size, ...], Field(max_length=8)]


class TaskSpec(Value):
    """How a model is prompted and how its answer is read."""

    kind: str
    prompt: str = ""
    labels: tuple[str, ...] = ()
    input_tokens: Annotated[int, Field(ge=2, le=1 << 20)] = 128
    target_tokens: Annotated[int, Field(ge=1, le=1 << 20)] = 64
    chat_template: bool = Field(default=False, exclude_if=lambda value: not value)
    """Whether a decoder's texts go through its tokenizer's chat template, if that has one."""


class Blob(Value):
    """Some stored bytes, by their hash."""

    sha256: Digest
    size: Size


class File(Blob):
    """A config or tokenizer file."""

    meaning: Digest
    """A hash of the content without what varies from save to save, such as paths and library versions."""


class Stored(Value):
    """A tensor in the object's safetensors blob."""

    dtype: DType
    shape: Shape
    sha256: Digest
    check: Annotated[int, Field(ge=0, lt=1 << 64)]
    """A checksum that is fast enough to verify on every read."""

    @property
    def count(self) -> int:
        """The number of elements."""
        return math.prod(self.shape)


class LowRank(Value):
    """An update `scale·B·A`, whose factors are stored as `<name>/A` and `<name>/B`."""

    scale: float
    module: Literal["linear", "conv1d", "embedding"]


class Weight(Value):
    """A tensor of the finetuned model. Its value is the stored tensor of its name, else that of `base`."""

    dtype: DType
    shape: Shape
    base: str | None = None
    lora: LowRank | None = None
    step: float | None = Field(default=None, exclude_if=is_none)
    """The size of a step, if the stored tensor holds whole numbers of steps away from the base."""


class AdapterOrigin(Value):
    """What PEFT needs in order to load a sum of such vectors as an adapter again."""

    base_model: str | None = None
    task_type: str | None = None
    modules_to_save: tuple[str, ...] = ()
    revision: str | None = Field(default=None, exclude_if=is_none)


class Manifest(Document):
    """The description of a base or a vector: its tensors, files and task."""

    base: Digest | None = None
    """The base's id. A base has none."""
    weights: dict[str, Weight]
    ties: dict[str, str] = {}
    """Other names of a tensor in `weights`."""
    stored: dict[str, Stored]
    settings: dict[str, Any] = {}
    """The part of the model's config that bears on its output."""
    vocabulary: Digest | None = None
    files: dict[FileName, File] = {}
    task: TaskSpec | None = None
    adapter: AdapterOrigin | None = None
    saved_as: dict[str, str] = Field(default={}, exclude_if=lambda names: not names)
    """The name that `save_pretrained` gives a tensor, where that is not its name here."""
    codec: str = "raw"
    blob: Blob | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name, weight in self.weights.items():
            own = self.stored.get(name)
            if own.shape != weight.shape if own else weight.base is None:
                raise ValueError(f"the tensor {name!r} has no value of its shape")
            if weight.step is not None and not (own and own.dtype == "I8" and weight.base):
                raise ValueError(f"the tensor {name!r} has a step, and nothing to count it with or from")
            if weight.lora:
                a = self.stored.get(f"{name}/A")
                b = self.stored.get(f"{name}/B")
                if not (a and b and factors_fit(a.shape, b.shape, weight.shape, weight.lora)):
                    raise ValueError(f"the factors of {name!r} do not fit it")
        if not self.weights.keys() >= set(self.ties.values()):
            raise ValueError("a tie names no tensor")
        if len({self.saved_as.get(name, name) for name in self.weights}) < len(self.weights):
            raise ValueError("two tensors are saved under one name")
        return self

    @cached_property
    def id(self) -> str:
        """A hash of what it is, whatever its codec."""
        tensors = {name: [t.dtype, t.shape, t.sha256] for name, t in self.stored.items()}
        if self.base is None:
            return digest({"tensors": tensors})
        return digest(
            {
                "tensors": tensors,
                "files": {name: file.meaning for name, file in self.files.items()},
                **self.model_dump(mode="json", include={"base", "weights", "ties", "settings", "vocabulary", "task"}),
            }
        )

    @property
    def head_labels(self) -> tuple[str, ...]:
        """The labels of a classification head, in the order of its outputs."""
        numbered = self.settings.get("id2label") or {}
        own = tuple(str(numbered[number]) for number in sorted(numbered, key=int))
        given = self.task.labels if self.task else ()
        return given if len(given) == len(own) and {*map(str.lower, given)} != {*map(str.lower, own)} else own

    def is_as_it_started(self, name: str) -> bool:
        """Whether a tensor of a new head is still what it was before any training."""
        return name in self.stored and self.stored[name] == self.stored.get(f"{name}/start")

    @property
    def blobs(self) -> list[Blob]:
        """All the blobs that the object needs."""
        return [*self.files.values(), *([self.blob] if self.blob else [])]


def factors_fit(a: tuple[int, ...], b: tuple[int, ...], shape: tuple[int, ...], lora: LowRank) -> bool:
    """Whether LoRA factors of these shapes multiply to a weight's."""
    if len(a) != 2 or len(b) != 2 or a[0] != b[1]:
        return False
    return shape == ((b[0], a[1]) if lora.module == "linear" else (a[1], b[0]))
