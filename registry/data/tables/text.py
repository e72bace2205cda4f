"""The lines of a text file, which may be compressed."""

import bz2
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import zstandard

from registry.data.tables.limits import LINE_LIMIT, Allowance
from registry.errors import InputError, gist, some
from registry.values.documents import MIB


def unpacked_name(path: Path) -> str:
    """A file's name in lower case, without the ending of its compression."""
    return (path.stem if path.suffix.lower() in _OPENERS else path.name).lower()


def lines_of(path: Path, encoding: str, longest: int = LINE_LIMIT) -> Iterator[str]:
    """Each line, with its line end as it is."""
    allowance = Allowance(path)
    opener = _OPENERS.get(path.suffix.lower(), _plain)
    try:
        with io.TextIOWrapper(opener(path), encoding, newline="") as file:
            while line := file.readline(longest):
                size = len(line)
                allowance.left -= size + 8
                if size == longest:
                    raise InputError(f"{path} has a line longer than the limit of {longest // MIB} MiB.")
                if allowance.left < 0:
                    raise allowance.exceeded()
                yield line
    except (UnicodeError, LookupError):
        raise InputError(
            f"{path} is not {encoding.removesuffix('-sig')} text. Save it as UTF-8, or name its encoding "
            "with --encoding or `data.encoding`."
        ) from None
    except (EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, zstandard.ZstdError) as error:
        if path.suffix.lower() not in _OPENERS:
            raise
        raise InputError(f"{path} is truncated, or is not compressed as its name says: {gist(error)}") from None


def _plain(path: Path) -> IO[bytes]:
    return path.open("rb")


def _zip(path: Path) -> IO[bytes]:
    with zipfile.ZipFile(path) as archive:
        files = [i for i in archive.infolist() if not i.is_dir() and not i.filename.startswith(("__MACOSX/", "."))]
        if len(files) != 1 or files[0].flag_bits & 1 or files[0].filename.lower().endswith((".xlsx", ".parquet")):
            held = some(file.filename for file in files) or "nothing"
            raise InputError(f"{path} holds {held}, and only one plain CSV or JSON file is read in place. Unzip it.")
        return archive.open(files[0])


class _Zstd(io.RawIOBase):
    """The library's own reader takes a file that was cut off for a shorter one."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        self._frame = self._new_frame()
        self._ready = memoryview(b"")

    @staticmethod
    def _new_frame() -> Any:
        return zstandard.ZstdDecompressor(max_window_size=1 << 31).decompressobj()  # As Reddit's dumps need.

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        while not self._ready:
            if not (packed := (self._frame.eof and self._frame.unused_data) or self._file.read(1024)):
                if not self._frame.eof:
                    raise EOFError("It ends within a frame.")
                return 0
            self._frame = self._new_frame() if self._frame.eof else self._frame
            self._ready = memoryview(self._frame.decompress(packed))
        count = min(len(buffer), len(self._ready))
        buffer[:count] = self._ready[:count]
        self._ready = self._ready[count:]
        return count

    def close(self) -> None:
        self._file.close()
        super().close()


_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": lambda path: io.BufferedReader(_Zstd(path)),
    ".zip": _zip,
}
