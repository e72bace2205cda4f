"""An index as MLflow holds it: a model for each series, a version for each vector, an alias for each period.

MLflow gives every tag a line of a version's row. So a version has few, and one of them holds its details.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from registry.catalog.earlier_catalogs import EARLIER_TAGS, details_in_tags
from registry.catalog.records import ModelRecord, VersionRecord
from registry.errors import InputError, StoreError, some
from registry.values.documents import digest
from registry.values.evidence import Evidence
from registry.values.index import Index
from registry.values.period import Period
from registry.values.relabelling import SeriesRecord
from registry.values.version import Version

VECTOR_URI = "tvec://vectors/"
RUNS_URI = "tvec://runs/"
FORMAT_TAG = "time_vectors_format"
CHANGES_TAG = "changes"
LEDGER_TAG = "time_vectors_ledger"
FORMAT = "4"
DETAILS_TAG = "vector_details"
"""MLflow lists tags by name, so this one comes after those that people read."""
_DETAILS = {"base", "base_name", "variant", "retired", "created", "lineage", "run", "absent"}
OPTIONAL_TAGS = ("score", "status", "staged", "batches", *EARLIER_TAGS)
"""The tags of ours that a version lacks unless `tags_of` gives them."""
_LONGEST_TAG = 5000
_SHORT_LINEAGE = 200
STORED = "stored"
"""The key, in a tag's lineage, of the blob that holds the whole lineage."""
_FOR_PLANNING = ("parent", "follows", "amended", "compact_of")


def our_models(models: Iterable[ModelRecord]) -> list[ModelRecord]:
    """The models that a release of ours has written. One of a later format is refused."""
    found = [model for model in models if model.tags.keys() & {FORMAT_TAG, CHANGES_TAG, "revision"}]
    for model in found:
        if (number := model.tags.get(FORMAT_TAG, "")).isdecimal() and int(number) > int(FORMAT):
            raise StoreError(
                f"The model {model.name} has format {number}, and this release reads 1 to {FORMAT}. "
                "Upgrade time-vectors."
            )
    return found


def is_earlier(model: ModelRecord) -> bool:
    """Whether a model's last writer was a release for which MLflow was the authority."""
    return model.tags.get(FORMAT_TAG) != FORMAT


def changes_of(model: ModelRecord) -> int:
    """How many writes a model has had. A restored backup shows in a count that has gone down."""
    count = model.tags.get(CHANGES_TAG, "")
    return int(count) if count.isdecimal() else 0


def is_stored_apart(version: Version) -> bool:
    """Whether a version's lineage, which grows with the labels and the periods, is kept as a blob and not in a tag."""
    return STORED not in version.lineage and len(json.dumps(version.lineage)) > _SHORT_LINEAGE


def tags_of(version: Version) -> dict[str, str]:
    """A version as the tags of a model version."""
    shown = {"period": version.period, "score": _score(version), "status": _status(version)}
    shown |= {"staged": (version.origin.staged or "")[:1000], "batches": version.origin.batches[-1000:]}
    if is_stored_apart(version):
        short = {key: version.lineage[key] for key in _FOR_PLANNING if key in version.lineage}
        version = version.but(lineage=short | {STORED: digest(version.lineage)})
    tags = shown | {
        "domain": version.domain,
        "task": version.task,
        DETAILS_TAG: version.model_dump_json(include=_DETAILS),
    }
    return {tag: text for tag, text in tags.items() if text}


def version_in(record: VersionRecord) -> Version | None:
    """What a model version's tags say, if they still say a version. Its alias says whether it is current."""
    tags = record.tags
    if not record.source.startswith(VECTOR_URI):
        return None
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        details = json.loads(tags[DETAILS_TAG]) if DETAILS_TAG in tags else details_in_tags(tags, record.run)
        names = {name: tags[name] for name in ("domain", "task", "period")}
        own = {"vector": record.source.removeprefix(VECTOR_URI), "number": record.number}
        return Version.model_validate(details | names | own)
    return None


def is_same_place(tagged: Version | None, registered: Version) -> bool:
    """Whether a version's tags still name the series and the period that it was registered for."""
    return bool(tagged and (tagged.slot, tagged.name) == (registered.slot, registered.name))


def description_of(version: Version, server: str | None) -> str:
    """A version's period, and the Python that loads this very version. What may change is in its tags."""
    return f"{version.period}\n\n{_snippet(version, f'{version.period}@{version.vector[:12]}', server)}"


def model_description(version: Version, server: str | None) -> str:
    """What a series is, and the Python that loads its model for today."""
    return (
        f"Time vectors for the task {version.task}, on {version.base_name}. The alias named after a period marks its "
        f"current version: move it to promote or to roll back. Do not press Promote model: it copies a version to "
        "another model, and changes nothing that is served. To find the models that have a period, search for "
        f"`tags.period LIKE '%2018%'`.\n\n{_snippet(version, 'today', server)}"
    )


def with_aliases_listed(model: ModelRecord, index: Index) -> str:
    """A model's description, with a line that says which periods MLflow can load."""
    periods = [f"`{version.period}`" for series in index.series for version in index.current(series)]
    line = f"Load `models:/{model.name}@ALIAS` with one of: {some(periods[::-1], 60) or 'none yet'}."
    text, replaced = re.subn(r"Load `models:/.*@ALIAS` with one of: .*", lambda _: line, model.description)
    return text if replaced else f"{text}\n\n{line}"


def model_tags(versions: Iterable[Version]) -> dict[str, str]:
    """What a series is searched by."""
    listed = sorted(versions, key=lambda version: version.span)
    periods = ", ".join(version.period for version in listed if version.current)
    return {"domain": listed[0].domain, "task": listed[0].task, "period": periods[-_LONGEST_TAG:] or "none"}


def evidence_tag(evidence: SeriesRecord) -> tuple[str, str]:
    """Some evidence as a tag of its series' model."""
    summary = "Withdrawn." if isinstance(evidence, Evidence) and evidence.withdraws else evidence.summary[:1000]
    return f"{evidence.subject} {evidence.id[:6]}", f"{summary} Evidence {evidence.id}"


def evidence_in(tags: Mapping[str, str]) -> list[str]:
    """The ids of the evidence that a model's tags name. Other tags are the user's own."""
    found = (
        re.fullmatch(r"evidence\.([0-9a-f]{64})", tag) or re.search(r"Evidence ([0-9a-f]{64})$", value)
        for tag, value in tags.items()
    )
    return sorted(match[1] for match in found if match)


def is_period(alias: str) -> bool:
    """Whether an alias is named after a period. Others are the user's own."""
    with suppress(InputError):
        return Period.parse(alias).name == alias
    return False


def _score(version: Version) -> str | None:
    return None if version.score is None else f"{version.score:.1f} {version.origin.metric:.40}".strip()


def _status(version: Version) -> str:
    """A version's status tag. Being current is left to the alias, which a person can move in MLflow."""
    if version.retired:
        return "retired"
    is_staged = version.origin.staged and not version.current
    return version.absent or ("staged" if is_staged else "flagged" if version.flags else "")


def _snippet(version: Version, period: str, server: str | None) -> str:
    where = f"registry.Registry({json.dumps(server)})" if server else "registry"
    variant = f', variant="{version.variant}"' if version.variant else ""
    call = (
        f'{where}.resolve("{version.task}, {period}", domain="{version.domain}", base="{version.base_name}"{variant})'
    )
    return f"```python\nimport registry\nfound = {call}\n```"
