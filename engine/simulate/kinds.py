"""These are the kinds of kernel. Each has its own constants in a profile, and every step is of exactly one.

Ours and the vendor's are here. PyTorch's and vLLM's come from the other `*_kinds.py` files. A new kind is a new row,
after any other whose test its steps pass. If an older kind has had those steps, name it in `split_from`, so that older
profiles predict as before. To be fitted, the kind also needs cases in `engine.tools.calibration`.
"""

from collections.abc import Callable

import numpy as np

from engine.base.capabilities import HOPPER
from engine.graph.work import LATENT
from engine.ops.training_epilogue import ABILITIES
from engine.simulate.attention_model import DECODE, FP8_CACHE, PROMPT, decode_parts, prompt_parts
from engine.simulate.cublas_choice import is_familiar
from engine.simulate.cublas_model import CHOSEN, chosen_parts
from engine.simulate.gemm_model import (
    BLOCK_SCALED,
    FP8_FAST_TILES,
    FP8_ROW_TILES,
    FP8_TILES,
    FP16_SUMS_TILES,
    GEMM,
    LEGACY_TILES,
    MISALIGNED,
    NVFP4_TILES,
    REPACKED,
    fp8_block_parts,
    hgemm_parts,
    vendor_parts,
)
from engine.simulate.hgemm_pass_models import NORMED, PRELOADING, normed_parts, preloading_parts
from engine.simulate.kind import Kind, Mask, of_kernel
from engine.simulate.latent_model import LATENT_DECODE, latent_parts
from engine.simulate.memory_model import MEMORY_BOUND, memory_bound_parts
from engine.simulate.table_kinds import table_kinds
from engine.simulate.thin_model import THIN, thin_parts
from engine.simulate.torch_kinds import torch_kinds
from engine.simulate.torch_training_kinds import torch_training_kinds
from engine.simulate.torch_training_model import ATTENTION_BACKWARD, attention_backward_parts
from engine.simulate.training_model import (
    LOOKUP_GRAD,
    OWN_LOSS,
    STREAMING,
    TWO_KERNELS,
    lookup_grad_parts,
    own_loss_parts,
    two_kernel_parts,
)
from engine.simulate.weights_model import EXPANDING, WEIGHTS, weights_parts
from engine.simulate.wgmma_model import WGMMA, wgmma_parts
from engine.simulate.work import Table

_THIN_ROWS, _WIDE_ROWS = 16, 1024


def _vendor(**fields: str) -> Callable[[Table], Mask]:
    """Select the GEMMs that have these values. Those of a backend from another package count as the vendor's."""

    def selects(work: Table) -> Mask:
        matches = [getattr(work, field) == value for field, value in fields.items()]
        return np.asarray(np.all([work.kernel == "gemm", work.backend != "hgemm", *matches], axis=0))

    return selects


def _attention(is_own: bool, is_decode: bool) -> Callable[[Table], Mask]:
    return lambda work: (
        (work.kernel == "attention") & ((work.backend == "own") == is_own) & ((work.m == 1) == is_decode)
    )


def _is_misaligned(work: Table) -> Mask:
    return _vendor()(work) & (work.alignment < 16)


def _is_odd(work: Table) -> Mask:
    return _vendor()(work) & (work.alignment < 4)


def _is_thin(work: Table) -> Mask:
    return np.asarray(_is_misaligned(work) & (np.minimum(work.m, work.n) <= _THIN_ROWS))


def _fused(*functions: str) -> Callable[[Table], Mask]:
    """Select the vendor's aligned 16-bit GEMMs that have one of these training epilogues."""
    return lambda work: (
        _vendor()(work) & np.isin(work.function, functions) & (work.alignment >= 16) & (work.itemsize == 2)
    )


_OLDER = GEMM | MISALIGNED | {"tflops_per_w": 3.0, "k_step_clocks": 120.0, "tile_clocks": 200.0, "tail_share": 0.5}
_NARROW = _OLDER | {"launch_us": 2.4, "load_bytes_per_clock": 20.0, "split_us": 1.5}
_FP32 = _NARROW | {"sm_flops_per_clock": 220.0}
_TF32 = _OLDER | {"sm_flops_per_clock": 2000.0, "tflops_per_w": 0.65}
_OWN = {"launch_us": 1.4, "operand_us": 0.1, "k_step_clocks": 60.0, "tile_clocks": 150.0, "epilogue_share": 1.0}
_FP8 = GEMM | {"sm_flops_per_clock": 7600.0, "tflops_per_w": 2.2}
_NVFP4 = GEMM | {
    "launch_us": 6.5, "sm_flops_per_clock": 25000.0, "load_bytes_per_clock": 40.0, "k_step_clocks": 350.0,
    "tile_clocks": 50.0, "tflops_per_w": 8.0,
}  # fmt: skip
_DEAR, _GRADS = GEMM | {"activation_clocks": 0.12}, ("activation_grad", "mask_grad")

KINDS = {
    "vendor": Kind("aligned 16-bit vendor GEMMs", _vendor(), vendor_parts, GEMM, nears_peak=True),
    "vendor_even": Kind(
        "misaligned vendor GEMMs", _is_misaligned, LEGACY_TILES.parts, _NARROW | {"sm_flops_per_clock": 2000.0}
    ),
    "vendor_odd": Kind(
        "vendor GEMMs with odd rows",
        _is_odd,
        LEGACY_TILES.parts,
        _NARROW | {"sm_flops_per_clock": 600.0},
        is_rough=True,
    ),
    "vendor_thin": Kind("thin misaligned vendor GEMMs", _is_thin, thin_parts, THIN),
    "vendor_thin_t": Kind(
        "thin misaligned vendor GEMMs with a transposed W",
        lambda work: _is_thin(work) & (work.trans_w > 0),
        thin_parts,
        THIN,
    ),
    "tf32": Kind("tf32 GEMMs", _vendor(dtype="tf32"), LEGACY_TILES.parts, _TF32, dtype="tf32"),
    "fp32": Kind("fp32 GEMMs", _vendor(dtype="fp32"), LEGACY_TILES.parts, _FP32, dtype="fp32"),
    "hgemm": Kind(
        "hgemm GEMMs",
        lambda work: (work.kernel == "gemm") & (work.backend == "hgemm"),
        hgemm_parts,
        GEMM | MISALIGNED | REPACKED | _OWN,
    ),
    "cudnn_prompt": Kind("cuDNN attention steps", _attention(is_own=False, is_decode=False), prompt_parts, PROMPT),
    "cudnn_decode": Kind("cuDNN decoding steps", _attention(is_own=False, is_decode=True), decode_parts, DECODE),
    "own_prompt": Kind(
        "attention steps on our kernel",
        _attention(is_own=True, is_decode=False),
        prompt_parts,
        PROMPT | {"launch_us": 1.5, "tile_clocks": 1000.0},
    ),
    "own_decode": Kind(
        "decoding steps on our kernel",
        _attention(is_own=True, is_decode=True),
        decode_parts,
        DECODE | {"launch_us": 1.5},
    ),
    "own_decode_split": Kind(
        "decoding steps on our kernel with a cache that is split or in FP8",
        lambda work: (work.kernel == "attention") & ((work.splits > 1) | (work.weights != "")),
        decode_parts,
        DECODE | {"launch_us": 1.5, "split_us": 0.8, "load_bytes_per_clock": 40.0} | FP8_CACHE,
    ),
    "pointwise": Kind(
        "pointwise kernels",
        of_kernel("pointwise", "gate"),
        memory_bound_parts,
        MEMORY_BOUND | {"latency_clocks": 3.0, "row_clocks": 0.1},
    ),
    "norm": Kind("norms", of_kernel("norm"), memory_bound_parts, MEMORY_BOUND),
    "softmax": Kind("softmax kernels", of_kernel("softmax"), memory_bound_parts, MEMORY_BOUND),
    "heads": Kind("copies of heads", of_kernel("heads"), memory_bound_parts, MEMORY_BOUND),
    "im2col": Kind("im2col kernels", of_kernel("im2col"), memory_bound_parts, MEMORY_BOUND),
    "pool": Kind("pools", of_kernel("pool"), memory_bound_parts, MEMORY_BOUND),
    "gather": Kind("routing and embedding kernels", of_kernel("gather", "route"), memory_bound_parts, MEMORY_BOUND),
    "fp8": Kind("fp8 GEMMs", _vendor(dtype="fp8"), FP8_TILES.parts, _FP8, dtype="fp8"),
    "fp8_fast": Kind(
        "fp8 GEMMs with fast accumulation",
        _vendor(accumulate="fast"),
        FP8_FAST_TILES.parts,
        _FP8,
        nears_peak=True,
        dtype="fp8",
        is_detailed=True,
    ),
    "fp8_row": Kind("fp8_row GEMMs", _vendor(dtype="fp8_row"), FP8_ROW_TILES.parts, _FP8, dtype="fp8_row"),
    "fp8_row_fast": Kind(
        "fp8_row GEMMs with fast accumulation",
        _vendor(dtype="fp8_row", accumulate="fast"),
        FP8_ROW_TILES.parts,
        _FP8,
        dtype="fp8_row",
        is_detailed=True,
    ),
    "fp8_block": Kind(
        "fp8_block GEMMs", _vendor(dtype="fp8_block"), fp8_block_parts, _FP8 | BLOCK_SCALED, dtype="fp8_block"
    ),
    "nvfp4": Kind("nvfp4 GEMMs", _vendor(dtype="nvfp4"), NVFP4_TILES.parts, _NVFP4, dtype="nvfp4", is_measured=False),
    "fp16_sums": Kind(
        "aligned GEMMs with fp16 accumulation",
        lambda work: _vendor(accumulate="fp16")(work) & (work.alignment >= 16),
        FP16_SUMS_TILES.parts,
        GEMM,
    ),
    "quantise": Kind("quantising kernels", of_kernel("quantise"), memory_bound_parts, MEMORY_BOUND),
    "norm_quantise": Kind(
        "norms that quantise",
        lambda work: (work.kernel == "norm") & (work.quantises != ""),
        memory_bound_parts,
        MEMORY_BOUND,
    ),
    "vendor_aux": Kind("vendor GEMMs that save an activation's input", _fused("aux", "mask"), vendor_parts, _DEAR),
    "vendor_activation_grad": Kind("vendor GEMMs with an activation's gradient", _fused(*_GRADS), vendor_parts, _DEAR),
    "vendor_both_grads": Kind(
        "vendor GEMMs with the gradients of an activation and a bias",
        lambda work: _fused(*_GRADS)(work) & (work.bias > 0),
        vendor_parts,
        GEMM | {"activation_clocks": 1.0},
    ),
    "vendor_bias_grad": Kind(
        "vendor GEMMs with a bias's gradient", _fused("bias_grad"), vendor_parts, GEMM | {"sm_flops_per_clock": 2400.0}
    ),
    "vendor_accumulate": Kind("vendor GEMMs that add to a gradient", _fused("accumulate"), vendor_parts, GEMM),
    "hgemm_training": Kind(
        "hgemm GEMMs with a training epilogue",
        lambda work: np.isin(work.function, tuple(ABILITIES)),
        hgemm_parts,
        GEMM | MISALIGNED | REPACKED | _OWN,
        split_from="hgemm",
    ),
    "vendor_thin_wide": Kind(
        "thin misaligned vendor GEMMs with one large operand",
        lambda work: (work.batch == 1) & (np.maximum(work.m, work.n) >= _WIDE_ROWS),
        thin_parts,
        THIN,
        split_from="vendor_thin",
        feeds_older=True,
    ),
    "hgemm_aligned": Kind(
        "aligned hgemm GEMMs",
        lambda work: work.alignment >= 16,
        wgmma_parts,
        WGMMA,
        split_from="hgemm",
        feeds_older=True,
        is_judged_by_length=True,
    ),
    "hgemm_preloading": Kind(
        "hgemm GEMMs that load their weights early",
        lambda work: work.early > 0,
        preloading_parts,
        PRELOADING,
        split_from="hgemm_aligned",
    ),
    "hgemm_norm": Kind(
        "hgemm GEMMs that end in a norm",
        lambda work: np.isin(work.function, ("layer_norm", "rms_norm")),
        normed_parts,
        NORMED,
        split_from="hgemm_aligned",
    ),
    "cudnn_backward": Kind(
        "backward passes of cuDNN's attention",
        of_kernel("attention_backward"),
        attention_backward_parts,
        ATTENTION_BACKWARD,
    ),
    "scatter": Kind("gradients of heads and of slices", of_kernel("scatter"), memory_bound_parts, STREAMING),
    "unsliding": Kind("gradients of im2col and of pools", of_kernel("unsliding"), memory_bound_parts, MEMORY_BOUND),
    "column_sum": Kind("gradients of biases", of_kernel("column_sum"), two_kernel_parts, TWO_KERNELS),
    "norm_grad": Kind("gradients of norms", of_kernel("norm_grad"), two_kernel_parts, TWO_KERNELS),
    "lookup_grad": Kind("gradients of embeddings", of_kernel("lookup_grad"), lookup_grad_parts, LOOKUP_GRAD),
    "loss": Kind("losses", of_kernel("loss"), own_loss_parts, OWN_LOSS),
    "update": Kind("optimizers' steps", of_kernel("update"), memory_bound_parts, STREAMING),
    "hgemm_quantised": Kind("GEMMs with quantised weights", of_kernel("quantised"), weights_parts, WEIGHTS | EXPANDING),
    "hgemm_grouped": Kind("grouped GEMMs of hgemm's", of_kernel("grouped"), weights_parts, WEIGHTS),
    "hgemm_grouped_quantised": Kind(
        "grouped GEMMs with quantised weights",
        lambda work: (work.kernel == "grouped") & (work.weights != ""),
        weights_parts,
        WEIGHTS | EXPANDING,
    ),
    "dequantise": Kind("dequantising kernels", of_kernel("dequantise"), memory_bound_parts, STREAMING),
    "top_k": Kind("choices of experts", of_kernel("top_k"), memory_bound_parts, MEMORY_BOUND),
    "sort": Kind("sorts of the choices of experts", of_kernel("sort"), memory_bound_parts, MEMORY_BOUND),
    "move_rows": Kind("moves of rows to and from experts", of_kernel("move_rows"), memory_bound_parts, MEMORY_BOUND),
    "own_latent": Kind(
        "decoding steps of latent attention", lambda work: work.function == LATENT, latent_parts, LATENT_DECODE
    ),
    "vendor_hopper": Kind(
        "aligned 16-bit vendor GEMMs by the kernel that cuBLAS picks",
        is_familiar,
        chosen_parts,
        CHOSEN,
        nears_peak=True,
        split_from="vendor",
        feeds_older=True,
        replaces_on=HOPPER,
    ),
}
KINDS |= torch_kinds(KINDS)
TRAINING_KINDS = torch_training_kinds(KINDS)
"""Only PyTorch's training steps have these kinds."""
KINDS |= TRAINING_KINDS
KINDS |= table_kinds(KINDS)
