"""A journal in a folder or on S3: an object for each append, and a copy of all the earlier ones in one."""

import gzip
import json
import zlib
from collections.abc import Callable, Sequence
from contextlib import suppress

from pydantic import ValidationError

from pipelines.series.journal.entries import Entry
from pipelines.series.journal.state import State
from registry.errors import ConflictError, DamagedError, InputError
from registry.store.objects import Store
from registry.values.documents import RECORD_LIMIT, Document
from registry.values.version import author, now

FOLDER = "journal/"
_COPY = f"{FOLDER}copy.json.gz"
MOST_UNCOPIED = 16
"""How many entries, or batches, may lie beyond the copy of the earlier ones."""


class OvertakenError(ConflictError):
    """Another writer appended first. Its entries have been read, so the caller can decide again."""


class _Object(Document):
    entries: list[Entry]


class Journal:
    """A series' entries, and the state that they give. One that is not `writable` keeps its new entries in memory."""

    def __init__(self, store: Store, writable: bool) -> None:
        self.store = store
        self.writable = writable
        self.state = State()
        self._uncopied = 0
        # The copy only saves requests, so a damaged one is passed over.
        with suppress(OSError, EOFError, zlib.error, ValidationError):
            if data := store.read(_COPY, RECORD_LIMIT):
                self.state = State(_Object.model_validate_json(gzip.decompress(data)).entries)
        self.read_on()
        self._stored = len(self.state.entries)

    def read_on(self) -> bool:
        """Read the entries that have been appended since, and say whether there were any."""
        before = len(self.state.entries)
        while entries := self._read(key := _key(len(self.state.entries) + 1)):
            for entry in entries:
                if (entry.number, entry.previous, entry.hash) != (*self._next(), entry.content_hash()):
                    raise DamagedError(
                        f"{self.store}/{key} does not follow the entry before. Restore it from a backup."
                    )
                self.state.apply(entry)
            self._uncopied += len(entries)
        return len(self.state.entries) > before

    def has_grown(self) -> bool:
        """Whether the store has entries beyond those that it had at first."""
        return self.store.size(_key(self._stored + 1)) is not None

    def append(self, *entries: Entry) -> None:
        """Write some entries, all or none, under the next number."""
        first, previous = self._next()
        sealed: list[Entry] = []
        for number, entry in enumerate(entries, first):
            own = {"number": number, "previous": previous, "time": entry.time or now(), "by": entry.by or author()}
            previous = entry.model_copy(update=own).content_hash()
            sealed.append(entry.model_copy(update=own | {"hash": previous}))
        if sealed and self.writable and not self.store.create(_key(first), _bytes_of(sealed)):
            self.read_on()
            raise OvertakenError(f"Another command wrote to the journal in {self.store} first. Try again.")
        self._uncopied += len(sealed)
        for entry in sealed:
            self.state.apply(entry)

    def copy_if_due(self) -> None:
        """Bring the copy up to date, if it is far behind. The caller holds the store's lock."""
        if self.writable and self._uncopied >= MOST_UNCOPIED:
            self.store.write(_COPY, gzip.compress(_bytes_of(self.state.entries), 1))
            self._uncopied = 0

    def erase_notes(self, is_unwanted: Callable[[str], bool]) -> None:
        """Blank some notes, wherever they are stored. The caller holds the store's lock."""
        if not any(entry.note and is_unwanted(entry.note) for entry in self.state.entries):
            return
        self.store.delete(_COPY)
        erased: list[Entry] = []
        while entries := self._read(key := _key(len(erased) + 1)):
            blanked = [e.model_copy(update={"note": None}) if e.note and is_unwanted(e.note) else e for e in entries]
            if blanked != entries:
                self.store.write(key, _bytes_of(blanked))
            erased += blanked
        self.state = State(erased)
        self._uncopied = len(erased)

    def _next(self) -> tuple[int, str]:
        entries = self.state.entries
        return len(entries) + 1, entries[-1].hash if entries else ""

    def _read(self, key: str) -> list[Entry]:
        if (data := self.store.read(key, _Object.limit)) is None:
            return []
        try:
            return _Object.parse(data, f"{self.store}/{key}").entries
        except InputError as error:
            raise DamagedError(f"{error} Restore it from a backup.") from None


def _key(number: int) -> str:
    return f"{FOLDER}{number:09}.json"


def _bytes_of(entries: Sequence[Entry]) -> bytes:
    fields = [{"kind": entry.kind, **entry.model_dump(mode="json", exclude_defaults=True)} for entry in entries]
    return json.dumps({"format": 1, "entries": fields}).encode()
