"""The table of a variant's steps against its device's roofline."""

import pandas as pd

from engine.analysis.origins import own_profile
from engine.result.floors import floors_us
from engine.result.schema import Result, Roofline, Variant
from engine.simulate.simulator import Simulator

_CEILINGS = ["compute", "memory", "L2"]


def ceilings(result: Result, variant: Variant) -> Roofline | None:
    """Return the variant's roofline. A trace has none of its own, and takes the one predicted for its GPU."""
    if variant.roofline:
        return variant.roofline
    profile, _ = own_profile(result, variant)
    return Simulator(profile).roofline if profile else None


def roofline_table(steps: pd.DataFrame, roofline: Roofline) -> pd.DataFrame:
    """Return the rows of a `folded_step_table` whose time and traffic are known, with their rates and ceilings.

    `ceiling` names the one that limits the step most, and `reached` is the step's share of it.
    """
    known = steps[(steps["time_us"] > 0) & (steps["bytes"] > 0) & steps["intensity"].notna()]
    flops = (known["tflops"] * known["time_us"] * 1e6).fillna(0)
    dram_bytes = [None if pd.isna(each) else int(each) for each in known["dram_bytes"]]
    works = zip(flops, known["bytes"], dram_bytes, known["dtype"], strict=True)
    floors = pd.DataFrame([floors_us(*work, roofline) for work in works], known.index, _CEILINGS, dtype="float64")
    has_ceilings = (flops == 0) | known["dtype"].isin(list(roofline.peak_tflops))
    columns = ["step", "kind", "dtype", "shape", "calls", "time_us", "total_us", "bytes", "intensity", "tflops"]
    return known[[*columns, "source"]].assign(
        gbs=known["bytes"] / known["time_us"] / 1e3,
        ceiling=floors.idxmax(axis="columns").where(has_ceilings),
        reached=(floors.max(axis="columns") / known["time_us"]).clip(upper=1).where(has_ceilings),
        ceiling_source=roofline.source,
    )
