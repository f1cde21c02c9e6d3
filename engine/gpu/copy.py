"""Two simple kernels give the roofline's ceilings for memory and L2. Describing their launches needs no CUDA."""

import math
from ctypes import c_int, c_longlong
from pathlib import Path

from engine.cuda.launch import KernelSource, Launch, Operand

L2_READS, L2_PASSES = 2, 256
_THREADS, _BLOCKS_PER_SM = 256, 8


def copy_launch(vectors: int) -> Launch:
    source = KernelSource(Path(__file__).parent, "copy", (("THREADS", _THREADS),))
    return Launch(source, math.ceil(vectors / _THREADS), _THREADS, (Operand(0), Operand(1), c_longlong(vectors)))


def l2_launch(sms: int, l2_bytes: int) -> Launch:
    """The kernel fills the SMs, unless its buffers would then take over a third of L2."""
    source = KernelSource(Path(__file__).parent, "l2_traffic", (("THREADS", _THREADS), ("READS", L2_READS)))
    fitting = l2_bytes // 3 // (16 * _THREADS * (L2_READS + 1) * sms)
    blocks = sms * max(1, min(_BLOCKS_PER_SM, fitting))
    return Launch(source, blocks, _THREADS, (Operand(0), Operand(1), c_int(L2_PASSES)))
