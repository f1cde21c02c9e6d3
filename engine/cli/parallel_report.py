"""This module prints the tables that `--details` has only for a model that is split over GPUs."""

from collections.abc import Sequence

from rich.console import Console

from engine.analysis.collectives import collective_totals
from engine.cli.cells import duration, interval, size
from engine.cli.table import print_filled
from engine.result.parallel import parallel_lines
from engine.result.schema import Variant

_HEADERS = ("op", "among", "phase", "ranks", "calls", "bytes", "time", "90% within", "exposed")


def print_collectives(variants: Sequence[Variant], console: Console) -> None:
    for variant in variants:
        rows = [
            (
                *(row.op, row.among, row.phase or "", f"{row.ranks:,}", f"{row.calls:,}", size(row.bytes)),
                duration(row.time_us),
                ("*" if row.is_outside else "") + interval(row.time_us, row.low_us, row.high_us),
                duration(row.exposed_us),
            )
            for row in collective_totals(variant)
        ]
        if rows:
            print_filled(console, f"Collectives of {variant.id}, predicted, over all calls", _HEADERS, rows, 3, ())
            console.print(" ".join(parallel_lines(variant)), end="\n\n", soft_wrap=True)
