"""The GEMMs of a list are independent, and each is a layer of its own."""

from collections.abc import Iterable, Sequence

from engine.base.arrays import Layout
from engine.base.names import told_apart
from engine.base.weight_formats import WORKLOAD_DTYPES
from engine.graph.graph import Graph
from engine.ops.builder import Builder
from engine.ops.gemm import Gemm, PointerArrayGemm
from engine.workload.blas_call import suits_pointer_array
from engine.workload.schema import GemmList, GemmRow

_SUFFIXES = ("", ".x", ".weight", ".bias", ".bias.weight", ".act", ".skip", ".residual", ".quantise", ".dequantise")
"""A row names its ops and tensors by adding these to its own name."""
_POINTER_ARRAYS = "A pointer_array runs on cublasGemmBatchedEx under every backend, and is predicted as if strided."


def gemm_list_graph(workload: GemmList) -> Graph:
    build = Builder(workload.activation_dtype)
    counts = {}
    for row, name in zip(workload.gemms, _unique_names(workload.gemms), strict=True):
        build.layer, build.dtype = name, WORKLOAD_DTYPES[row.dtype or workload.dtype].activation_dtype
        counts[name] = row.count
        _row(build, row, workload.input_scale)
    notes = (_POINTER_ARRAYS,) if any(row.pointer_array for row in workload.gemms) else ()
    return Graph(tuple(build.ops), workload.seed, notes, is_model=False, counts=counts)


def _unique_names(rows: Sequence[GemmRow]) -> Iterable[str]:
    """Return each row's name, or `gemm` and its index. Only names that the user gave can clash."""
    names = [row.name or f"gemm{index}" for index, row in enumerate(rows)]
    return told_apart(names, _SUFFIXES) if any(row.name for row in rows) else names


def _packed(batch: int, rows: int, cols: int) -> Layout:
    return Layout(cols, rows * cols if batch > 1 else 0)


def _row(build: Builder, row: GemmRow, input_scale: float) -> None:
    m, n, k, batch = row.m, row.n, row.k, row.batch
    x_shape, w_shape = (k, m) if row.trans_x else (m, k), (k, n) if row.trans_w else (n, k)
    x = build.input("x", (batch, *x_shape), input_scale)
    w = build.weight("weight", (batch, *w_shape), k**-0.5)
    by_pointers = row.pointer_array and suits_pointer_array(m, n, k)  # a sample of a row may not
    y = build.add(
        PointerArrayGemm if by_pointers else Gemm, "", (x, w), (batch * m, n),
        m=m, n=n, k=k, batch=batch, trans_x=row.trans_x, trans_w=row.trans_w,
        x=_packed(batch, *x_shape), w=_packed(batch, *w_shape), y=_packed(batch, m, n),
    )  # fmt: skip
    y = build.activation("act", build.bias("", y) if row.bias else y, row.activation)
    if row.residual:
        build.residual("residual", y, build.input("skip", y.shape, input_scale))
