"""This module lists the files that the dashboard can show, opens each by its content, and names new ones."""

import os
import re
from itertools import count
from pathlib import Path

from engine.base.errors import InputError, MachineError
from engine.base.files import bundled
from engine.base.names import printable, told_apart
from engine.cli.dashboard_command import GIVEN
from engine.result.benchmark import Bench
from engine.result.reference import split_reference
from engine.result.schema import Result
from engine.result.sizing import Sizing
from engine.result.sweep import Sweep

Content = Result | Sweep | Sizing | Bench

RESULTS = Path("results")
SWEEPS, UPLOADS = RESULTS / "sweeps", RESULTS / "uploads"

_PATTERNS = ("*.json", "*.json.gz", "*.sqlite", "*.nsys-rep")
_UNFIT, _MOST_NAME_BYTES = re.compile(r"[^\w=,.+-]+"), 150
_SNIFFED_BYTES = 1 << 16
_OUR_TYPE = re.compile(rb'"type"\s*:\s*"(result|sweep|sizing|bench|profile|advice|comparison|measurements)"')
_RUNG = re.compile(rb'"rung"\s*:\s*"')
_TRACE_STARTS = (b"SQLite format 3", b"NVIDIA ", b"\x1f\x8b", b"[")
_TRACE_KEY = re.compile(rb'"(traceEvents|schemaVersion|deviceProperties)"\s*:')
_LOG_LINE = re.compile(rb"\W*\[[^\]\n]*\]\[cublasLt\]")
_WORKLOAD = re.compile(rb'"(model_type"\s*:|kind"\s*:\s*"program")|^\s*(kind|config)\s*:|^\W*m\W+n\W+k\b', re.MULTILINE)


def given() -> tuple[Path, str] | None:
    """Return the file and the id, which may be empty, of `gemmscope dashboard FILE#ID`."""
    return split_reference(os.environ[GIVEN]) if GIVEN in os.environ else None


def listed() -> dict[str, Path]:
    """Return the files by label: the one given, the user's own from the newest, and the examples from BERT.

    A link names a file by its label, so no other file can be opened from a browser.
    """
    own = (path for folder in (RESULTS, SWEEPS, UPLOADS) for pattern in _PATTERNS for path in folder.glob(pattern))
    # `trace capture` leaves its report beside the result that it made of it.
    own = (path for path in own if path.suffix != ".nsys-rep" or not path.with_suffix(".json").exists())
    files = [(label_of(path), path) for path in sorted(own, key=_precedence, reverse=True)]
    if asked := given():
        same = [entry for entry in files if os.path.realpath(entry[1]) == os.path.realpath(asked[0])]
        files = (same or [(f"{printable(asked[0].name)} (given)", asked[0])]) + [e for e in files if e not in same]
    files += [(f"{name} (example)", path) for name, path in _examples().items()]
    return dict(zip(told_apart(label for label, _ in files), (path for _, path in files), strict=True))


def _precedence(path: Path) -> tuple[bool, int]:
    """Return a file's sort key. A run's unfinished file is the newest but soon goes, so it must not open first."""
    return ".unfinished-" not in path.name, modified_ns(path)


def new_path(name: str, folder: Path = RESULTS) -> Path:
    """Return a path for a new file. A number follows the name only if the name is taken."""
    stem = _UNFIT.sub("-", name).encode()[:_MOST_NAME_BYTES].decode(errors="ignore").strip("-. ") or "workload"
    paths = (folder / (f"{stem}-{number}.json" if number > 1 else f"{stem}.json") for number in count(1))
    return next(path for path in paths if not os.path.lexists(path))


def is_own(path: Path) -> bool:
    """Return whether the file is in one of the dashboard's folders, where alone it changes files."""
    return path.parent in (RESULTS, SWEEPS, UPLOADS)


def stem_of(path: Path) -> str:
    return printable(path.name.removesuffix(_suffix(path)))


def _suffix(path: Path) -> str:
    return ".json.gz" if path.name.endswith(".json.gz") else path.suffix


def rename(path: Path, name: str) -> Path:
    """Rename a file within its folder, and never over another."""
    stem = name.strip().removesuffix(_suffix(path))
    if not stem or stem[0] == "." or _UNFIT.search(stem.replace(" ", "")) or len(stem.encode()) > _MOST_NAME_BYTES:
        raise InputError(f"give up to {_MOST_NAME_BYTES} letters, digits, spaces and _=,.+-, with no dot first")
    renamed = path.with_name(stem + _suffix(path))
    if renamed != path and os.path.lexists(renamed):
        raise InputError(f"{renamed.name} exists already; give another name")
    try:
        return path.rename(renamed)
    except OSError as failure:
        raise MachineError(f"{path}: cannot be renamed: {failure.strerror}") from None


def delete(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError as failure:
        raise MachineError(f"{path}: cannot be deleted: {failure.strerror}") from None


def label_of(path: Path) -> str:
    """Return the label of a file under `RESULTS`."""
    return printable(path.relative_to(RESULTS).as_posix())


def _examples() -> dict[str, Path]:
    traces, benchmarks = bundled("traces"), bundled("benchmarks")
    results = sorted(traces.glob("*.json"), key=lambda path: (path.stem != "bert", path.stem))
    examples = {path.stem: path for path in results} | {
        "bert trace": traces / "bert-capture.sqlite",
        "bert sweep": traces / "sweeps" / "bert-batch.json",
        "bench": benchmarks / "h100.json",
        "ladder": benchmarks / "h100_ladder.json",
    }
    return {name: path for name, path in examples.items() if path.exists()}


def modified_ns(path: Path) -> int:
    try:
        return path.stat().st_mtime_ns
    except OSError:  # opening it will say what is wrong
        return 0


def type_of(path: Path) -> str | None:
    """Return `trace`, `workload`, `ladder`, or the `type` of one of our files, from its first and last bytes."""
    try:
        with path.open("rb") as file:
            head = file.read(_SNIFFED_BYTES)
            file.seek(max(len(head), path.stat().st_size - _SNIFFED_BYTES))
            ends = (head + file.read()).replace(b"\0", b"")  # which makes UTF-16 legible too
    except OSError:
        return None
    if _LOG_LINE.match(ends):
        return "workload"
    if ends.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(_TRACE_STARTS) or _TRACE_KEY.search(ends):
        return "trace"
    if ours := _OUR_TYPE.search(ends):
        return "ladder" if ours[1] == b"bench" and _RUNG.search(ends) else ours[1].decode()
    return "workload" if _WORKLOAD.search(ends) else None


def load(path: Path) -> Content:
    match type_of(path):
        case "trace":
            from engine.traces.traced import import_trace

            return import_trace(path)
        case "sweep":
            from engine.tools.sweep.journal import load_sweep

            return load_sweep(path)
        case "sizing":
            return Sizing.load(path)
        case "bench" | "ladder":
            return Bench.load(path)
        case "result" | None:
            return Result.load(path)
        case "workload":
            raise InputError(f"{path}: is a workload or a model's config; upload it to predict it")
        case other:
            raise InputError(f"{path}: is a file of {other}, which no page shows; give a result, a trace or a model")
