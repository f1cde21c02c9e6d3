"""These are the card and the table that the pages have only for a model that is split over GPUs."""

import pandas as pd

from dashboard import tables, widgets
from dashboard.cards import Card
from dashboard.charts.cards import few_bars
from dashboard.style import KIND_COLOURS, duration
from dashboard.tables import SHARED_TIME
from engine.analysis.collectives import collective_totals
from engine.result.in_pass import total_source
from engine.result.parallel import parallel_lines
from engine.result.schema import Variant

EXPOSED_HELP = (
    "A collective is always predicted. Only its **exposed** time, for which the rank waits, counts in a total or a "
    "share. A pipeline's **bubble** is the time for which a stage idles while others work."
)


def card(variant: Variant) -> Card:
    split = variant.parallel
    assert split
    parts = {"own work": (split.compute_us, "gemm"), "exposed communication": (split.exposed_us, "communication")}
    if split.pipeline_parallel > 1:
        parts["bubble"] = split.bubble_us, "bubble"
    times, marker = [us for us, _ in parts.values()], {"color": [KIND_COLOURS[kind] for _, kind in parts.values()]}
    chart = few_bars(parts, times, list(map(duration, times)), marker, "The busiest rank", total_source(variant))
    return Card(f"{split.gpus:,} GPUs", " ".join(parallel_lines(variant)), chart)


def draw_collectives(variant: Variant) -> None:
    if not (found := collective_totals(variant)):
        return
    widgets.heading("Collectives, predicted", f"Sizes and times are over all calls. {EXPOSED_HELP}")
    widgets.text(" ".join(parallel_lines(variant)))
    rows = pd.DataFrame(found).assign(mib=[row.bytes / 2**20 for row in found])
    columns: tables.Columns = {
        **{field: field for field in ("op", "among", "phase")},
        "ranks": ("ranks", "%,d"),
        "calls": ("calls", "%,d"),
        "mib": ("MiB", "%,.3f"),
        "exposed_us": ("exposed", SHARED_TIME),
        "time_us": ("time", SHARED_TIME),
        "low_us": ("90% from", SHARED_TIME),
        "high_us": ("90% to", SHARED_TIME),
    }
    tables.table("collectives", rows, columns, variant=variant.id, source="predicted")
