"""This module prints the tables that `--details` has only for a training step."""

from collections.abc import Sequence

from rich.console import Console

from engine.analysis.training_layers import layer_phases
from engine.cli.cells import MAX_ROWS, duration, largest, number, size
from engine.cli.table import print_filled
from engine.cli.training_screen import LAYER_HEADERS, UNDERFLOW_MEANING, layer_row, percent
from engine.result.in_pass import shown_source, shown_sources, shown_sum_us
from engine.result.schema import Variant
from engine.result.training import HELD_NAMES, PHASES, at_peak, missing_bytes, phase_times


def print_layer_phases(variants: Sequence[Variant], console: Console) -> None:
    for variant in variants:
        layers = layer_phases(variant, folds=len(variant.layers) > 2 * MAX_ROWS)
        kept = largest((layer.time_us for layer in layers), 2 * MAX_ROWS)
        rows = [layer_row(layers[place], shown_sum_us(variant)) for place in kept]
        errors = f"; errors against float64, {source}" if (source := variant.error_coverage.source) else ""
        title = f"Layers of {variant.id}, {shown_source(variant)}{errors}"
        print_filled(console, title, LAYER_HEADERS, rows, 1, ("share", "total"), len(layers) - len(rows))
    if any(layer.underflow_share is not None for variant in variants for layer in variant.layers):
        console.print(UNDERFLOW_MEANING, end="\n\n", soft_wrap=True)


def print_phases(variants: Sequence[Variant], console: Console) -> None:
    rows = [
        (v.id, *map(duration, map(phase_times(v.steps).get, PHASES)), number(v.tokens_per_s, ",.0f"), percent(v.mfu))
        for v in variants
    ]
    title = f"Each phase, {shown_sources(variants)}"
    if trained := variants[0].trained_parameters:
        title += f", training {trained:,} parameters"
    print_filled(console, title, ("variant", *PHASES, "tokens/s", "MFU"), rows, 1, ())


def print_peaks(variants: Sequence[Variant], console: Console) -> None:
    needs = {variant.id: variant.memory for variant in variants if variant.memory}
    rows = [
        (
            *(variant_id, memory.peak_step or "-"),
            *map(size, (*peak, memory.total_bytes, memory.reserved_bytes)),
            "yes" if memory.fits else f"NO, by {size(missing_bytes(memory))}",
            number(memory.largest_batch, ",d"),
        )
        for variant_id, memory in needs.items()
        if (peak := at_peak(memory))
    ]
    title = f"Memory at its peak, computed, against the GPU's {size(next(iter(needs.values())).device_bytes)}"
    parts = (name.replace(" ", "\n") for name in HELD_NAMES)
    headers = ("variant", "peak at", *parts, "tensors", "reserved", "fits", "largest\nbatch")
    print_filled(console, title, headers, rows, 2, ("reserved", "other", "peak at"))
