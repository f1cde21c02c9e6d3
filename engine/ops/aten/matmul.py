"""PyTorch's matrix products, which it hands to cuBLAS."""

from functools import cached_property

from engine.base.arrays import Layout
from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import Tensor
from engine.graph.work import Work
from engine.ops.aten.call import TorchCall, distinct_elements
from engine.ops.gemm import Gemm

_FACTORS = {
    "mm": ("self", "mat2"),
    "addmm": ("mat1", "mat2"),
    "bmm": ("self", "mat2"),
    "baddbmm": ("batch1", "batch2"),
    "mv": ("self", "vec"),
    "addmv": ("mat", "vec"),
    "_grouped_mm": ("self", "mat2"),
}


class Matmul(TorchCall):
    names = tuple(_FACTORS)
    family = "gemm"

    @property
    def factors(self) -> tuple[Tensor, Tensor]:
        left, right = _FACTORS[self.operator]
        return self[left], self[right]

    @property
    def addend(self) -> Tensor | None:
        return self["self"] if "add" in self.operator and self["beta"] != 0 else None

    @cached_property
    def gemm(self) -> Gemm:
        """Return the product as cuBLAS is asked for it. Groups of rows count as equally large."""
        left, right = self.factors
        (m, k), n = left.shape[-2:], right.shape[-1] if len(right.shape) > 1 else 1
        batch = max(each.shape[0] if len(each.shape) == 3 else 1 for each in (left, right))
        if self._groups_the_sums:
            batch = self.result.shape[0]
            k = -(-k // batch)
        if len(left.shape) < len(right.shape):
            batch = min(batch, m)
            m = -(-m // batch)
        x, is_x_by_column = matrix_layout(left)
        w, is_w_by_column = matrix_layout(right) if len(right.shape) > 1 else (Layout(k), True)
        return Gemm(
            name=self.name, layer=self.layer, inputs=(left.base, right.base), output=self.output,
            m=m, n=n, k=k, batch=batch, trans_x=is_x_by_column, trans_w=not is_w_by_column,
            x=x, w=w, y=Layout(n, m * n if batch > 1 else 0),
        )  # fmt: skip

    @property
    def _groups_the_sums(self) -> bool:
        """The gradient of the experts' weights has a matrix for each, which sums over that expert's rows alone."""
        return len(self.result.shape) > max(len(each.shape) for each in self.factors)

    @property
    def flops(self) -> int:
        return 2 * self.result.size * self.depth // (self.result.shape[0] if self._groups_the_sums else 1)

    @property
    def depth(self) -> int:
        return self.factors[0].shape[-1]

    def elements_read(self) -> tuple[int, ...]:
        """A group without rows does not read its weights."""
        gemm, right = self.gemm, self.factors[1]
        most = gemm.batch * gemm.n * gemm.k
        return tuple(min(distinct_elements(each), most if each is right else each.size) for each in self.inputs)

    def work(self, group: FusionGroup) -> Work:
        addend = self.addend
        is_bias = bool(addend and distinct_elements(addend) <= self.gemm.n)
        work = self.gemm.work(group)._replace(eager=1, bias=int(is_bias), residual=int(bool(addend) and not is_bias))
        work = work._replace(training=self.training)
        is_grouped = self.operator == "_grouped_mm"  # which has a kernel of PyTorch's own
        return work._replace(kernel="torch_grouped", backend="torch") if is_grouped else work._replace(backend="cublas")


def matrix_layout(tensor: Tensor) -> tuple[Layout, bool]:
    """Return where the matrices of the last two axes lie, and whether they lie column by column.

    PyTorch copies a matrix that is neither way, so such a one counts as contiguous.
    """
    (rows, cols), (by_row, by_col) = tensor.shape[-2:], tensor.strides[-2:]
    batch_stride = tensor.strides[0] if len(tensor.shape) == 3 and tensor.shape[0] > 1 else 0
    if (by_col == 1 or cols == 1) and (by_row >= cols or rows == 1):
        return Layout(by_row if rows > 1 else cols, batch_stride, tensor.offset), False
    if (by_row == 1 or rows == 1) and by_col >= rows:
        return Layout(by_col, batch_stride, tensor.offset), True
    return Layout(cols, rows * cols if batch_stride else 0), False
