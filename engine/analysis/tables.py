"""Results as pandas tables."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from engine.result.schema import GemmShape, StepResult, Variant

_VARIANT_COLUMNS = ("backend", "fusion", "device")
_STEP_COLUMNS = (
    "name", "layer", "kind", "phase", "dtype", "source", "status", "count", "time_us", "spread_us", "kernels",
    "flops", "useful_flops", "bytes", "tflops", "intensity", "roofline_share", "bound", "buffer_bytes",
    "error", "accumulated_error", "nan_count", "inf_count",
)  # fmt: skip
_LIST_COLUMNS = ("ops", "covers", "kernel_names", "notes")
_NULLABLE_INTEGERS = ("m", "n", "k", "batch", "kernels", "buffer_bytes", "nan_count", "inf_count")
_FLOATS = ("time_us", "spread_us", "tflops", "intensity", "roofline_share", "error", "accumulated_error")


def step_table(variants: Iterable[Variant]) -> pd.DataFrame:
    """One row for each step of each variant. Lists are joined with `; `."""
    columns = ["variant", *_VARIANT_COLUMNS, *_STEP_COLUMNS, *GemmShape.model_fields, *_LIST_COLUMNS, "step_backend"]
    table = pd.DataFrame([_row(variant, step) for variant in variants for step in variant.steps], columns=columns)
    return table.astype(dict.fromkeys(_NULLABLE_INTEGERS, "Int64") | dict.fromkeys(_FLOATS, "float64"))


def _row(variant: Variant, step: StepResult) -> list[Any]:
    return [
        variant.id,
        *(getattr(variant, column) for column in _VARIANT_COLUMNS),
        *(getattr(step, column) for column in _STEP_COLUMNS),
        *(getattr(step.gemm, column, None) for column in GemmShape.model_fields),
        *("; ".join(getattr(step, column) or ()) for column in _LIST_COLUMNS),
        step.backend,
    ]


def csv_text(table: pd.DataFrame) -> str:
    """CSV in which no text can run as a spreadsheet formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and cell.startswith(("=", "+", "-", "@", "\t", "\r")) else cell

    text_columns = table.select_dtypes(include=["object", "string"]).columns
    safe = table.assign(**{str(column): table[column].map(inert) for column in text_columns})
    return safe.to_csv(index=False, lineterminator="\n")
