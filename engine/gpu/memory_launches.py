"""The kernel, grid and arguments of each step that is no GEMM. Nothing here needs CUDA."""

import math
from ctypes import c_float, c_int, c_longlong

from engine.gpu.launches import (
    Argument,
    Define,
    KernelSource,
    Launch,
    Operand,
    epilogue_defines,
    epilogue_operands,
    step_launch,
)
from engine.graph.ops import Im2col, LayerNorm, Pointwise, Pool, Sliding, Softmax
from engine.plan.steps import Step

_THREADS = 256
_STAGED_PATCH_BYTES = 24 << 10  # several blocks fit an SM, so some store while others stage


def copy_launch(vectors: int) -> Launch:
    source = KernelSource("copy", (("THREADS", _THREADS),))
    return Launch(source, math.ceil(vectors / _THREADS), _THREADS, (Operand(0), Operand(1), c_longlong(vectors)))


def memory_launch(step: Step) -> Launch:
    """The launch of any step but a GEMM."""
    match op := step.ops[0]:
        case Pointwise() if step.epilogue.halves > 1:
            return _gate(step)
        case Pointwise():
            return _pointwise(step)
        case Softmax():
            return _rows("softmax", step, CAUSAL=op.causal)
        case LayerNorm():
            return _rows("layer_norm", step, c_float(op.eps))
        case Im2col():
            return _im2col_staged(step, op) or _im2col_gather(step, op)
        case Pool():
            return _pool(step, op)
    raise TypeError(f"no kernel runs {type(op).__name__}")


def _pointwise(step: Step) -> Launch:
    size, cols, vector, per_thread = step.outputs[0].size, step.outputs[0].shape[-1], step.dtype.per_vector, 2
    arguments = (Operand(0), *epilogue_operands(step), Operand(len(step.inputs)), c_longlong(size), c_int(cols))
    return step_launch(
        "pointwise", step, math.ceil(size / (_THREADS * per_thread * vector)), _THREADS, arguments,
        PER_THREAD=per_thread, RAGGED=step.epilogue.bias and cols % vector != 0, **epilogue_defines(step),
    )  # fmt: skip


def _gate(step: Step) -> Launch:
    size, cols = step.outputs[0].size, step.outputs[0].shape[-1]
    arguments = (Operand(0), *epilogue_operands(step), Operand(len(step.inputs)), c_longlong(size), c_int(cols))
    run = _run_length(step, cols)
    return step_launch(
        "gate", step, math.ceil(size / (_THREADS * run)), _THREADS, arguments, RUN=run, **epilogue_defines(step)
    )


def _rows(name: str, step: Step, *constants: c_float, **defines: Define) -> Launch:
    """As few lanes to a row as hold it in four vectors each: fewer lanes reduce faster, and more vectors spill."""
    cols, vector = step.outputs[0].shape[-1], step.dtype.per_vector
    rows, is_ragged = step.outputs[0].size // cols, cols % vector != 0
    vectors = math.ceil((cols + (vector - 1) * is_ragged) / vector)
    lanes = min(1024, max(4, 1 << (math.ceil(vectors / 4) - 1).bit_length()))
    threads = lanes if lanes > 32 else 128
    operands = [Operand(place) for place in range(len(step.inputs) + 1)]
    arguments: tuple[Argument, ...] = (*operands, c_longlong(rows), c_int(cols), *constants)
    return step_launch(
        name, step, math.ceil(rows * lanes / threads), threads, arguments,
        LANES=lanes, PER_LANE=math.ceil(vectors / lanes), RAGGED=is_ragged, **defines,
    )  # fmt: skip


def _geometry(op: Sliding) -> dict[str, Define]:
    sizes = (*op.inputs[0].shape[1:], *op.output.shape[1:3])
    defines: dict[str, Define] = dict(
        zip(("HEIGHT", "WIDTH", "CHANNELS", "OUT_HEIGHT", "OUT_WIDTH"), sizes, strict=True)
    )
    for name, (vertical, horizontal) in vars(op.window).items():
        defines |= {f"{name.upper()}_Y": vertical, f"{name.upper()}_X": horizontal}
    return defines


def _run_length(step: Step, channels: int) -> int:
    return step.dtype.per_vector if channels % step.dtype.per_vector == 0 else 1


def _im2col_gather(step: Step, op: Im2col) -> Launch:
    run, per_thread = _run_length(step, op.inputs[0].shape[3] // op.groups), 4
    runs = op.output.size // run
    return step_launch(
        "im2col_gather", step, math.ceil(runs / (_THREADS * per_thread)), _THREADS,
        (Operand(0), Operand(1), c_longlong(runs)), RUN=run, PER_THREAD=per_thread, GROUPS=op.groups, **_geometry(op),
    )  # fmt: skip


def _im2col_staged(step: Step, op: Im2col) -> Launch | None:
    """None where whole vectors can be gathered, or the input under a vector's worth of pixels is too large to stage."""
    channels, (images, height, width, columns), window = op.inputs[0].shape[3], op.output.shape, op.window
    patch_width = _STAGED_PATCH_BYTES // (window.kernel[0] * channels * step.dtype.itemsize)
    most_pixels = (patch_width - window.span[1]) // window.stride[1] + 1
    if _run_length(step, channels // op.groups) > 1 or most_pixels < step.dtype.per_vector:
        return None
    segments = math.ceil(width / most_pixels)
    ways = max(1, 160 // columns)
    return step_launch(
        "im2col_staged", step, images * height * segments, min(_THREADS, 32 * math.ceil(ways * columns / 32)),
        (Operand(0), Operand(1)), SEGMENT=math.ceil(width / segments), WAYS=ways, GROUPS=op.groups, **_geometry(op),
    )  # fmt: skip


def _pool(step: Step, op: Pool) -> Launch:
    run = _run_length(step, op.output.shape[3])
    runs, ways = op.output.size // run, min(_THREADS // 2, 1 << (op.window.taps // 16).bit_length())
    return step_launch(
        "pool", step, math.ceil(runs * ways / _THREADS), _THREADS, (Operand(0), Operand(1), c_longlong(runs)),
        RUN=run, WAYS=ways, AVERAGE=op.mode == "avg", **_geometry(op),
    )  # fmt: skip
