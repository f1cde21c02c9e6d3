"""A sweep's file, which is whole JSON after every point although a point only ever adds a line to it."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout

from engine.errors import InputError, MachineError
from engine.files import read_text, write_atomically
from engine.stored import MAX_FILE_MIB, parse_stored
from engine.sweep.schema import FORMAT, Point, Sweep

_OPENING, _CLOSING = ',"points":[\n', "]}\n"


def load_sweep(path: str | os.PathLike[str]) -> Sweep:
    """Open a saved sweep, finished or not, with its points in order. Raises `InputError` if the file is not one."""
    sweep = parse_stored(_mended(read_text(Path(path), MAX_FILE_MIB)), Path(path), Sweep, "sweep", FORMAT)
    sweep.points.sort(key=lambda point: point.index)
    return sweep


def _mended(text: str) -> str:
    """A write that a kill or a full disk cut short spoils only the last line."""
    head, opening, rest = text.partition(_OPENING)
    if not opening or "\n" in head or rest.rstrip().endswith("\n]}"):
        return text
    *whole, last = rest.rstrip().split("\n")
    try:
        Point.model_validate_json(last.removeprefix(","))
    except ValueError:
        last = ""
    return "".join((head, opening, *whole, last, _CLOSING))


class Journal:
    def __init__(self, path: Path, file: BinaryIO, sweep: Sweep) -> None:
        self._path, self._file, self.sweep = path, file, sweep

    def add(self, point: Point) -> None:
        line = memoryview((_line(point, is_first=not self.sweep.points) + _CLOSING).encode())
        with _saving(self._path):
            self._file.seek(-len(_CLOSING), os.SEEK_END)
            while line:
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())
        self.sweep.points.append(point)


@contextmanager
def open_journal(path: Path, fresh: Sweep) -> Iterator[Journal]:
    """Continues the file if it is of the same sweep, and refuses any other that has something in it."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is not a regular file, which a sweep needs to resume from; choose another --out")
    with ExitStack() as stack:
        with _saving(path):
            stack.enter_context(_locked(path))
            sweep = _earlier(path, fresh) if path.exists() and path.stat().st_size else fresh
            head = sweep.model_dump_json(exclude={"points"}, ensure_ascii=True).removesuffix("}")
            lines = (_line(point, is_first=not place) for place, point in enumerate(sweep.points))
            write_atomically(path, "".join((head, _OPENING, *lines, _CLOSING)).encode())
            file = stack.enter_context(path.open("r+b", buffering=0))
        yield Journal(path, file, sweep)


def _earlier(path: Path, fresh: Sweep) -> Sweep:
    try:
        earlier = load_sweep(path)
    except InputError as error:
        raise InputError(f"{error}; it was left as it is, so delete it or choose another --out") from None
    if earlier.fingerprint != fresh.fingerprint:
        parts = [name for name in ("workload", "axes", "devices") if getattr(earlier, name) != getattr(fresh, name)]
        differing = " and ".join(parts) or "options, files or version of gemmscope"
        raise InputError(f"{path}: is another sweep, differing in its {differing}; delete it, or choose another --out")
    earlier.points = [point for point in earlier.points if point.is_settled]
    return earlier


def _line(point: Point, is_first: bool) -> str:
    return f"{'' if is_first else ','}{point.model_dump_json(ensure_ascii=True)}\n"


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    real = path.resolve()
    real.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(real.with_name(f".{real.name[:100]}.lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        raise InputError(f"{path}: a running sweep is writing it; wait for that, or choose another --out") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def _saving(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as failure:
        raise MachineError(f"{path}: cannot be saved: {failure.strerror}; once it can, the sweep resumes") from None
