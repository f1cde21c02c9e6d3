"""The number formats that a workload can run in."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np


@dataclass(frozen=True)
class DType:
    name: str
    stored_as: str = field(compare=False)
    itemsize: int = field(compare=False)
    operand_bits: int = field(compare=False)
    """Significand bits, the hidden one included, that a GEMM's multiplier reads."""
    min_capability: int = field(compare=False)
    """The oldest GPU that computes in it: 80 is sm_80."""

    @property
    def storage(self) -> np.dtype[Any]:
        if self.stored_as == "bfloat16":
            import ml_dtypes  # noqa: F401 - teaches NumPy the name; importing it takes longer than a prediction
        return np.dtype(self.stored_as)

    @property
    def per_vector(self) -> int:
        """Elements in a 16-byte access, the widest a thread can make."""
        return 16 // self.itemsize


FP32 = DType("fp32", "float32", 4, 24, 75)
TF32 = DType("tf32", "float32", 4, 11, 80)
FP16 = DType("fp16", "float16", 2, 11, 75)
BF16 = DType("bf16", "bfloat16", 2, 8, 80)

DTYPES = {dtype.name: dtype for dtype in (FP32, TF32, FP16, BF16)}
