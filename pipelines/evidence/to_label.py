"""Which rows to label next."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from registry.data.sampling import is_held_out, text_hash
from registry.data.sources import Source, parts
from registry.data.tables.cells import ABSENT, cell_in
from registry.data.tables.fields import Several, names_of, text_in
from registry.weights.tensor import Array


def worth_labelling(texts: Sequence[str], sure: Array, count: int) -> list[str]:
    """The texts of which the model is least sure, and a fifth taken at random. `texts` are in random order.

    The random ones are those that training will hold out, so the choice biases no later score.
    """
    random = [text for text in texts if is_held_out(text)]
    doubtful = [texts[number] for number in np.argsort(sure, kind="stable") if not is_held_out(texts[number])]
    return [*random[: count // 5], *doubtful, *random[count // 5 :]][:count]


def rows_with(source: Source, texts: Sequence[str]) -> list[dict[str, Any]]:
    """The source's own rows for these texts, with all their columns, and an empty one for the label."""
    columns = source.data.columns
    wanted = {text_hash(text): dict[str, Any]() for text in texts}
    for part in parts(source, names_of(columns.text), dated=False):
        for record in (record for batch in part.batches for record in batch.records()):
            text = text_in(Several((name, cell_in(record.cells, name)) for name in names_of(columns.text)))
            if text and text_hash(text) in wanted:
                added = dict.fromkeys(names_of(columns.label)) | (
                    {columns.date: part.period.name} if part.period else {}
                )
                wanted[text_hash(text)] = record.cells | {
                    n: v for n, v in added.items() if cell_in(record.cells, n) is ABSENT
                }
    return list(filter(None, wanted.values()))
