"""This shortens one dimension of a program, such as its batch, by following it from the inputs through every call.

PyTorch works out each call's new shapes on the meta device, so the shorter program is known to be a sound one.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import Any

from engine.base.dtypes import TENSOR_DTYPES
from engine.base.errors import InputError, MachineError
from engine.numerics.programs.cuts import Cut, CutView, UncuttableError, cut_storage, cut_view, storage_cuts
from engine.ops.aten.call import TorchCall
from engine.ops.aten.invoke import BoundCall, torch, torch_dtype
from engine.ops.aten.matmul import Matmul
from engine.ops.aten.moves import Gather, Scatter
from engine.workload.programs.graph import program_graph
from engine.workload.programs.known_values import call_with, tensors_in
from engine.workload.programs.schema import Argument, Call, Held, Program, StridedTensor, TensorId

Shapes = list[tuple[int, ...]]

_MOST_CHOICES = 8  # of axes that might be the dimension, in one call; every subset of them may be tried


def shortened(program: Program, axes: Mapping[StridedTensor, int], new: int, has_positions: bool) -> Program | None:
    """Return the program with these axes of its inputs or weights cut to `new`, or None if its calls forbid that.

    With `has_positions`, each `arange` of the axes' length counts along them, and is cut too.
    """
    try:
        shorter = _Shortener(program, axes, new, has_positions).program()
        program_graph(shorter)
    except (UncuttableError, InputError, MachineError):
        return None
    return shorter


class _Shortener:
    """What does not depend on the cut tensors, such as a mask, keeps its size, and its readers take its first part."""

    def __init__(self, program: Program, axes: Mapping[StridedTensor, int], new: int, has_positions: bool) -> None:
        self._program, self._has_positions = program, has_positions
        (old,) = {view.shape[axis] for view, axis in axes.items()}
        self._cut = Cut(1, old, new)
        self._cuts = {view.storage: storage_cuts(view, {axis: [self._cut]}) for view, axis in axes.items()}
        self._parameters = {each.storage for each in program.held if each.role == "parameter"}
        self._seen = {each.storage for each in program.held}
        self._places: dict[StridedTensor, int] = {}
        self._shapes: dict[object, Shapes | None] = {}

    def program(self) -> Program:
        program = self._program
        for view in program.tensors:  # the first view of each input still gives its shape
            if view.storage in self._cuts and not any(each.storage == view.storage for each in self._places):
                self._place(self._view(view).view)
        ops = program_graph(program).ops
        calls = tuple(self._call(call, op) for call, op in zip(program.calls, ops, strict=True))  # type: ignore[arg-type]
        outputs = tuple(self._place(self._view(program.tensors[place]).view) for place in program.outputs)
        storages = tuple(cut_storage(each, self._cuts.get(place, ())) for place, each in enumerate(program.storages))
        if any(view.end_bytes > storages[view.storage].nbytes for view in self._places):
            raise UncuttableError
        parts = {"storages": storages, "tensors": tuple(self._places), "calls": calls, "outputs": outputs}
        return program.model_copy(update=parts | {"held": tuple(map(self._held, program.held))})

    def _held(self, held: Held) -> Held:
        """Integers below the dimension's length may be places along it, so they stay within what is left."""
        if not held.bounds or held.bounds[1] >= self._cut.old:
            return held
        return held.model_copy(update={"bounds": tuple(min(each, self._cut.new - 1) for each in held.bounds)})

    def _view(self, view: StridedTensor) -> CutView:
        return cut_view(view, self._cuts.get(view.storage, ()))

    def _place(self, view: StridedTensor) -> int:
        return self._places.setdefault(view, len(self._places))

    def _call(self, call: Call, op: TorchCall) -> Call:
        read = [self._program.tensors[place] for place in call.tensors_read()]
        written = [self._program.tensors[place] for place in call.outputs]
        inputs = list(map(self._view, read))
        cut_axes = {(view.shape[axis], cut.view.shape[axis]): cuts for view, cut in zip(read, inputs, strict=True)
                    for axis, cuts in cut.axes.items()}  # fmt: skip
        views, sizes = [each.view for each in inputs], {}
        if cut_axes:
            views, shapes = self._sound_inputs(op, inputs, dict(cut_axes.keys()))
            sizes = _size_arguments(op, views)
            for view, shape in zip(written, shapes, strict=False):
                if view.storage not in self._seen and all(view.storage != each.storage for each in read):
                    changes = enumerate(zip(view.shape, shape, strict=True))
                    axes = {axis: cut_axes.get(pair, [Cut(1, *pair)]) for axis, pair in changes if pair[0] != pair[1]}
                    self._cuts[view.storage] = storage_cuts(view, axes)
        elif self._has_positions and op.operator == "arange" and self._counts_positions(op):
            sizes = {"end": self._cut.new}
            self._cuts[written[0].storage] = storage_cuts(written[0], {0: [self._cut]})
        updated = dict(zip(read, views, strict=True))
        results = [updated.get(view) or self._view(view).view for view in written]
        if cut_axes and [each.shape for each in results] != shapes[: len(results)]:
            raise UncuttableError
        self._seen.update(view.storage for view in (*read, *written))
        places = map(self._place, views)

        def argument(value: Argument) -> Argument:
            if isinstance(value, TensorId):
                return TensorId(next(places))
            return tuple(map(argument, value)) if isinstance(value, tuple) else value

        arguments = tuple((name, sizes.get(name, argument(value))) for name, value in call.args)
        return call.model_copy(update={"args": arguments, "outputs": tuple(map(self._place, results))})

    def _counts_positions(self, op: TorchCall) -> bool:
        return op.result.dtype.is_index and op.result.shape == (op["end"],) == (self._cut.old,)

    def _sound_inputs(
        self, op: TorchCall, inputs: Sequence[CutView], lengths: Mapping[int, int]
    ) -> tuple[list[StridedTensor], Shapes]:
        """Return the inputs with as few further axes shortened as PyTorch accepts, and the shapes of the results."""
        for views in self._choices(op, inputs, lengths):
            key = op, *(view.shape for view in views)
            if key not in self._shapes:
                self._shapes[key] = _result_shapes(op, views)
            if shapes := self._shapes[key]:
                return views, shapes
        raise UncuttableError

    def _choices(
        self, op: TorchCall, inputs: Sequence[CutView], lengths: Mapping[int, int]
    ) -> Iterator[list[StridedTensor]]:
        """A weight that is multiplied keeps its size, or its layer would be another. A table of positions may not."""
        is_product = isinstance(op, Matmul) or op.family == "convolution"
        axes = [
            (place, axis)
            for place, (view, cut) in enumerate(inputs)
            for axis, size in enumerate(view.shape)
            if size in lengths and axis not in cut
            if not (is_product and view.storage in self._parameters and view.strides[axis])
        ][:_MOST_CHOICES]
        counts = range(len(axes) + 1)
        # Indices that count along the whole dimension would point past what is left, which no shape shows.
        is_indexed = isinstance(op, Scatter) or (isinstance(op, Gather) and inputs[0].axes)
        for count in reversed(counts) if is_indexed else counts:
            for chosen in combinations(axes, count):
                yield [
                    view._replace(shape=tuple(
                        lengths[size] if (place, axis) in chosen else size for axis, size in enumerate(view.shape)
                    ))
                    for place, (view, _) in enumerate(inputs)
                ]  # fmt: skip


def _size_arguments(op: TorchCall, views: Sequence[StridedTensor]) -> dict[str, Any]:
    """Return the arguments that repeat an input's sizes."""
    if op.operator == "native_group_norm":
        return {"N": views[0].shape[0], "HxW": math.prod(views[0].shape[2:])}
    return {}


def _result_shapes(op: TorchCall, views: Sequence[StridedTensor]) -> Shapes | None:
    tensors = [
        torch.empty_strided(view.shape, view.strides, dtype=torch_dtype(TENSOR_DTYPES[view.dtype]), device="meta")
        for view in views
    ]
    bound = BoundCall(op, "meta")
    given = {argument.name: argument.default_value for argument in bound.function._schema.arguments}
    try:
        results = tensors_in(call_with(bound.function, given | bound.arguments(tensors) | _size_arguments(op, views)))
    except (AssertionError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    # An update in place must not have resized its target, which the meta device lets some do.
    if any(tuple(tensor.shape) != view.shape for tensor, view in zip(tensors, views, strict=True)):
        return None
    return [tuple(each.shape) for each in results]
