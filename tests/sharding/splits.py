"""Small models that are split in every way."""

from tests.helpers import small
from tests.training.steps import training

_EXPERTS = {"experts.count": 8, "layers": 2}
_DECODE = _EXPERTS | {"mode": "decode", "batch": 5}
_STAGES = {"layers": 4, "micro_batches": 3, "pipeline_parallel": 2}
SPLITS = {
    "subset": lambda: small("experts", **_DECODE, tensor_parallel=2, expert_parallel=2),
    "exchange": lambda: small("experts", **_DECODE, expert_parallel=4),
    "both": lambda: small("experts", **_EXPERTS, tensor_parallel=2, expert_parallel=4, dtype="bf16"),
    "skewed subset": lambda: small(
        "experts", **_DECODE, tensor_parallel=2, expert_parallel=2, **{"experts.routing": 1}
    ),
    "skewed exchange": lambda: small("experts", **_EXPERTS, expert_parallel=2, **{"experts.routing": 1}),
    "stages": lambda: small("grouped_decode", layers=4, pipeline_parallel=2, tensor_parallel=2),
    "train tensor": lambda: training("llama", tensor_parallel=2, recompute="full"),
    "train experts": lambda: training("experts", **_EXPERTS, expert_parallel=2, data_parallel=4),
    "train stages": lambda: training("decoder", **_STAGES, data_parallel=2),
    "train first stage": lambda: training("headless", **_STAGES, dtype="fp16"),
    "train optimizer": lambda: training("llama", data_parallel=3, sharding="optimizer"),
    "train full": lambda: training("decoder", data_parallel=4, sharding="full", micro_batches=2),
    "train conv": lambda: training("conv", data_parallel=2, sharding="full"),
}
