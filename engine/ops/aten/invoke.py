"""This makes a recorded call in PyTorch. It needs the extra `torch`."""

import time
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from engine.base.arrays import Array, ArrayLibrary
from engine.base.dtypes import TENSOR_DTYPES, DType
from engine.base.errors import MachineError, first_line
from engine.base.pytorch import import_torch
from engine.base.values import shown
from engine.graph.tensor import Tensor
from engine.ops.aten.call import Input, TorchCall
from engine.ops.aten.stand_ins import STAND_INS

torch = import_torch("running PyTorch's own ops")

# A program is data. Text in any other argument could name a file, as that of `from_file` does.
_WORDS = ("approximate", "rounding_mode", "reduce", "mode", "padding", "side", "indexing", "equation", "interpolation")
_NUMBERS = ("inf", "-inf", "nan")
_MEMORY_FORMATS = ("contiguous_format", "preserve_format", "channels_last", "channels_last_3d")

Storages = Sequence[Any]
"""These are flat tensors that hold the bases of a call's inputs, in their order."""


def torch_dtype(dtype: DType) -> Any:
    return getattr(torch, dtype.stored_as)


class BoundCall:
    """A bound call has all its arguments ready but the tensors. With `floats`, it makes every float in that dtype."""

    def __init__(self, op: TorchCall, device: Any, floats: Any = None) -> None:
        self.op, self._floats = op, floats
        self.host_us = 0.0
        """The host spent this long in the operator the last time."""
        self.has_copied = False
        """PyTorch laid a result out otherwise than was recorded, so it was copied."""
        self.function = STAND_INS.get(op.target) or _operator(op.target)
        types = {argument.name: str(argument.real_type) for argument in self.function._schema.arguments}
        if unknown := [name for name, _ in op.arguments if name not in types]:
            raise MachineError(f"{op.name}: {op.target} has no argument {shown(unknown[0])} in this PyTorch")
        self._fixed: dict[str, Any] = {name: None for name, kind in types.items() if kind.startswith("Optional")}
        self._fixed |= {name: self._decoded(name, types[name], value) for name, value in op.arguments}
        if "device" in types:
            self._fixed["device"] = device
        self._with_tensors = [(name, value) for name, value in op.arguments if _holds_input(value)]

    def arguments(self, tensors: Sequence[Any]) -> dict[str, Any]:
        """Return the operator's arguments, given a tensor for each of the op's inputs."""
        arguments = self._fixed | {name: _filled(value, tensors) for name, value in self._with_tensors}
        if self.op.operator == "cat":
            arguments["tensors"] = [tensors[0].new_empty(0) if each is None else each for each in arguments["tensors"]]
        return arguments

    def run(self, storages: Storages) -> list[Any]:
        """Make the call, and return the flat storage of each result, laid out as it was recorded."""
        op = self.op
        tensors = [view_of(storage, tensor) for storage, tensor in zip(storages, op.inputs, strict=True)]
        arguments, started = self.arguments(tensors), time.perf_counter()
        try:
            returned = self.function(**arguments)
        except (RuntimeError, TypeError, ValueError, IndexError) as error:
            raise MachineError(f"PyTorch cannot run {op.name} ({op.target}): {first_line(error)}") from None
        self.host_us = 1e6 * (time.perf_counter() - started)
        values = _flattened(wanted_results(returned, arguments))
        if None in op.updates[len(values) :]:
            raise MachineError(f"{op.name} gave {len(values)} tensors, and was recorded with {len(op.results)}")
        return [
            self._storage_of(values[place], result) if updated is None else storages[updated]
            for place, (result, updated) in enumerate(zip(op.results, op.updates, strict=True))
        ]

    def _storage_of(self, value: Any, result: Tensor) -> Any:
        if (shape := tuple(value.shape)) != result.shape:
            raise MachineError(f"the shape of {self.op.name} depends on data: it is {shape}, and was {result.shape}")
        if _is_laid_out_as(value, result):
            return value.as_strided((result.base.size,), (1,), 0)
        try:
            storage, self.has_copied = value.new_empty(result.base.size), True
            view_of(storage, result).copy_(value)
        except RuntimeError as error:
            raise MachineError(f"{self.op.name} cannot be laid out as it was recorded: {first_line(error)}") from None
        return storage

    def _decoded(self, name: str, kind: str, value: Any) -> Any:
        if not isinstance(value, str):
            has_text = isinstance(value, tuple) and any(isinstance(item, str) for item in value)
            return [self._decoded(name, kind, item) for item in value] if has_text else value
        if "ScalarType" in kind and value in TENSOR_DTYPES:
            dtype = torch_dtype(TENSOR_DTYPES[value])
            return self._floats if self._floats and dtype.is_floating_point else dtype
        if "MemoryFormat" in kind and value in _MEMORY_FORMATS:
            return getattr(torch, value)
        if "str" not in kind and value in _NUMBERS:
            return float(value)
        if "str" in kind and name in _WORDS:
            return value
        raise MachineError(f"{self.op.name}: {self.op.target} is not run with {shown(value)} as its {name}")


@cache
def _operator(target: str) -> Any:
    name, _, overload = target.partition(".")
    found = getattr(getattr(torch.ops.aten, name, None), overload, None)
    if not isinstance(found, torch._ops.OpOverload) or not torch._C._dispatch_has_kernel(found.name()):
        raise MachineError(f"PyTorch {torch.__version__} has no operator {target}; record the program with it again")
    return found


def _filled(value: Any, tensors: Sequence[Any]) -> Any:
    """A nested function that called itself would be a cycle, and keep the tensors until the next collection."""
    if isinstance(value, Input):
        return tensors[value.place]
    return [_filled(item, tensors) for item in value] if isinstance(value, tuple) else value


def _holds_input(value: Any) -> bool:
    return isinstance(value, Input) or (isinstance(value, tuple) and any(map(_holds_input, value)))


def wanted_results(returned: Any, arguments: Mapping[str, Any]) -> Any:
    """Leave out the gradients that a backward call was not asked for, which some devices return all the same."""
    wanted = arguments.get("output_mask")
    return [each for each, is_wanted in zip(returned, wanted, strict=False) if is_wanted] if wanted else returned


def _flattened(returned: Any) -> list[Any]:
    if isinstance(returned, tuple | list):
        return [leaf for item in returned for leaf in _flattened(item)]
    return [returned] if isinstance(returned, torch.Tensor) else []


def view_of(storage: Any, tensor: Tensor) -> Any:
    """Return the tensor within its flat storage, which may hold its floats wider than they were recorded."""
    if storage.numel() != tensor.base.size:  # a complex tensor is viewed as pairs of floats, or the other way
        storage = storage.view(storage.dtype.to_real() if storage.is_complex() else _reinterpreted(storage, tensor))
    return storage.as_strided(tensor.shape, tensor.strides, storage.storage_offset() + tensor.offset)


def _reinterpreted(storage: Any, tensor: Tensor) -> Any:
    dtype = torch_dtype(tensor.dtype)
    return storage.dtype.to_complex() if dtype.is_complex else dtype


def _is_laid_out_as(value: Any, result: Tensor) -> bool:
    axes = zip(result.shape, result.strides, value.stride(), strict=True)
    is_large_enough = value.untyped_storage().nbytes() >= result.base.size * value.itemsize
    is_placed = value.storage_offset() == result.offset
    return is_large_enough and is_placed and all(size == 1 or wanted == found for size, wanted, found in axes)


def on_arrays(op: TorchCall, lib: ArrayLibrary, values: Mapping[str, Array]) -> list[Array]:
    """Compute the op's outputs in float64, and leave the arrays as they are."""
    updated = {op.inputs[place].name for place in op.updates if place is not None}
    storages = {each.name: _widened(values[each.name], copies=each.name in updated) for each in op.inputs}
    device = "cpu" if lib.xp is np else "cuda"
    found = BoundCall(op, device, torch.float64).run([storages[each.name] for each in op.inputs])
    by_name = dict(zip((each.name for each in op.results), found, strict=True))
    return [lib.xp.from_dlpack(by_name[each.name]).reshape(each.shape) for each in op.outputs]


def _widened(array: Array, copies: bool) -> Any:
    dtype = "complex128" if array.dtype.kind == "c" else array.dtype if array.dtype.kind in "biu" else "float64"
    return torch.from_dlpack(array.astype(dtype, order="C", copy=copies or not array.flags.c_contiguous).reshape(-1))
