"""Real, dated rows to try things on."""

from pandas import DataFrame

from registry.data.sampling import sampled
from registry.data.sources import cve_feed
from registry.errors import InputError

WEAKNESSES = {
    "CWE-79": "script",
    "CWE-119": "memory",
    "CWE-20": "input",
    "CWE-200": "exposure",
    "CWE-89": "database",
    "CWE-22": "path",
    "CWE-352": "request",
    "CWE-287": "login",
}
"""A word for each of eight common kinds of weakness."""


def advisories(*years: int, rows: int = 300) -> DataFrame:
    """A sample of each year's security advisories, as `date`, `text` and `label`. It needs the `cve` extra.

    The descriptions are from MITRE's CVE list, and the analysts of NIST's NVD gave each its kind of weakness.
    """
    found = []
    for year in years:
        of_the_year = [
            row | {"date": row["date"][:10], "label": WEAKNESSES[row["label"]]}
            for _, row in cve_feed(str(year))
            if row["label"] in WEAKNESSES and row["date"].startswith(str(year))
        ]
        if not of_the_year:
            raise InputError(f"There are no advisories of {year!r:.40}. Choose years from 2008 to 2020.")
        found += sampled(of_the_year, rows)
    return DataFrame(found, columns=["date", "text", "label"])
