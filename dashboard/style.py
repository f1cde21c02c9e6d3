"""The colours, layout and text handling that all charts share."""

import html
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from math import isfinite, isnan
from typing import Any

import pandas as pd
import plotly.graph_objects as go

from engine.base.units import time_text
from engine.result.in_pass import WITH_WAITS

OTHER_COLOUR = "#999999"
# Backends take Okabe and Ito's colours and kinds of step Paul Tol's muted ones; both suit colour-blind readers.
# Attention's indigo is lighter than his, to show on the dark theme.
BACKEND_COLOURS = {
    "cublas": "#E69F00",
    "cublaslt": "#0072B2",
    "hgemm": "#009E73",
    "best": "#CC79A7",
    "torch": "#56B4E9",
}
KIND_COLOURS = {
    "gemm": "#88CCEE",
    "pointwise": "#CC6677",
    "softmax": "#DDCC77",
    "norm": "#44AA99",
    "im2col": "#AA4499",
    "pool": "#999933",
    "attention": "#6655BB",
    "heads": "#117733",
    "copy": "#C9A27E",
    "routing": "#882255",
    "quantise": "#EE8866",
    "dequantise": "#994400",
    "embedding": "#FFAABB",
    "reduction": "#BBCC33",
    "recurrent": "#7F3C8D",
    "loss": "#EE7733",
    "optimizer": "#AA3377",
    "communication": "#0077BB",
    "bubble": "#CFCFCF",
    # Only traces and programs have this, so it can share the colour of a kind that only our own models have.
    "convolution": "#AA4499",
}
# Dtypes take Tol's bright colours, in a chart that has several.
DTYPE_COLOURS = {
    "fp16": "#4477AA",
    "bf16": "#EE6677",
    "fp8": "#CCBB44",
    "fp8_row": "#EE7733",
    "fp32": "#009988",
    "tf32": "#66CCEE",
    "int4": "#228833",
    "int8": "#999933",
    "mxfp4": "#332288",
    "nvfp4": "#882255",
    "fp8_block": "#997700",
    "mixed": "#AA3377",
}
ALARM_COLOUR = "#D55E00"
FASTER_COLOUR, SLOWER_COLOUR = "#2E9E4F", ALARM_COLOUR
LAYER_COLOURS = ("#50535E", "#6B6F7D")
GUIDE_COLOUR = "#808495"
"""The colour of lines and whiskers, which shows on both themes."""
LEGEND_BELOW = {"orientation": "h", "yref": "container", "y": 0, "yanchor": "bottom", "x": 0}

_SPARE_COLOURS = ("#8C564B", "#9467BD", "#17BECF", "#BCBD22", "#5F7F8F")
_PATTERNS = ("", "/", ".", "x", "\\", "-", "+", "|")
# Open, because variants often have the same error and would hide each other.
_SYMBOLS = ("circle-open", "square-open", "diamond-open", "star-open", "cross-open", "hourglass-open", "bowtie-open")
_DASHES = ("solid", "dash", "dot", "dashdot", "longdash", "longdashdot")
_LABEL_LENGTH = 28


@dataclass(frozen=True)
class SeriesStyle:
    """The style of a variant's series.

    The colour is its backend's or its dtype's, and the rest tells the variants of one colour apart.
    """

    colour: str
    pattern: str
    symbol: str
    dash: str


def backend_colour(backend: object) -> str:
    return _colour(backend, BACKEND_COLOURS)


def kind_colour(kind: object) -> str:
    return _colour(kind, KIND_COLOURS)


def dtype_colour(dtype: object) -> str:
    return _colour(dtype, DTYPE_COLOURS)


def _colour(name: object, palette: dict[str, str]) -> str:
    """Return the palette's colour, or a spare one that follows from the name, so that it is the same in every chart."""
    if not isinstance(name, str) or name in ("", "other", "the rest"):
        return OTHER_COLOUR
    return palette.get(name) or _SPARE_COLOURS[zlib.crc32(name.encode(errors="replace")) % len(_SPARE_COLOURS)]


def open_symbol(place: int) -> str:
    return _SYMBOLS[place % len(_SYMBOLS)]


def looks(table: pd.DataFrame, by_dtype: bool = False) -> dict[str, SeriesStyle]:
    found: dict[str, SeriesStyle] = {}
    variants = table.drop_duplicates("variant")
    colours = map(dtype_colour, variants["dtype"]) if by_dtype else map(backend_colour, variants["backend"])
    for variant, colour in zip(variants["variant"], colours, strict=True):
        nth = sum(look.colour == colour for look in found.values())
        symbol = open_symbol(nth if by_dtype else len(found))
        found[variant] = SeriesStyle(colour, _PATTERNS[nth % len(_PATTERNS)], symbol, _DASHES[nth % len(_DASHES)])
    return found


def escaped(text: object) -> str:
    """Escape text for Plotly, which reads tags and entities in every label and tooltip, and `%{...}` in some."""
    return html.escape(str(text), quote=False).replace("%", "&#37;")


def short(text: object) -> str:
    name = str(text)
    half = _LABEL_LENGTH // 2
    return escaped(name if len(name) <= _LABEL_LENGTH else f"{name[:half]}…{name[-half:]}")


def with_dtypes(table: pd.DataFrame, column: str, dtypes: Mapping[str, str]) -> pd.DataFrame:
    """Return the table with the dtype after each name that `dtypes_by_name` knows."""
    names = [f"{name} ({dtypes[name]})" if name in dtypes else name for name in table[column]]
    return table.assign(**{column: names})


def number(value: float | None, form: str) -> str:
    return "unknown" if value is None or isnan(value) else form.format(value)


def duration(time_us: float | None) -> str:
    return time_text(time_us) if time_us is not None and isfinite(time_us) else "unknown"


def speedup_text(time_us: float | None, baseline_us: float | None, baseline: str = "") -> str:
    """Return a change of time as every page words it, such as `1.16x faster than cublas/none/fp16`.

    The ratio is never under 1 and has no sign. Leave out `baseline` only where a heading or a label names it.
    """
    if time_us is None or baseline_us is None or not (time_us > 0 and baseline_us > 0):
        return f"unknown against {baseline}" if baseline else "unknown"
    ratio = f"{max(time_us, baseline_us) / min(time_us, baseline_us):,.2f}"
    if ratio == "1.00":
        return f"as fast as {baseline}" if baseline else "as fast"
    change = f"{ratio}x {'faster' if time_us < baseline_us else 'slower'}"
    return f"{change} than {baseline}" if baseline else change


def saved_text(saved_us: float | None) -> str:
    """Return a difference of times as every page words it: `1.20 ms faster` if positive, else `1.20 ms slower`."""
    if saved_us is None or isnan(saved_us):
        return "unknown"
    return f"{duration(abs(saved_us))} {'faster' if saved_us > 0 else 'slower'}" if saved_us else "as fast"


def change_text(saved: float, size: Callable[[float], str], less: str = "less") -> str:
    """Return a saving of anything but time, such as `24 fewer` or `1.5 MiB more`."""
    if isnan(saved):
        return "unknown"
    return f"{size(abs(saved))} {less if saved > 0 else 'more'}" if saved else "same"


def saved_marker(saved: Iterable[float]) -> dict[str, Any]:
    """Return the marker for bars of savings. Faster is green and goes right; slower is hatched orange and goes left."""
    are_slower = [value < 0 for value in saved]
    colours = [SLOWER_COLOUR if is_slower else FASTER_COLOUR for is_slower in are_slower]
    return {"color": colours, "pattern": hatch(["/" if is_slower else "" for is_slower in are_slower])}


def hatch(shape: str | list[str]) -> dict[str, object]:
    return {"shape": shape, "fillmode": "overlay", "fgcolor": "white", "size": 6, "solidity": 0.25}


def dtype_hatch(dtypes: Iterable[object]) -> dict[str, object]:
    """Return a pattern for each bar, by its dtype. The first dtype is plain, and none has the hatching of a loss."""
    places: dict[str, int] = {}
    shapes = [shape for shape in _PATTERNS if shape != "/"]
    return hatch([shapes[places.setdefault(str(dtype), len(places)) % len(shapes)] for dtype in dtypes])


def categories(names: Iterable[str]) -> dict[str, object]:
    """Return an axis of `escaped` names in the order given. Left to guess, Plotly takes `2024` for a number."""
    labels = {escaped(name): short(name) for name in names}
    aliases = {name: label for name, label in labels.items() if label != name}
    return {"type": "category", "categoryorder": "array", "categoryarray": list(labels), "labelalias": aliases}


def rows_of(names: Iterable[str]) -> dict[str, object]:
    """Return `categories` for the side of a chart, with the first on top."""
    distinct = list(dict.fromkeys(names))
    return categories(distinct) | {"range": [len(distinct) - 0.5, -0.5], "dtick": 1}


def rows_by_place(labels: list[str]) -> dict[str, object]:
    """Return an axis like that of `rows_of`, for bars at 0, 1, 2... whose labels may repeat."""
    ticks = {"tickvals": list(range(len(labels))), "ticktext": labels}
    return ticks | {"range": [len(labels) - 0.5, -0.5], "showgrid": False, "zeroline": False}


def titled(figure: go.Figure, title: str, sources: Iterable[object], height: int) -> go.Figure:
    """Finish a chart. Its title ends with its figures' sources, and a trace's tooltip is its `hovertext` alone."""
    names = [source for source in sources if isinstance(source, str)]
    is_mixed = any(WITH_WAITS in name for name in names)  # in full, this would not fit over a narrow chart
    known = "measured and predicted" if is_mixed else " and ".join(dict.fromkeys(names))
    figure.update_traces(hoverinfo="text", selector=lambda trace: trace.hovertext is not None)
    return figure.update_layout(
        title={"text": f"{title}, {known}" if known else title, "y": 1, "yanchor": "top", "pad": {"t": 12}},
        height=height,
        margin={"l": 0, "r": 0, "t": 44, "b": 0},
        legend={"title": None, "traceorder": "normal"},
    )


def titled_bars(
    figure: go.Figure, title: str, sources: Iterable[object], rows: dict[str, Any], has_legend: bool = False
) -> go.Figure:
    """Finish a chart of horizontal bars, whose `rows` come from `rows_of` or `rows_by_place`."""
    count = len(rows.get("categoryarray") or rows.get("tickvals") or ())
    height = 105 + 24 * max(count, 3)  # Plotly would take the room for its least plot from the axis title
    figure.update_yaxes(rows).update_layout(showlegend=has_legend)
    if has_legend:
        return titled(figure, title, sources, height + 40).update_layout(legend=LEGEND_BELOW)
    return titled(figure, title, sources, height)
