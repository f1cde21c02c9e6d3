"""PyTorch works out most results on the meta device in Python, slowly. A model repeats its calls, so they are kept."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch

from engine.workload.programs.known_values import call_with, tensors_in


class _Fresh(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: Any

    def made(self) -> Any:
        return torch.empty_strided(self.shape, self.strides, dtype=self.dtype, device="meta")


class MetaCalls:
    def __init__(self) -> None:
        self._results: dict[Hashable, _Fresh] = {}

    def result(self, func: Any, arguments: dict[str, Any]) -> Any:
        """Only a call that gives one new tensor, which fills its storage, is kept."""
        if func._schema.is_mutable or func.is_view:
            return call_with(func, arguments)
        key = (func, torch.get_default_dtype(), _described(list(arguments.values())))
        if key in self._results:
            return self._results[key].made()
        returned = call_with(func, arguments)
        if isinstance(returned, torch.Tensor) and returned.is_meta and not returned.storage_offset():
            storage = returned.untyped_storage()
            is_new = all(each.untyped_storage() is not storage for each in tensors_in(arguments))
            if is_new and storage.nbytes() == returned.nbytes:
                self._results[key] = _Fresh(returned.shape, returned.stride(), returned.dtype)
        return returned


def _described(value: Any) -> tuple[Any, ...]:
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.stride()
    if isinstance(value, list | tuple):
        return tuple(map(_described, value))
    return type(value), value
