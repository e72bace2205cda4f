"""The hashes of rows and words that release 0.3 kept with its versions."""

from base64 import b64decode
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from registry.errors import DamagedError
from registry.store.objects import Store
from registry.values.documents import parse_json
from registry.values.lineage import calibration_of
from registry.values.version import Version

_PRIVATE_BLOBS = ("fingerprints", "reference")
_FINGERPRINT = np.dtype([("text_hash", "<u8"), ("answer", "<u4"), ("trained", "?")])
_SIGMOID_KINDS = ("multilabel",)


def private_blobs(versions: Iterable[Version]) -> list[str]:
    """The blobs with hashes of rows and words, which release 0.3 kept in the store."""
    return [version.lineage[key] for version in versions for key in _PRIVATE_BLOBS if version.lineage.get(key)]


def fingerprinted_rows(version: Version, store: Store) -> Any:
    """A version's fingerprints as the rows of a record, or None if it has none."""
    if not (fingerprints := _blob(version, "fingerprints", [store])):
        return None
    import pandas

    rows = pandas.DataFrame(np.frombuffer(b64decode(fingerprints["packed"]), _FINGERPRINT))
    labels = {xxh3_64_intdigest(label.encode()) >> 32: label for label in fingerprints["labels"]}
    return rows.assign(origin=rows["text_hash"], answer=rows["answer"].map(lambda code: labels.get(code, str(code))))


def public_lineage(version: Version, stores: Sequence[Store]) -> dict[str, Any]:
    """A version's lineage without hashes of its rows and words. What abstaining needs of its logits is summed up."""
    lineage = {key: value for key, value in version.lineage.items() if key not in _PRIVATE_BLOBS}
    if not lineage.get("profile"):
        return lineage
    profile = lineage["profile"] = {key: value for key, value in lineage["profile"].items() if key != "words"}
    reference = _blob(version, "reference", stores)
    for outputs in reference.get("outputs", ())[:1]:
        logits = np.frombuffer(b64decode(outputs["packed"]), "<f4").reshape(-1, len(outputs["labels"]))
        logits = logits[: len(reference["answers"])].astype(float)
        if version.origin.parameters.get("kind") in _SIGMOID_KINDS:
            said = logits > 0
            confidence = np.exp(-np.logaddexp(0, -np.abs(logits)).sum(1))
        else:
            said = logits == logits.max(1, keepdims=True)
            confidence = np.exp(logits.max(1) - np.logaddexp.reduce(logits, axis=1))
        labels = np.char.lower(outputs["labels"])
        answers = zip(said, reference["answers"], strict=True)
        right = [set(labels[marks]) == set(map(str.lower, answer)) for marks, answer in answers]
        lineage["profile"] = profile | {"calibration": calibration_of(confidence.tolist(), right)}
    return lineage


def _blob(version: Version, key: str, stores: Sequence[Store]) -> dict[str, Any]:
    """A version resolves without these blobs, so one that is lost counts as empty."""
    for store in stores if version.lineage.get(key) else ():
        with suppress(DamagedError):
            return parse_json(store.small_blob(version.lineage[key]), f"The {key} of {version.name}")
    return {}
