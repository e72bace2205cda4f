"""How a version came to be. It is stored, and shown to programs, as a dict; this is the typed view of that."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from pydantic import ConfigDict

from registry.values.documents import Value

EARLIER_KEYS = {"pace": "lr_scale", "stands_for": "replaces", "standing": "lineage"}
_CURVE_POINTS = 100
_BINS = 25
"""How many bins of confidence there are while the doubt, `1 - confidence`, falls by a factor of e."""


class Profile(Value):
    """What a classifier said of some rows, summed up so that nothing can be learnt of any one text."""

    model_config = ConfigDict(extra="ignore")

    rows: int
    accuracy: float | None = None
    """The accuracy, in percent."""
    temperature: float = 1
    """What the logits are divided by, so that confidence matches accuracy."""
    confidence: float = 0
    """The mean probability of the chosen label at that temperature, in percent."""
    shares: dict[str, float] = {}
    """How often each label was chosen, in percent."""
    agreement: float | None = None
    """How closely the probabilities followed the true labels: 0 is chance."""
    calibration: tuple[tuple[float, int, int], ...] = ()
    """For each bin of confidence: its lower end, the number of rows, and how many of those were answered rightly."""

    @property
    def beyond_chance(self) -> float:
        """How far its accuracy lies from that of chance to that of no mistake, from 0 to 1."""
        chance = min(sum((share / 100) ** 2 for share in self.shares.values()), 0.99)
        return ((self.accuracy or 0) / 100 - chance) / (1 - chance)


def calibration_of(confidences: Iterable[float], right: Iterable[bool]) -> list[list[float]]:
    """A profile's `calibration`, from each row's confidence and whether its answer was right."""
    bins = defaultdict[float, list[bool]](list)
    for confidence, is_right in zip(confidences, right, strict=True):
        number = math.floor(-_BINS * math.log(max(1 - confidence, 1e-4)))
        bins[round(1 - math.exp(-number / _BINS), 6)].append(is_right)
    return [[start, len(answers), sum(answers)] for start, answers in sorted(bins.items())]


def present_keys(fields: Mapping[str, Any]) -> dict[str, Any]:
    """A lineage, or the record of a finetune, with the keys that this release reads."""
    return {EARLIER_KEYS.get(key, key): value for key, value in fields.items()}


def loss_at(step: int, losses: Sequence[float]) -> float:
    """The mean loss of the ten steps up to one, which is counted from 1."""
    return fmean(losses[max(step - 10, 0) : step])


def loss_curve(losses: Sequence[float]) -> tuple[tuple[int, float], ...]:
    """A lineage's `losses`, from those of every step. It ends at the last step."""
    steps = range(len(losses), 0, -max(math.ceil(len(losses) / _CURVE_POINTS), 1))
    points = ((step, loss_at(step, losses)) for step in reversed(steps))
    return tuple((step, float(f"{loss:.7g}")) for step, loss in points if math.isfinite(loss))


class Lineage(Value):
    """The keys of a version's `lineage`. Any may be absent, and one from a later release is passed over."""

    model_config = ConfigDict(extra="ignore", allow_inf_nan=True)

    parent: str | None = None
    """The id of the vector that its finetune started from. None if that was the base."""
    from_base: bool = False
    """Whether an imported vector was said to start from the base."""
    compact_of: str | None = None
    """For a compact form, the id of the exact vector."""
    follows: str | None = None
    """The earlier period's vector that an amended version descends from."""
    amended: bool = False
    replaces: tuple[str, ...] = ()
    """The vector that this one replaced, and the one that the next period started from."""
    rival: str | None = None
    """An earlier vector of its period that later rows may bring back."""
    batches: str = ""
    """The batches of its period that it has learnt from, as in "1, 4-9"."""
    checkpoint: str | None = None
    """For an imported vector, the folder or hub name that it was read from."""
    base_model: str | None = None
    job: str | None = None
    """A hash of all that decided the finetune, if it was trained here."""
    data_hash: str | None = None
    git_commit: str | None = None
    parameters: dict[str, Any] = {}
    """The finetune's settings, flat, as MLflow shows them."""
    settings: dict[str, Any] = {}
    """The finetune's settings, as the keys of a task in `params.yaml`."""
    examples: int | None = None
    seconds: float | None = None
    losses: tuple[tuple[int, float], ...] = ()
    """Up to a hundred points of the loss curve, each a step and the mean loss of the ten steps up to it."""
    rows: int | None = None
    """How many rows of its period it has learnt from."""
    label_rows: dict[str, int] = {}
    """How many rows of each label the vector has learnt from."""
    lr_scale: float = 1
    """What the learning rate was multiplied by, because the period is thin."""
    profile: Profile | None = None
    """The profile of the vector alone, on the held-out rows of its period."""
    metric: str = ""
    scores: dict[str, float] = {}
    """The vector's score on the test split of each period."""
    baselines: dict[str, float] = {}
    """What linear models scored on its test split, when trained on the rows in hand."""
    baseline_lead: tuple[float, float] | None = None
    """The 95% interval of the best of those scores, less its own."""
    test_rows: int | None = None
    interval: tuple[float, float] | None = None
    """The interval of the vector's score on its own period."""
    flags: tuple[str, ...] = ()
    """What the vector's own score showed to be wrong with it."""
    registered: str | None = None
    """When a pipeline last registered it. Nothing is decided by the time."""
    staged: str | None = None
    """Why the gate keeps the version out."""
    withdrawn: str | None = None
    """Why the version was retired, if no person did that."""

    @property
    def metrics(self) -> dict[str, float]:
        """The scores, as a run names them."""
        return {f"{self.metric}/{period}": score for period, score in self.scores.items()}

    def to_dict(self) -> dict[str, Any]:
        """The keys that were given, as they are stored."""
        return self.model_dump(mode="json", include=self.model_fields_set)
