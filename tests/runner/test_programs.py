"""Whole runs of small modules that once got a wrong figure."""

import torch
from torch import nn
from torch.nn import functional

import gemmscope
from tests.simulate.test_eager import Lines, meta


class Decoding(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(1024, 1024, device="meta", dtype=torch.bfloat16) for _ in range(3))

    def forward(self, x, keys, values):
        q, k, v = (layer(x).view(len(x), 1, 8, 128).transpose(1, 2) for layer in (self.q, self.k, self.v))
        keys, values = torch.cat([keys, k], 2), torch.cat([values, v], 2)
        return functional.scaled_dot_product_attention(q, keys, values), keys, values


def eager_and_best(module, *tensors, error=False):
    return gemmscope.profile(
        gemmscope.from_module(module, *tensors), device="h100", backend="torch,best", error=error
    ).variants


def test_packing_does_not_slow_the_copy_of_a_kv_cache():
    eager, best = eager_and_best(Decoding(), meta(8, 1, 1024), meta(8, 8, 4095, 128), meta(8, 8, 4095, 128))
    theirs, ours = (sum(step.time_us for step in each.steps if "cat" in step.ops) for each in (eager, best))
    assert 0 < ours < 1.05 * theirs


def test_tensors_that_grow_from_layer_to_layer_reuse_memory():
    def dense(x):
        for _ in range(24):
            x = torch.cat([x, x[:, :32].exp()], 1)
        return x

    eager, best = eager_and_best(Lines(dense), meta(4096, 256))
    assert best.memory_bytes < 1.5 * eager.memory_bytes


def test_a_large_exact_output_does_not_hide_a_small_ones_error():
    alone = eager_and_best(Lines(lambda x, cache: x @ x.T), meta(8, 64), meta(64, 64), error=True)
    beside = eager_and_best(Lines(lambda x, cache: (x @ x.T, cache * 0 + 1024)), meta(8, 64), meta(64, 64), error=True)
    assert [each.error for each in beside] == [each.error for each in alone] and alone[0].error > 1e-3


def test_random_numbers_end_the_error_pass_with_the_reason():
    net = nn.Sequential(nn.Linear(16, 16), Lines(lambda x: x + torch.randn_like(x)))
    for variant in eager_and_best(net, torch.randn(8, 16), error=True):
        assert variant.error is None and "draws random numbers" in variant.error_coverage.description


def test_padding_before_a_norm_is_said_to_alter_the_model():
    def padding(between):
        with torch.device("meta"):
            net = nn.Sequential(nn.Linear(1024, 1001), between(), nn.Linear(1001, 1024)).bfloat16()
        advice = gemmscope.advise(gemmscope.from_module(net, meta(8192, 1024)), device="h100", error=False)
        return next(item for item in advice.items if item.cause == "alignment")

    harmless, counted = padding(nn.GELU), padding(lambda: nn.LayerNorm(1001))
    assert harmless.keeps_function and harmless.change.startswith("`0`, `2`: pad 1001")
    assert not counted.keeps_function and "`1` would count" in counted.change
