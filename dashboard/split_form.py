"""These are the What if page's boxes for the ways in which a model is split over GPUs."""

from typing import Any

import streamlit as st

from dashboard import url
from engine.base.training_fields import RANK_FIELDS, SHARDINGS, SPLIT_FIELDS, TrainableFields
from engine.base.values import MAX_SIZE
from engine.workload.programs.schema import Program
from engine.workload.splits import ranks_of

TOGGLE = "split"
PARAMETERS = (TOGGLE, *SPLIT_FIELDS)
"""These are the URL's parameters. All but the first are fields as `--set` names them."""


def values(workload: TrainableFields, trains: bool) -> dict[str, Any]:
    """Draw a box for each field that applies, and return their values. An unsplit workload has them behind a toggle."""
    found: dict[str, Any] = {}
    with st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom", width="content"):
        if ranks_of(workload).gpus == 1 and not url.toggle("Split over GPUs", TOGGLE, resets=SPLIT_FIELDS):
            return found
        for field in RANK_FIELDS:
            own = getattr(workload, field, None)
            if own and (field != "expert_parallel" or getattr(workload, "experts", None)):
                found[field] = url.integer(field.replace("_", " ").capitalize(), field, own, 1, MAX_SIZE, width=120)
        if trains and not isinstance(workload, Program):
            about = "This is what the data-parallel ranks divide among them."
            found["sharding"] = url.select("Sharding", "sharding", SHARDINGS, workload.sharding, width=125, help=about)
    return found
