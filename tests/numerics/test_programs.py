"""The error pass of recorded programs is compared with PyTorch running the same modules."""

import copy
import gc
from dataclasses import replace

import numpy as np
import pytest

import gemmscope
from engine.base.arrays import NUMPY
from engine.graph.data import source_values
from engine.graph.op import evaluate
from engine.numerics.programs import error_pass
from engine.numerics.programs.masks import masked_places
from engine.numerics.sampling import CPU_BUDGET
from engine.passes.precision import decompose
from engine.workload.programs.graph import program_graph

torch = pytest.importorskip("torch")
nn, functional = torch.nn, torch.nn.functional

from engine.numerics.programs.sample import sample_program  # noqa: E402

TIGHT = replace(CPU_BUDGET, flops=1, head_weights=32 * 64)


class Block(nn.Module):
    def __init__(self, width, is_fused):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.is_fused = is_fused

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm(x)).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, mask)
        else:
            mixed = (q @ k.mT * 0.25).masked_fill(~mask, -torch.inf).softmax(-1) @ v
        return self.out(mixed.transpose(1, 2).flatten(2)).add_(x)


class Decoder(nn.Module):
    def __init__(self, width=32, vocab=200, layers=2):
        super().__init__()
        self.tokens, self.places = nn.Embedding(vocab, width), nn.Embedding(512, width)
        self.blocks = nn.ModuleList(Block(width, place % 2) for place in range(layers))
        self.lm_head = nn.Linear(width, vocab)

    def forward(self, ids):
        places = torch.arange(ids.shape[1], device=ids.device)
        x, mask = self.tokens(ids) + self.places(places), places[:, None] >= places
        for block in self.blocks:
            x = block(x, mask)
        return self.lm_head(x)


def image_net():
    layers = (nn.Conv2d(3, 16, 3), nn.GroupNorm(4, 16), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(16, 8, 3))
    return nn.Sequential(*layers, nn.Flatten())


def drawn(program):
    graph = program_graph(program)
    return graph, {name: source_values(graph, tensor) for name, tensor in graph.sources.items()}


def with_values(module, values):
    """Return the module in float64, with the weights that the error pass draws."""
    module = copy.deepcopy(module).double()
    for name, weight in module.named_parameters():
        weight.data = torch.from_numpy(values[name]).double().reshape(-1, *weight.shape[1:])
    return module.requires_grad_(False)


def eager(program, **options):
    return gemmscope.profile(program, device="h100", backend="torch", **options).variants[0]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_error_is_that_of_pytorchs_own_run(dtype):
    module, ids = Decoder().to(dtype), torch.randint(200, (2, 24))
    program = gemmscope.from_module(module, ids)
    values = drawn(program)[1]
    exact, ids = with_values(module, values), torch.from_numpy(values["input.0"]).reshape(ids.shape)
    wanted, found = exact(ids), exact.to(dtype)(ids).double()
    result = gemmscope.profile(program, device="h100")
    assert result.variants[0].error == pytest.approx(float((found - wanted).norm() / wanted.norm()), rel=0.1)
    for variant in result.variants:  # whose masks of -inf are no overflow
        assert (variant.status, variant.error_coverage.sampled, variant.head.predictions) == ("ok", False, 48)
        assert 0.5 < variant.error / result.variants[0].error < 1.1
        assert all(step.error <= 3 * (step.expected_error or 0) for step in variant.steps)


def test_convolutions_in_fp32_have_the_error_of_tf32():
    steps = eager(gemmscope.from_module(image_net(), torch.randn(2, 3, 12, 12))).steps
    assert [step.kind == "convolution" for step in steps] == [1e-4 < step.error < 5e-4 for step in steps]


def test_a_real_overflow_is_found_at_its_module():
    module = nn.Sequential(nn.Linear(16, 16), nn.Softmax(-1)).half()
    variant = eager(gemmscope.from_module(module, torch.randn(64, 16).half(), input_scale=5e4))
    assert (variant.status, variant.first_overflow, variant.error) == ("overflow", "0", None)


def test_only_values_far_from_the_rest_are_a_mask():
    assert masked_places(NUMPY, np.array([0.5, -3.4e38, -np.inf, -2.0])).tolist() == [False, True, True, False]
    assert not masked_places(NUMPY, np.array([-7e4, -3e3, 10.0])).any()


def test_complex_rotations_are_followed():
    class Rotate(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.polar(torch.ones(8), torch.arange(8.0)))

        def forward(self, x):
            pairs = torch.view_as_complex(x.float().unflatten(1, (8, 2)))
            return torch.view_as_real(pairs * self.turns).flatten(1).bfloat16()

    variant = eager(gemmscope.from_module(Rotate(), torch.randn(256, 16).bfloat16(), dtype="bf16"))
    assert variant.error == pytest.approx(2**0.5 * 0.425 * 2**-8, rel=0.1)  # the input and the output are rounded


@pytest.mark.parametrize(
    ("module", "example", "sizes", "shape"),
    [
        (Decoder, torch.randint(200, (6, 256)), {"vocab": 64, "batch": 2, "seq_len": 64}, (2, 64)),
        (Decoder, torch.randint(200, (32, 32)), {"vocab": 64, "batch": 4}, (4, 32)),  # all as long as the width
        (image_net, torch.randn(16, 3, 12, 12), {"batch": 2}, (2, 3, 12, 12)),
    ],
)
def test_a_sample_computes_what_the_module_does_on_a_smaller_input(module, example, sizes, shape):
    program = gemmscope.from_module(module := module(), example)
    sample = sample_program(program, [program_graph(program)], TIGHT)
    assert sample.sizes == sizes
    graph, values = drawn(sample.program)
    x = torch.from_numpy(values["input.0"]).reshape(shape)
    wanted = with_values(module, values)(x.double() if x.is_floating_point() else x)
    evaluate(NUMPY, graph.ops, values)
    np.testing.assert_allclose(graph.outputs[0].select(NUMPY, values[graph.outputs[0].name]), wanted, atol=1e-9)


def test_a_sample_has_the_ops_of_the_whole_program():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1}
    with torch.device("meta"):
        module = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).bfloat16()
    program = gemmscope.from_module(module, torch.randint(100, (4, 256)))
    sample = sample_program(program, [program_graph(program)], TIGHT)
    whole, sampled = ([(op.name, op.label) for op in decompose(each).ops] for each in (program, sample.program))
    assert sample.sizes == {"vocab": 32, "batch": 2, "seq_len": 64}
    assert "rotary" in dict(whole).values()
    assert sampled == whole


def test_the_coverage_says_where_and_why_it_stops(monkeypatch):
    class Mixer(nn.Sequential):
        def forward(self, x):
            return super().forward(x.T)  # so the batch is what the weights multiply

    program = gemmscope.from_module(Mixer(*(nn.Linear(256, 256) for _ in range(4))).half(), torch.randn(256, 8).half())
    monkeypatch.setattr("engine.runner.predictor.CPU_BUDGET", replace(TIGHT, max_flops=2 * 2.5 * 2 * 8 * 256 * 256))
    for variant in gemmscope.profile(program, device="h100").variants:
        assert [layer.accumulated_error is None for layer in variant.layers] == [False, False, True, True]
        assert variant.error is None
        assert variant.error_coverage.description.endswith(
            "on the whole program, through 2 of 4 layers; the rest exceed the budget, and its calls allow no smaller "
            "batch."
        )


def test_an_index_out_of_range_stops_the_pass_before_it_is_used():
    class Lookup(nn.Embedding):
        def forward(self, x):
            return super().forward((x * 1000).long())

    coverage = eager(gemmscope.from_module(Lookup(4, 8), torch.randn(16))).error_coverage
    assert "it stops because embedding would index past the end of an axis of 4" in coverage.description


def test_no_tensor_waits_for_the_collector_of_cycles():
    """The commands all but turn that off, so such tensors would add up to every weight in float64."""
    program = gemmscope.from_module(image_net(), torch.randn(2, 3, 12, 12))
    eager(program)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        eager(program)
        gc.collect()
        assert not [each for each in gc.garbage if isinstance(each, torch.Tensor)]
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_without_pytorch_the_times_still_come(monkeypatch):
    program = gemmscope.from_module(image_net(), torch.randn(2, 3, 12, 12))
    monkeypatch.setattr(error_pass, "find_spec", lambda name: None)
    variant = eager(program)
    assert variant.time_us
    assert (variant.error, variant.error_coverage.source) == (None, None)
    assert "needs PyTorch; install the extra `torch`" in variant.error_coverage.description


@pytest.mark.parametrize("mode", ["sum", "max"])
def test_bags_of_embeddings_get_offsets_that_rise(mode):
    bags, offsets = nn.EmbeddingBag(1000, 64, mode=mode).half(), torch.tensor([0, 1, 1, 90, 200])
    program = gemmscope.from_module(bags, torch.randint(1000, (320,)), offsets)
    graph = program_graph(program)
    assert source_values(graph, graph.sources["input.1"]).tolist() == [0, 50, 100, 150, 200]
    assert 1e-5 < gemmscope.profile(program, device="h100", backend="torch").variants[0].error < 1e-3
