"""The simulator sees a fusion group as one row of numbers and names. A calibration keeps such rows with their times."""

from typing import Any, NamedTuple

from engine.base.dtypes import FULL_SUMS, TENSOR_DTYPES
from engine.base.weight_formats import GEMM_DTYPES
from engine.graph.fusion_group import FusionGroup

OWN = "own"
"""A row names this as the backend of an op's own kernel."""
FORWARD, BACKWARD = 1, 2
"""A call of PyTorch's in a training step has one of these as its `training`. One that is made again is forward."""

SINKS = "sinks"
"""Attention has this `function` where a second kernel applies its sinks."""
LATENT = "latent"
"""It has this one where its keys begin with its values, and our kernel reads them once."""
WORK_DTYPES = TENSOR_DTYPES | GEMM_DTYPES
ROW_TILE = 128
"""A grouped GEMM's `row_tiles` have this many rows."""


class Work(NamedTuple):
    """docs/calibration.md describes each field."""

    kernel: str
    backend: str
    dtype: str
    cold_bytes: int
    warm_bytes: int
    written_bytes: int
    m: int
    n: int
    k: int = 1
    batch: int = 1
    align_x: int = 16
    align_w: int = 16
    align_y: int = 16
    trans_x: int = 0
    trans_w: int = 0
    strided: int = 0
    rectified: int = 0
    bias: int = 0
    residual: int = 0
    function: str = ""
    in_place: int = 0
    early: int = 0
    group: int = 1
    visible: float = 1.0
    accumulate: str = FULL_SUMS
    quantises: str = ""
    eager: int = 0
    operands: int = 1
    axes: int = 1
    casts: int = 0
    images: int = 1
    taps: int = 1
    stride: int = 1
    channels_last: int = 0
    training: int = 0
    weights: str = ""
    scale_group: int = 0
    row_tiles: int = 0
    splits: int = 1
    experts: str = ""


def group_work(group: FusionGroup, kernel: str, m: int, n: int, /, **fields: Any) -> Work:
    quantises = group.quantised.dtype.name if group.quantised else ""
    return Work(
        kernel, OWN, group.dtype.name, *group.traffic, m, n, early=int(group.uses_pdl), quantises=quantises, **fields
    )


def streaming_work(group: FusionGroup, kernel: str, row: int, run: int | None = None, /, **fields: Any) -> Work:
    """Describe a kernel that streams rows of `row` elements, of which `run` lie together, or else the whole row."""
    dtype = group.dtype
    written = group.quantised.size if group.quantised else group.traffic.written_bytes // dtype.itemsize
    alignment = dtype.itemsize if (row if run is None else run) % dtype.per_vector else 16
    return group_work(
        group, kernel, max(1, written // row), row, align_y=alignment, in_place=int(group.in_place), **fields
    )
