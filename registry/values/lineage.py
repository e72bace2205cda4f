"""How a version came to be. It is stored, and shown to programs, as a dict; this is the typed view of that."""

from typing import Any

from pydantic import ConfigDict

from registry.values.documents import Value
from registry.values.names import Digest


class Profile(Value):
    """A summary of some rows, from which no text can be read back."""

    rows: int
    words: tuple[float, ...]
    """The mean of the texts' word vectors."""
    accuracy: float | None = None
    """In percent. This and the rest are for classifiers."""
    temperature: float = 1
    """What the logits are divided by, so that confidence matches accuracy."""
    confidence: float = 0
    """The mean probability of the chosen label at that temperature, in percent."""
    shares: dict[str, float] = {}
    """How often each label was chosen, in percent."""


class Lineage(Value):
    """The keys of a version's `lineage`. Any may be absent, and one from a later release is passed over."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=True)

    parent: str | None = None
    """The id of the vector that its finetune started from. None if that was the base."""
    compact_of: str | None = None
    """For a compact form, the id of the exact vector."""
    follows: str | None = None
    """For one that went on from its own period's vector: the earlier period's that that one started from."""
    amended: bool = False
    stands_for: tuple[str, ...] = ()
    """Vectors that later periods started from, and whose place in the chain this one has taken."""
    checkpoint: str | None = None
    """For an imported vector, the folder or hub name that it was read from."""
    base_model: str | None = None
    job: str | None = None
    """For one that was trained here, a hash of all that decided its finetune."""
    data_hash: str | None = None
    git_commit: str | None = None
    parameters: dict[str, Any] = {}
    """Its settings, flat, as MLflow shows them."""
    settings: dict[str, Any] = {}
    """The same as the keys of a task in `params.yaml`."""
    examples: int | None = None
    seconds: float | None = None
    rows: int | None = None
    """How many rows of its period it has learnt from."""
    label_rows: dict[str, int] = {}
    """The same for each label of its head."""
    pace: float = 1
    """How much it counts beside a period of the usual size."""
    fingerprints: Digest | None = None
    """The blob with a hash of each of its period's rows."""
    reference: Digest | None = None
    """The blob with what it said of held-out rows."""
    profile: Profile | None = None
    metric: str = ""
    scores: dict[str, float] = {}
    """On the test split of each period."""
    baselines: dict[str, float] = {}
    """What linear models scored on its test split, when trained on the rows in hand."""
    test_rows: int | None = None
    interval: tuple[float, float] | None = None
    """Of its score on its own period."""
    flags: tuple[str, ...] = ()
    """What its own score showed to be wrong with it."""
    registered: str | None = None
    """When a pipeline last registered it as news."""
    staged: str | None = None
    """Why it did not go live then."""

    @property
    def blobs(self) -> list[str]:
        """Those that it names."""
        return list(filter(None, (self.fingerprints, self.reference)))

    def to_dict(self) -> dict[str, Any]:
        """The keys that were given, as they are stored."""
        return self.model_dump(mode="json", include=self.model_fields_set)
