"""This calls cuDNN through its frontend, for attention and convolutions."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from engine.backends.backend import Library
from engine.backends.cudnn.frontend import import_frontend
from engine.backends.cudnn.sinks import sinks_launch
from engine.base.dtypes import FP32, TF32
from engine.base.errors import MachineError, first_line
from engine.cuda.context import GpuContext, current_stream
from engine.cuda.launch import SCRATCH, Kernel, Operand, Pointers, Recipe, address
from engine.cuda.libraries import expose_runtime
from engine.graph.fusion_group import FusionGroup
from engine.graph.tensor import contiguous_strides
from engine.ops.attention import Attention, Strided
from engine.ops.attention_backward import AttentionBackward, SoftmaxGrad
from engine.ops.convolution import Convolution
from engine.ops.softmax import Softmax

_DATA_TYPES = {"float32": "FLOAT", "float16": "HALF", "bfloat16": "BFLOAT16"}
_ATTENTION_PLANS, _CONVOLUTION_PLANS = 2, 4  # each may take a compilation

Bindings = dict[int, Operand]
"""Each operand is bound to the number of its tensor in a cuDNN graph."""


class _Tensors:
    """This binds the tensors of a cuDNN graph to a group's operands."""

    def __init__(self, graph: Any, group: FusionGroup) -> None:
        self._graph, self._itemsize = graph, group.dtype.itemsize
        self.bindings = Bindings()

    def input(self, part: Strided, place: int) -> Any:
        return self._bound(self._graph.tensor(dim=list(part.shape), stride=list(part.strides)), part, place)

    def output(self, tensor: Any, part: Strided, place: int) -> Any:
        return self._bound(tensor.set_output(True), part, place)

    def _bound(self, tensor: Any, part: Strided, place: int) -> Any:
        number = len(self.bindings) + 1
        self.bindings[number] = Operand(place, part.offset * self._itemsize)
        return tensor.set_dim(list(part.shape)).set_stride(list(part.strides)).set_uid(number)


def _dense(shape: tuple[int, ...]) -> Strided:
    return Strided(shape, contiguous_strides(shape), 0)


def _stats(call: Attention) -> Strided:
    return _dense((*call.q.shape[:3], 1))


def _masking(call: Attention, tensors: _Tensors, bias_place: int | None) -> dict[str, Any]:
    options = {} if bias_place is None else {"bias": tensors.input(_dense(call.softmax.bias_shape), bias_place)}
    if call.is_masked:
        options |= {"diagonal_band_left_bound": call.softmax.window, "diagonal_band_right_bound": 0}
    return options


class Cudnn(Library):
    """cuDNN is optional. Where it is missing or refuses a group, there is no candidate."""

    def __init__(self, context: GpuContext) -> None:
        self._context = context
        self._library: Any = None
        self._handle: Any = None
        self._reasons: dict[FusionGroup, str] = {}

    def candidates(self, group: FusionGroup) -> list[Kernel]:
        try:
            self._open()
        except (ImportError, OSError, RuntimeError) as error:
            self._reasons[group] = f"cuDNN is missing or broken ({first_line(error)})"
            return []
        kernels: list[Kernel] = []
        for label, describe, limit in self._formulations(group):
            try:
                kernels += self._kernels(group, label, describe, limit)
            except (self._library.cudnnGraphNotSupportedError, RuntimeError, ValueError) as error:
                self._reasons.setdefault(group, f"cuDNN refuses this shape ({first_line(error)[:200]})")
        self._reasons.setdefault(group, "cuDNN has no kernel for this shape")
        is_sunk = isinstance(group.anchor, Softmax) and group.anchor.sinks
        return [self._with_sinks(group, kernel) for kernel in kernels] if is_sunk else kernels

    def _with_sinks(self, group: FusionGroup, kernel: Kernel) -> Kernel:
        call = Attention.of(group.ops)
        sinks = self._context.loader.kernel("sinks", Recipe((sinks_launch(group, call),)))
        nbytes = math.prod(_stats(call).shape) * FP32.itemsize

        def launch(pointers: Pointers) -> None:
            pointers = [*pointers, int(self._context.scratch.get("log sums", nbytes).ptr)]
            kernel.launch(pointers)
            sinks.launch(pointers)

        return Kernel(f"{kernel.name}, then the sinks", launch)

    def why_none(self, group: FusionGroup) -> str:
        return self._reasons[group]

    def _open(self) -> None:
        if self._handle is None:
            cudnn = import_frontend()
            expose_runtime()
            self._library, self._handle = cudnn, cudnn.create_handle()

    def _formulations(self, group: FusionGroup) -> Iterator[tuple[str, Callable[[Any], Bindings], int]]:
        if isinstance(group.ops[0], Convolution):
            yield "", partial(self._convolution, group.ops[0]), _CONVOLUTION_PLANS
            return
        if isinstance(group.anchor, SoftmaxGrad):
            yield "", partial(self._attention_backward, group), _ATTENTION_PLANS
            return
        call = Attention.of(group.ops)
        yield "", partial(self._attention, group, call), _ATTENTION_PLANS
        if stacked := call.with_groups_as_queries():
            yield ", a group's heads as queries", partial(self._attention, group, stacked), _ATTENTION_PLANS

    def _kernels(
        self, group: FusionGroup, label: str, describe: Callable[[Any], Bindings], limit: int
    ) -> Iterator[Kernel]:
        """Yield the first plans in the heuristic's order that build."""
        cudnn = self._library
        graph = cudnn.pygraph(
            io_data_type=getattr(cudnn.data_type, _DATA_TYPES[group.dtype.stored_as]),
            intermediate_data_type=cudnn.data_type.FLOAT,
            compute_data_type=cudnn.data_type.FLOAT,
            handle=self._handle,
        )
        bindings = describe(graph)
        graph.validate()
        graph.build_operation_graph()
        graph.create_execution_plans([cudnn.heur_mode.A, cudnn.heur_mode.FALLBACK])
        if group.dtype.itemsize == 4 and group.dtype != TF32:
            graph.deselect_numeric_notes([cudnn.numerical_note.TENSOR_CORE])
        graph.check_support()

        def launch(index: int, workspace_bytes: int, pointers: Pointers) -> None:
            cudnn.set_stream(handle=self._handle, stream=current_stream())
            addresses = {number: int(address(pointers, operand)) for number, operand in bindings.items()}
            workspace = int(self._context.scratch.get("cudnn", max(1, workspace_bytes)).ptr)
            try:
                graph.execute_plan_at_index(addresses, workspace, index, handle=self._handle)
            except RuntimeError as error:
                raise MachineError(f"cuDNN failed on {group.name} ({first_line(error)[:200]})") from None

        for index in range(graph.get_execution_plan_count()):
            try:
                graph.build_plan_at_index(index)
            except (cudnn.cudnnGraphNotSupportedError, RuntimeError):
                continue
            name = f"cuDNN {graph.get_plan_name_at_index(index)}{label}"
            yield Kernel(name, partial(launch, index, graph.get_workspace_size_plan_at_index(index)))
            if not (limit := limit - 1):
                return

    def _attention(self, group: FusionGroup, call: Attention, graph: Any) -> Bindings:
        tensors, has_stats = _Tensors(graph, group), bool(call.softmax.side_outputs or call.softmax.sinks)
        q, k, v = map(tensors.input, call.parts, call.places)
        options = _masking(call, tensors, call.extras[0] if call.softmax.biased else None)
        output, stats = graph.sdpa(q=q, k=k, v=v, attn_scale=call.scale, generate_stats=has_stats, **options)
        tensors.output(output, call.output, len(group.inputs))
        if has_stats:
            place = SCRATCH if call.softmax.sinks else len(group.inputs) + 1
            tensors.output(stats, _stats(call), place).set_data_type(self._library.data_type.FLOAT)
        return tensors.bindings

    def _attention_backward(self, group: FusionGroup, graph: Any) -> Bindings:
        backward, tensors = AttentionBackward.of(group.ops), _Tensors(graph, group)
        call, names = backward.forward, [tensor.name for tensor in (*group.inputs, *group.outputs)]
        places = {name: (part, names.index(tensor.name)) for name, (tensor, part) in backward.heads.items()}
        stats = tensors.input(_stats(call), names.index(backward.log_sums.name))
        results = graph.sdpa_backward(
            **{name: tensors.input(*places[name]) for name in ("q", "k", "v", "o", "dO")},
            stats=stats.set_data_type(self._library.data_type.FLOAT),
            attn_scale=call.scale,
            **_masking(call, tensors, names.index(backward.bias.name) if backward.bias else None),
        )
        for result, name in zip(results, ("dQ", "dK", "dV"), strict=True):
            tensors.output(result, *places[name])
        return tensors.bindings

    def _convolution(self, op: Convolution, graph: Any) -> Bindings:
        def channels_last(count: int, height: int, width: int, channels: int) -> dict[str, list[int]]:
            strides = [height * width * channels, 1, width * channels, channels]
            return {"dim": [count, channels, height, width], "stride": strides}

        window, result = op.window, channels_last(*op.output.shape)
        images = graph.tensor(**channels_last(*op.inputs[0].shape)).set_uid(1)
        filters = graph.tensor(**channels_last(op.output.shape[3], *window.kernel, op.depth // window.taps)).set_uid(2)
        output = graph.conv_fprop(
            images, filters, padding=list(window.padding), stride=list(window.stride), dilation=list(window.dilation)
        )
        output.set_output(True).set_dim(result["dim"]).set_stride(result["stride"]).set_uid(3)
        return {place + 1: Operand(place) for place in range(3)}

    def close(self) -> None:
        if self._handle is not None:
            self._library.destroy_handle(self._handle)
            self._handle = None
