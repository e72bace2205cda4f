"""Fit texts to a model's length, and group them into passes. None of this needs torch."""

from collections.abc import Callable, Sequence

from registry.data.tables.fields import COLUMN_BREAK

TOKENS_PER_PASS = 2048
CHARACTERS_PER_TOKEN = 32
"""More than any real token has. Text beyond that is cut before it is tokenised."""


def with_shared_room(text: str, room: int, count_tokens: Callable[[str], int]) -> str:
    """A text whose columns fit `room` tokens together, each on its own line. The longest columns are cut first."""
    if COLUMN_BREAK not in text:
        return text
    columns = [column[: CHARACTERS_PER_TOKEN * room] for column in text.split(COLUMN_BREAK)]
    lengths = list(map(count_tokens, columns))
    left = room - (len(columns) - 1) * count_tokens("\n")
    for done, number in enumerate(sorted(range(len(columns)), key=lengths.__getitem__)):
        share = max(left // (len(columns) - done), 0)
        length = lengths[number]
        while length > share and columns[number]:
            columns[number] = columns[number][: len(columns[number]) * share // length]
            length = count_tokens(columns[number])
        left -= length
    return "\n".join(columns)


def batches(lengths: Sequence[int], tokens: int = TOKENS_PER_PASS, padding: int | None = None) -> list[list[int]]:
    """Positions grouped by length. A group of several has up to `tokens` in all, of which up to `padding` are that."""
    groups: list[list[int]] = []
    padded = 0
    for number in sorted(range(len(lengths)), key=lambda number: -lengths[number]):
        width = lengths[groups[-1][0]] if groups else 0
        padded += width - lengths[number]
        if groups and (len(groups[-1]) + 1) * width <= tokens and (padding is None or padded <= padding):
            groups[-1].append(number)
        else:
            groups.append([number])
            padded = 0
    return groups
