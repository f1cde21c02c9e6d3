"""These tables hold a training step's layers and its memory, for the dashboard."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

from engine.analysis.breakdown import Largest, largest
from engine.analysis.summary import total_us
from engine.analysis.training_layers import LayerPhases, layer_phases
from engine.result.schema import Variant
from engine.result.training import HeldBytes, at_peak, held_bytes, phase_of

HELD_PARTS = HeldBytes._fields

_GIB = 2**30


def layer_phase_table(variant: Variant, limit: int, folds: bool) -> Largest:
    """Return the `limit` slowest rows of `layer_phases`, in the model's order."""
    table = pd.DataFrame(layer_phases(variant, folds), columns=LayerPhases._fields)
    table = table.astype(dict.fromkeys(LayerPhases._fields[1:], "float64"))
    table["share"] = table["time_us"] / table["time_us"].sum(skipna=False)
    return largest(table, "layer", table["time_us"], limit)


def held_table(variant: Variant, limit: int) -> Largest:
    """Return the GiB that are held during each step, with the steps laid end to end.

    Over `limit` steps, each run of neighbours keeps its fullest, so the peak stays.
    """
    table = pd.DataFrame(held_bytes(variant.memory), columns=HELD_PARTS, dtype="float64") / _GIB
    table["total"] = table.sum(axis="columns")
    times_us = np.array([total_us(step) for step in variant.steps])
    table["start_us"], table["end_us"] = times_us.cumsum() - times_us, times_us.cumsum()
    table["step"], table["phase"] = [s.name for s in variant.steps], list(map(phase_of, variant.steps))
    runs = table.groupby(np.arange(len(table)) * min(limit, len(table)) // len(table))
    kept = table.loc[runs["total"].idxmax()].assign(
        start_us=runs["start_us"].min().to_numpy(), end_us=runs["end_us"].max().to_numpy()
    )
    return Largest(kept, len(kept), len(table), table)


def peak_table(variants: Iterable[Variant]) -> pd.DataFrame:
    """Return the GiB that each variant holds at its peak."""
    sizes = [*HELD_PARTS, "total", "reserved", "device"]
    rows = [
        (v.id, m.peak_step, *peak, m.total_bytes, m.reserved_bytes, m.device_bytes, m.largest_batch, m.fits)
        for v in variants
        if (m := v.memory) and (peak := at_peak(m))
    ]
    table = pd.DataFrame(rows, columns=["variant", "step", *sizes, "largest_batch", "fits"])
    table[sizes] = table[sizes].astype("float64") / _GIB
    return table.assign(fits=table["fits"].map({True: "yes", False: "no"}))
