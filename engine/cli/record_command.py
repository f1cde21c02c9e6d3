"""`gemmscope record` saves a module as a program, which opens without PyTorch."""

from collections.abc import Sequence
from pathlib import Path

from engine.base.errors import MachineError
from engine.base.files import check_writable
from engine.base.names import file_stem, printable
from engine.cli.output import print_notices
from engine.workload.loading import read_module
from engine.workload.overrides import parse_settings
from engine.workload.programs.schema import Program


def run_record(source: str, settings: Sequence[str], out: Path | None) -> None:
    reading = read_module(source, parse_settings(settings))
    program = reading.workload
    assert isinstance(program, Program)
    out = out or Path(f"{file_stem(program.name)}.program.json")
    check_writable(out, reading.files)
    try:
        program.save(out)
    except OSError as failure:
        raise MachineError(f"{out}: the program could not be saved: {failure.strerror}") from None
    summary = f"Recorded {program.name}: {len(program.calls):,} calls and {program.parameters:,} parameters"
    lines = [*reading.notices, f"{summary} in {program.recorded_dtype}.", *program.notes, f"Saved {out}"]
    print_notices(map(printable, lines))
