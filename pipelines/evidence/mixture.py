"""The mixture of `lm` vectors under which some text is likeliest, by gradient descent on its weights.

The slope along a weight is the inner product of the loss's gradient with that vector, so one backward pass gives
the slopes of all.
"""

import random
from collections.abc import Sequence

import numpy as np
import torch
from tqdm import trange

from pipelines.data.samples import Sample
from pipelines.project.params import Precision
from pipelines.scoring.series import SeriesScorer, alone
from pipelines.training.precision import autocast
from registry.planning.rules import term
from registry.tasks.base import Example
from registry.tasks.model import TaskModel
from registry.tasks.runner import batches
from registry.weights.merge.layout import Merge, Part
from registry.weights.tensor import Array

_BATCH = 16
_SHARE_RATE, _SIZE_RATE = 0.15, 0.05


def fit_mixture(language: SeriesScorer, texts: Sample, steps: int) -> Array:
    """The weights of the `lm` vectors under which the texts are likeliest.

    Starts from equal shares, so it knows nothing of the calendar.

    The loss is far steeper in the mixture's overall size than in its shares, so each has its own step length.
    """
    vectors, scorer = language.vectors, language.scorer
    merges = [Merge([Part(scorer.objects.open(version.vector))]) for version in vectors]
    examples = language.kind.examples(language.model(alone(vectors[0])), texts.rows)
    shuffler = random.Random(0)
    shares, size = np.full(len(vectors), 1 / len(vectors)), 1.0
    momentum, squares = np.zeros(len(vectors) + 1), np.zeros(2)
    for step in trange(steps if examples else 0, desc="Fitting", leave=False):
        model = language.model([term(v, w) for v, w in zip(vectors, size * shares, strict=True)])
        along = slopes(model, merges, shuffler.sample(examples, min(_BATCH, len(examples))), language.precision)
        slope = np.append(along - along.mean(), shares @ along)
        momentum = (momentum + slope) / 2
        squares += (slope[:-1] @ slope[:-1], slope[-1] ** 2)
        typical, decay = np.sqrt(squares / (step + 1)) + 1e-12, 1 - step / steps
        shares = shares - _SHARE_RATE * decay * momentum[:-1] / typical[0]
        size -= _SIZE_RATE * decay * momentum[-1] / typical[1]
    return np.asarray(np.round(size * shares, 3))


def slopes(model: TaskModel, merges: Sequence[Merge], examples: Sequence[Example], precision: Precision) -> Array:
    """The slope of the mean loss for each token, along each merge's delta."""
    runner, deltas = model.runner, [merge.deltas() for merge in merges]
    parameters = {
        name: p for name, p in runner.model.named_parameters(remove_duplicate=False) if any(name in d for d in deltas)
    }
    found = np.zeros(len(merges))
    try:
        for parameter in parameters.values():
            parameter.requires_grad_(True)
        for batch in batches([example.length for example in examples]) if parameters else ():
            with autocast(precision):
                loss = model.kind.losses(model, [examples[number] for number in batch]).sum()
            loss.backward()
        for name, parameter in parameters.items():
            if parameter.grad is None:
                continue
            gradient = parameter.grad.float()
            for number, (merge, delta) in enumerate(zip(merges, deltas, strict=True)):
                if name in delta and merge.lead.manifest.stored.get(name):
                    found[number] += float((gradient * torch.from_numpy(delta[name].whole()).to(gradient)).sum())
                elif name in delta:
                    left, right = (torch.from_numpy(factor).to(gradient) for factor in merge.tensors[name].factors())
                    found[number] += float((left.T @ gradient * right).sum())
    finally:
        runner.model.requires_grad_(False).zero_grad()
    return found / sum(len(example.target) for example in examples)
