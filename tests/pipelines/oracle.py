"""Scores of any sum of a project's finetunes, from float64 weights and transformers' own losses."""

import json
import math

import torch
from sklearn.metrics import f1_score

from tests import tiny


def rows(project, entry, period, split="test"):
    return [json.loads(line) for line in (project.splits(entry) / period / f"{split}.jsonl").read_text().splitlines()]


def model(project, *terms):
    """Each term is a weight and a folder such as `lm/2012`."""
    return tiny.summed(
        project.base, [(weight, project.outputs / "vectors" / folder) for weight, folder in terms]
    ).float()


@torch.no_grad()
def perplexity(source, texts):
    ids = torch.tensor([[1, *(tiny.WORDS.index(word) for word in row["text"].split())] for row in texts])
    return math.exp(source(input_ids=ids, labels=ids).loss)


@torch.no_grad()
def macro_f1(source, labelled):
    def loss(row, label):
        ids = [tiny.WORDS.index(word) for word in f"say : {row['text']} {label} </s>".split()]
        return source(input_ids=torch.tensor([ids]), labels=torch.tensor([[-100] * (len(ids) - 2) + ids[-2:]])).loss

    predicted = [min(("left", "right"), key=lambda label: loss(row, label)) for row in labelled]
    return 100 * f1_score([row["label"] for row in labelled], predicted, average="macro")


def delta(project, folder, part=""):
    base, tuned = (
        dict(tiny.load(path).named_parameters()) for path in (project.base, project.outputs / "vectors" / folder)
    )
    return torch.cat([(tuned[name].double() - base[name]).detach().flatten() for name in base if part in name])
