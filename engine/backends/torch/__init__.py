"""PyTorch runs a recorded program as it is, and under any other backend the calls that did not become our ops."""

from typing import TYPE_CHECKING

from engine.backends.backend import Backend, Library
from engine.ops.aten.call import TorchCall
from engine.result.schema import EAGER

if TYPE_CHECKING:
    from engine.cuda.context import GpuContext


class TorchBackend(Backend):
    def open(self, context: "GpuContext") -> Library:
        from engine.backends.torch.library import Torch

        return Torch()


BACKEND = TorchBackend(
    TorchCall.backend,
    "PyTorch",
    ("fp32", "tf32", "fp16", "bf16"),
    min_capability=75,
    default_fusion=EAGER,
    kinds=(TorchCall.kind,),
    is_tuned=False,
)
