"""The number formats that a workload can run in."""

from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    storage: np.dtype[Any] = field(compare=False)
    operand_bits: int = field(compare=False)
    """Significand bits, the hidden one included, that a GEMM's multiplier reads."""
    min_capability: int = field(compare=False)
    """The oldest GPU that computes in it: 80 is sm_80."""

    @property
    def itemsize(self) -> int:
        return self.storage.itemsize

    @property
    def per_vector(self) -> int:
        """Elements in a 16-byte access, the widest a thread can make."""
        return 16 // self.itemsize


FP32 = DType("fp32", np.dtype(np.float32), 24, 75)
TF32 = DType("tf32", np.dtype(np.float32), 11, 80)
FP16 = DType("fp16", np.dtype(np.float16), 11, 75)
BF16 = DType("bf16", np.dtype(ml_dtypes.bfloat16), 8, 80)

DTYPES = {dtype.name: dtype for dtype in (FP32, TF32, FP16, BF16)}
