"""Streaming the parts of a JSON file that is too large to load, gzipped or not."""

import codecs
import gzip
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import ijson

from engine.errors import InputError, first_line
from engine.progress import Progress

MAX_UNPACKED_GIB = 64

_GZIP_MAGIC = b"\x1f\x8b"
_CHUNK_BYTES = 1 << 16
_VALUES_A_REPORT = 1000
_SHORT_VALUE_BYTES = 1 << 20
_LONGEST_VALUE_MIB = 64
_BACKSLASH = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})?')
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(1, 32)), b" " * 31)
_NOT_FINITE = re.compile(r'(": ?)-?(?:inf|nan|NaN|Infinity)(?=\s*(?:[,}]|$))')


class _Mended:
    """Profilers write `inf`, `nan`, bytes that are not UTF-8, and unescaped line breaks and Windows paths."""

    def __init__(self, file: IO[bytes] | gzip.GzipFile, path: Path) -> None:
        self._file, self._path, self._held = file, path, ""
        is_wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        file.seek(0)
        self._decoder = codecs.getincrementaldecoder("utf-16" if is_wide else "utf-8-sig")("replace")

    def read(self, size: int) -> bytes:
        """Up to a comma, so that no value is split between two reads."""
        text = ""
        while size and not text:
            raw = self._file.read(size)
            self._held += self._decoder.decode(raw, final=not raw)
            cut = self._held.rfind(",") + 1 if raw else len(self._held)
            text, self._held = self._held[:cut], self._held[cut:]
            if len(self._held) > _LONGEST_VALUE_MIB << 20 or self._file.tell() > MAX_UNPACKED_GIB << 30:
                limits = f"{MAX_UNPACKED_GIB} GiB, or {_LONGEST_VALUE_MIB} MiB in one value"
                raise InputError(f"{self._path}: unpacks to more than the limit of {limits}; record fewer steps")
            if not raw:
                break
        if "\\" in text:
            text = _BACKSLASH.sub(lambda found: found[0] if found[1] else "\\\\", text)
        return _NOT_FINITE.sub(r"\1null", text).encode().translate(_CONTROLS_TO_SPACES)


@contextmanager
def _opened(path: Path) -> Iterator[tuple[IO[bytes], _Mended]]:
    try:
        with path.open("rb") as raw:
            is_packed = raw.read(2) == _GZIP_MAGIC
            raw.seek(0)
            yield raw, _Mended(gzip.GzipFile(fileobj=raw) if is_packed else raw, path)
    except (ijson.JSONError, EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(
            f"{path}: is cut short or damaged ({first_line(error)}); copy it again, or record it again without "
            "with_stack, and let the program end"
        ) from None


def opening(path: Path) -> str:
    """The start of its text."""
    with _opened(path) as (_, source):
        return source.read(_CHUNK_BYTES).decode().lstrip()


def first_value(path: Path, key: str) -> Any:
    """A short one, or None. It may come last or never, and searching is ten times as fast as parsing."""
    pattern = re.compile(rf'"{key}"\s*:\s*'.encode())
    with _opened(path) as (_, source):
        while chunk := source.read(_CHUNK_BYTES):
            if found := pattern.search(chunk):
                with suppress(ValueError, RecursionError):
                    text = chunk[found.end() :] + source.read(_SHORT_VALUE_BYTES)
                    return json.JSONDecoder().raw_decode(text.decode())[0]
    return None


def streamed(path: Path, prefix: str, progress: Progress) -> Iterator[Any]:
    """The values at one of ijson's prefixes, such as `events.item`. A fraction is a `Decimal`."""
    with _opened(path) as (raw, source):
        size = path.stat().st_size
        for number, value in enumerate(ijson.items(source, prefix, buf_size=_CHUNK_BYTES)):
            if number % _VALUES_A_REPORT == 0:
                progress("Reading, in MB", raw.tell() // 10**6, size // 10**6)
            yield value
