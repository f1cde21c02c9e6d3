"""Tables of the errors along a model's depth."""

from collections.abc import Iterable, Iterator
from operator import attrgetter

import pandas as pd

from engine.analysis.breakdown import Largest, largest, variant_table
from engine.analysis.error_summary import ErrorSummary, covered_error, excess, range_share, summaries
from engine.analysis.folding import is_block
from engine.analysis.summary import fold_steps, is_untimed_collective
from engine.result.parallel import is_wait, own_steps
from engine.result.schema import Result, StepResult, Variant

_ERRORS = ("error", "accumulated_error")
_STEP_FIELDS = ("name", "layer", "status", "nan_count", "inf_count", *_ERRORS)


def known_errors(result: Result) -> pd.DataFrame:
    """Return a `variant_table` in which an error pass that stopped short gives its last error, at `error_layer`.

    It has the size of the weights too.
    """
    table = variant_table(result.variants)
    covered = [covered_error(variant, result.workload.get("kind") == "gemm") for variant in result.variants]
    errors = pd.Series([each and each.error for each in covered], dtype="float64")
    layers = pd.Series([each and each.layer for each in covered], dtype="object")
    weights = pd.Series([each.memory and each.memory.weights_bytes for each in result.variants], dtype="float64")
    return table.assign(error=table["error"].fillna(errors), error_layer=layers, weights_bytes=weights)


def error_table(variants: Iterable[Variant], limit: int) -> Largest:
    """Return a row for each step at the `limit` depths with the largest errors.

    `depth` counts the graph's ops up to the step's last, so that differently fused variants line up. `source` is that
    of the errors, which need not be that of the times. `dtype` is the variant's, and `step_dtype` the step's own.
    """
    of_step = attrgetter(*_STEP_FIELDS, "dtype", "phase")
    rows = [
        (variant.id, variant.backend, variant.dtype, variant.error_coverage.source, depth, *of_step(step))
        for variant in variants
        for step, depth in _with_depths(variant)
    ]
    columns = ["variant", "backend", "dtype", "source", "depth", *_STEP_FIELDS, "step_dtype", "phase"]
    table = pd.DataFrame(rows, columns=columns)
    table = table.astype(dict.fromkeys((*_ERRORS, "nan_count", "inf_count"), "float64"))
    # Steps that the error pass did not reach have nothing to draw, so they are the first to be cut.
    sizes = table[list(_ERRORS)].max(axis="columns").fillna(0).mask(table["status"] != "ok")
    return largest(table, "depth", sizes, limit)


def _with_depths(variant: Variant) -> Iterator[tuple[StepResult, int]]:
    """Pair each step that computes with its depth. Converting a format adds no depth, since other dtypes lack it."""
    depth = 0
    for step in variant.steps:
        if not (is_wait(step) or is_untimed_collective(step)):
            depth += (len(step.covers) or 1) - step.ops.count("quantise") - step.ops.count("dequantise")
            yield step, depth


def first_failures(errors: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of an `error_table` where each variant first overflows and where it is first wrong."""
    return errors[errors["status"] != "ok"].drop_duplicates(["variant", "status"])


def summary_table(variants: Iterable[Variant]) -> pd.DataFrame:
    return pd.DataFrame(summaries(variants), columns=ErrorSummary._fields)


def _worst_of_blocks(variant: Variant) -> list[tuple[str, StepResult]]:
    """Return each step with its name. Of a step in a program's repeated blocks, keep the one that errs most."""
    if not any(is_block(layer.name) for layer in variant.layers):
        return [(step.name, step) for step in own_steps(variant)]
    folded = [step for step in fold_steps(variant) if not is_wait(step.steps[0])]
    return [(name, max(steps, key=lambda step: (step.status != "ok", excess(step) or 0))) for name, steps, _ in folded]


def step_figures(variant: Variant, limit: int) -> Largest:
    """Return the `limit` steps that are furthest above their expected error. Steps that fail are kept first."""
    fields = ("name", "dtype", "status", *_ERRORS, "expected_error", "max_error", "max_magnitude")
    rows = [
        (name, *(getattr(step, field) for field in fields[1:]), excess(step), range_share(step))
        for name, step in _worst_of_blocks(variant)
    ]
    table = pd.DataFrame(rows, columns=[*fields, "excess", "range_share"])
    table = table.astype(dict.fromkeys(table.columns[3:], "float64"))
    return largest(table, "name", table["excess"].fillna(0).mask(table["status"] != "ok"), limit)
