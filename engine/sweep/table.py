"""A sweep as a tidy table: a row for each point, and a column for each swept field, option and figure."""

from typing import TYPE_CHECKING, Any

from engine.sweep.grid import OPTIONS
from engine.sweep.pareto import pareto_front
from engine.sweep.schema import Sweep

if TYPE_CHECKING:
    import pandas as pd

_FLOATS = ("time_us", "spread_us", "low_us", "high_us", "tokens_per_s", "samples_per_s", "tflops", "error")
_OWN = (*OPTIONS, "source", "status", *_FLOATS, "error_sampled", "memory_bytes", "reason", "node", "gpu")


def columns(sweep: Sweep) -> list[str]:
    fields = ("workload.notes" if key == "notes" else key for key in sweep.axes if key not in OPTIONS)
    return [*fields, *_OWN, "pareto", "notes"]


def rows(sweep: Sweep) -> list[list[Any]]:
    fields, front = [key for key in sweep.axes if key not in OPTIONS], pareto_front(sweep.points).indices
    return [
        [
            *map(point.values.get, fields),
            *(getattr(point, name) for name in _OWN),
            point.index in front,
            " ".join(point.notes),
        ]
        for point in sweep.points
    ]


def sweep_table(sweep: Sweep) -> "pd.DataFrame":
    import pandas as pd  # which takes longer than a small sweep

    table = pd.DataFrame(rows(sweep), columns=columns(sweep))
    return table.astype(dict.fromkeys(_FLOATS, "float64") | {"error_sampled": "boolean", "pareto": "bool"})
