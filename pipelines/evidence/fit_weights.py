"""Place a period among the trained ones by what its raw text looks like, and carry that to the task vectors."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipelines.data.samples import Sample
from pipelines.project.recipes import RECIPES
from pipelines.scoring.series import SeriesScorer, Terms, alone
from registry.files import read_json, write_json
from registry.planning import rules
from registry.planning.choices import Choices
from registry.tasks.model import spec_of
from registry.values.documents import digest
from registry.values.timeline import Timeline
from registry.values.version import Version
from registry.weights import geometry
from registry.weights.tensor import Array

APPROACHES = {
    "mixture": "lm loss of mixtures",
    "vote": "likeliest lm for each text",
    "geometry": "geometry of its lm vector",
}
_MOST_VECTORS = 8


class WeightFitter:
    """The closest task vectors that each have an `lm` vector. For language modelling, the two are the same."""

    def __init__(self, study: SeriesScorer, choices: Choices) -> None:
        self.is_lm = not study.kind.answer
        pairs: dict[str, tuple[Version, Version]] = {}
        for version in sorted(choices.vectors, key=lambda v: (v.span.distance(choices.period), v.span)):
            if (partner := version if self.is_lm else choices.lm.containing(version.span)) and len(
                pairs
            ) < _MOST_VECTORS:
                pairs.setdefault(partner.vector, (version, partner))
        ordered = sorted(pairs.values(), key=lambda pair: pair[0].span)
        self.vectors, partners = Timeline(version for version, _ in ordered), [partner for _, partner in ordered]
        self.language = (
            replace(study, vectors=Timeline(partners), spec=spec_of(study.scorer.objects.open(partners[0].vector)))
            if partners
            else study
        )
        self.own = None if self.is_lm else choices.lm.containing(choices.period)

    @property
    def approaches(self) -> list[str]:
        """Those that apply."""
        if len(self.vectors) < 2:
            return ["mixture"] if self.is_lm else []
        return [name for name in APPROACHES if name != "geometry" or self.own]

    def weights(self, approach: str, texts: Sample, budget: int) -> Array:
        """The weight of each vector, as one approach fits it to some texts."""
        weights: Array = getattr(self, f"_{approach}")(texts, budget)
        if self.is_lm and approach == "mixture":
            return weights
        # The size and the signs of a mixture of lm vectors say nothing about task vectors. Only its shares carry over.
        shares = np.maximum(weights, 0) if weights.max() > 0 else np.ones(len(weights))
        return np.asarray(shares / shares.sum())

    def terms(self, weights: Array, vectors: Sequence[Version] | None = None) -> Terms:
        """These weights as terms, of the task's vectors or of others."""
        return [rules.term(v, weight) for v, weight in zip(vectors or self.vectors, weights, strict=True) if weight]

    def _mixture(self, texts: Sample, budget: int) -> Array:
        ids = [version.vector for version in self.language.vectors]
        path = (
            self.language.scorer.cache
            / f"{digest(['mixture', ids, texts.id, budget, self.language.precision, RECIPES['sweeps']])}.json"
        )
        if not path.exists():
            from pipelines.evidence.mixture import fit_mixture

            write_json(path, {"weights": fit_mixture(self.language, texts, budget).tolist()})
        return np.array(read_json(path)["weights"])

    def _vote(self, texts: Sample, budget: int) -> Array:
        """The opening of a text is enough to vote on."""
        voters = Sample([{"text": row["text"][:400]} for row in texts.rows[: 4 * budget]])
        counts = np.array(self.language.counts((alone(version), voters) for version in self.language.vectors))
        return np.bincount(counts[:, counts[0, :, 1] > 0, 0].argmin(0), minlength=len(counts))

    def _geometry(self, texts: Sample, budget: int) -> Array:
        """The sum of the others, with no negative weight, that is closest to the period's own `lm` vector."""
        from scipy.optimize import nnls

        assert self.own
        products = geometry.total(
            self.language.gram([*self.language.vectors, self.own]).values(), len(self.vectors) + 1
        )
        values, directions = np.linalg.eigh(products)
        points = np.sqrt(np.maximum(values, 0))[:, None] * directions.T
        return np.asarray(nnls(points[:, :-1], points[:, -1])[0])
