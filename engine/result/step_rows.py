"""Turn a result's steps into rows. Nothing here imports pandas, which takes longer than most predictions."""

import csv
import io
from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from operator import attrgetter
from typing import Any

from engine.result.gemm_shape import GemmShape
from engine.result.optimizer_steps import shown_ops
from engine.result.schema import Variant
from engine.result.training import HeldBytes, held_bytes, is_planned_training

_VARIANT_COLUMNS = ("backend", "fusion", "device")
_STEP_COLUMNS = (
    "name", "layer", "kind", "phase", "dtype", "source", "status", "count", "time_us", "spread_us", "kernels",
    "flops", "useful_flops", "bytes", "tflops", "intensity", "roofline_share", "bound", "buffer_bytes",
    "error", "accumulated_error", "nan_count", "inf_count", "max_error", "expected_error", "max_magnitude",
    "format_max",
)  # fmt: skip
_GEMM_COLUMNS = tuple(GemmShape.model_fields)
_LIST_COLUMNS = ("ops", "covers", "kernel_names", "notes")
_PREDICTION_COLUMNS = {
    "predicted_us": "time_us", "predicted_low_us": "low_us", "predicted_high_us": "high_us", "outside": "outside",
}  # fmt: skip
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

COLUMNS = (
    "variant",
    *_VARIANT_COLUMNS,
    *_STEP_COLUMNS,
    *_GEMM_COLUMNS,
    *_LIST_COLUMNS,
    "step_backend",
    *_PREDICTION_COLUMNS,
    "weight_format",
    "in_pass_us",
    "overlap_us",
)


TRAINING_FLOATS = ("tokens_per_s", "mfu", "layer_gradient_error", "layer_underflow_share")
TRAINING_INTEGERS = ("largest_batch", *(f"held_{part}_bytes" for part in HeldBytes._fields))


def columns_of(variants: Sequence[Variant]) -> tuple[str, ...]:
    trains = any(map(is_planned_training, variants))
    return (*COLUMNS, *TRAINING_FLOATS, *TRAINING_INTEGERS) if trains else COLUMNS


def _training_cells(variant: Variant) -> Iterator[list[Any]]:
    """Yield each step's cells in the columns that only a training step has."""
    gradients = {layer.name: (layer.gradient_error, layer.underflow_share) for layer in variant.layers}
    unknown = [(None,) * len(HeldBytes._fields)] * len(variant.steps)
    held: Sequence[tuple[int | None, ...]] = (variant.has_own_memory and held_bytes(variant.memory)) or unknown
    batch = variant.memory.largest_batch if variant.memory else None
    for step, nbytes in zip(variant.steps, held, strict=True):
        yield [variant.tokens_per_s, variant.mfu, *gradients.get(step.layer, (None, None)), batch, *nbytes]


def step_rows(variants: Sequence[Variant]) -> Iterator[list[Any]]:
    """Yield a row for each step of each variant. Lists are joined with `; `."""
    own, shape, lists = attrgetter(*_STEP_COLUMNS), attrgetter(*_GEMM_COLUMNS), attrgetter(*_LIST_COLUMNS[1:])
    trains = columns_of(variants) != COLUMNS
    predicted = attrgetter(*_PREDICTION_COLUMNS.values())
    no_shape, no_prediction = [None] * len(_GEMM_COLUMNS), [None] * len(_PREDICTION_COLUMNS)
    for variant in variants:
        labels = [variant.id, *(getattr(variant, column) for column in _VARIANT_COLUMNS)]
        for step, more in zip(variant.steps, _training_cells(variant) if trains else repeat(()), strict=False):
            joined = ["; ".join(items or ()) for items in (shown_ops(step), *lists(step))]
            sizes = shape(step.gemm) if step.gemm else no_shape
            prediction = predicted(step.prediction) if step.prediction else no_prediction
            later = step.weight_format, step.in_pass_us, step.overlap_us
            yield [*labels, *own(step), *sizes, *joined, step.backend, *prediction, *later, *more]


def inert(cells: Iterable[Any]) -> list[Any]:
    """Return the cells, escaped so that no text can run as a spreadsheet formula."""
    return [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_STARTS) else cell for cell in cells]


def rows_csv(columns: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(inert, rows))
    return text.getvalue()


def step_csv(variants: Sequence[Variant]) -> str:
    return rows_csv(columns_of(variants), step_rows(variants))
