"""`gemmscope run`: read, profile, save, print."""

import os
import re
import secrets
import sys
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path

from rich.console import Console

from engine.analysis.summary import has_wrong_kernel
from engine.cli.progress import shown_progress
from engine.cli.report import notices, print_report
from engine.errors import InputError, MachineError
from engine.profiling import Selection, run_variants
from engine.result.schema import Result
from engine.workload.loading import locate, parse_setting, read

_PIPE_WIDTH = 160


def run_workload(
    name: str, settings: Sequence[str], device: str, selection: Selection, error: bool, style: str, out: Path | None
) -> int:
    """Returns the exit status."""
    source = locate(name)
    workload, file_notices = read(source, dict(map(parse_setting, settings)))
    out = out or _new_result_path(workload.name)
    _check_writable(out, inputs=[source, Path(device)])
    for notice in file_notices:
        print(notice, file=sys.stderr)

    with shown_progress() as progress:
        result = run_variants(workload, device, selection, error, progress)
    try:
        result.save(out)
    except OSError as failure:
        _print(result, style)  # so that the run is not lost with the file
        raise MachineError(f"{out}: the result could not be saved: {failure.strerror}") from None
    _print(result, style)
    print(f"Saved {out}", file=sys.stderr)
    if has_wrong_kernel(result):
        print("error: a kernel's output is wrong; the result's notes say which", file=sys.stderr)
        return 1
    return 0


def _print(result: Result, style: str) -> None:
    try:
        sys.stdout.write(_rendered(result, style))
        sys.stdout.flush()
    except OSError as failure:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python fails again as it exits
        if not isinstance(failure, BrokenPipeError):  # a reader such as `head` that has seen enough
            raise MachineError(f"the output could not be written: {failure.strerror}") from None
    for notice in notices(result):
        print(notice, file=sys.stderr)


def _rendered(result: Result, style: str) -> str:
    if style == "json":
        return result.model_dump_json(indent=1, ensure_ascii=True) + "\n"
    if style == "csv":
        from engine.analysis.tables import csv_text

        return csv_text(result.to_frame())
    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as capture:
        print_report(result, console)
    return capture.get()


def _new_result_path(name: str) -> Path:
    stem = re.sub(r"[^\w-]+", "-", name).strip("-")[:40] or "workload"
    return Path("results") / f"{stem}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}.json"


def _check_writable(out: Path, inputs: Sequence[Path]) -> None:
    """Before the run, which may be long."""
    try:
        existing = next(path for path in (out, *out.absolute().parents) if path.exists())
    except OSError as error:
        raise InputError(f"{out}: cannot be written: {error.strerror}; choose another --out") from None
    if out.is_dir():
        raise InputError(f"{out}: is a folder; give --out a file, such as {out / 'result.json'}")
    if existing == out and any(os.path.realpath(out) == os.path.realpath(path) for path in inputs):
        raise InputError(f"{out}: is an input of this run, and the result would replace it; choose another --out")
    if (existing != out and not existing.is_dir()) or not os.access(existing, os.W_OK):
        raise InputError(f"{out}: cannot be written, because of {existing}; choose another --out")
