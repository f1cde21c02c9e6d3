"""These small training results are shared by the tests of everything that shows one."""

from functools import cache

import gemmscope

TINY = {"layers": 2, "batch": 2, "seq_len": 32, "hidden": 64, "heads": 2, "ffn": 128, "vocab": 96}


def step(**fields):
    return gemmscope.load("gpt2", **{"mode": "train", "layers": 2, "vocab": 50304, "dtype": "bf16"} | fields)


def usual(workload, **options):
    return gemmscope.profile(
        workload, device="h100", backend="cublaslt", fusion="framework", **{"error": False} | options
    )


@cache
def tiny():
    return gemmscope.profile(step(**TINY, micro_batches=3, dtype="fp16"), device="h100")


@cache
def too_large():
    return usual(step(batch=512))


@cache
def recorded(batch=8, width=1001, **fields):
    import torch

    with torch.device("meta"):
        net = torch.nn.Sequential(torch.nn.Linear(2048, width), torch.nn.GELU(), torch.nn.Linear(width, 2048))
        x = torch.empty(batch, 512, 2048, dtype=torch.bfloat16)
    return gemmscope.profile(gemmscope.from_module(net.bfloat16(), x, mode="train", **fields), device="h100")


def phase_us(variant, phase):
    return sum((each.in_pass_us or each.time_us) * each.count for each in variant.steps if each.phase == phase)
