"""One of each weight format, and of each way in which a checkpoint varies one."""

from engine.base.weight_formats import FP8_WEIGHTS, WEIGHT_FORMATS
from engine.graph.tensor import Tensor
from engine.ops.dequantise import Dequantise
from engine.plan.steps import Step
from engine.workload.quantisation import Quantisation

_VARIED = {
    "awq": {"dtype": "int4", "zero_points": True, "group_size": 32},
    "3 bits": {"dtype": "int4", "bits": 3},
    "6 bits": {"dtype": "int8", "bits": 6, "zero_points": True, "group_size": 64},
    "nf4": {"dtype": "int4", "levels": "nf4", "group_size": 64},
    "fp4": {"dtype": "int4", "levels": "e2m1", "group_size": 64},
}
FORMATS = WEIGHT_FORMATS | FP8_WEIGHTS | {name: Quantisation(**fields).form for name, fields in _VARIED.items()}


def dequantising_step(form, shape, dtype):
    weight = Tensor("weight", shape, form, is_weight=True, std=0.02)
    return Step((Dequantise(name="y", layer="", inputs=(weight,), output=Tensor("y", shape, dtype)),))
