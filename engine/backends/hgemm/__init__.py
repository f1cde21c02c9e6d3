"""hgemm is our own 16-bit GEMM, on `wgmma` for Hopper and on `mma.sync` for other GPUs."""

from typing import TYPE_CHECKING

from engine.backends.backend import Backend, Library
from engine.ops.functions import GATES

if TYPE_CHECKING:
    from engine.cuda.context import GpuContext


class HgemmBackend(Backend):
    def open(self, context: "GpuContext") -> Library:
        from engine.backends.hgemm.library import Hgemm

        return Hgemm(context)


BACKEND = HgemmBackend(
    "hgemm",
    "hgemm",
    ("fp16", "bf16"),
    min_capability=80,
    epilogue_orders=(("bias", "residual", "activation"), ("bias", "activation", "residual")),
    activations={function: function for function in ("relu", "gelu", "gelu_tanh", "silu", "tanh", *GATES)},
    is_ours=True,
)
