"""Fit a head's new rows to the encoder's features, before anything else is trained."""

from collections.abc import Sequence

import torch

from registry.tasks.base import Example
from registry.tasks.labelled import Labelled

_PENALTY = 1 / 3
"""On the squared norm of the change, for features whose spread is 1."""


@torch.enable_grad()
def fitted_rows(
    kind: Labelled, head: torch.Tensor, new: torch.Tensor, features: torch.Tensor, truth: torch.Tensor,
    examples: Sequence[Example],
) -> torch.Tensor:  # fmt: skip
    """The head, with its `new` rows fitted by logistic regression. Its last column is the bias.

    A new label starts as the mix of old ones that its texts were taken for, so a label that was merely renamed starts
    from its old row.
    """
    inputs, head = torch.nn.functional.pad(features, (0, 1), value=1), head.clone()
    if not new.all():
        taken_for = truth[:, new].T @ (inputs @ head[~new].T).softmax(1) + 1e-3
        head[new] = taken_for / taken_for.sum(1, keepdim=True) @ head[~new]
    centre = features.mean(0)
    # An untrained encoder can give all texts nearly the same features, and a head that told them apart would be huge.
    spread = (features - centre).norm(dim=1).mean().maximum(centre.norm() / 4)
    scaled = torch.nn.functional.pad((features - centre) / spread, (0, 1), value=3)
    start, weights = inputs @ head.T, torch.tensor([example.weight for example in examples]).float()
    change = torch.zeros_like(head[new], requires_grad=True)
    optimizer = torch.optim.LBFGS([change], max_iter=60, line_search_fn="strong_wolfe")

    def objective() -> torch.Tensor:
        optimizer.zero_grad()
        logits = start.index_add(1, new.nonzero()[:, 0], scaled @ change.T)
        loss = (weights @ kind.head_losses(logits, examples) + _PENALTY * change.square().sum() / 2) / len(examples)
        loss.backward()
        return loss

    optimizer.step(objective)
    slopes = change.detach()[:, :-1] / spread
    head[new] += torch.column_stack([slopes, 3 * change.detach()[:, -1] - slopes @ centre])
    return head
