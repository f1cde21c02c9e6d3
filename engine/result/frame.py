"""Turn results into pandas tables."""

from collections.abc import Sequence

import pandas as pd

from engine.result.schema import Variant
from engine.result.step_rows import TRAINING_FLOATS, TRAINING_INTEGERS, columns_of, inert, step_rows

_NULLABLE_INTEGERS = ("m", "n", "k", "batch", "kernels", "buffer_bytes", "nan_count", "inf_count")
_FLOATS = ("time_us", "spread_us", "tflops", "intensity", "roofline_share", "error", "accumulated_error",
           "predicted_us", "predicted_low_us", "predicted_high_us", "in_pass_us", "overlap_us")  # fmt: skip


def step_table(variants: Sequence[Variant]) -> pd.DataFrame:
    """Return a table with one row for each step of each variant. Lists are joined with `; `."""
    table = pd.DataFrame(list(step_rows(variants)), columns=list(columns_of(variants)))
    whole = table.columns.intersection([*_NULLABLE_INTEGERS, *TRAINING_INTEGERS])
    floats = table.columns.intersection([*_FLOATS, *TRAINING_FLOATS])
    integers = [column for column in whole if not (table[column].astype("float64") >= 2**63).any()]
    return table.astype(dict.fromkeys(integers, "Int64") | dict.fromkeys(floats, "float64"))


def csv_text(table: pd.DataFrame) -> str:
    """Return the table as CSV in which no text can run as a spreadsheet formula."""
    text_columns = table.select_dtypes(include=["object", "string"]).columns
    safe = table.assign(**{str(column): inert(table[column]) for column in text_columns})
    return safe.to_csv(index=False, header=inert(safe.columns), lineterminator="\n")
