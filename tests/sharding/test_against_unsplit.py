"""Every split gives the unsplit model's output, gradients and updated weights, with the ranks run in turn."""

from dataclasses import replace

import numpy as np
import pytest

from engine.ops.collective import Collective
from engine.workload.transformer import Transformer
from tests.sharding.cluster import Cluster

BASE = {"kind": "transformer", "layers": 4, "hidden": 16, "heads": 4, "ffn": 24, "batch": 2, "seq_len": 3}
LM = {"causal": True, "task_head": "lm", "vocab": 20, "norm_position": "pre"}
LLAMA = LM | {"kv_heads": 2, "rope": {}, "gated": True, "activation": "silu", "bias": False, "tied_head": False}
EXPERTS = {"count": 4, "top_k": 2, "ffn": 8}
MODELS = {
    "bert": {},
    "gpt2": LM,
    "llama": LLAMA | {"norm": "rms", "qk_norm": True},
    "falcon": LM | {"parallel": "shared_norm", "rope": {}},
    "neox": LM | {"parallel": "own_norms", "sinks": True},
    "latent": LM | {"rope": {"dims": 2}, "latent": {"kv_rank": 6, "value_dim": 4, "q_rank": 10}},
    "latent_queries": LM | {"rope": {"dims": 2}, "latent": {"kv_rank": 6, "value_dim": 4}},
    "translator": LM | {"encoder": {"layers": 1}, "norm_position": "post", "tied_head": False},
    "mixtral": LLAMA | {"experts": EXPERTS},
    "shared": LM | {"experts": EXPERTS | {"shared_ffn": 8, "shared_gate": True, "dense_layers": [0]}},
}
TRAIN = {"mode": "train", "optimizer": "sgd", "master_weights": False, "dtype": "bf16"}
LEARNING_RATE = 1e-5


def cluster(name, tensor=1, expert=1, pipeline=1, data=1, **fields):
    ways = {"tensor_parallel": tensor, "expert_parallel": expert, "pipeline_parallel": pipeline, "data_parallel": data}
    return Cluster(Transformer.model_validate(BASE | MODELS[name] | ways | fields))


def assert_close(found, expected, scale=None):
    scale = scale or abs(expected).max()
    assert scale > 0 and abs(found - expected).max() < 1e-9 * scale


def assert_same_output(ran):
    whole = ran.expected[ran.whole.outputs[0].name]
    for rank, graph in ran.graphs.items():
        if rank.stage == ran.ranks.pipeline - 1:
            found = ran.values[rank][graph.ops[-1].output.name]
            by_copy = whole.reshape(-1, ran.ranks.data, ran.model.batch, whole.shape[-1])
            assert_close(found, by_copy[:, rank.copy].reshape(found.shape))


def assert_same_step(ran):
    """Each rank ends with its share of the unsplit model's weights, and every weight is on some rank."""
    gradients = {name: ran.expected[each.name] for name, each in ran.whole.training.gradients.items()}
    scale, stages = max(abs(each).max() for each in gradients.values()), set()
    for rank, graph in ran.graphs.items():
        values = ran.values[rank]
        for update in (op for op in graph.ops if op.kind == "optimizer"):
            held = update.inputs[1].name
            name = held.removesuffix(".shard")
            expected, change = ran.share(rank, name, gradients.get), values[held] - values[update.output.name]
            own = expected if held == name else ran.shard_of(rank, name, expected)
            assert_close(change / LEARNING_RATE, own, 100 * max(1, scale))
            assert_close(values[update.inputs[0].name], own, scale)
            if ran.model.sharding == "optimizer" and held != name:
                assert values[f"{update.output.name}.whole"].size >= expected.size
            stages.add(name.replace(".rest", ""))
    assert stages >= {name.replace(".rest", "") for name in gradients}


@pytest.mark.parametrize("mode", ["prefill", "decode"])
@pytest.mark.parametrize("tensor", [2, 4])
@pytest.mark.parametrize("name", [name for name in MODELS if name != "bert"])
def test_tensor_parallel_serving(name, tensor, mode):
    assert_same_output(cluster(name, tensor, mode=mode).run())


@pytest.mark.parametrize("name", ["bert", "gpt2", "llama", "shared"])
@pytest.mark.parametrize(("tensor", "pipeline"), [(1, 2), (1, 4), (2, 2)])
def test_pipeline_forward(name, tensor, pipeline):
    assert_same_output(cluster(name, tensor, pipeline=pipeline).run())


@pytest.mark.parametrize("name", ["mixtral", "shared"])
@pytest.mark.parametrize(("tensor", "expert"), [(1, 2), (1, 4), (2, 2), (4, 2), (4, 4), (2, 4)])
@pytest.mark.parametrize("sizes", [{}, {"mode": "decode", "batch": 3}, {"mode": "decode", "batch": 5}], ids=str)
def test_balanced_experts(name, tensor, expert, sizes):
    assert_same_output(cluster(name, tensor, expert, **sizes).run())


@pytest.mark.parametrize(("tensor", "expert"), [(1, 2), (2, 2), (4, 2), (4, 4)])
def test_experts_without_tokens(tensor, expert):
    experts = {"count": 16, "top_k": 2, "ffn": 8}
    assert_same_output(cluster("mixtral", tensor, expert, mode="decode", batch=3, experts=experts).run())


@pytest.mark.parametrize("name", ["mixtral", "shared"])
@pytest.mark.parametrize(("tensor", "expert"), [(1, 2), (1, 4), (2, 2), (4, 2), (4, 4)])
def test_skewed_experts(name, tensor, expert):
    experts = MODELS[name]["experts"] | {"count": 8, "routing": 0.7}
    assert_same_output(cluster(name, tensor, expert, mode="decode", batch=16, experts=experts).run())


@pytest.mark.parametrize("extra", [{}, {"recompute": "full"}, {"lora": {"rank": 2}}, {"micro_batches": 2}], ids=str)
@pytest.mark.parametrize("name", [name for name in MODELS if name != "latent_queries"])
def test_tensor_parallel_training(name, extra):
    assert_same_step(cluster(name, 2, **TRAIN, **extra).run())


@pytest.mark.parametrize("extra", [{}, {"recompute": "full"}, {"lora": {"rank": 2}}, {"micro_batches": 3}], ids=str)
@pytest.mark.parametrize("sharding", ["none", "optimizer", "full"])
@pytest.mark.parametrize(
    ("name", "ways"),
    [
        ("bert", {"data": 3}),
        ("gpt2", {"data": 2, "pipeline": 2}),
        ("llama", {"data": 2, "pipeline": 4, "tensor": 2}),
        ("mixtral", {"expert": 2}),
        ("shared", {"data": 4, "expert": 2, "pipeline": 2}),
    ],
    ids=str,
)
def test_data_parallel_training(name, ways, sharding, extra, monkeypatch):
    monkeypatch.setattr("engine.passes.sharding.buckets.BUCKET_BYTES", 2000)
    assert_same_step(cluster(name, **ways, **TRAIN, sharding=sharding, **extra).run())


def test_experts_with_unequal_rows_train():
    experts = {"count": 4, "top_k": 1, "ffn": 8}
    assert_same_step(cluster("mixtral", expert=2, **TRAIN, batch=3, seq_len=1, experts=experts).run())


@pytest.mark.parametrize("among", ["tensor", "pipeline", "data"])
def test_the_check_notices_gradients_that_are_not_summed(among):
    broken = cluster("gpt2", 2, pipeline=2, data=2, **TRAIN, qk_norm=True)

    def alone(op):
        is_sum = isinstance(op, Collective) and op.layer == "gradients" and op.among == among
        return replace(op, transfer=op.transfer._replace(ranks=1)) if is_sum else op

    broken.graphs = {rank: replace(graph, ops=tuple(map(alone, graph.ops))) for rank, graph in broken.graphs.items()}
    with pytest.raises(AssertionError):
        assert_same_step(broken.run())
    assert np.isfinite(broken.expected["losses"]).all()
