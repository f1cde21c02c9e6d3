"""A tile-and-roofline model of one step's time."""

import math

from engine.graph.ops import Gemm
from engine.plan.attention import Attention
from engine.plan.backends import HOPPER
from engine.plan.mma_tiles import MMA_TILES, TILE_K
from engine.plan.steps import Step
from engine.simulate.device import DeviceProfile

# Rows, columns, and the main loop's speed relative to the best tile's.
_VENDOR_TILES = ((128, 256, 1.0), (256, 128, 1.0), (128, 192, 1.0), (128, 128, 0.92), (256, 64, 0.8), (128, 64, 0.7),
                 (64, 128, 0.7), (64, 64, 0.5), (32, 64, 0.3), (16, 32, 0.12))  # fmt: skip
_MMA_TILES = tuple((tile.m, tile.n, tile.efficiency) for tile in MMA_TILES)

_RAMP_US = 1.2  # filling a GEMM's pipeline and draining its last tile
_EARLY_START_US = 0.8  # what our Hopper kernels overlap with the kernel before
_TILE_OVERHEAD_K = 64  # a tile's prologue and stores cost as much as this much more k
_ACTIVATION_K = {"gelu": 160, "gelu_tanh": 100, "silu": 100}  # likewise for its epilogue's function
_ATTENTION_TILE = 128
_ATTENTION_RAMP_US = 3.0
_MASKED_SHARE = 0.82  # of the SMs' time that tiles of unequal length fill
_SOFTMAX_K = 60  # a score's exponential costs as much as this much more depth
_OVERLAP = 4  # the p-norm that joins compute and memory time: they overlap, though not perfectly
_L2_USABLE = 0.5


def step_time_us(step: Step, device: DeviceProfile, clock_share: float = 1.0) -> float:
    memory_us = _memory_us(step, device)
    if step.softmax:
        fixed_us = device.launch_us + (_ATTENTION_RAMP_US if step.backend else -_EARLY_START_US)
        return fixed_us + _overlapped(_attention_us(step, device) / clock_share, memory_us)
    if step.gemm is None:
        return device.launch_us - _EARLY_START_US * step.starts_early + memory_us
    compute_us = _compute_us(step, step.gemm, device) / clock_share
    fixed_us = device.launch_us + _RAMP_US
    if _runs_on_wgmma(step, device):
        fixed_us -= _EARLY_START_US
        memory_us += _unaligned_bytes(step, step.gemm) / device.bandwidth_gbs / 1e3
    return fixed_us + _overlapped(compute_us, memory_us)


def _overlapped(compute_us: float, memory_us: float) -> float:
    return math.pow(compute_us**_OVERLAP + memory_us**_OVERLAP, 1 / _OVERLAP)


def _attention_us(step: Step, device: DeviceProfile) -> float:
    """Tiles of queries walk the tiles of keys that the mask leaves. A group's heads share a tile in decoding."""
    call = Attention.of(step.ops)
    (sequences, heads, queries, width), keys = call.q.shape, call.k.shape[2]
    if queries == 1:
        return 0.0  # reading the cache is all that counts
    tiles = sequences * heads * math.ceil(queries / _ATTENTION_TILE)
    seen = min(keys, call.softmax.visible / (sequences * heads * queries) + _ATTENTION_TILE / 2 * call.is_masked)
    busiest = max(1.0, tiles / device.sms / _MASKED_SHARE) if call.is_masked else math.ceil(tiles / device.sms)
    depth = width + call.v.shape[3] + _SOFTMAX_K
    flops = 2 * busiest * _ATTENTION_TILE * (seen + _ATTENTION_TILE) * depth
    return flops / (device.peak_tflops[step.dtype.name] * 1e6 / device.sms)


def _runs_on_wgmma(step: Step, device: DeviceProfile) -> bool:
    return step.backend == "hgemm" and device.capability == HOPPER


def _unaligned_bytes(step: Step, gemm: Gemm) -> int:
    """The operands that TMA cannot read where they lie. Feeding or repacking one costs about another pass over it."""
    size, operands = step.dtype.itemsize, zip((gemm.x, gemm.w), gemm.elements_read(), strict=True)
    return sum(elements * size for layout, elements in operands if layout.alignment(size) < 16)


def _memory_us(step: Step, device: DeviceProfile) -> float:
    """Weights and cache come from memory. Activations come from L2 while they fit, and less as they outgrow it."""
    weights = sum(elements * tensor.dtype.itemsize for tensor, elements in step.reads() if tensor.is_cold)
    activations = step.bytes - weights
    resident = activations - step.outputs[0].nbytes * step.in_place
    cached = min(1.0, max(0.0, 2 - resident / (_L2_USABLE * device.l2_mib * 2**20)))
    from_l2 = cached * activations
    return (from_l2 / device.l2_bandwidth_gbs + (step.bytes - from_l2) / device.bandwidth_gbs) / 1e3


def _compute_us(step: Step, gemm: Gemm, device: DeviceProfile) -> float:
    """The busiest SM's tiles under the best tile shape, so a last wave that is partly empty costs a whole one."""
    ours = step.backend == "hgemm"
    share = (device.hgemm_share if ours else 1.0) * _alignment_share(step, gemm, device)
    flops_per_us = device.peak_tflops[step.dtype.name] * 1e6 * share / device.sms
    depth = (
        math.ceil(gemm.k / TILE_K) * TILE_K + _TILE_OVERHEAD_K + _ACTIVATION_K.get(step.epilogue.activation or "", 0)
    )
    busiest = min(
        math.ceil(gemm.batch * math.ceil(gemm.m / m) * math.ceil(gemm.n / n) / device.sms) * m * n / efficiency
        for m, n, efficiency in (_MMA_TILES if ours and not _runs_on_wgmma(step, device) else _VENDOR_TILES)
    )
    return 2 * busiest * depth / flops_per_us


def _alignment_share(step: Step, gemm: Gemm, device: DeviceProfile) -> float:
    """The fast kernels need 16-byte rows. Our `mma.sync` needs them only of the operands; fp32's kernels and our
    wgmma's main loop do not."""
    layouts = (gemm.x, gemm.w) if step.backend == "hgemm" else (gemm.x, gemm.w, gemm.y)
    alignment = min(layout.alignment(step.dtype.itemsize) for layout in layouts)
    if alignment >= 16 or step.dtype.name == "fp32" or _runs_on_wgmma(step, device):
        return 1.0
    return min(1.0, device.misaligned_share * (1 if alignment == 2 else 2))
