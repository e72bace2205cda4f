"""What a finetune is made from, and the record that it leaves."""

from pathlib import Path
from typing import Any

from pydantic import ConfigDict

from pipelines.project.params import FloatName, Training
from pipelines.project.recipes import RECIPES
from pipelines.training.head_rows import HeadRows
from registry.errors import InputError
from registry.store.files import read_json
from registry.values.documents import Document, Value, canonical, digest
from registry.values.labels import LabelMap
from registry.values.lineage import Lineage, present_keys
from registry.values.manifest import TaskSpec

RECORD = "run.json"
STATE = "state.safetensors"


class Job(Value):
    """One finetune to do. It names its inputs by content, so it means the same on any machine."""

    name: str
    """A period or a variant."""
    period: str
    """What the data spans."""
    spec: TaskSpec
    training: Training
    base: dict[str, str | None]
    data: dict[str, str]
    """The SHA-256 of each period's training split."""
    parent: str | None = None
    """The id of the vector to start from, if not from the base."""
    earlier: tuple[str, ...] = ()
    """The periods from which rows are replayed."""
    absent: dict[str, int] = {}
    """How many rows to replay of each common label that the period lacks."""
    changes: LabelMap = LabelMap()
    """What has become of the labels of the parent and of the rows."""
    lr_scale: float = 1
    """What the learning rate is multiplied by, so that a few rows move the model only a little."""
    from_own_vector: bool = False
    """Whether the parent is the period's own vector, whose rows are not in hand."""
    head: HeadRows | None = None
    """The rows that a classifier's head is fitted to at the end."""
    lineage: dict[str, Any] = {}
    """Keys for the vector's lineage: how many rows it will have learnt from, and its place in the chain."""

    @property
    def key(self) -> str:
        """Jobs with one key give one result."""
        fields = self.model_dump(mode="json", exclude={"lineage"})
        fields["amends"] = fields.pop("from_own_vector")  # Stored projects have keys with this name in them.
        return digest(fields | {"training": self.training.recipe(), "recipe": RECIPES["train"]})

    @property
    def data_hash(self) -> str:
        """A hash of the job's own training rows."""
        return self.data.get(self.name) or digest(self.data)

    @property
    def parameters(self) -> dict[str, Any]:
        """The job's settings, flat, as MLflow shows them."""
        training = self.training.recipe()
        training["tokens_per_pass"] = self.training.tokens_per_pass
        lora = {f"lora_{name}": value for name, value in training.pop("lora", {}).items()}
        base = {"base": self.base["model"], "base_revision": self.base["revision"]}
        start = {"start": self.training.start, **({"parent": self.parent} if self.parent else {})}
        return {"period": self.period, **base, **start, **self.spec.model_dump(mode="json"), **training, **lora}

    def difference_from(self, earlier: "Run | Lineage") -> str:
        """Why an earlier finetune of its period does not do, in words."""
        if earlier.data_hash != self.data_hash:
            return "its data has changed"
        return (
            "its settings have changed"
            if earlier.parent == self.parent
            else "the vector that it starts from has changed"
        )


class Run(Document):
    """The record of a finetune, which lies beside its checkpoint."""

    model_config = ConfigDict(extra="ignore")

    id: str
    key: str
    name: str
    parameters: dict[str, Any]
    data_hash: str
    git_commit: str | None
    started: int
    """When the finetune started, as Unix time in milliseconds."""
    device: str = ""
    hardware: str = ""
    libraries: dict[str, str] = {}
    """The versions that it ran with."""
    precision: FloatName | None = None
    """The type that the products had. Earlier releases did not record it."""
    examples: int = 0
    seconds: float = 0
    losses: tuple[float, ...] = ()
    checkpoints: dict[str, str] = {}
    """The folder of each period's checkpoint, beside this record."""
    parent: str | None = None
    lineage: dict[str, Any] = {}

    @property
    def ended(self) -> int:
        """When the last step was taken, as Unix time in milliseconds."""
        return self.started + int(self.seconds * 1000)


def read_run(folder: Path) -> Run:
    """The record in a finetune's folder."""
    if not (path := folder / RECORD).is_file():
        raise InputError(f"There is no finetune in {folder}. Run `dvc repro`.")
    fields = present_keys(read_json(path))
    return Run.parse(canonical(fields | {"lineage": present_keys(fields.get("lineage", {}))}), path)
