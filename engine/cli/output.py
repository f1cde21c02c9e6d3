"""Every command saves its findings to a file and prints them through this module."""

import os
import secrets
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import BaseModel

from engine.analysis.context import warning_lines
from engine.base.errors import MachineError
from engine.base.files import write_atomically
from engine.base.names import file_stem
from engine.base.units import with_human_times
from engine.result.schema import Result
from engine.result.step_rows import rows_csv, step_csv

if TYPE_CHECKING:
    from rich.console import Console

_PIPE_WIDTH = 160


def new_path(name: str) -> Path:
    return Path("results") / f"{file_stem(name)}-{datetime.now():%Y%m%d-%H%M%S}-{secrets.token_hex(2)}.json"


def save_before(out: Path | None, save: Callable[[Path], None], show: Callable[[Exception | None], None]) -> None:
    """Save the findings if there is a file for them, and only then show them. `show` gets any failure to save."""
    try:
        if out:
            save(out)
    except OSError as error:
        failure = MachineError(f"{out}: the result could not be saved: {error.strerror}")
        show(failure)  # so that the run is not lost with the file
        raise failure from None
    show(None)


def deliver(out: Path | None, save: Callable[[Path], None], render: Callable[[], str], notices: Sequence[str]) -> None:
    def show(failure: Exception | None) -> None:
        print_output(render(), [*notices, f"Saved {out}"] if out and not failure else notices)

    save_before(out, save, show)


def print_output(text: str, notices: Iterable[str]) -> None:
    print(text, end="", flush=True)
    print_notices(notices)


def print_notices(notices: Iterable[str]) -> None:
    for notice in notices:
        print(notice, file=sys.stderr)


def save_beside(path: Path, text: str, what: str) -> None:
    """Save a workload that a command has made, once its result is safe."""
    try:
        write_atomically(path, text.encode())
    except OSError as failure:
        raise MachineError(f"{path}: {what} could not be saved; the result has the same: {failure.strerror}") from None
    print(saved_beside_text(path, what), file=sys.stderr)


def saved_beside_text(path: Path, what: str) -> str:
    return f"Saved {what} as the workload {path}"


def rendered(result: Result, style: str, print_tables: Callable[[Result, "Console"], None]) -> str:
    if style == "json":
        return result.model_dump_json(indent=1, ensure_ascii=True) + "\n"
    if style == "csv":
        return step_csv(result.variants)
    return drawn(partial(print_tables, result))


def rendered_rows(stored: BaseModel, rows: Sequence[BaseModel], style: str, draw: Callable[["Console"], None]) -> str:
    """Return a stored file as JSON, its rows as CSV, or what `draw` prints."""
    if style == "json":
        return stored.model_dump_json(indent=1, ensure_ascii=True) + "\n"
    if style == "csv":
        return csv_rows([row.model_dump() for row in rows])
    return drawn(draw)


def csv_rows(rows: Sequence[Mapping[str, Any]]) -> str:
    return rows_csv(rows[0], (row.values() for row in rows))


def drawn(draw: Callable[["Console"], None]) -> str:
    """Return what `draw` prints, for the terminal's width. Users' text is never read as markup."""
    from rich.console import Console  # which a screen does without

    console = Console(markup=False, emoji=False, highlight=False, width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as capture:
        draw(console)
    return capture.get()


def warned_first(warnings: Sequence[str], style: str, render: Callable[[], str]) -> str:
    """Print the warnings to stderr, and return the output. A table that goes elsewhere begins with them too."""
    lines = "".join(f"{line}\n" for line in warning_lines(map(with_human_times, warnings)))
    print(lines, end="", file=sys.stderr, flush=True)
    if lines and style == "table":
        return ("" if shares_destination() else lines) + "\n" + render()
    return render()


def shares_destination() -> bool:
    """Tell whether stdout and stderr are one terminal, file or pipe."""
    try:
        # Windows gives all pipes and consoles the same identity, which is zero.
        out, err = os.fstat(sys.stdout.fileno()), os.fstat(sys.stderr.fileno())
        return os.path.samestat(out, err) if out.st_ino else sys.stdout.isatty() and sys.stderr.isatty()
    except OSError:
        return False
