"""Tensors on the meta device have no values. Yet modules branch on masks and positions, so those are worked out.

A storage is known if it follows from shapes, constants and the example's integers alone. Nothing is computed until the
module asks for a value.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.utils._pytree import tree_map_only

from engine.workload.programs.schema import StridedTensor
from engine.workload.programs.tape import Tape

_MOST_BYTES = 128 << 20


class _View:
    """This stands for a tensor in a deferred call, and is no tuple, which a pytree would take apart."""

    def __init__(self, tape: Tape, tensor: Any) -> None:
        self.view: StridedTensor = tape.view(tensor)
        self.dtype = tensor.dtype


class _Deferred(NamedTuple):
    func: Any
    arguments: dict[str, Any]
    outputs: list[_View]
    reads: set[int]
    writes: set[int]


class KnownValues:
    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._from_example: dict[int, bool] = {}
        """Each known storage is here, with whether its values depend on the example's."""
        self._bytes: dict[int, Any] = {}
        self._given: dict[int, tuple[Any, Any]] = {}
        """Each real tensor is here with its twin's dtype."""
        self._deferred: list[_Deferred] = []

    def give(self, twin: Any, real: Any, is_example: bool) -> None:
        """Take a meta tensor's values from a real one with the same layout."""
        if real.untyped_storage().nbytes() <= _MOST_BYTES:
            self._from_example[self._tape.storage(twin)] = is_example
            self._given[self._tape.storage(twin)] = real, twin.dtype

    def allocate(self, tensors: Sequence[Any]) -> None:
        """Take fresh memory as known, so that it stays so if only known values are written into it."""
        small = (each for each in tensors if each.untyped_storage().nbytes() <= _MOST_BYTES)
        self._from_example |= dict.fromkeys(map(self._tape.storage, small), False)

    def knows(self, tensors: Sequence[Any]) -> bool:
        return all(self._tape.storage(each) in self._from_example for each in tensors)

    def depends_on_example(self, tensors: Sequence[Any]) -> bool:
        return any(self._from_example.get(self._tape.storage(each)) for each in tensors)

    def follow(self, func: Any, arguments: dict[str, Any], outputs: Sequence[Any]) -> None:
        """Note a call that has written the outputs."""
        inputs = tensors_in(arguments)
        is_small = all(each.untyped_storage().nbytes() <= _MOST_BYTES for each in outputs)
        if is_small and self.knows(inputs) and torch.Tag.nondeterministic_seeded not in func.tags:
            depends = self.depends_on_example(inputs)
            self._from_example |= dict.fromkeys(map(self._tape.storage, outputs), depends)
            reads, writes = (set(map(self._tape.storage, each)) for each in (inputs, outputs))
            self._deferred.append(_Deferred(func, self._frozen(arguments), self._frozen(list(outputs)), reads, writes))
        else:
            for each in outputs:
                self._from_example.pop(self._tape.storage(each), None)

    def on_cpu(self, func: Any, arguments: dict[str, Any]) -> Any:
        """Make a call on the values of its tensors, which must all be known."""
        for deferred in self._due(set(map(self._tape.storage, tensors_in(arguments)))):
            results = tensors_in(self._called(deferred.func, deferred.arguments))
            for output, result in zip(deferred.outputs, results, strict=False):
                self._real(output).copy_(result)
        return self._called(func, self._frozen(arguments))

    def _due(self, needed: set[int]) -> list[_Deferred]:
        """Take the calls that the storages' values follow from, and those that read what one of them overwrites."""
        due, waiting, written = [], [], set[int]()
        for deferred in reversed(self._deferred):
            if deferred.writes & (needed | written) or deferred.reads & written:
                due.append(deferred)
                needed |= deferred.reads
                written |= deferred.writes
            else:
                waiting.append(deferred)
        self._deferred = waiting[::-1]
        return due[::-1]

    def _called(self, func: Any, arguments: dict[str, Any]) -> Any:
        real = tree_map_only(_View, self._real, arguments) | ({"device": "cpu"} if "device" in arguments else {})
        if func is torch.ops.aten.cat.default:  # its empty tensors are recorded as None
            real["tensors"] = [each for each in real["tensors"] if each is not None]
        return call_with(func, real)

    def _frozen(self, tree: Any) -> Any:
        return tree_map_only(torch.Tensor, lambda tensor: _View(self._tape, tensor), tree)

    def _real(self, tensor: _View) -> Any:
        view = tensor.view
        if view.storage not in self._bytes:
            self._bytes[view.storage] = torch.zeros(self._tape.storages[view.storage].nbytes, dtype=torch.uint8)
            if view.storage in self._given:
                real, dtype = self._given.pop(view.storage)
                whole = real.as_strided((real.untyped_storage().nbytes() // real.itemsize,), (1,), 0)
                self._bytes[view.storage].view(dtype).copy_(whole)
        return self._bytes[view.storage].view(tensor.dtype).as_strided(view.shape, view.strides, view.offset)


def tensors_in(tree: Any) -> list[Any]:
    """Return the tensors in lists, tuples and dicts. This is called for every op, and a pytree takes far longer."""
    if isinstance(tree, torch.Tensor):
        return [tree]
    parts = tree.values() if isinstance(tree, dict) else tree if isinstance(tree, list | tuple) else ()
    return [tensor for part in parts for tensor in tensors_in(part)]


def call_with(func: Any, arguments: dict[str, Any]) -> Any:
    """Call an operator with named arguments. Its Python kernels name theirs otherwise, so they go by position."""
    declared = func._schema.arguments
    positional = [arguments[each.name] for each in declared if not each.kwarg_only]
    keywords = {each.name: arguments[each.name] for each in declared if each.kwarg_only}
    return func(*positional, **{name: value for name, value in keywords.items() if value is not None})
