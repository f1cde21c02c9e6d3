"""In float64, a training step gives the gradients that PyTorch's autograd does, and the weights of its optimizers."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.base.arrays import NUMPY
from engine.graph.data import draw
from engine.graph.op import evaluate
from engine.ops.update import Update
from engine.passes.precision import decompose
from engine.passes.training import FP16_LOSS_SCALE
from tests.training.steps import FAMILIES, training
from tests.training.torch_models import TorchModel

WITHIN = 1e-9
LEARNING_RATE = 1e-3


def drawn(graph, seed=0):
    """Weights of the usual size would leave attention all but uniform."""
    arrays = {name: draw(replace(t, std=max(t.std, 0.15)), seed) for name, t in graph.sources.items()}
    return {name: array if array.dtype.kind == "i" else array.astype(np.float64) for name, array in arrays.items()}


def as_torch(graph, values):
    trained = graph.training.gradients
    return {name: torch.tensor(array, requires_grad=name in trained) for name, array in values.items()}


def assert_close(ours, theirs, name):
    """A gradient that is zero but for rounding is judged against a usual one."""
    assert np.linalg.norm(ours - theirs.detach().numpy()) <= WITHIN * max(float(theirs.detach().norm()), 1e-5), name


def assert_gradients_are_autograds(model, scale=1):
    graph = decompose(model)
    values = drawn(graph)
    tensors = as_torch(graph, values)
    loss = TorchModel(model, tensors).loss()
    (scale * loss).backward()
    evaluate(NUMPY, graph.ops, values)
    assert values["losses"].mean() == pytest.approx(loss.item(), rel=WITHIN)
    for name, gradient in graph.training.gradients.items():
        assert_close(values[gradient.name], tensors[name].grad, name)
    return graph


@pytest.mark.parametrize("name", FAMILIES)
def test_every_weight_has_autograds_gradient(name):
    graph = assert_gradients_are_autograds(training(name, optimizer="none"))
    assert set(graph.training.gradients) == {name for name, tensor in graph.sources.items() if tensor.is_weight}


@pytest.mark.parametrize("recompute", ["attention", "full"])
@pytest.mark.parametrize("name", FAMILIES)
def test_recomputation_changes_no_gradient(name, recompute):
    if recompute == "full" or training(name).kind == "transformer":
        graph = assert_gradients_are_autograds(training(name, optimizer="none", recompute=recompute))
        assert graph.training.model_flops == decompose(training(name)).training.model_flops


@pytest.mark.parametrize("name", FAMILIES)
def test_only_loras_adapters_have_gradients(name):
    graph = assert_gradients_are_autograds(training(name, optimizer="none", lora={"rank": 4}, recompute="full"))
    assert graph.training.gradients and all(".lora_" in name for name in graph.training.gradients)


@pytest.mark.parametrize("targets", [["mlp.down"], ["cross.q"], ["layer1.attn.*", "head.lm"]])
def test_lora_on_some_layers(targets):
    model = training("translator", optimizer="none", tied_head=False, lora={"rank": 4, "targets": targets})
    assert_gradients_are_autograds(model)


def test_fp16s_gradients_carry_the_loss_scale():
    assert_gradients_are_autograds(training("decoder", dtype="fp16"), FP16_LOSS_SCALE)


@pytest.mark.parametrize(
    ("name", "fields"),
    [
        *((name, {}) for name in FAMILIES),
        ("decoder", {"micro_batches": 3}),
        ("translator", {"micro_batches": 2, "master_weights": False, "recompute": "attention"}),
        ("vision", {"micro_batches": 2, "optimizer": "sgd"}),
        ("experts", {"micro_batches": 2, "lora": {"rank": 2}, "dtype": "fp16"}),
    ],
)
def test_the_weights_after_three_steps(name, fields):
    model = training(name, **fields)
    graph = decompose(model)
    passes, updates = ([op for op in graph.ops if isinstance(op, Update) == wanted] for wanted in (False, True))
    state = {name: array for name, array in drawn(graph).items() if graph.sources[name].is_weight}
    tensors = as_torch(graph, state)
    for name, tensor in graph.sources.items():
        if tensor.role in ("gradient", "optimizer"):
            state[name] = state[tensor.parts[0].name] if tensor.parts else np.zeros(tensor.shape)
    trained = [tensors[name] for name in graph.training.gradients]
    optimizer = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[model.optimizer](trained, lr=LEARNING_RATE)

    def run(ops, values):
        evaluate(NUMPY, ops, values)
        for op in reversed(graph.ops if ops[0].phase == "optimizer" else ops):
            for output, place in op.overwrites.items():
                values[op.inputs[place].name] = values[op.outputs[output].name]
        state.update({name: values[name] for name in state})
        return values

    for step in (1, 2, 3):
        for part in range(model.micro_batches):
            inputs = {name: array for name, array in drawn(graph, 10 * step + part).items() if name not in state}
            (TorchModel(model, tensors | as_torch(graph, inputs)).loss() / model.micro_batches).backward()
            values = run(passes, state | inputs)
        run([replace(op, step=step, learning_rate=LEARNING_RATE) for op in updates], values)
        optimizer.step()
        optimizer.zero_grad()
    for name in graph.training.gradients:
        assert_close(state[name], tensors[name], name)
