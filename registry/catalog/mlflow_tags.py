"""An index as MLflow holds it: a model for each series, a version for each vector, an alias for each period.

MLflow gives every tag a line of a version's row. So a new model's versions have few, which is format 2. A model of
format 1 keeps its tags, which scripts and earlier releases read.
"""

import json
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress

from registry.catalog.records import ModelRecord, VersionRecord
from registry.errors import InputError, StoreError
from registry.values.documents import digest
from registry.values.evidence import Evidence
from registry.values.period import Period
from registry.values.relabelling import SeriesRecord
from registry.values.version import Version

VECTOR_URI, RUNS_URI = "tvec://vectors/", "tvec://runs/"
FORMAT_TAG, CHANGES_TAG = "time_vectors_format", "changes"
NEW_FORMAT = "2"
_DETAILS = {"base", "base_name", "variant", "retired", "created", "lineage", "run"}
_NAMING_TAGS = ("domain", "task", "period", "base", "base_id", "vector_id", "variant")
_LONGEST_TAG, _SHORT_LINEAGE = 5000, 200
STORED = "stored"
"""In a tag's lineage, the blob that holds all of it."""
_FOR_PLANNING = ("parent", "follows", "amended", "pace", "compact_of")


def is_compact(model: ModelRecord) -> bool:
    """Whether a model has format 2. One of a later format is refused."""
    found = model.tags.get(FORMAT_TAG, "")
    if found.isdecimal() and int(found) > int(NEW_FORMAT):
        raise StoreError(
            f"The model {model.name} has format {found}, and this release reads 1 and 2. Upgrade time-vectors."
        )
    return found == NEW_FORMAT or any("details" in v.tags and "vector_id" not in v.tags for v in model.versions[:5])


def changes_of(model: ModelRecord) -> int:
    """How many writes a model has had. A restored backup shows in a count that has gone down."""
    count = model.tags.get(CHANGES_TAG, "")
    return int(count) if count.isdecimal() else 0


def is_stored_apart(version: Version, compact: bool) -> bool:
    """Whether its lineage, which grows with the labels and the periods, is kept as a blob and not in a tag."""
    return STORED not in version.lineage and len(json.dumps(version.lineage)) > (
        _SHORT_LINEAGE if compact else _LONGEST_TAG
    )


def tags_of(version: Version, compact: bool) -> dict[str, str]:
    """A version as the tags of a model version."""
    names, shown = (
        {"domain": version.domain, "task": version.task},
        {"score": _score(version), "status": _status(version)},
    )
    if is_stored_apart(version, compact):
        short = {key: version.lineage[key] for key in _FOR_PLANNING if key in version.lineage}
        version = version.but(lineage=short | {STORED: digest(version.lineage)})
    if compact:
        details = version.model_dump_json(include=_DETAILS)
        return {
            "period": version.period,
            **{tag: text for tag, text in shown.items() if text},
            **names,
            "details": details,
        }
    return names | {
        "period": version.period,
        "base": version.base_name,
        "base_id": version.base,
        "vector_id": version.vector,
        "created": version.created,
        "retired": json.dumps(version.retired),
        "lineage": json.dumps(version.lineage),
        **({"variant": version.variant} if version.variant else {}),
        **({"run_id": version.run} if version.run else {}),
    }


def version_in(record: VersionRecord, compact: bool) -> Version | None:
    """What a model version's tags say, if they still say a version. Its alias says whether it is current."""
    tags = record.tags
    with suppress(KeyError, TypeError, ValueError, RecursionError):
        fields = {name: tags[name] for name in ("domain", "task", "period")}
        own = {"vector": record.source.removeprefix(VECTOR_URI), "number": record.number}
        if compact:
            return Version.model_validate(json.loads(tags["details"]) | fields | own)
        stored = {
            "base": tags["base_id"],
            "base_name": tags["base"],
            "variant": tags.get("variant"),
            "retired": tags.get("retired") == "true",
            "created": tags.get("created", ""),
            "lineage": json.loads(tags.get("lineage", "{}")),
            "run": tags.get("run_id") or record.run or None,
        }
        return Version.model_validate(fields | own | stored)
    return None


def was_edited(record: VersionRecord, said: Version | None, known: Version, compact: bool) -> bool:
    """Whether a model version's tags name something else than was registered, or have lost a part of it."""
    if said is None or (said.slot, said.name) != (known.slot, known.name):
        return True
    if compact:
        return False
    return not record.tags.keys() >= {"retired", "lineage"} or record.tags.get("vector_id") != known.vector


def stale_tags(record: VersionRecord, compact: bool) -> list[str]:
    """The tags of a model version that are ours, and that it should lack unless `tags_of` gives them."""
    return [tag for tag in (["score", "status"] if compact else [*_NAMING_TAGS, "run_id"]) if tag in record.tags]


def description_of(version: Version, server: str | None) -> str:
    """What a version is, and the Python that loads this very version."""
    summary = ", ".join(filter(None, (version.period, _score(version), _status(version))))
    return f"{summary}\n\n{_snippet(version, f'{version.period}@{version.vector[:12]}', server)}"


def is_our_description(text: str, listed: Version, server: str | None) -> bool:
    """Whether a description is empty, or one that was written for this version, and so has no words of the user's."""
    summary, _, rest = text.partition("\n\n")
    shape = rf"{listed.period}(, [-\d.]+( \w+)?)?(, (current|kept|retired|flagged)( but flagged)?)?"
    return not text or (bool(re.fullmatch(shape, summary)) and description_of(listed, server).endswith(f"\n\n{rest}"))


def model_description(version: Version, server: str | None) -> str:
    """What a series is, and the Python that loads its model for today."""
    return (
        f"Time vectors for the task {version.task}, on {version.base_name}. The alias named after a period marks its "
        f"current version: move it to promote or to roll back. Do not press Promote model: it copies a version to "
        "another model, and changes nothing that is served. To find the models that have a period, search for "
        f"`tags.period LIKE '%2018%'`.\n\n{_snippet(version, 'today', server)}"
    )


def model_tags(versions: Iterable[Version]) -> dict[str, str]:
    """What a series is searched by."""
    listed = sorted(versions, key=lambda version: version.span)
    periods = ", ".join(dict.fromkeys(version.period for version in listed if not version.retired))
    return {"domain": listed[0].domain, "task": listed[0].task, "period": periods[-_LONGEST_TAG:] or "none"}


def evidence_tag(evidence: SeriesRecord, compact: bool) -> tuple[str, str]:
    """Some evidence as a tag of its series' model."""
    summary = "Withdrawn." if isinstance(evidence, Evidence) and evidence.withdraws else evidence.summary[:1000]
    if compact:
        return f"{evidence.subject} {evidence.id[:6]}", f"{summary} Evidence {evidence.id}"
    return f"evidence.{evidence.id}", summary


def evidence_in(tags: Mapping[str, str]) -> list[str]:
    """The ids of the evidence that a model's tags name. Other tags are the user's own."""
    found = (
        re.fullmatch(r"evidence\.([0-9a-f]{64})", tag) or re.search(r"Evidence ([0-9a-f]{64})$", value)
        for tag, value in tags.items()
    )
    return sorted(match[1] for match in found if match)


def period_aliases(model: ModelRecord) -> dict[str, int]:
    """The aliases that are named after a period. Others are the user's own."""
    return {alias: number for alias, number in model.aliases.items() if _is_period(alias)}


def _is_period(alias: str) -> bool:
    with suppress(InputError):
        return Period.parse(alias).name == alias
    return False


def _score(version: Version) -> str | None:
    return None if version.score is None else f"{version.score:.1f} {version.origin.metric:.40}".strip()


def _status(version: Version) -> str:
    """Whether it is current is left to its alias, which can be moved in MLflow without our knowing."""
    return "retired" if version.retired else "flagged" * bool(version.flags)


def _snippet(version: Version, period: str, server: str | None) -> str:
    where = f"registry.Registry({json.dumps(server)})" if server else "registry"
    variant = f', variant="{version.variant}"' if version.variant else ""
    call = (
        f'{where}.resolve("{version.task}, {period}", domain="{version.domain}", base="{version.base_name}"{variant})'
    )
    return f"```python\nimport registry\nfound = {call}\n```"
