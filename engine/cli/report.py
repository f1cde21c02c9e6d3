"""This module prints a result as tables. Long ones show their largest rows, and say how many more the file has."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby

from rich.console import Console

from engine.analysis.budget import budget_lines, by_layer, loss_name
from engine.analysis.context import headline, step_notes
from engine.analysis.convolutions import CONVOLUTION_NOTE, convolution_lines, fastest_at_convolutions, fold_convolutions
from engine.analysis.error_summary import (
    NOT_ACCURACY,
    coverages,
    covered_error,
    head_text,
    overflow_text,
    summaries,
)
from engine.analysis.folding import is_block, path_pattern, starred
from engine.analysis.summary import borrows_backends, fold_steps, layer_order, shape_text, tuning_gain_us
from engine.base.units import with_human_times
from engine.cli.advice_screen import top_advice
from engine.cli.cells import MAX_ROWS, Row, duration, energy, interval, largest, number, path_lines, size
from engine.cli.parallel_report import print_collectives
from engine.cli.savings_report import print_rule_savings, print_site_savings
from engine.cli.table import print_filled, print_side_by_side, print_table
from engine.cli.training_report import print_layer_phases, print_peaks, print_phases
from engine.result.figures import total
from engine.result.in_pass import alone_us, has_waits, shown_source, shown_sources, shown_sum_us, shown_us, total_source
from engine.result.optimizer_steps import shown_ops
from engine.result.programs import program_lines
from engine.result.schema import Figures, LayerResult, Prediction, Result, StepResult, Variant
from engine.result.training import is_planned_training

_MAX_CONVOLUTIONS = 30  # ResNet-50 has 23 shapes
_RATE_HEADERS = ("TFLOP/s", "FLOP/B", "roofline")
_DISPENSABLE = ("FLOP/B", "MHz", "source", "roofline", "spread", "steps' sum", "predicted", "kernels", "TFLOP/s",
                "energy", "share", "calls", "bound")  # fmt: skip
"""The columns that a narrow terminal loses, in order. Each table's title repeats the source."""
_PREDICTION_HEADERS = ("90% within", "bound", "predicted", "off by")
_WORST_STEPS = ("furthest above\nits expected error", "nearest to\nits format's end")
_ERROR_FIGURES = ("times\nexpected", "largest\nvalue", "of the\nrange", "output's\nerror")
_HEAD_FIGURES = ("top-1\nagrees", "KL")


def print_run(result: Result, console: Console, profile: str | None) -> None:
    print_report(result, console)
    console.print(*top_advice(result, profile), sep="\n", soft_wrap=True)


def print_report(result: Result, console: Console) -> None:
    for variant in result.variants:
        _print_steps(variant, console)
        print_site_savings(variant, console)
    trains = all(map(is_planned_training, result.variants))
    (print_layer_phases if trains else _print_layers)(result.variants, console)
    for variant in fastest_at_convolutions(result.variants):
        _print_convolutions(variant, console)
    if trains:
        print_phases(result.variants, console)
        print_peaks(result.variants, console)
    elif result.workload.get("kind") != "gemm":
        _print_memory(result.variants, console)
    print_collectives(result.variants, console)
    print_rule_savings(result.variants, console)
    _print_precision(result.variants, console)
    _print_variants(result, console)
    _print_sensitivities(result, console)
    _print_notes(result, console)


def _time(time_us: float | None, status: str) -> str:
    return "WRONG" if status == "wrong" else duration(time_us)


def _error(error: float | None, status: str) -> str:
    return "OVERFLOW" if status == "overflow" else number(error, ".1e")


def _rates(figures: Figures) -> Row:
    return (
        number(figures.tflops or None, ",.0f" if (figures.tflops or 0) >= 10 else ".2g"),
        number(figures.intensity or None, ",.0f"),
        number(figures.roofline_share, ".0%"),
    )


def _ops(ops: Sequence[str], width: int) -> str:
    """Join the ops in lines of about this width, since the terminal would break them within a word."""
    lines = [""]
    for op in ops:
        if lines[-1] and len(lines[-1]) + len(op) > width:
            lines.append("")
        lines[-1] += f"{op}+"
    return "\n".join(lines).removesuffix("+")


def _prediction_cells(figures: StepResult | Variant) -> Row:
    """Return the interval of a predicted time, or the prediction for a measured one."""
    if (found := figures.prediction) is None:
        return ("",) * len(_PREDICTION_HEADERS)
    bound, mark = (found.bound, "*" if found.outside else "") if isinstance(found, Prediction) else ("", "")
    if figures.source == "predicted":
        return mark + interval(found.time_us, found.low_us, found.high_us), bound, "", ""
    miss = number(found.time_us / figures.time_us - 1 if figures.time_us else None, "+.0%")
    return "", "", duration(found.time_us), mark + miss


def _prediction_lines(variants: Sequence[Variant]) -> Iterator[str]:
    for variant in variants:
        if variant.prediction and variant.source != "predicted":
            basis = ", from its specifications alone" if variant.prediction.profile_source == "specifications" else ""
            yield f"The predictions beside the times are those of the profile {variant.prediction.profile}{basis}."
        elif variant.prediction and (added_us := variant.prediction.second_stream_us):
            yield f"Times include up to {added_us:g} us a kernel for a second stream, as in PyTorch. Measuring has one."
    if any(variant.prediction and variant.prediction.outside_share for variant in variants):
        yield "* The step is outside what the profile was calibrated on."


def _print_steps(variant: Variant, console: Console) -> None:
    folded, names_backends, whole_us = fold_steps(variant), borrows_backends(variant), shown_sum_us(variant)
    rows = [
        (
            path_lines(step.name, console.width // 3),
            _ops(shown_ops(step.first), console.width // 5),
            (step.first.backend or "") if names_backends else "",
            shape_text(step.first.gemm) or (size(step.first.buffer_bytes) if step.first.buffer_bytes else ""),
            f"{step.calls:,}",
            _time(step.first.time_us, step.status),
            duration(alone_us(variant, step.steps[0])),
            *_prediction_cells(step.steps[0]),
            number(step.total_us and whole_us and step.total_us / whole_us, ".0%"),
            number(step.first.kernels, "d"),
            *_rates(step.first),
            _error(step.worst_error, step.status),
        )
        for step in (folded[index] for index in largest(step.total_us for step in folded))
    ]
    labels = ("step", "ops", "backend", "MxNxK or buffer")
    headers = (*labels, "calls", "each", "alone", *_PREDICTION_HEADERS, "share", "kernels", *_RATE_HEADERS, "own error")
    title = f"Steps of {variant.id}, {shown_source(variant)}"
    print_filled(console, title, headers, rows, len(labels), _DISPENSABLE, len(folded) - len(rows))


def _print_layers(variants: Sequence[Variant], console: Console) -> None:
    by_name = [{layer.name: layer for layer in variant.layers} for variant in variants]
    has_errors = any(
        layer.accumulated_error is not None or layer.status == "overflow" for v in variants for layer in v.layers
    )

    def cell(layer: LayerResult | None, time_us: float | None) -> str:
        if layer is None:
            return ""
        error = f" {_error(layer.accumulated_error, layer.status):>7}" if has_errors else ""
        return f"{_time(time_us, layer.status)} {number(layer.kernels, 'd'):>3}{error}"

    def cells(name: str) -> Row:
        """Layers share a row if their times alone agree, since no two take quite the same within the pass."""
        return [cell(layer, layer.time_us if layer else None) for layer in (layers.get(name) for layers in by_name)]

    def longest_us(run: list[str]) -> float:
        return len(run) * max([layers[run[0]].time_us or math.inf for layers in by_name if run[0] in layers])

    def work(name: str) -> object:
        layers = (each.get(name) for each in by_name)
        return starred(name), *(layer and (layer.time_us, layer.kernels, layer.status) for layer in layers)

    order = layer_order(list(layers) for layers in by_name)
    if any(map(is_block, order)):  # a program's blocks of one kind share a row, with the last error that is known
        blocks: dict[object, list[str]] = {}
        for name in order:
            blocks.setdefault(work(name), []).append(name)
        runs = list(blocks.values())
    else:
        runs = [list(run) for _, run in groupby(order, key=cells)]
    shown = [runs[index] for index in largest(map(longest_us, runs))]
    names = list(map(_layers_text, shown))
    columns = {
        variant.id: [cell(_last(run, layers), _mean_us(run, layers)) for run in shown]
        for variant, layers in zip(variants, by_name, strict=True)
    }
    figures = "time, kernels and accumulated error" if has_errors else "time and kernels"
    title = f"Each layer: {figures}, {shown_sources(variants)}"
    print_side_by_side(console, title, "layer", names, columns, len(runs) - len(shown))


def _layers_text(run: Sequence[str]) -> str:
    if not run[1:]:
        return run[0]
    return f"{path_pattern(run)} ({len(run):,})" if is_block(run[0]) else f"{run[0]} to {run[-1]}"


def _mean_us(run: Sequence[str], layers: Mapping[str, LayerResult]) -> float | None:
    summed_us = total(shown_us(layers[name]) for name in run if name in layers)
    return summed_us and summed_us / len(run)


def _last(run: Sequence[str], layers: Mapping[str, LayerResult]) -> LayerResult | None:
    known = (layers[name] for name in reversed(run) if name in layers and layers[name].accumulated_error is not None)
    return next(known, layers.get(run[0]))


def _print_convolutions(variant: Variant, console: Console) -> None:
    folded = fold_convolutions(variant)
    rows = [
        (
            *(c.site, c.kernel, c.shape, c.verdict, f"{c.calls:,}"),
            *map(duration, (c.im2col_us, c.gemm_us, c.cudnn_us, c.saved_us)),
        )
        for c in (folded[index] for index in largest((c.saved_us for c in folded), _MAX_CONVOLUTIONS))
    ]
    title = f"im2col + GEMM against cuDNN, with the fastest GEMMs ({variant.id}), {variant.convolutions[0].source}"
    times = ("im2col\ntime", "GEMM\ntime", "cuDNN\ntime", "saved vs\ncuDNN")
    headers = ("convolution", "kernel", "MxNxK", "im2col", "calls", *times)
    print_table(console, title, headers, rows, 4, (times[-1], "calls", "kernel"), len(folded) - len(rows))
    lines = map(with_human_times, convolution_lines(folded, "us"))
    console.print(*lines, CONVOLUTION_NOTE, sep="\n", end="\n\n", soft_wrap=True)


def _print_memory(variants: Sequence[Variant], console: Console) -> None:
    needs = {variant.id: variant.memory for variant in variants if variant.memory}
    rows = [
        (
            variant_id,
            *map(size, (m.weights_bytes, m.cache_bytes or None, m.activations_bytes, m.total_bytes, m.reserved_bytes)),
            "yes" if m.fits else "NO",
        )
        for variant_id, m in needs.items()
    ]
    if rows:
        title = f"Memory, computed, against the GPU's {size(next(iter(needs.values())).device_bytes)}"
        headers = ("variant", "weights", "cache", "activations", "tensors", "reserved", "fits")
        print_filled(console, title, headers, rows, 1, _DISPENSABLE)


def _print_precision(variants: Sequence[Variant], console: Console) -> None:
    head = head_text(variants)
    figures = (*_ERROR_FIGURES[:-1], "gradients'\nerror") if any(map(is_planned_training, variants)) else _ERROR_FIGURES
    headers = ("variant", *_WORST_STEPS, *figures, *(_HEAD_FIGURES if head else ()))
    rows = [
        (
            *(each.variant, each.excess_step or "-", each.range_step or "-"),
            *(number(each.excess, ".1f"), number(each.max_magnitude, ",.4g"), number(each.range_share, ".1e")),
            *(number(each.error, ".1e"), number(each.top1_agreement, ".1%"), number(each.kl_divergence, ".1e")),
        )[: len(headers)]
        for each in summaries(variants)
    ]
    if rows:
        title = "; ".join(filter(None, (f"Errors against float64, {coverages(variants)[0].source}", head)))
        dispensable = (_ERROR_FIGURES[1], _WORST_STEPS[1], _WORST_STEPS[0], _ERROR_FIGURES[0])
        print_table(console, title, headers, rows, 3, dispensable)


def _print_variants(result: Result, console: Console) -> None:
    rows = [
        (
            variant.id,
            total_source(variant),
            f"{'summed ' if variant.summed_blocks else ''}{_time(variant.time_us, variant.status)}",
            *_prediction_cells(variant),
            duration(variant.host_time_us),
            number(variant.tokens_per_s, ",.0f"),
            duration(variant.spread_us),
            duration(shown_sum_us(variant)),
            duration(variant.sustained_time_us),
            energy(variant.energy_j),
            number(variant.kernels, ",d"),
            *_rates(variant),
            _error(variant.error, variant.status),
            number(variant.clocks.sm_mhz if variant.clocks else None, "d"),
        )
        for variant in result.variants
    ]
    title = f"{headline(result)}: {(result.variants[0].flops or 0) / 1e9:,.1f} GFLOP"
    if parameters := result.variants[0].parameters:
        title += f", {parameters:,} parameters"
    headers = (
        "variant",
        "source",
        "time",
        *_PREDICTION_HEADERS,
        "host",
        "tokens/s",
        "spread",
        "steps' sum",
        "sustained",
        "energy",
        "kernels",
        *_RATE_HEADERS,
        "error",
        "MHz",
    )
    print_filled(console, title, headers, rows, 2, _DISPENSABLE)


def _print_sensitivities(result: Result, console: Console) -> None:
    if not (budget := result.error_budget) or not (layers := by_layer(budget)):
        return
    title = f"Each layer alone in {layers[0].dtype}, the most sensitive first, {result.variants[0].source}"
    rows = [(each.name, f"{each.share:.1%}", duration(each.saved_us)) for each in layers[:MAX_ROWS]]
    headers = ("layer", f"share of the added\n{loss_name(budget)}", "time saved")
    print_table(console, title, headers, rows, 1, unshown=len(layers) - len(rows))


def _print_notes(result: Result, console: Console) -> None:
    lines = list(program_lines(result.variants))
    for variant in result.variants:
        lines += step_notes(variant)[:MAX_ROWS]
        if gain_us := tuning_gain_us(variant):
            lines.append(f"{variant.id}: timing the candidates saved {duration(gain_us)} over taking each first one.")
        if overflowed := next((step for step in variant.steps if step.status == "overflow"), None):
            lines.append(f"{variant.id}: {overflow_text(overflowed)}.")
    if any(variant.in_pass_us is not None for variant in result.variants):
        lines.append("The steps' sum is of their times in the pass. Savings and predictions are of steps alone.")
    if any(map(has_waits, result.variants)):
        lines.append("A collective's time for each call is its whole duration. Shares and sums count the exposed part.")
    lines += _prediction_lines(result.variants)
    is_list, (coverage, *others) = result.workload.get("kind") == "gemm", coverages(result.variants)
    for variant in result.variants:
        if covered := covered_error(variant, is_list):
            lines.append(f"{variant.id}: the error is {covered.error:.1e} at {covered.layer}, the last layer covered.")
    lines.append(f"{'Error is relative L2 against float64. ' if coverage.source else ''}{coverage.description}")
    lines += (each.description for each in others if each.description)
    if coverage.source:
        lines.append(NOT_ACCURACY)
    for line in dict.fromkeys([*lines, *budget_lines(result)]):
        console.print(line, soft_wrap=True)
