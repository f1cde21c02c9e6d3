"""The program behind linears.json.gz: `python linears.py OUT.json.gz`."""

import random
import sys

import torch

random.seed(1)
SIZES = (
    (1, 8, 32, 141, 256, 512, 1000, 2048, 4096, 8192),
    (256, 512, 768, 1024, 2304, 3072, 4096, 11008),
    (256, 512, 768, 1024, 3072, 4096),
)
MISALIGNED_AND_PADDED = [
    (141, 30522, 512), (141, 30528, 512), (2048, 4096, 4097), (2048, 4096, 4104), (2048, 4096, 4160),
    (4096, 50257, 768), (4096, 50264, 768), (4096, 50304, 768), (512, 1001, 1024), (512, 1008, 1024),
    (1024, 1024, 1002), (1024, 1024, 1008), (16, 4097, 4096), (16, 4104, 4096), (4096, 3070, 768), (4096, 3072, 768),
]  # fmt: skip
TAILS = [(m + more, n, 4096) for m in (1024, 2048, 4096, 4224) for n in (2048, 4096, 4224) for more in (8, 0)]
shapes = dict.fromkeys([tuple(map(random.choice, SIZES)) for _ in range(120)] + MISALIGNED_AND_PADDED + TAILS)


def tensor(*shape):
    return torch.randn(*shape, device="cuda", dtype=torch.bfloat16)


layers = [
    (tensor(m, k), tensor(n, k) * k**-0.5, tensor(n) if index % 2 and index < 110 else None)
    for index, (m, n, k) in enumerate(shapes)
]


def passes(count):
    for _ in range(count):
        for x, w, bias in layers:
            torch.nn.functional.linear(x * 1, w, bias)  # so that x is in L2, as after its producer
        torch.cuda.synchronize()


passes(2)
with torch.profiler.profile(record_shapes=True) as profiler:
    passes(3)
profiler.export_chrome_trace(sys.argv[1])
