"""Small recorded programs, and the comparison of what they become with PyTorch's own calls in float64."""

from functools import cache

import numpy as np
import torch

import gemmscope
from engine.base.arrays import NUMPY
from engine.graph.data import draw
from engine.graph.op import evaluate
from engine.numerics.programs.stand_ins import stand_in
from engine.passes.precision import decompose
from engine.plan.planner import make_plan
from tests.plan.as_launched import run

_SIZES = {
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "vocab_size": 104,
}
_GROUPED = _SIZES | {"num_key_value_heads": 2, "head_dim": 16}
MODELS = {
    "llama": ("LlamaForCausalLM", _GROUPED),
    "qwen3": ("Qwen3ForCausalLM", _GROUPED),
    "gemma": ("GemmaForCausalLM", _GROUPED),
    "phi3": ("Phi3ForCausalLM", _SIZES | {"pad_token_id": 0, "eos_token_id": 1}),
    "neox": ("GPTNeoXForCausalLM", _SIZES),
    "mixtral": ("MixtralForCausalLM", _GROUPED | {"num_local_experts": 4}),
    "bert": ("BertForMaskedLM", _SIZES),
    "gpt2": ("GPT2LMHeadModel", _SIZES | {"bos_token_id": 0, "eos_token_id": 0}),
    "vit": ("ViTForImageClassification", _SIZES | {"image_size": 32, "patch_size": 8}),
    "t5": ("T5ForConditionalGeneration", {"d_model": 64, "d_kv": 16, "num_heads": 4, "d_ff": 96, "num_layers": 1,
                                          "vocab_size": 104, "feed_forward_proj": "gated-gelu"}),
}  # fmt: skip


@cache
def model_program(name, attention="sdpa", batch=2, length=24, caches=False, is_padded=False, dtype="bfloat16", **sizes):
    import transformers

    class_name, fields = MODELS[name]
    model_class, dtype = getattr(transformers, class_name), getattr(torch, dtype)
    with torch.device("meta"):
        config = model_class.config_class(**fields | sizes)
        model = model_class._from_config(config, dtype=dtype, attn_implementation=attention)
    tokens = torch.arange(batch * length).reshape(batch, length) % 100
    keywords = {} if name in ("bert", "vit") else {"use_cache": caches}
    if class_name.endswith("CausalLM"):
        keywords["logits_to_keep"] = 1
    if name == "t5":
        keywords["decoder_input_ids"] = tokens[:, :8].clone()
    if is_padded:
        keywords["attention_mask"] = (tokens > 2).long()
    given = torch.zeros(batch, 3, 32, 32, dtype=dtype) if name == "vit" else tokens
    return gemmscope.from_module(model, given, kwargs=keywords)


class _Function(torch.nn.Module):
    def __init__(self, function, weights, dtype):
        super().__init__()
        self.function = function
        for name, shape in weights.items():
            self.register_parameter(name, torch.nn.Parameter(torch.randn(shape, dtype=dtype) / 4))

    def forward(self, *inputs):
        return self.function(self, *inputs)


def function_program(function, *shapes, dtype=torch.bfloat16, **weights):
    """Record `function(module, *inputs)`, where the module has a parameter of each shape in `weights`."""
    inputs = [each if isinstance(each, torch.Tensor) else torch.randn(each).to(dtype) for each in shapes]
    return gemmscope.from_module(_Function(function, weights, dtype), *inputs)


def source_arrays(graph):
    drawn = {name: draw(tensor, graph.seed) for name, tensor in graph.sources.items()}
    return {name: array.astype(np.float64) if array.dtype.kind == "f" else array for name, array in drawn.items()}


def float64_values(graph):
    values = source_arrays(graph)
    for op in graph.ops:
        if (output := stand_in(op, NUMPY, values)) is not None:
            values[op.output.name] = output
        else:
            evaluate(NUMPY, [op], values)
    return values


def assert_equal(found, wanted, name):
    finite = np.abs(wanted[np.abs(wanted) < 1e30]).astype(np.float64)
    np.testing.assert_allclose(found.ravel(), wanted.ravel(), 1e-9, 1e-10 * finite.max(initial=0), False, err_msg=name)


def checked(program, strategies=(("cublas", "none"), ("hgemm", "full"))):
    """Return the program's graph, once its tensors and its plans' outputs are seen to equal PyTorch's."""
    graph = decompose(program)
    eager, recording = graph.eager, graph.recording
    wanted, found = float64_values(eager), float64_values(graph)
    for name in wanted.keys() & found.keys():
        assert_equal(found[name], wanted[name], name)
    for name, (own, view) in recording.moved.items():
        assert_equal(view.select(NUMPY, found[view.name]), own.select(NUMPY, wanted[name]), name)
    covered = {name for op in graph.plain.ops for name in recording.covers[op.name]}
    assert {op.name for op in eager.ops if op.flops} <= covered <= {op.name for op in eager.ops}
    assert graph.flops == eager.flops
    for backend, fusion in strategies:
        stored = run(make_plan(graph, backend, fusion), source_arrays(graph))
        for ours, theirs in zip(graph.outputs, eager.outputs, strict=True):
            assert_equal(ours.select(NUMPY, stored[ours.name]), theirs.select(NUMPY, wanted[theirs.name]), ours.name)
    return graph


def kernels(graph, backend="hgemm", fusion="full"):
    """Return each step's ops. Those that stay PyTorch's have a prefix."""
    return [
        "attention" if step.kind == "attention" and step.backend != "torch"
        else "torch." * (step.backend == "torch") + "+".join(op.label for op in step.ops)
        for step in make_plan(graph, backend, fusion).steps
    ]  # fmt: skip
