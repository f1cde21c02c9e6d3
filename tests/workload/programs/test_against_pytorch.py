"""A program is compared with a real run of its module on the CPU: its calls, its FLOPs and its output."""

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode

import gemmscope
from engine.workload.programs.graph import program_graph
from tests.workload.programs.tiny import Lines, counted_flops, language_model, ops_of, replayed

MODELS = ("llama", "gpt2", "bert-classifier", "gemma2", "t5-gated", "bart")
CONVOLUTIONS = {
    "strided": (nn.Conv2d(3, 8, 3, stride=2, padding=1), (2, 3, 9, 10)),
    "dilated": (nn.Conv2d(3, 8, (3, 2), dilation=2, bias=False), (2, 3, 9, 10)),
    "grouped": (nn.Conv2d(6, 8, 3, groups=2), (2, 6, 9, 10)),
    "depthwise": (nn.Conv2d(4, 8, 5, groups=4, padding="same"), (2, 4, 9, 10)),
    "reflected": (nn.Conv2d(3, 4, 3, padding=1, padding_mode="reflect"), (2, 3, 6, 6)),
    "channels last": (nn.Conv2d(3, 8, 3).to(memory_format=torch.channels_last), (2, 3, 9, 10)),
    "unbatched": (nn.Conv2d(3, 8, 3), (3, 9, 10)),
    "1d": (nn.Conv1d(3, 8, 4, stride=3), (2, 3, 20)),
    "3d": (nn.Conv3d(3, 4, (2, 3, 3)), (2, 3, 4, 6, 6)),
    "transposed": (nn.ConvTranspose2d(4, 6, 3, stride=2, output_padding=1), (2, 4, 5, 6)),
    "transposed and grouped": (nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2), (2, 4, 5)),
}


def in_place(self, x):
    y = self.linear(x).relu_()
    y[:, :2] = 1
    y[:, 2:].mul_(x[:, 2:]).t()[0].add_(3)
    return y.cumsum_(1) + y.max(1, keepdim=True).values


def attention(self, x):
    q, k, v = self.qkv(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
    grouped = functional.scaled_dot_product_attention(q, k[:, :1, :5], v[:, :1, :5], enable_gqa=True)
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True) + grouped


OTHERS = {
    "in place": (Lines(in_place, linear=nn.Linear(4, 4)), (3, 4)),
    "attention": (Lines(attention, qkv=nn.Linear(8, 48)), (2, 7, 8)),
    "einsum": (Lines(lambda self, x: torch.einsum("bik,bjk->bij", x, x).softmax(-1)), (2, 3, 4)),
    "encoder layer": (nn.TransformerEncoderLayer(8, 2, 16), (5, 2, 8)),
    "image net": (
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(36, 5)),
        (2, 3, 8, 8),
    ),
}


class Calls(TorchDispatchMode):
    """This lists the operators that write memory, each with the shape of its first result."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        first, name = result[0] if isinstance(result, tuple | list) else result, func.overloadpacket.__name__
        if isinstance(first, torch.Tensor) and not func.is_view and name != "_unsafe_view":
            self.calls.append((name, tuple(first.shape)))
        return result


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert-classifier"])
def test_the_calls_are_those_of_a_real_run(name):
    model, kwargs = language_model(name)
    program = gemmscope.from_module(model.bfloat16(), kwargs=kwargs)
    with torch.no_grad(), Calls() as real:
        model(**kwargs)
    shapes = [program.tensors[call.outputs[0]].shape for call in program.calls]
    renamed = {"_scaled_dot_product_flash_attention_for_cpu": "scaled_dot_product_attention"}
    assert list(zip(ops_of(program), shapes, strict=True)) == [(renamed.get(op, op), shape) for op, shape in real.calls]


@pytest.mark.parametrize("name", MODELS)
def test_a_language_model_has_pytorchs_flops_and_output(name):
    model, kwargs = language_model(name)
    program = gemmscope.from_module(model, kwargs=kwargs)
    assert program_graph(program).flops == counted_flops(model, **kwargs)
    assert program.parameters == model.num_parameters()
    expected = model(**kwargs).logits.detach().double()
    torch.testing.assert_close(replayed(program, model, **kwargs)[0], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CONVOLUTIONS | OTHERS)
def test_a_module_has_pytorchs_flops_and_output(name):
    module, shape = (CONVOLUTIONS | OTHERS)[name]
    x = torch.randn(shape)
    program = gemmscope.from_module(module, x)
    assert program_graph(program).flops == counted_flops(module, x) > 0
    with torch.no_grad():
        torch.testing.assert_close(replayed(program, module, x)[0], module(x).double(), rtol=1e-4, atol=1e-5)


def test_fused_attention_in_16_bits_has_the_flops_of_its_two_products():
    module, shape = OTHERS["attention"]
    program = gemmscope.from_module(module, torch.randn(shape), dtype="bf16")
    assert ops_of(program).count("scaled_dot_product_attention") == 2 and "bmm" not in ops_of(program)
    assert program_graph(program).flops == counted_flops(module, torch.randn(shape))
