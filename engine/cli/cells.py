"""This module gives figures as the cells of a table, and chooses the rows that a long table shows."""

import heapq
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from engine.base.units import energy_text, size_text, time_text

Row = Sequence[str]
Value = TypeVar("Value")

MAX_ROWS = 24


def number(value: float | None, form: str = ",.1f") -> str:
    return "-" if value is None else format(value, form)


def size(nbytes: int | None) -> str:
    return "-" if nbytes is None else size_text(nbytes)


def duration(time_us: float | None) -> str:
    return "-" if time_us is None else time_text(time_us)


def energy(joules: float | None) -> str:
    return "-" if joules is None else energy_text(joules)


def signed_duration(time_us: float | None) -> str:
    return f"+{time_text(time_us)}" if time_us and time_us > 0 else duration(time_us)


def time_or_failure(time_us: float | None, status: str) -> str:
    if status == "wrong":
        return "WRONG"
    return f"{duration(time_us)} OVERFLOW" if status == "overflow" else duration(time_us)


def share(part: float | None, whole: float | None, form: str = ".0%") -> str:
    text = number(part / whole if part is not None and whole else None, form)
    return "<1%" if part and text == "0%" else text


def both(a: Value | None, b: Value | None, text: Callable[[Value], str]) -> str:
    was, now = ("-" if value is None else text(value) for value in (a, b))
    return was if was == now else f"{was} -> {now}"


def interval(time_us: float | None, low_us: float | None, high_us: float | None) -> str:
    """Return the ends of a prediction's interval, as shares of its time."""
    return f"{low_us / time_us - 1:+.0%} {high_us / time_us - 1:+.0%}" if time_us and low_us and high_us else ""


def path_lines(path: str, width: int) -> str:
    """Break a module's long path after its dots, so that it does not push a table's figures out."""
    lines = [""]
    for part in re.findall(r"[^.]*\.|[^.]+", path):
        if lines[-1] and len(lines[-1]) + len(part) > width:
            lines.append("")
        lines[-1] += part
    return "\n".join(lines)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def largest(sizes: Iterable[float | None], limit: int = MAX_ROWS) -> list[int]:
    """Return the indices of the rows to show, in their order. A row without a figure may have failed, so it stays."""
    ranks = [math.inf if size is None else abs(size) for size in sizes]
    return sorted(heapq.nlargest(limit, range(len(ranks)), key=ranks.__getitem__))
