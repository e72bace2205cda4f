"""How much a file may unpack to. A small file that expands hugely is refused before it has used up the memory."""

from pathlib import Path

from registry.errors import InputError
from registry.values.documents import MIB

LINE_LIMIT = 16 * MIB
DOCUMENT_LIMIT = 128 * MIB
"""The limit for JSON that is one value, and so has to be held whole."""
_FREE = 32 * MIB
_TIMES = 200


class Allowance:
    """Counts what a file has given so far."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.left = _FREE + _TIMES * path.stat().st_size

    def spend(self, size: int) -> None:
        """Take some bytes off, and raise if there were not that many."""
        self.left -= size
        if self.left < 0:
            raise self.exceeded()

    def exceeded(self) -> InputError:
        """The error for a file that is past its limit."""
        return InputError(
            f"{self.path} unpacks to more than the limit of {_TIMES} times its size. "
            "If that is as it should be, save it as plain CSV or JSON Lines."
        )
