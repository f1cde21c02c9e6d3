"""`gemmscope.nn` without a GPU, where the op's own arithmetic is PyTorch's. tests/gpu/test_nn.py has the kernels."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

import gemmscope
from gemmscope import nn
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("ignore:hgemm takes fp16")

ACTIVATIONS = {
    None: lambda y: y,
    "relu": torch.relu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda y: functional.gelu(y, approximate="tanh"),
    "silu": functional.silu,
    "tanh": torch.tanh,
    "swiglu": lambda y: functional.silu(y[..., : y.shape[-1] // 2]) * y[..., y.shape[-1] // 2 :],
}


def operands(activation, rows=(2, 3), n=6, k=5, **like):
    shapes = ((*rows, k), (n, k), (n,), (*rows, n // 2 if activation == "swiglu" else n))
    random = torch.Generator().manual_seed(0)
    x, w, bias, residual = (torch.randn(shape, generator=random, dtype=torch.float64) for shape in shapes)
    return [each.to(**like).requires_grad_() for each in (x, w / k**0.5, bias, residual)]


def ours(x, w, bias, residual, activation=None):
    return nn.linear(x, w, bias, activation=activation, residual=residual)


def theirs(x, w, bias, residual, activation=None):
    return ACTIVATIONS[activation](functional.linear(x, w, bias)) + residual


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_the_function_and_the_op_have_pytorchs_values_and_gradients(activation):
    def by_op(x, w, bias, residual):
        return torch.ops.gemmscope.linear(x, w, bias, activation, residual)

    tensors = operands(activation)
    for function in (lambda *each: ours(*each, activation), by_op):
        torch.testing.assert_close(function(*tensors), theirs(*tensors, activation))
        assert torch.autograd.gradcheck(function, tensors)
    assert torch.autograd.gradgradcheck(lambda *each: ours(*each, activation), tensors)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_the_op_passes_opcheck(activation):
    x, w, bias, residual = operands(activation)
    verdicts = torch.library.opcheck(torch.ops.gemmscope.linear, (x, w, bias, activation, residual))
    assert set(verdicts.values()) == {"SUCCESS"}


def test_it_compiles_without_a_graph_break():
    tensors = operands("gelu")
    found, wanted = (f(*tensors, "gelu") for f in (torch.compile(ours, fullgraph=True, backend="aot_eager"), theirs))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), tensors) for y in (found, wanted)))


def test_a_transposed_weights_gradient_lies_as_the_weight_does():
    x, w, *_ = operands(None)
    stored = w.detach().t().contiguous().requires_grad_()
    (found,), (wanted,) = (
        torch.autograd.grad(f(x, stored.t()).square().sum(), stored) for f in (nn.linear, functional.linear)
    )
    assert found.is_contiguous()
    torch.testing.assert_close(found, wanted)


@pytest.mark.filterwarnings("default")
def test_what_hgemm_cannot_take_is_told():
    with pytest.warns(UserWarning, match="float64 on cpu runs as PyTorch's own ops"):
        ours(*operands(None))
    with pytest.raises(gemmscope.InputError, match="did you mean gelu"):
        ours(*operands(None), "gelo")


class Scaled(torch.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def model():
    return torch.nn.Sequential(torch.nn.Linear(8, 16), Conv1D(4, 16), torch.nn.Linear(4, 4), Scaled(4, 2))


def test_a_model_on_the_cpu_is_left_with_the_reason():
    report = nn.replace_linears(model())
    table = report.to_frame()
    assert list(table["name"]) == list("0123") and not table["replaced"].any()
    assert "not on a GPU" in table["reason"][0] and "plain" in table["reason"][3]
    assert repr(report).startswith("Replaced 0 of 4 linear layers")


def test_only_layers_that_gain_and_never_lose_are_replaced(monkeypatch):
    """The races' outcomes are given here, so that the rule and the swap are checked without a GPU."""
    speedups = {(16, 8): [1.0, 1.2], (16, 4): [1.3, 1.1], (4, 4): [0.9, 2.0]}
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    monkeypatch.setattr("engine.api.nn.replacing.speedup", lambda layers, *_: speedups[layers[0].weight.shape].pop(0))
    net = model().bfloat16()
    before, parameters = copy.deepcopy(net), list(net.parameters())
    table, again = (nn.replace_linears(net if first else net[:2], rows=[1, 64]).to_frame() for first in (True, False))
    monkeypatch.undo()
    assert list(table["replaced"]) == [True, True, False, False] and table["reason"][2] == "it is slower on 1 rows"
    assert set(again["reason"]) == {"it was replaced before"}
    assert [type(layer).__name__ for layer in net] == ["HgemmLinear", "HgemmConv1D", "Linear", "Scaled"]
    assert all(a is b for a, b in zip(net.parameters(), parameters, strict=True))
    assert list(net.state_dict()) == list(before.state_dict())
    x = torch.randn(3, 8).bfloat16()
    torch.testing.assert_close(pickle.loads(pickle.dumps(net))(x), before(x))


@pytest.mark.parametrize(
    "arguments", [{"net": None}, {"rows": 0}, {"rows": []}, {"rows": "16"}, {"tune": "no"}], ids=str
)
def test_a_wrong_argument_is_an_input_error(arguments):
    with pytest.raises(gemmscope.InputError, match=next(iter(arguments))):
        nn.replace_linears(**{"net": model()} | arguments)


def test_recording_a_module_leaves_torch_compile_as_it_was():
    program = """
import torch, gemmscope
gemmscope.from_module(torch.nn.Linear(4, 4), torch.randn(2, 4))
torch.compile(lambda x: x + torch.is_autocast_enabled("cuda"), fullgraph=True, backend="eager")(torch.ones(1))
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, cwd=ROOT, check=False)
    assert done.returncode == 0, done.stderr[-500:]
