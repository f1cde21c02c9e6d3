"""A roofline's ceilings give the least times in which a step can run."""

import math
from typing import NamedTuple

from engine.result.schema import Roofline


class Floors(NamedTuple):
    """These are the least times that the arithmetic, the traffic with memory and the traffic through L2 take."""

    compute: float
    memory: float
    l2: float


def least_dram_bytes(nbytes: int, cold_bytes: int, roofline: Roofline) -> int:
    """Weights and the KV cache are cold and come from memory. So does as much of the rest as L2 cannot hold."""
    return cold_bytes + max(0, nbytes - cold_bytes - (roofline.l2_bytes or 0))


def floors_us(flops: float, nbytes: int, dram_bytes: int | None, dtype: str | None, roofline: Roofline) -> Floors:
    """Without `dram_bytes`, as in a trace, any of the bytes may have been in L2."""
    from_memory = least_dram_bytes(nbytes, 0, roofline) if dram_bytes is None else dram_bytes
    return Floors(
        flops / roofline.peak_tflops.get(dtype or "", math.inf) / 1e6,
        from_memory / roofline.bandwidth_gbs / 1e3,
        nbytes / (roofline.l2_bandwidth_gbs or math.inf) / 1e3,
    )
