"""A tape collects the storages, tensors and calls of a program while it is being recorded."""

import math
import weakref
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from engine.base.dtypes import TENSOR_DTYPES
from engine.workload.programs.schema import Storage, StridedTensor

DTYPE_NAMES = {
    getattr(torch, dtype.stored_as): name
    for name, dtype in TENSOR_DTYPES.items()
    if not dtype.scales and name != "tf32"
}


class UnrecordableError(Exception):
    """The module does something that a program cannot hold. The message continues "the module"."""


class TooManyCallsError(UnrecordableError):
    pass


def custom_op_error(name: str) -> UnrecordableError:
    return UnrecordableError(f"calls the custom op {name}, whose kernels are unknown; write it in PyTorch's own ops")


def higher_order_error(name: str) -> UnrecordableError:
    what = "is control flow on data" if name in ("cond", "while_loop") else "holds other ops"
    return UnrecordableError(f"uses {name}, which {what} and is not recorded; write one way through it as plain ops")


class Tape:
    """A tape keeps no tensor alive, so that it sees when the module lets go of each."""

    def __init__(self) -> None:
        self.storages: list[Storage] = []
        self.tensors: dict[StridedTensor, int] = {}
        self.held: list[dict[str, Any]] = []
        self.calls: list[dict[str, Any]] = []
        self.views = self.modules = 0
        """The host has done this much since the last call."""
        self._places: dict[int, int] = {}
        self._finalizers: list[weakref.finalize[Any, Any]] = []

    def has(self, tensor: Any) -> bool:
        return id(tensor.untyped_storage()) in self._places

    def storage(self, tensor: Any) -> int:
        storage = tensor.untyped_storage()  # PyTorch keeps this one Python object for as long as the storage lives
        if id(storage) not in self._places:
            self._places[id(storage)] = len(self.storages)
            self.storages.append(Storage(dtype_name(tensor.dtype), storage.nbytes() // tensor.itemsize))
            self._finalizers.append(weakref.finalize(storage, self._free, id(storage)))
        return self._places[id(storage)]

    def view(self, tensor: Any) -> StridedTensor:
        place, shape = self.storage(tensor), tuple(tensor.shape)
        view = StridedTensor(place, dtype_name(tensor.dtype), shape, tuple(tensor.stride()), tensor.storage_offset())
        if view.end_bytes > (storage := self.storages[place]).nbytes:  # an `out` argument was resized
            self.storages[place] = storage._replace(elements=view.end_bytes // TENSOR_DTYPES[storage.dtype].itemsize)
        return view

    def place(self, tensor: Any) -> int:
        return self.tensors.setdefault(self.view(tensor), len(self.tensors))

    def add_call(self, func: Any, arguments: dict[str, Any], outputs: Sequence[Any], module: str) -> None:
        encoded = {
            name: self._encoded(value)
            for name, value in arguments.items()
            if value is not None and name not in ("device", "layout", "pin_memory", "non_blocking", "generator")
        }
        self.calls.append(
            {
                "op": f"{func._schema.name.partition('::')[2]}.{func._overloadname}",
                "module": module,
                "args": encoded,
                "outputs": list(map(self.place, outputs)),
                "frees": [],
                "views": self.views,
                "modules": self.modules,
            }
        )
        self.views = self.modules = 0

    def close(self) -> None:
        """Stop watching, so that the storages which outlive the pass are not freed in it."""
        for finalizer in self._finalizers:
            finalizer.detach()

    def _free(self, key: int) -> None:
        place = self._places.pop(key)
        if self.calls:
            self.calls[-1]["frees"].append(place)

    def _encoded(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return {"tensor": self.place(value)}
        if isinstance(value, list | tuple):
            return list(map(self._encoded, value))
        if isinstance(value, torch.dtype):
            return dtype_name(value)
        if isinstance(value, torch.memory_format):
            return str(value).removeprefix("torch.")
        if isinstance(value, float) and not math.isfinite(value):
            return str(value)
        if value is None or isinstance(value, int | float | str):
            return value
        raise UnrecordableError(f"passes an op a {type(value).__name__}, which a program cannot hold")


def dtype_name(dtype: Any) -> str:
    if dtype not in DTYPE_NAMES:
        raise UnrecordableError(f"has a tensor of {dtype}, which gemmscope does not model")
    return DTYPE_NAMES[dtype]


def named_arguments(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Return all of a call's arguments by their names in its schema, with the defaults filled in."""
    defaults = _defaults(func)
    return defaults | dict(zip(defaults, args, strict=False)) | kwargs


@cache
def _defaults(func: Any) -> dict[str, Any]:
    return {argument.name: _default(argument) for argument in func._schema.arguments}


def _default(argument: Any) -> Any:
    """A schema gives the defaults of enumerations as numbers, so those are left to the operator."""
    is_enumerated = any(kind in str(argument.real_type) for kind in ("ScalarType", "MemoryFormat", "Layout"))
    return None if is_enumerated else argument.default_value
