"""The PyTorch code that a training step is timed against computes the same loss as our graph."""

import pytest
import torch

import gemmscope
from benchmarks.torch_step import TorchDecoder
from engine.passes.precision import decompose
from tests.helpers import float64_values

TINY = {"layers": 2, "batch": 3, "seq_len": 7, "hidden": 64, "ffn": 48, "vocab": 50, "lora": "none"}


@pytest.mark.parametrize(
    ("name", "fields"), [("gpt2-medium-train", {}), ("llama3-1b-lora", {"heads": 8, "kv_heads": 2})]
)
def test_the_loss_is_that_of_our_graph(name, fields):
    model = gemmscope.load(name, **TINY | fields)
    values = float64_values(graph := decompose(model))
    loss = TorchDecoder(model, {name: torch.from_numpy(values[name]) for name in graph.sources}).loss()
    assert loss.item() == pytest.approx(values["losses"].mean(), rel=1e-12)
