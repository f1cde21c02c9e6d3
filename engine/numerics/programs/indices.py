"""On a GPU an index out of range ends the whole CUDA context, so the error pass looks at each before it is used."""

from collections.abc import Iterator, Mapping

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import BOOL
from engine.base.errors import MachineError
from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall


def require_indices_in_range(op: TorchCall, lib: ArrayLibrary, values: Mapping[str, Array]) -> None:
    for index, length in _indexed(op):
        places = index.select(lib, values[index.name])
        if places.size and not -length <= int(places.min()) <= int(places.max()) < length:
            raise MachineError(f"{op.name} would index past the end of an axis of {length:,}, on the drawn inputs")


def _indexed(op: TorchCall) -> Iterator[tuple[Tensor, int]]:
    """Yield each tensor of indices with the length of the axis that it points into."""
    shape, indices = op.inputs[0].shape if op.inputs else (), op["indices"]
    if op.operator == "embedding":
        yield indices, shape[0]
    elif op.operator in ("index", "index_put") and all(each is None or each.dtype != BOOL for each in indices):
        yield from ((each, length) for each, length in zip(indices, shape, strict=False) if each)
    elif isinstance(op["index"], Tensor) and isinstance(op["dim"], int) and shape:
        yield op["index"], shape[op["dim"]]
