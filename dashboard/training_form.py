"""These are the What if page's boxes for the fields of a training step."""

from typing import Any

import streamlit as st

from dashboard import url
from engine.base.training_fields import TRAINING_FIELDS, TrainableFields
from engine.base.values import MAX_SIZE
from engine.workload.transformer import Transformer

BOXES = ("optimizer", "master_weights", "recompute", "micro_batches", "lora.rank")
"""Each is a field as `--set` names it, and a parameter of the URL."""


def changes(workload: TrainableFields) -> dict[str, Any]:
    """Draw the boxes in a row of their own, and return the settings that differ from the workload's."""
    extents = ["none", *(["attention"] if isinstance(workload, Transformer) else []), "full"]
    own_rank = workload.lora.rank if workload.lora else 0
    with st.container(horizontal=True, gap="xsmall", vertical_alignment="bottom"):
        values = {
            "recompute": url.select("Recompute", "recompute", extents, workload.recompute, width=125),
            "micro_batches": url.integer(
                "Micro-batches", "micro_batches", workload.micro_batches, 1, MAX_SIZE, width=110
            ),
            "optimizer": url.select("Optimizer", "optimizer", ("adamw", "sgd", "none"), workload.optimizer, width=115),
        }
        rank = url.integer("LoRA rank", "lora.rank", own_rank, 0, MAX_SIZE, width=110, help="0 trains every weight.")
        values["master_weights"] = url.toggle("fp32 master weights", "master_weights", workload.master_weights)
    settings = {field: value for field, value in values.items() if value != getattr(workload, field)}
    if rank != own_rank:
        settings |= {"lora.rank": rank} if rank else {"lora": None}
    return settings


def resets(workload: TrainableFields) -> dict[str, Any]:
    """Return the settings that a training workload needs to run in another mode."""
    defaults = {field: TrainableFields.model_fields[field].default for field in TRAINING_FIELDS}
    return {field: value for field, value in defaults.items() if value != getattr(workload, field)}
