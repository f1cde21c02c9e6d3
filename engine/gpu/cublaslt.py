"""The `cublaslt` backend: a GEMM with its epilogue, and the heuristic's candidates for it."""

from collections.abc import Callable
from contextlib import ExitStack
from ctypes import addressof, c_float
from functools import partial
from typing import Any

import numpy as np
from nvmath import CudaDataType
from nvmath.bindings import cublasLt as lt

from engine.gpu.card import WORKSPACE_BYTES, Card, current_stream
from engine.gpu.cublas import ColumnMajor
from engine.gpu.driver import Kernel, Pointers, address
from engine.gpu.launches import epilogue_operands, gemm_operands
from engine.graph.ops import Gemm, Layout
from engine.plan.steps import Step

MAX_CANDIDATES = 8
_ACTIVATIONS = {None: [], "relu": ["RELU"], "gelu_tanh": ["GELU"]}


def _set(setter: Callable[..., None], dtype_of: Callable[[int], Any], handle: int, attribute: int, value: int) -> None:
    cell = np.array([value], dtype_of(attribute))
    setter(handle, attribute, cell.ctypes.data, cell.itemsize)


_set_operation = partial(_set, lt.matmul_desc_set_attribute, lt.get_matmul_desc_attribute_dtype)
_set_layout = partial(_set, lt.matrix_layout_set_attribute, lt.get_matrix_layout_attribute_dtype)
_set_preference = partial(_set, lt.matmul_preference_set_attribute, lt.get_matmul_preference_attribute_dtype)


def is_refusal(error: Exception) -> bool:
    """The library cannot serve the request, as opposed to having failed."""
    return isinstance(error, lt.cuBLASLtError) and "NOT_SUPPORTED" in str(error)


class CublasLt:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._handle = lt.create()
        self._cleanup = ExitStack()
        self._cleanup.callback(lt.destroy, self._handle)

    def candidates(self, step: Step, gemm: Gemm) -> list[Kernel]:
        """In the heuristic's order; none if the library does not support the step."""
        call = ColumnMajor.of(step, gemm)
        operation = self._operation(step, gemm, call)
        x_layout = self._layout(call, gemm, gemm.x, *gemm.stored_shapes[0][::-1])
        w_layout = self._layout(call, gemm, gemm.w, *gemm.stored_shapes[1][::-1])
        y_layout = self._layout(call, gemm, gemm.y, gemm.n, gemm.m)
        (x, w, y), (bias, residual) = gemm_operands(step, gemm), epilogue_operands(step)
        alpha, beta = c_float(gemm.alpha), c_float(residual is not None)  # the residual enters as C

        def launch(algorithm: Any, pointers: Pointers) -> None:
            if bias is not None:
                _set_operation(operation, lt.MatmulDescAttribute.BIAS_POINTER, address(pointers, bias))
            lt.matmul(
                self._handle, operation,
                addressof(alpha), address(pointers, w), w_layout, address(pointers, x), x_layout,
                addressof(beta), address(pointers, residual or y), y_layout, address(pointers, y), y_layout,
                algorithm.ctypes.data, self._card.workspace(), WORKSPACE_BYTES, current_stream(),
            )  # fmt: skip

        algorithms = self._heuristic(operation, (w_layout, x_layout, y_layout, y_layout), self._preference(step, gemm))
        return [Kernel(_describe(algorithm), partial(launch, algorithm)) for algorithm in algorithms]

    def _operation(self, step: Step, gemm: Gemm, call: ColumnMajor) -> int:
        operation: int = lt.matmul_desc_create(call.compute_type, CudaDataType.CUDA_R_32F)
        self._cleanup.callback(lt.matmul_desc_destroy, operation)
        attribute, epilogue = lt.MatmulDescAttribute, step.epilogue
        parts = _ACTIVATIONS[epilogue.activation] + ["BIAS"] * epilogue.bias
        _set_operation(operation, attribute.TRANSA, call.op_w)
        _set_operation(operation, attribute.TRANSB, call.op_x)
        _set_operation(operation, attribute.EPILOGUE, lt.Epilogue["_".join(parts) or "DEFAULT"])
        if epilogue.bias:
            # The heuristic looks only at this pointer's alignment. Each launch sets the real one.
            _set_operation(operation, attribute.BIAS_POINTER, self._card.workspace())
            _set_operation(operation, attribute.BIAS_BATCH_STRIDE, gemm.bias_batch_stride)
        return operation

    def _layout(self, call: ColumnMajor, gemm: Gemm, layout: Layout, rows: int, cols: int) -> int:
        handle: int = lt.matrix_layout_create(call.data_type, rows, cols, layout.ld)
        self._cleanup.callback(lt.matrix_layout_destroy, handle)
        if gemm.batch > 1:
            _set_layout(handle, lt.MatrixLayoutAttribute.BATCH_COUNT, gemm.batch)
            _set_layout(handle, lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, layout.batch_stride)
        return handle

    def _preference(self, step: Step, gemm: Gemm) -> int:
        preference: int = lt.matmul_preference_create()
        self._cleanup.callback(lt.matmul_preference_destroy, preference)
        attribute = lt.MatmulPreferenceAttribute
        _set_preference(preference, attribute.MAX_WORKSPACE_BYTES, WORKSPACE_BYTES)
        _set_preference(preference, attribute.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE)
        for matrix, layout in zip("ABCD", (gemm.w, gemm.x, gemm.y, gemm.y), strict=True):
            alignment = layout.alignment(step.dtype.itemsize)
            _set_preference(preference, attribute[f"MIN_ALIGNMENT_{matrix}_BYTES"], alignment)
        return preference

    def _heuristic(self, operation: int, layouts: tuple[int, ...], preference: int) -> list[Any]:
        results, found = np.zeros(MAX_CANDIDATES, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        try:
            lt.matmul_algo_get_heuristic(
                self._handle, operation, *layouts, preference, MAX_CANDIDATES, results.ctypes.data, found.ctypes.data
            )
        except lt.cuBLASLtError as error:
            if not is_refusal(error):
                raise
            return []
        return [results["algo"][index : index + 1].copy() for index in range(found[0]) if results["state"][index] == 0]

    def close(self) -> None:
        self._cleanup.close()


def _describe(algorithm: Any) -> str:
    def setting(name: str) -> int:
        attribute = lt.MatmulAlgoConfigAttribute[name]
        cell, written = np.zeros(1, lt.get_matmul_algo_config_attribute_dtype(attribute)), np.zeros(1, np.uint64)
        lt.matmul_algo_config_get_attribute(
            algorithm.ctypes.data, attribute, cell.ctypes.data, cell.itemsize, written.ctypes.data
        )
        return int(cell[0])

    def named(names: Any, name: str) -> str:
        """A library newer than the bindings can give a number that they have no name for."""
        value = setting(name)
        return next((member.name.partition("_")[2].lower() for member in names if member == value), str(value))

    return (
        f"algorithm {setting('ID')}, tile {named(lt.MatmulTile, 'TILE_ID')}, "
        f"stages {named(lt.MatmulStages, 'STAGES_ID')}, cluster {named(lt.ClusterShape, 'CLUSTER_SHAPE_ID')}, "
        f"split-k {setting('SPLITK_NUM')}, option {setting('CUSTOM_OPTION')}"
    )
