"""A cut shortens one dimension of a storage, and every view of that storage follows from it."""

from collections.abc import Sequence
from typing import NamedTuple

from engine.base.dtypes import TENSOR_DTYPES
from engine.workload.programs.schema import Storage, StridedTensor


class UncuttableError(Exception):
    """The program's calls do not hold with the dimension shortened."""


class Cut(NamedTuple):
    """A dimension shrinks from `old` to `new`. Its `stride` is in bytes for a storage, and in elements for an axis."""

    stride: int
    old: int
    new: int


class CutView(NamedTuple):
    view: StridedTensor
    axes: dict[int, list[Cut]]
    """Each axis that became shorter has the dimensions within it that were cut, as tokens have a batch within them."""


def cut_storage(storage: Storage, cuts: Sequence[Cut]) -> Storage:
    nbytes = storage.nbytes
    for stride, old, new in sorted(cuts, reverse=True):
        if nbytes % (stride * old):
            raise UncuttableError
        nbytes = nbytes // old * new
    return storage._replace(elements=nbytes // TENSOR_DTYPES[storage.dtype].itemsize)


def storage_cuts(view: StridedTensor, axes: dict[int, list[Cut]]) -> list[Cut]:
    """Return the cuts of a storage, given those of the axes of a view that covers it."""
    itemsize = TENSOR_DTYPES[view.dtype].itemsize
    strided = (axis for axis in axes if view.strides[axis])
    return [cut._replace(stride=cut.stride * view.strides[axis] * itemsize) for axis in strided for cut in axes[axis]]


def cut_view(view: StridedTensor, cuts: Sequence[Cut]) -> CutView:
    """Return the view of the storage once that is cut. Outer dimensions go first, since inner ones then stay put."""
    shape, strides, offset = list(view.shape), list(view.strides), view.offset
    axes: dict[int, list[Cut]] = {}
    for stride_bytes, old, new in sorted(cuts, reverse=True):
        inner = stride_bytes // TENSOR_DTYPES[view.dtype].itemsize
        if not inner:
            raise UncuttableError
        span = inner * old
        within = [axis for axis, size in enumerate(shape) if size > 1 and 0 < strides[axis] < span]
        whole = next((axis for axis in within if shape[axis] * strides[axis] % span == 0), None)
        if whole is not None:
            size = shape[whole]
            if size * new % old:
                raise UncuttableError
            shape[whole] = size * new // old
            is_factor = inner % strides[whole] == 0
            axes.setdefault(whole, []).append(
                Cut(inner // strides[whole], old, new) if is_factor else Cut(1, size, shape[whole])
            )
        for axis in within if whole is None else ():
            if strides[axis] == inner and shape[axis] > new:  # a slice that leaves out a few places at the ends
                axes[axis] = [Cut(1, shape[axis], shape[axis] - old + new)]
                shape[axis] -= old - new
        strides = [each // span * inner * new + each % span for each in strides]
        outer, (index, rest) = offset // span, divmod(offset % span, inner)
        index -= old - new if index >= new else 0  # a place near the end stays as near to it
        if index < 0 or min(shape, default=1) < 1:
            raise UncuttableError
        offset = (outer * new + index) * inner + rest
    return CutView(view._replace(shape=tuple(shape), strides=tuple(strides), offset=offset), axes)
