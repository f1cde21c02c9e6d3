"""This turns a program into a graph with an op for each call. It needs no PyTorch."""

from dataclasses import dataclass, replace
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from engine.base.dtypes import DTYPES, FP32, TENSOR_DTYPES, TF32, DType
from engine.base.errors import InputError
from engine.base.names import UniqueNames
from engine.base.values import shown
from engine.graph.data import RandomIndices
from engine.graph.graph import OPTIMIZER_LAYER, Deployment, Graph, Recording
from engine.graph.tensor import Tensor, View, contiguous_strides
from engine.ops.aten.call import Input, TorchCall, operator_of
from engine.ops.aten.table import class_of
from engine.workload.programs.memory import peak_bytes
from engine.workload.programs.names import layers_of, step_names
from engine.workload.programs.schema import Argument, Call, Held, Program, TensorId
from engine.workload.programs.sense import makes_sense
from engine.workload.programs.training_graph import as_training_step, fp32_storages, roles_of, scope_of, training_of


@dataclass(frozen=True)
class IntegersWithin:
    """This table has scattered integers from the least to the greatest."""

    least: int
    greatest: int

    def at(self, indices: NDArray[np.int64], random: np.random.Generator) -> NDArray[np.int64]:
        count = min(self.greatest - self.least + 1, 1 << 32)
        return RandomIndices(count).at(indices, random).astype(np.int64) + self.least


@dataclass(frozen=True)
class RisingIntegers(IntegersWithin):
    """This table has so many integers, evenly spaced from the least to the greatest."""

    count: int

    def at(self, indices: NDArray[np.int64], random: np.random.Generator) -> NDArray[np.int64]:
        return self.least + np.rint(indices / max(1, self.count - 1) * (self.greatest - self.least)).astype(np.int64)


def program_graph(program: Program) -> Graph:
    builder = _GraphOfCalls(program)
    ops = builder.ops()
    returned = [builder.tensor(place) for place in program.outputs]
    computed = {tensor.name for op in ops for tensor in op.outputs}
    freed = {name for op in ops for name in op.frees}
    listed = freed | {tensor.name for tensor in returned}
    kept = [tensor for tensor in builder.latest.values() if tensor.name not in listed]  # as a KV cache is
    outputs = tuple(tensor for tensor in (*returned, *kept) if tensor.name in computed)
    read = {tensor.name for op in ops for tensor in op.inputs}
    idle_bytes = sum(tensor.nbytes for tensor in builder.held if tensor.is_weight and tensor.name not in read)
    graph = Graph(
        ops,
        program.seed,
        tuple(_dtype_notes(program, builder.dtype)),
        outputs or (ops[-1].output,),
        deployment=Deployment(parameters=program.parameters, idle_bytes=idle_bytes),
        recording=Recording(builder.dtype, peak_bytes(ops, builder.held)),
    )
    return as_training_step(graph, program, builder.held, builder.gradients) if program.trains else graph


def _dtype_notes(program: Program, dtype: DType) -> list[str]:
    if DTYPES[program.recorded_dtype].bits == dtype.bits:
        return []
    masters = " and master weights" if program.trains and program.master_weights else ""
    return [
        f"The program was recorded in {program.recorded_dtype} and runs in {dtype.name} with the same calls, so it has "
        f"the casts{masters} that the module makes in {program.recorded_dtype}; record it in {dtype.name} for its own."
    ]


class _GraphOfCalls:
    """A call that updates a storage gives it a new name, so that every name has one value."""

    def __init__(self, program: Program) -> None:
        self._program, self.dtype = program, program.activation_dtype
        self._recorded = DTYPES[program.recorded_dtype].stored_as
        kinds = [class_of(call.op) for call in program.calls]
        self._roles, self._wide = roles_of(program), fp32_storages(program)
        self.gradients: dict[str, Tensor] = {}
        self._step_names = step_names(
            [
                (scope_of(call), operator_of(call.op), kind.family in ("gemm", "convolution", "embedding"))
                for call, kind in zip(program.calls, kinds, strict=True)
            ]
        )
        self._names = UniqueNames(self._step_names)
        self._layers = layers_of(call.module for call in program.calls)
        self.latest = {each.storage: self._held(each) for each in program.held}
        """Each storage's base tensor, as the calls so far have left it."""
        self.held = list(self.latest.values())

    def ops(self) -> tuple[TorchCall, ...]:
        checked: set[TorchCall] = set()
        named, step = list(zip(self._program.calls, self._step_names, strict=True)), self._program.recorded_step
        end = next((place for place, (call, _) in enumerate(named) if call.phase == "optimizer"), len(named))
        ops = tuple(starmap(self._op, named[:end]))
        self.gradients = {name: self.tensor(place) for name, place in step.gradients} if step else {}
        ops += tuple(starmap(self._op, named[end:]))
        for index, op in enumerate(ops):
            if op not in checked:
                self._require_sense(index, op)
                checked.add(op)
        return ops

    def tensor(self, place: int) -> Tensor:
        """Return a view of the storage as it is now. One that nothing has written is left as PyTorch allocated it."""
        view = self._program.tensors[place]
        if view.storage not in self.latest:
            empty = self._storage(view.storage, self._names.of("empty"))
            self.latest[view.storage] = replace(empty, table=IntegersWithin(0, 0)) if empty.dtype.is_index else empty
        base, dtype = self.latest[view.storage], self._retyped(view.dtype, view.storage)
        if dtype != base.dtype:
            elements = self._program.storages[view.storage].nbytes // TENSOR_DTYPES[view.dtype].itemsize
            base = replace(base, shape=(elements,), dtype=dtype)
        if (view.shape, view.strides, view.offset) == (base.shape, base.strides, 0):
            return base
        return replace(base, shape=view.shape, view=View(base.shape, view.strides, view.offset))

    def _retyped(self, name: str, storage: int | None = None) -> DType:
        dtype = TENSOR_DTYPES[name]
        if storage in self._wide and self.dtype.bits < dtype.bits:
            return dtype
        return self.dtype if dtype.stored_as == self._recorded or (dtype, self.dtype) == (FP32, TF32) else dtype

    def _storage(self, storage: int, name: str) -> Tensor:
        dtype, elements = self._program.storages[storage]
        return Tensor(name, (elements,), self._retyped(dtype, storage), role=self._roles.get(storage))

    def _held(self, held: Held) -> Tensor:
        tensor = self._storage(held.storage, self._names.of(held.name))
        scale = self._program.input_scale if held.role == "input" else 1.0
        least, greatest = map(int, held.bounds or (0, 0))
        integers = RisingIntegers(least, greatest, tensor.size) if held.rising else IntegersWithin(least, greatest)
        table = integers if tensor.dtype.is_index else None
        is_weight = held.role in ("parameter", "buffer")
        return replace(tensor, is_weight=is_weight, mean=held.mean * scale, std=held.std * scale, table=table)

    def _op(self, call: Call, name: str) -> TorchCall:
        views, read = self._program.tensors, list(call.tensors_read())
        inputs, places = tuple(map(self.tensor, read)), iter(range(len(read)))

        def argument(key: str, value: Argument) -> Any:
            if isinstance(value, TensorId):
                return Input(next(places))
            if key.endswith("dtype") and isinstance(value, str) and value in TENSOR_DTYPES:
                return self._retyped(value).name
            return tuple(argument(key, item) for item in value) if isinstance(value, tuple) else value

        arguments = tuple((key, argument(key, value)) for key, value in call.args)
        storages_read = [views[place].storage for place in read]
        written = [views[place] for place in call.outputs]
        for count, view in enumerate({view.storage: view for view in written}.values()):
            self.latest[view.storage] = self._written(view.storage, self._names.of(name) if count else name)
            is_whole = view.end_bytes == self._program.storages[view.storage].nbytes and not view.offset
            if is_whole and view.strides == contiguous_strides(view.shape) and view.storage not in storages_read:
                dtype = self._retyped(view.dtype, view.storage)
                self.latest[view.storage] = replace(self.latest[view.storage], shape=view.shape, dtype=dtype)
        results = tuple(map(self.tensor, call.outputs))
        return class_of(call.op)(
            name=name, layer=OPTIMIZER_LAYER if call.phase == "optimizer" else self._layers[call.module],
            phase=call.phase, training=training_of(call) if self._program.trains else 0,
            inputs=inputs, output=results[0].base,
            target=call.op, arguments=arguments, results=results,
            updates=tuple(storages_read.index(v.storage) if v.storage in storages_read else None for v in written),
            module=call.module, views=call.views, modules=call.modules,
            frees=tuple(self.latest[storage].name for storage in call.frees if storage in self.latest),
        )  # fmt: skip

    def _written(self, storage: int, name: str) -> Tensor:
        before = self.latest.get(storage) or self._storage(storage, name)
        return Tensor(name, before.shape, before.dtype, role=before.role)

    def _require_sense(self, index: int, op: TorchCall) -> None:
        if not makes_sense(op):
            raise InputError(
                f"{shown(self._program.name)}: calls.{index} has arguments that do not suit {op.target}; "
                "record the program again"
            )
