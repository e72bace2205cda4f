"""Splitting a large table."""

import random
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import process


def split(work: Path) -> Iterator[str]:
    """Time and memory of `tvec split` on a synthetic CSV."""
    generator = random.Random(0)
    phrases = [" ".join(f"w{generator.randrange(9999)}" for _ in range(8)) for _ in range(10_007)]
    for millions in (1, 5):
        with (work / "data.csv").open("w") as file:
            file.write("date,text,label\n")
            for n in range(millions * 10**6):
                date = f"{2010 + n % 11}-{1 + n % 12:02}-{1 + n % 23:02}"
                file.write(f"{date},{n} {phrases[n % 10_007]} {phrases[n % 997]},{n % 3}\n")
        yield f"{millions} million rows: {process('tvec', 'split', work / 'data.csv', '--out', work / 'splits')}"
