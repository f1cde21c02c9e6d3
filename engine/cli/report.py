"""A result as terminal tables. Long ones show their largest rows and say how many more the saved file has."""

from collections.abc import Iterable, Sequence

from rich.console import Console

from engine.analysis.context import headline, step_notes, variant_notes
from engine.analysis.summary import Saved, fold_savings, fold_steps, shape_text, tuning_gain_us
from engine.cli.table import Row, number, print_table
from engine.result.schema import Figures, Result, Variant
from engine.units import size_text

MAX_ROWS = 20
_OUTCOMES = {
    "faster": "faster",
    "slower": "SLOWER",
    "same": "no change",
    "not_fused": "not fused",
    "unknown": "unknown",
}

_RATE_HEADERS = ("TFLOP/s", "FLOP/B", "roofline")
_DISPENSABLE = ("FLOP/B", "MHz", "source", "roofline", "spread", "share", "steps' sum", "TFLOP/s", "calls")
"""The columns that a narrow terminal loses, in order. Each table's title repeats the source."""


def print_report(result: Result, console: Console) -> None:
    for variant in result.variants:
        _print_steps(variant, console)
        if variant.savings:
            _print_savings(variant, console)
    _print_layers(result.variants, console)
    _print_variants(result, console)
    _print_notes(result, console)


def _size(nbytes: int | None) -> str:
    return "-" if nbytes is None else size_text(nbytes)


def _time(time_us: float | None, status: str) -> str:
    return "WRONG" if status == "wrong" else number(time_us)


def _error(error: float | None, status: str) -> str:
    return "OVERFLOW" if status == "overflow" else number(error, ".1e")


def _rates(figures: Figures) -> Row:
    return (
        number(figures.tflops or None, ",.0f" if (figures.tflops or 0) >= 10 else ".2g"),
        number(figures.intensity or None, ",.0f"),
        number(figures.roofline_share, ".0%"),
    )


def _print_table(
    console: Console, title: str, headers: Row, rows: Sequence[Row], text_columns: int, total: int
) -> None:
    print_table(console, title, headers, rows, text_columns, _DISPENSABLE, total - len(rows))


def _largest(sizes: Iterable[float | None]) -> list[int]:
    """The indices of the rows to show, in their own order. A row without a figure is a failure, so it stays."""
    ranked = sorted(enumerate(sizes), key=lambda row: float("inf") if row[1] is None else abs(row[1]), reverse=True)
    return sorted(index for index, _ in ranked[:MAX_ROWS])


def _print_steps(variant: Variant, console: Console) -> None:
    folded = fold_steps(variant)
    rows = [
        (
            step.name,
            "+".join(step.first.ops),
            shape_text(step.first.gemm) or (_size(step.first.buffer_bytes) if step.first.buffer_bytes else ""),
            f"{step.calls:,}",
            _time(step.first.time_us, step.status),
            number(step.total_us and variant.steps_time_us and step.total_us / variant.steps_time_us, ".0%"),
            number(step.first.kernels, "d"),
            *_rates(step.first),
            _error(step.worst_error, step.status),
        )
        for step in (folded[index] for index in _largest(step.total_us for step in folded))
    ]
    headers = ("step", "ops", "MxNxK or buffer", "calls", "us each", "share", "kernels", *_RATE_HEADERS, "own error")
    _print_table(console, f"Steps of {variant.id}, {variant.source}", headers, rows, 3, len(folded))


def _print_savings(variant: Variant, console: Console) -> None:
    def row(site: str, rule: str, outcome: str, sites: int, saved: Saved) -> Row:
        return (
            site,
            rule,
            outcome,
            f"{sites:,}",
            number(saved.time_us),
            number(saved.kernels, ",d"),
            _size(saved.bytes),
        )

    folded = fold_savings(variant)
    # Losses and refusals are what a reader would not guess, so they are the last to be cut.
    shown = _largest(s.saved.time_us if s.outcome in ("faster", "same") else None for s in folded)
    savings = [folded[index] for index in shown]
    rows = [row(s.site, s.rule, _OUTCOMES[s.outcome], s.sites, s.saved) for s in savings]
    rows.append(row("all", "", "", len({saving.site for saving in variant.savings}), Saved.by(variant.savings)))
    title = f"Fusion savings of {variant.id} against its own unfused steps, {variant.source}"
    headers = ("site", "rule", "outcome", "sites", "us saved", "kernels saved", "traffic saved")
    _print_table(console, title, headers, rows, 3, len(folded) + 1)
    reasons = dict.fromkeys(f"{s.site}: the {s.rule} did not fuse, because {s.reason}." for s in savings if s.reason)
    if reasons:
        console.print(*reasons, sep="\n", end="\n\n", soft_wrap=True)


def _print_layers(variants: Sequence[Variant], console: Console) -> None:
    for start in range(0, len(variants), 3):
        group = variants[start : start + 3]
        layers = list(zip(*(variant.layers for variant in group), strict=True))
        rows = [
            (
                same[0].name,
                *(
                    f"{_time(layer.time_us, layer.status)} {layer.kernels:>3} "
                    f"{_error(layer.accumulated_error, layer.status):>7}"
                    for layer in same
                ),
            )
            for same in (layers[index] for index in _largest(same[0].time_us for same in layers))
        ]
        title = f"Layers: us, kernels and accumulated error, {group[0].source}"
        _print_table(console, title, ("layer", *(variant.id for variant in group)), rows, 1, len(layers))


def _print_variants(result: Result, console: Console) -> None:
    rows = [
        (
            variant.id,
            variant.source,
            _time(variant.time_us, variant.status),
            number(variant.spread_us),
            number(variant.steps_time_us),
            number(variant.sustained_time_us),
            number(variant.kernels, ",d"),
            *_rates(variant),
            _error(variant.error, variant.status),
            number(variant.clocks.sm_mhz if variant.clocks else None, "d"),
        )
        for variant in result.variants
    ]
    title = f"{headline(result)}: {(result.variants[0].flops or 0) / 1e9:,.1f} GFLOP"
    headers = (
        "variant",
        "source",
        "us",
        "spread",
        "steps' sum",
        "sustained",
        "kernels",
        *_RATE_HEADERS,
        "error",
        "MHz",
    )
    _print_table(console, title, headers, rows, 2, len(rows))


def notices(result: Result) -> list[str]:
    """What the run left out, fell back on or skipped. It is told whatever the output's format."""
    return [*variant_notes(result), *(f"Skipped {skipped.id}: {skipped.reason}." for skipped in result.skipped)]


def _print_notes(result: Result, console: Console) -> None:
    lines = []
    for variant in result.variants:
        lines += step_notes(variant)[:MAX_ROWS]
        if gain_us := tuning_gain_us(variant):
            lines.append(f"{variant.id}: timing the candidates saved {gain_us:,.1f} us over taking each first one.")
        if overflowed := next((step for step in variant.steps if step.status == "overflow"), None):
            counts = f"{overflowed.inf_count:,} Inf and {overflowed.nan_count:,} NaN"
            lines.append(f"{variant.id}: the first overflow is at {overflowed.name}, with {counts}.")
    if any((step.roofline_share or 0) > 1 for variant in result.variants for step in variant.steps):
        lines.append("The roofline is a large copy's and a large GEMM's speed. A step that works in L2 can pass 100%.")
    coverage = result.variants[0].error_coverage
    lines.append(f"{'Error is relative L2 against float64. ' if coverage.source else ''}{coverage.description}")
    for line in dict.fromkeys(lines):
        console.print(line, soft_wrap=True)
