"""Sizes and times as people read them, and the alignment of buffers."""

import math
import re

ALIGNMENT = 512  # what CuPy's allocator gives, so a step's kernel suits both it and a plan's arena


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def size_text(nbytes: float) -> str:
    for unit, scale in (("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)):
        if abs(nbytes) >= scale:
            return f"{nbytes / scale:,.1f} {unit}"
    return f"{nbytes:.0f} B"


def time_unit(time_us: float) -> tuple[str, float]:
    """Return the unit in which a person would give the time, and the microseconds in one of it."""
    for unit, scale in (("s", 1e6), ("ms", 1e3)):
        if abs(time_us) >= 0.9995 * scale:  # it would round to 1,000 of the next smaller unit
            return unit, scale
    return "us", 1.0


def time_text(time_us: float, like_us: float | None = None) -> str:
    """Return a time to three digits, such as `39.8 ms`. In a column, give all the unit of `like_us`."""
    unit, scale = time_unit(time_us if like_us is None else like_us)
    value = time_us / scale
    decimals = 2 - math.floor(math.log10(abs(float(f"{value:.3g}")))) if value else 0
    return f"{value:,.{min(3, max(0, decimals))}f} {unit}"


def with_human_times(sentence: str) -> str:
    """Return a stored sentence, whose times are all in microseconds, with the long ones as `time_text` gives them."""
    return re.sub(
        r"(?<![\d,.])\d{1,3}(?:,\d{3}){1,5}(?:\.\d+)? us\b",
        lambda found: time_text(float(found[0].removesuffix(" us").replace(",", ""))),
        sentence,
    )


def energy_text(joules: float) -> str:
    return f"{1e3 * joules:.3g} mJ" if joules < 0.9995 else f"{joules:.3g} J" if joules < 999.5 else f"{joules:,.0f} J"
