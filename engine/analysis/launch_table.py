"""Each variant's time, split into its work and the overheads of launching it."""

import pandas as pd

from engine.analysis.launches import Launching, launching
from engine.result.schema import Result


def launch_table(result: Result) -> pd.DataFrame:
    """`idle_us` is what a trace shows between its launches, and otherwise the predicted wait for Python."""
    rows = []
    for variant in result.variants:
        costs, gaps = launching(result, variant), variant.gaps
        idle = (gaps.launch_us + gaps.graph_us, "traced") if gaps else (costs.waiting_us, "predicted")
        labels = variant.id, variant.backend, variant.source
        rows.append((*labels, variant.kernels, variant.steps_time_us, costs.empty_kernel_us, costs.fixed_us, *idle))
    figures = ["kernels", "steps_time_us", *Launching._fields[:2], "idle_us"]
    table = pd.DataFrame(rows, columns=["variant", "backend", "source", *figures, "idle_source"])
    table = table.astype(dict.fromkeys(figures, "float64"))
    return table.assign(work_us=table["steps_time_us"] - table["fixed_us"].fillna(0), fixed_source="predicted")
