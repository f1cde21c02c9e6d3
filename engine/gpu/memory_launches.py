"""The kernel, grid and arguments of each step that is no GEMM. Nothing here needs CUDA."""

import math
from collections.abc import Sequence
from ctypes import c_float, c_int, c_longlong

from engine.gpu.attention_launches import attention_launch
from engine.gpu.heads_launches import combine_launch, embed_launch, heads_launch, route_launch
from engine.gpu.launches import (
    Argument,
    Define,
    KernelSource,
    Launch,
    Operand,
    epilogue_defines,
    epilogue_operands,
    operand_of,
    run_length,
    scales_operand,
    step_launch,
)
from engine.graph.attention_ops import Embed, Heads, Softmax
from engine.graph.expert_ops import Combine, Route
from engine.graph.row_ops import Activation, Bias, Norm, Pointwise, Quantise
from engine.graph.window_ops import Im2col, Pool, Sliding
from engine.plan.steps import Step, before_quantising

_THREADS = 256
_MANY_THREADS = 1 << 17
_STAGED_PATCH_BYTES = 24 << 10  # several blocks fit an SM, so some store while others stage


def copy_launch(vectors: int) -> Launch:
    source = KernelSource("copy", (("THREADS", _THREADS),))
    return Launch(source, math.ceil(vectors / _THREADS), _THREADS, (Operand(0), Operand(1), c_longlong(vectors)))


def memory_launch(step: Step) -> Launch:
    """The launch of any step but a GEMM."""
    match op := before_quantising(step.ops)[-1]:
        case _ if step.softmax:
            return attention_launch(step)
        case Norm():
            return _norm(step, op)
        case _ if step.quantise:
            return _quantise(step, step.quantise)
        case Pointwise() if step.epilogue.halves > 1:
            return _gate(step)
        case Pointwise():
            return _pointwise(step)
        case Softmax():
            return _softmax(step, op)
        case Heads():
            return heads_launch(step)
        case Embed():
            return embed_launch(step, op)
        case Route():
            return route_launch(step, op)
        case Combine():
            return combine_launch(step, op)
        case Im2col():
            return _im2col_staged(step, op) or _im2col_gather(step, op)
        case Pool():
            return _pool(step, op)
    raise TypeError(f"no kernel runs {type(op).__name__}")


def _bias_length(step: Step) -> int:
    return next((op.inputs[1].size for op in step.ops if isinstance(op, Bias)), step.ops[0].inputs[0].shape[-1])


def _pointwise(step: Step) -> Launch:
    size, cols, vector, per_thread = step.outputs[0].size, _bias_length(step), step.dtype.per_vector, 2
    arguments = (Operand(0), *epilogue_operands(step), Operand(len(step.inputs)), c_longlong(size), c_int(cols))
    return step_launch(
        "pointwise", step, math.ceil(size / (_THREADS * per_thread * vector)), _THREADS, arguments,
        PER_THREAD=per_thread, RAGGED=step.epilogue.bias and cols % vector != 0, **epilogue_defines(step),
    )  # fmt: skip


def _gate(step: Step) -> Launch:
    size, cols = step.outputs[0].size, step.outputs[0].shape[-1]
    parts = {op.part for op in step.ops if isinstance(op, Activation)}
    x, activated = (Operand(1), Operand(0)) if parts == {"multiply"} else (Operand(0), None)
    sizes = (c_longlong(size), c_int(cols), c_int(_bias_length(step) // (2 * cols)))
    run = run_length(step, cols)
    return step_launch(
        "gate", step, math.ceil(size / (_THREADS * run)), _THREADS,
        (x, activated, *epilogue_operands(step), Operand(len(step.inputs)), *sizes),
        RUN=run, ACTIVATES=parts != {"multiply"}, MULTIPLIES=parts != {"activate"}, **epilogue_defines(step),
    )  # fmt: skip


def _softmax(step: Step, op: Softmax) -> Launch:
    last = len(op.inputs)
    operands = (Operand(0), Operand(1) if op.biased else None, Operand(last - 1) if op.sinks else None, Operand(last))
    constants = (c_int(op.output.shape[1]), c_int(op.heads), c_int(op.window or 0), c_float(op.softcap or 0))
    return _rows(
        "softmax", step, operands, constants, CAUSAL=op.causal, WINDOWED=bool(op.window), CAPPED=bool(op.softcap),
        BIASED=op.biased, SINKS=op.sinks,
    )  # fmt: skip


def _norm(step: Step, op: Norm) -> Launch:
    tensors = (
        op.inputs[1],
        op.inputs[2] if op.is_centred else None,
        op.inputs[0] if step.keeps_sum else None,
        op.output,
    )
    operands = (Operand(0), *epilogue_operands(step), *(operand_of(step, tensor) for tensor in tensors))
    quantised, defines = _quantised_output(step, step.quantise) if step.quantise else ((None, None), {})
    return _rows(
        "norm", step, (*operands, *quantised), (c_float(op.eps),),
        CENTRED=op.is_centred, BIAS=step.epilogue.bias, SUMS=bool(step.epilogue.residual), KEEPS_SUM=step.keeps_sum,
        **defines,
    )  # fmt: skip


def _quantise(step: Step, op: Quantise) -> Launch:
    quantised, defines = _quantised_output(step, op)
    kept = operand_of(step, op.inputs[0]) if defines["KEEPS_INPUT"] else None
    operands = (Operand(0, op.offset * step.dtype.itemsize), *epilogue_operands(step), kept, *quantised)
    experts = _bias_length(step) // (step.epilogue.halves * op.output.shape[-1])
    return _rows("quantise", step, operands, (c_int(experts),), **defines, **epilogue_defines(step))


def _quantised_output(step: Step, op: Quantise) -> tuple[tuple[Operand | None, Operand | None], dict[str, Define]]:
    """The codes and their scales, and the macros of `quantise.cuh`."""
    defines: dict[str, Define] = {
        "SCALES": op.output.dtype.scales or "",
        "KEEPS_INPUT": op.keeps_input and len(step.ops) > 1,
    }
    return (operand_of(step, op.output), scales_operand(step, op.output)), defines


def _rows(
    name: str, step: Step, operands: Sequence[Argument], constants: Sequence[Argument], **defines: Define
) -> Launch:
    """As few lanes to a row as hold it in four vectors each: fewer lanes reduce faster, and more vectors spill."""
    cols, vector = step.outputs[0].shape[-1], step.dtype.per_vector
    rows, is_ragged = step.outputs[0].size // cols, cols % vector != 0
    vectors = math.ceil((cols + (vector - 1) * is_ragged) / vector)
    lanes = min(1024, max(4, 1 << (math.ceil(vectors / 4) - 1).bit_length()))
    # Starting a block takes about as long as a short row does, so a norm's many rows go in few blocks.
    threads = lanes if lanes > 32 else 512 if name == "norm" and rows * lanes >= _MANY_THREADS else 128
    arguments: tuple[Argument, ...] = (*operands, c_longlong(rows), c_int(cols), *constants)
    return step_launch(
        name, step, math.ceil(rows * lanes / threads), threads, arguments,
        LANES=lanes, PER_LANE=math.ceil(vectors / lanes), RAGGED=is_ragged, FULL=cols % (lanes * vector) == 0,
        **defines,
    )  # fmt: skip


def _geometry(op: Sliding) -> dict[str, Define]:
    sizes = (*op.inputs[0].shape[1:], *op.output.shape[1:3])
    defines: dict[str, Define] = dict(
        zip(("HEIGHT", "WIDTH", "CHANNELS", "OUT_HEIGHT", "OUT_WIDTH"), sizes, strict=True)
    )
    for name, (vertical, horizontal) in vars(op.window).items():
        defines |= {f"{name.upper()}_Y": vertical, f"{name.upper()}_X": horizontal}
    return defines


def _im2col_gather(step: Step, op: Im2col) -> Launch:
    run, per_thread = run_length(step, op.inputs[0].shape[3] // op.groups), 4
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
    if run_length(step, channels // op.groups) > 1 or most_pixels < step.dtype.per_vector:
        return None
    segments = math.ceil(width / most_pixels)
    ways = max(1, 160 // columns)
    return step_launch(
        "im2col_staged", step, images * height * segments, min(_THREADS, 32 * math.ceil(ways * columns / 32)),
        (Operand(0), Operand(1)), SEGMENT=math.ceil(width / segments), WAYS=ways, GROUPS=op.groups, **_geometry(op),
    )  # fmt: skip


def _pool(step: Step, op: Pool) -> Launch:
    run = run_length(step, op.output.shape[3])
    runs, ways = op.output.size // run, min(_THREADS // 2, 1 << (op.window.taps // 16).bit_length())
    return step_launch(
        "pool", step, math.ceil(runs * ways / _THREADS), _THREADS, (Operand(0), Operand(1), c_longlong(runs)),
        RUN=run, WAYS=ways, AVERAGE=op.mode == "avg", **_geometry(op),
    )  # fmt: skip
