"""Fit a classification head to an encoder's features, by logistic regression."""

from collections.abc import Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from registry.tasks.bootstrap import Estimate
from registry.tasks.comparison import mean_draws, outcome
from registry.tasks.examples import Example
from registry.tasks.labelled import Labelled
from registry.values.display import LEAST_TO_COMPARE
from registry.weights.tensor import Array

_PENALTY_FOR_NEW_LABELS = 1 / 3
_PENALTIES = (1, 1 / 4, 4)
"""The weights of the squared norm that a refit tries, for features whose spread is 1. The first is the default."""
_DECAYS = (1, 0.5, 0.1)
"""The weights that a refit tries for a row, as a share of the next period's rows. The first is the default."""
_LEAST_WEIGHT = 0.05
"""No row counts for less, so that a label which only old rows have is not forgotten."""
_BIAS_INPUT = 3
"""The constant feature that stands for the bias. Being larger than the others, it is penalised less."""


class Embedded(NamedTuple):
    """Some examples, with what the encoder gives the head for each."""

    examples: Sequence[Example]
    features: torch.Tensor
    truth: Array
    """For each example and label, whether the example has the label."""

    @property
    def weights(self) -> torch.Tensor:
        """The weight of each example's loss."""
        return torch.tensor([example.weight for example in self.examples]).float()

    def logits(self, head: torch.Tensor) -> torch.Tensor:
        """What a head says of each example. A head's last column is its bias."""
        return pad(self.features, (0, 1), value=1) @ head.T


def with_new_labels(kind: Labelled, head: torch.Tensor, is_new: torch.Tensor, train: Embedded) -> torch.Tensor:
    """A head in which only the rows of the new labels are fitted.

    A new label starts as the mix of old ones that its texts were taken for, so a label that was merely renamed starts
    from its old row.
    """
    head = head.clone()
    if not is_new.all():
        taken_for = torch.tensor(train.truth).float()[:, is_new].T @ train.logits(head[~is_new]).softmax(1) + 1e-3
        head[is_new] = taken_for / taken_for.sum(1, keepdim=True) @ head[~is_new]
    return _fitted(kind, head, is_new, train, train.weights, _PENALTY_FOR_NEW_LABELS)


def refitted(
    kind: Labelled, train: Embedded, ages: Sequence[int], validation: Embedded | None, own: torch.Tensor | None = None
) -> torch.Tensor:
    """A head that is fitted from zero, on rows that are so many periods old.

    The default penalty and decay give way only to a pair that makes clearly fewer mistakes on the validation rows. So
    does the result, to the finetune's `own` head, as when labels have changed their meaning.
    """
    labels = train.truth.shape[1]
    zeros = torch.zeros(labels, train.features.shape[1] + 1)
    every_label = torch.ones(labels, dtype=torch.bool)

    def fit(penalty: float, decay: float) -> torch.Tensor:
        weights = train.weights * (decay ** torch.tensor(ages).float()).clamp(min=_LEAST_WEIGHT)
        return _fitted(kind, zeros, every_label, train, weights / weights.mean(), penalty)

    default, *others = product(_PENALTIES, _DECAYS if any(ages) else _DECAYS[:1])
    best = fit(*default)
    # To mend fewer rows than this can never be a clear gain.
    if validation is None or np.count_nonzero(_mistakes(kind, best, validation)) < 3:
        return best
    if len(validation.examples) >= LEAST_TO_COMPARE:
        best = _clearly_better(kind, best, [fit(penalty, decay) for penalty, decay in others], validation)
    return best if own is None else _clearly_better(kind, best, [own], validation)


def _clearly_better(kind: Labelled, head: torch.Tensor, rivals: list[torch.Tensor], rows: Embedded) -> torch.Tensor:
    """The rival whose gain over a head is surest, or that head if no gain is clear."""
    mistakes = _mistakes(kind, head, rows)
    gains = [mean_draws(mistakes - _mistakes(kind, rival, rows)) for rival in rivals]
    surest = max(range(len(rivals)), key=lambda number: Estimate.of(gains[number]).low)
    return rivals[surest] if outcome(gains[surest]) == "better" else head


def _mistakes(kind: Labelled, head: torch.Tensor, rows: Embedded) -> Array:
    """For each example, its weight times the number of labels that a head gets wrong."""
    wrong = kind.chosen(rows.logits(head).numpy()) != rows.truth
    return np.asarray(wrong.sum(1) * rows.weights.numpy())


@torch.enable_grad()
def _fitted(
    kind: Labelled, head: torch.Tensor, is_free: torch.Tensor, train: Embedded, weights: torch.Tensor, penalty: float
) -> torch.Tensor:
    """The head after a penalised change to its free rows."""
    centre = train.features.mean(0)
    # An untrained encoder can give all texts nearly the same features, and a head that told them apart would be huge.
    spread = (train.features - centre).norm(dim=1).mean().maximum(centre.norm() / 4)
    scaled = pad((train.features - centre) / spread, (0, 1), value=_BIAS_INPUT)
    start = train.logits(head)
    targets = torch.tensor([example.target for example in train.examples])
    change = torch.zeros_like(head[is_free], requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=60, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        logits = start.index_add(1, is_free.nonzero()[:, 0], scaled @ change.T)
        loss = (weights @ kind.head_losses(logits, targets) + penalty * change.square().sum() / 2) / len(weights)
        loss.backward()
        return loss

    optimizer.step(objective)
    slopes = change.detach()[:, :-1] / spread
    biases = _BIAS_INPUT * change.detach()[:, -1] - slopes @ centre
    return head.index_add(0, is_free.nonzero()[:, 0], torch.column_stack([slopes, biases]))
