"""A GEMM call outside any plan, as the simulator sees it, and the shapes near it that may be faster."""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import NamedTuple, Self

from engine.base.arrays import Layout
from engine.base.dtypes import DTYPES
from engine.graph.work import Work
from engine.ops.functions import GATES
from engine.result.gemm_shape import GemmShape
from engine.simulate.work import plain_gemm
from engine.workload.schema import GemmRow

VECTOR_BYTES = 16

_PADDINGS = (64, 128)
_TILE_ROWS = (128, 256)
_MOST_CUT = 0.1
"""The largest share of the rows or columns to cut. With fewer left it is another problem, not a way to run this one."""


def activation_of(ops: Sequence[str]) -> str:
    """Return the activation among a GEMM step's ops, if any. A function and the multiplication after it are a gate."""
    function = next((op for op in ops if op not in ("gemm", "bias", "residual", "quantise")), "")
    return next((gate for gate, inner in GATES.items() if inner == function), "") if "gate" in ops else function


class GemmCall(NamedTuple):
    m: int
    n: int
    k: int
    batch: int
    trans_x: bool
    trans_w: bool
    dtype: str
    ops: tuple[str, ...] = ("gemm",)
    backend: str | None = None
    x: Layout | None = None
    w: Layout | None = None
    """The layouts `x` and `w` are None for a packed operand."""

    @classmethod
    def of(cls, shape: GemmShape | GemmRow, dtype: str, ops: Sequence[str] = ("gemm",)) -> Self:
        return cls(shape.m, shape.n, shape.k, shape.batch, shape.trans_x, shape.trans_w, dtype, tuple(ops))

    @property
    def rows(self) -> dict[str, str]:
        """The size that gives the length of each operand's rows."""
        return {"x": "m" if self.trans_x else "k", "w": "n" if self.trans_w else "k", "y": "n"}

    def layout(self, operand: str) -> Layout:
        given: Layout | None = getattr(self, operand, None)
        return given or Layout(getattr(self, self.rows[operand]))

    def alignment(self, operand: str) -> int:
        dtype = DTYPES[self.dtype]
        return self.layout(operand).alignment((dtype.activation_dtype if operand == "y" else dtype).itemsize)

    @property
    def misaligned(self) -> list[str]:
        return [operand for operand in self.rows if self.alignment(operand) < VECTOR_BYTES]

    def work(self) -> Work:
        """Return the call as the simulator sees it. A framework reaches an epilogue through cuBLASLt."""
        plain = plain_gemm(self.dtype, self.m, self.n, self.k, self.batch)
        bias, residual = "bias" in self.ops, "residual" in self.ops
        written = plain.written_bytes // 2 if "gate" in self.ops else plain.written_bytes
        bias_bytes = self.n * DTYPES[self.dtype].activation_dtype.itemsize if bias else 0
        return plain._replace(
            backend=self.backend or ("cublaslt" if len(self.ops) > 1 else plain.backend),
            cold_bytes=plain.cold_bytes + bias_bytes,
            warm_bytes=plain.warm_bytes + (written if residual else 0), written_bytes=written,
            align_x=self.alignment("x"), align_w=self.alignment("w"), align_y=self.alignment("y"),
            trans_x=int(self.trans_x), trans_w=int(self.trans_w),
            strided=sum(self.layout(operand).ld != getattr(self, size) for operand, size in self.rows.items()),
            bias=int(bias), residual=int(residual), function=activation_of(self.ops),
        )  # fmt: skip

    def aligned(self, multiple: int = 0) -> Self:
        """Pack the misaligned operands, and pad the rows that remain so to the multiple or to a vector."""
        packed = self._replace(**dict.fromkeys({"x", "w"}.intersection(self.misaligned)))  # type: ignore[arg-type]
        step = multiple or DTYPES[self.dtype].per_vector
        sizes = {self.rows[operand] for operand in packed.misaligned}
        return packed.resized(**{size: -(-getattr(self, size) // step) * step for size in sizes})

    def resized(self, **sizes: int) -> Self:
        changed = {operand: None for operand in ("x", "w") if self.rows[operand] in sizes}
        return self._replace(**sizes, **changed)  # type: ignore[arg-type]


def nearby(call: GemmCall) -> Iterator[GemmCall]:
    """Yield a misaligned GEMM padded, the least first, or an aligned one without its last row or column of tiles."""
    if call.misaligned:
        yield from dict.fromkeys(call.aligned(multiple) for multiple in (0, *_PADDINGS))
        return
    cuts = ((size, (getattr(call, size) - 1) // tile * tile) for size, tile in product("mn", _TILE_ROWS))
    for size, fewer in dict.fromkeys(cuts):
        if fewer >= (1 - _MOST_CUT) * getattr(call, size):
            yield call.resized(**{size: fewer})


def same_work(call: GemmCall, other: GemmCall) -> float:
    """Return the factor on a nearby shape's time that makes it stand for the call's. Padding adds no useful work."""
    return max(1.0, call.m * call.n / (other.m * other.n))
