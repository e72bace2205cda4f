"""How a head that knows several labels answers once they are merged."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from pipelines.evidence.inputs import registered
from pipelines.scoring.series import alone
from pipelines.series.opened import OpenSeries
from registry.tasks.labelled import Labelled
from registry.tasks.model import spec_of
from registry.values.labels import Blend, LabelMap, same_label
from registry.weights.merge.heads import even_blend, relabelled
from registry.weights.tensor import Array


def blends_for(series: OpenSeries, changes: LabelMap) -> dict[str, Blend]:
    """A blend for each new set of merged labels that some head has, fitted on the newest such head's logits."""
    assert isinstance(series.kind, Labelled)
    study = replace(registered(series.backend, series.query), changes=LabelMap())
    done = [blend.by_label.keys() for blend in changes.blends.values()]
    blends = {}
    for version in reversed(series.current):
        labels = spec_of(series.backend.objects.open(version.vector)).labels
        for name in changes.present(labels):
            members = [label for label in labels if changes.name(label) == name]
            if len(members) < 2 or set(map(same_label, members)) in done:
                continue
            if held_out := series.rows().splits.held_out(version.period):
                logits = np.concatenate([study.logits(alone(version), sample) for sample in held_out])
            else:  # Without rows, those of a typical head stand in: one label is well ahead of the others.
                ahead = np.eye(len(labels)).repeat(20, axis=0)
                logits = 6 * ahead - 3 + np.random.default_rng(0).normal(size=ahead.shape)
            blend = _fitted(series.kind, labels, members, logits)
            blends[" + ".join(blend.weights)] = blend
            done.append(blend.weights.keys())
    return blends


def _fitted(task: Labelled, labels: Sequence[str], members: Sequence[str], logits: Array) -> Blend:
    """The blend that comes closest to adding the members' probabilities, which no linear head does exactly."""
    from scipy.optimize import minimize

    keys = list(map(same_label, members))
    start = even_blend(members)
    names = dict.fromkeys(keys, members[0])
    chances = task.probabilities(logits)
    order = [same_label(label) for label in LabelMap(names=names).present(labels)]
    owners = [names.get(same_label(label), label) for label in labels]
    wanted = (chances @ np.equal.outer(list(map(same_label, owners)), order)).clip(max=1)
    even = np.array([*start.weights.values(), start.shift])

    def blend(numbers: Array) -> Blend:
        return Blend(weights=dict(zip(keys, numbers[:-1].round(12).tolist(), strict=True)), shift=float(numbers[-1]))

    def loss(numbers: Array) -> float:
        merged = relabelled(logits.T, labels, LabelMap(names=names, blends={members[0]: blend(numbers)}), constant=True)
        return float(
            0.1 * np.square(numbers - even).sum()
            - task.log_likelihood(np.array([merged[key] for key in order]).T, wanted).sum()
        )

    return blend(minimize(loss, even, options={"eps": 1e-5}).x.round(4))
