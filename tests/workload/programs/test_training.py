"""A recorded training step against PyTorch's real one on the CPU."""

import copy
import json
from collections import Counter

import pytest

import gemmscope
from engine.base.errors import InputError
from engine.graph.data import draw
from engine.graph.graph import OPTIMIZER_LAYER
from engine.passes.precision import decompose
from engine.workload.programs.graph import program_graph
from tests.workload.configs.tiny import TINY

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from torch import nn  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402
from torch.utils.flop_counter import FlopCounterMode  # noqa: E402

from tests.passes.programs import checked  # noqa: E402
from tests.workload.programs.steps import (  # noqa: E402
    MODELS,
    assert_close,
    built,
    in_float64,
    loss_of,
    recorded,
    replayed,
    source_values,
)
from tests.workload.programs.tiny import Lines, ops_of  # noqa: E402

_OPTIMIZERS = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}


def assert_trains_as_pytorch(name, graph_of=program_graph, **fields):
    program = recorded(name, **fields)
    graph, (module, keywords) = graph_of(program), in_float64(*built(name))
    gradients, after = replayed(graph, source_values(graph, module, keywords))
    loss_of(module(**keywords)).backward()
    wanted = {key: each.grad for key, each in module.named_parameters() if each.grad is not None}
    largest = max(float(each.norm()) for each in wanted.values())
    assert gradients.keys() == wanted.keys()
    for key, gradient in wanted.items():
        assert_close(gradients[key], gradient, key, 1e-6 * largest)
    if program.optimizer != "none":
        _OPTIMIZERS[program.optimizer](module.parameters()).step()
    for key, tensor in module.state_dict().items():
        if key in after:
            assert_close(after[key], tensor.as_strided((tensor.numel(),), (1,)), key, 1e-2)
    assert wanted.keys() <= after.keys() or program.optimizer == "none"


@pytest.mark.parametrize("dtype", ["bf16", "fp32"])
@pytest.mark.parametrize("name", MODELS)
def test_the_calls_give_autograds_gradients_and_adamws_weights(name, dtype):
    assert_trains_as_pytorch(name, dtype=dtype)


@pytest.mark.parametrize("name", MODELS)
def test_so_do_our_own_ops(name):
    assert_trains_as_pytorch(name, decompose)


@pytest.mark.parametrize("graph_of", [program_graph, decompose])
@pytest.mark.parametrize(
    "fields",
    [
        *({"optimizer": "sgd"}, {"optimizer": "none"}, {"master_weights": False}, {"micro_batches": 4}),
        *({"recompute": "full"}, {"recompute": "attention"}),
    ],
    ids=str,
)
def test_the_fields_leave_the_gradients_as_they_are(fields, graph_of):
    assert_trains_as_pytorch("decoder", graph_of, **fields)


@pytest.mark.parametrize("name", ["mlp", "decoder", "trained mask", "bert", "gpt2"])
def test_flops_are_pytorchs_count(name):
    module, keywords = built(name)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        loss_of(module.train()(**keywords)).backward()
    graph = program_graph(recorded(name))
    assert graph.flops == graph.training.model_flops == counter.get_total_flops()


def test_a_convolutions_flops_are_pytorchs_count():
    """The counter takes no account of groups in a weight's gradient, so these have none."""
    module, x = (
        nn.Sequential(nn.Conv2d(3, 8, 3, 2), nn.Conv2d(8, 6, 1), nn.ConvTranspose2d(6, 4, 2, 2)),
        torch.randn(2, 3, 9, 9),
    )
    with FlopCounterMode(display=False) as counter:
        module(x).sum().backward()
    assert program_graph(gemmscope.from_module(module, x, mode="train")).flops == counter.get_total_flops()


def test_the_calls_are_those_of_a_real_step():
    class Calls(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if not func.is_view:
                real.append(func.__name__.partition(".")[0])
            return func(*args, **kwargs or {})

    (module, keywords), real = built("mlp"), []
    optimizer = torch.optim.AdamW(module.parameters(), fused=True)
    for _ in range(2):  # the first step makes the optimizer's states
        real.clear()
        with Calls():
            loss_of(module(**keywords)).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert ops_of(recorded("mlp", "fp32")) == [name for name in real if not name.startswith("_record")]


def test_the_backward_pass_has_cudas_fused_calls():
    module = nn.Sequential(nn.Embedding(9, 32), nn.Dropout(0.1), nn.RMSNorm(32), nn.SiLU(), nn.BatchNorm1d(4))
    program = gemmscope.from_module(module.eval(), torch.randint(9, (2, 4)), mode="train", optimizer="none")
    assert [call.op.partition(".")[0] for call in program.calls if call.module.isdigit()] == [
        *("embedding", "native_dropout", "rms_norm", "silu", "add_", "native_batch_norm"),
        *("native_batch_norm_backward", "silu_backward", "rms_norm_backward", "native_dropout_backward"),
        "embedding_dense_backward",
    ]
    assert not module.training and all(each.grad is None for each in module.parameters())


def test_backward_calls_are_in_the_layers_of_their_forward_calls():
    graph, flops = program_graph(recorded("decoder")), Counter()
    for op in graph.ops:
        flops[op.module, op.phase] += op.flops
    modules = [module for module, phase in flops if phase == "forward" and flops[module, phase]]
    assert len(modules) == 15 and all(flops[each, "backward"] == 2 * flops[each, "forward"] for each in modules)
    assert {op.layer for op in graph.ops if op.phase == "optimizer"} == {OPTIMIZER_LAYER}
    assert {op.layer for op in graph.ops if op.module.startswith("blocks.1")} == {"blocks.1"}


@pytest.mark.parametrize("fields", [{}, {"micro_batches": 2, "recompute": "full"}], ids=str)
@pytest.mark.parametrize("name", ["decoder", "convolutions", "gpt2"])
def test_our_plans_leave_what_pytorchs_calls_do_in_reused_memory(name, fields):
    fields = {key: value for key, value in fields.items() if (name, key) != ("convolutions", "recompute")}
    graph = checked(recorded(name, **fields))
    assert any(op.kind == "gemm" and op.phase == "backward" for op in graph.ops)


def test_our_ops_keep_the_phases_and_copy_no_weight():
    graph = decompose(recorded("decoder", recompute="attention"))
    phases = {op.name: op.phase for op in graph.eager.ops}
    assert all({phases[name] for name in graph.recording.covers[op.name]} <= {op.phase} for op in graph.ops)
    assert {op.phase for op in graph.ops if op.kind == "gemm"} == {"forward", "backward"}
    assert graph.flops == graph.eager.flops and not any(each.parts for each in graph.sources.values())


@pytest.mark.parametrize(
    ("fields", "states", "gradients"),
    [({}, 12, 4), ({"master_weights": False}, 4, 2), ({"optimizer": "sgd"}, 4, 4), ({"optimizer": "none"}, 0, 2)],
)
def test_every_variant_holds_the_states_once(fields, states, gradients):
    with torch.device("meta"):
        module, x = nn.Sequential(*(nn.Linear(1024, 1024, bias=False) for _ in range(20))), torch.empty(8, 1024)
    program, count = gemmscope.from_module(module, x, mode="train", dtype="bf16", **fields), 20 << 20
    for variant in gemmscope.profile(program, device="h100", error=False).variants:
        memory = variant.memory
        assert (memory.weights_bytes, memory.optimizer_bytes // count, memory.gradients_bytes // count) == (
            2 * count,
            states,
            gradients,
        )
        libraries = 64 << 20 if variant.backend == "torch" else 0
        being_widened = 2 << 20 if gradients == 4 else 0
        expected = (2 + states + gradients) * count + being_widened + libraries
        assert variant.memory_bytes == pytest.approx(expected, rel=0.002)
        assert variant.trained_parameters == count


def test_recomputation_trades_flops_for_saved_activations():
    graphs = [program_graph(recorded("decoder", recompute=each)) for each in ("none", "attention", "full")]
    saved = [max(each.saved for each in graph.recording.live) for graph in graphs]
    assert saved[0] > saved[1] > saved[2] and graphs[0].flops < graphs[1].flops < graphs[2].flops
    assert {graph.training.model_flops for graph in graphs} == {graphs[0].flops}


def test_micro_batches_repeat_all_but_the_optimizer():
    one, four = (program_graph(recorded("decoder", micro_batches=count)) for count in (1, 4))
    assert (four.flops, four.training.model_flops) == (4 * one.flops, 4 * one.flops)
    assert (one.deployment.tokens, four.deployment.tokens) == (16, 64)
    assert four.counts == {op.layer: 4 for op in four.ops if op.phase != "optimizer"}
    assert (one.recording.live[0].gradients, four.recording.live[0].gradients > 0) == (0, True)


def test_micro_batches_repeat_the_hosts_work_too():
    programs = (recorded("mlp", optimizer="none", micro_batches=count) for count in (2, 6))
    two, six = (gemmscope.profile(each, device="h100", backend="torch", error=False).variants[0] for each in programs)
    assert (six.host_time_us, six.time_us) == pytest.approx((3 * two.host_time_us, 3 * two.time_us))


def test_lora_trains_only_its_adapters():
    graph = program_graph(recorded("decoder", lora={"rank": 4, "targets": "*.q,*.v"}))
    module, keywords = in_float64(*built("decoder"))
    module.requires_grad_(False)
    for block in module.blocks:
        for linear in (block.attn.q, block.attn.v):
            linear.lora_A, linear.lora_B = (
                nn.Linear(*sizes, bias=False).double() for sizes in ((32, 4), (4, linear.out_features))
            )
            linear.register_forward_hook(lambda linear, args, y: y + linear.lora_B(linear.lora_A(*args)))
    gradients, _ = replayed(graph, source_values(graph, module, keywords))
    loss_of(module(**keywords)).backward()
    wanted = {name: each.grad for name, each in module.named_parameters() if each.requires_grad}
    assert gradients.keys() == wanted.keys() and graph.training.trained_parameters == 2 * 4 * (64 + 48)
    for name, gradient in wanted.items():
        assert_close(gradients[name], gradient, name)
    assert len(program_graph(recorded("decoder", lora={"rank": 4})).training.gradients) == 2 * 6 * 2


@pytest.mark.parametrize("name", ["llama", "gpt2", "bert-classifier", "bert-masked", "t5-gated", "mixtral"])
def test_a_config_gets_its_heads_own_loss(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY[name]))
    settings = {"implementation": "transformers", "mode": "train", "seq_len": 16, "batch": 2, "dtype": "bf16"}
    program = gemmscope.load(tmp_path / "config.json", **settings, recompute="full")
    assert {"nll_loss_forward", "nll_loss_backward", "_fused_adamw_"} <= set(ops_of(program))
    result = gemmscope.profile(program, device="h100", error=False)
    for variant in result.variants:
        assert {step.phase for step in variant.steps} == {"forward", "backward", "optimizer"}
        assert variant.tokens_per_s == pytest.approx(32e6 / variant.time_us)


@pytest.mark.parametrize("fields", [{}, {"micro_batches": 2, "recompute": "full"}], ids=str)
@pytest.mark.parametrize(("dtype", "narrow"), [("bf16", torch.bfloat16), ("fp16", torch.float16)])
def test_the_gradient_error_is_near_that_of_a_real_step(dtype, narrow, fields):
    program = recorded("decoder", dtype, **fields)
    result, graph, (module, _) = gemmscope.profile(program, device="h100"), program_graph(program), built("decoder")
    tokens = torch.from_numpy(draw(graph.sources["input.x"], graph.seed)).view(2, 8)
    for name, each in module.named_parameters():
        each.data = torch.from_numpy(draw(graph.sources[name], graph.seed)).view(each.shape)
    found = []
    for each in (copy.deepcopy(module).to(narrow), module.double()):
        loss_of(each(tokens)).backward()
        found.append(torch.cat([weight.grad.flatten().double() for weight in each.blocks[0].parameters()]))
    real = float((found[0] - found[1]).norm() / found[1].norm())
    for variant in result.variants:
        (block,) = (layer for layer in variant.layers if layer.name == "blocks.0")
        assert block.gradient_error == pytest.approx(real, rel=0.35)
        assert variant.error > 0 and variant.error_coverage.layers_covered == variant.error_coverage.layers_total


def test_the_underflow_is_that_of_a_linear_layers_output_gradient():
    module = nn.Sequential(nn.Linear(64, 64, bias=False), nn.Linear(64, 64, bias=False))
    program = gemmscope.from_module(module, torch.randn(32, 64), mode="train", dtype="fp16", input_scale=3e-5)
    graph = program_graph(program)
    x, first, second = (
        torch.from_numpy(draw(graph.sources[name], graph.seed)).double().view(-1, 64)
        for name in ("input.0", "0.weight", "1.weight")
    )
    y = x @ first.T @ second.T
    share = float(((2 * y / y.numel()).abs() <= 2**-25).double().mean())
    for variant in gemmscope.profile(program, device="h100").variants:
        assert 0.1 < share < 0.9 and variant.layers[1].underflow_share == pytest.approx(share)


@pytest.mark.parametrize(("share", "rows", "reason"), [(0.1, 4, "draws random numbers"), (0, 1 << 22, "the budget")])
def test_a_step_without_an_error_pass_says_why(share, rows, reason):
    module = nn.Sequential(nn.Linear(64, 64), nn.Dropout(share))
    program = gemmscope.from_module(module, torch.empty(rows, 64, device="meta"), mode="train")
    for variant in gemmscope.profile(program, device="h100").variants:
        assert variant.error is None and reason in variant.error_coverage.description


def test_a_saved_step_opens_as_it_was(tmp_path):
    program = recorded("decoder", lora={"rank": 2}, micro_batches=2)
    program.save(tmp_path / "step.json")
    assert gemmscope.load(tmp_path / "step.json") == program


@pytest.mark.parametrize(
    "fields", [{"mode": "forward"}, {"optimizer": "sgd"}, {"recompute": "full"}, {"micro_batches": 2}, {"lora.rank": 2}]
)
def test_a_saved_step_cannot_be_changed(fields, tmp_path):
    recorded("mlp").save(tmp_path / "step.json")
    with pytest.raises(InputError, match=r"is fixed when a .* is recorded.*model\.py:build"):
        gemmscope.load(tmp_path / "step.json", **fields)


def test_a_forward_pass_cannot_be_trained(tmp_path):
    module, x = nn.Linear(4, 4), torch.randn(2, 4)
    gemmscope.from_module(module, x).save(tmp_path / "forward.json")
    torch.export.save(torch.export.export(module, (x,)), tmp_path / "forward.pt2")
    for name in ("forward.json", "forward.pt2"):
        with pytest.raises(InputError, match=r"mode .*model\.py:build"):
            gemmscope.load(tmp_path / name, mode="train")


@pytest.mark.parametrize(
    ("module", "fields", "message"),
    [
        (nn.Linear(4, 4).requires_grad_(False), {}, "returns nothing that has a gradient"),
        (nn.Embedding(4, 4, sparse=True), {}, "set sparse=False"),
        (nn.LSTM(4, 4), {}, "whose backward pass is not recorded"),
        (nn.Sequential(nn.Linear(4, 4)), {"recompute": "full"}, "has no repeated blocks"),
        (nn.Sequential(nn.Linear(4, 4)), {"recompute": "attention"}, "has no module with Attention"),
        (nn.Sequential(nn.Linear(4, 4)), {"lora": {"rank": 2}}, "name the linear layers in lora.targets"),
        (Lines(lambda m, x: m.fc(x), fc=nn.Linear(4, 4)), {"lora": {"rank": 2, "targets": "fx"}}, "no linear layer"),
        (nn.Linear(4, 4), {"optimizer": "lion"}, "optimizer .*adamw"),
    ],
)
def test_what_cannot_be_trained_is_refused(module, fields, message):
    with pytest.raises(InputError, match=message):
        gemmscope.from_module(module, torch.randn(2, 3, 4), mode="train", **fields)


def test_a_function_is_trained_from_the_command_line(cli, tmp_path):
    script, out = tmp_path / "net.py", tmp_path / "net.json"
    script.write_text("import torch\ndef build(batch=2):\n    return torch.nn.Linear(8, 8), (torch.randn(batch, 8),)\n")
    cli("record", f"{script}:build", "--set", "mode=train", "--set", "optimizer=sgd", "--set", "batch=5", "--out", out)
    program = gemmscope.load(out)
    assert (program.batch, ops_of(program)[-1]) == (5, "_fused_sgd_")


class Router(nn.Linear):
    def forward(self, x):
        return super().forward(x).softmax(-1), x


def adapted(**lora):
    def block():
        return Lines(lambda m, x: m.router(m.up(input=x))[0], up=nn.Linear(8, 8), router=Router(8, 8))

    program = gemmscope.from_module(nn.Sequential(block(), block()), torch.ones(2, 8), mode="train", lora=lora)
    return sorted(program_graph(program).training.gradients)


@pytest.mark.parametrize("targets", [None, "up", "*.up"])
def test_lora_finds_a_layer_by_the_end_of_its_path_and_passes_over_a_router(targets):
    assert adapted(rank=2, targets=targets) == [f"{block}.up.lora_{part}.weight" for block in "01" for part in "AB"]


def test_a_target_that_returns_no_tensor_is_refused():
    with pytest.raises(InputError, match=r"0\.router .*leave it out of lora\.targets"):
        adapted(rank=2, targets="router")


def test_a_trained_masks_rows_are_padded_once_for_both_passes():
    calls = {op.label: op for op in program_graph(recorded("trained mask")).ops}
    forward, backward = (calls[label]["attn_mask"] for label in ("attention", "attention_backward"))
    assert (forward.name, forward.shape[-1], forward.strides[-2]) == (backward.name, 5, 8)


@pytest.mark.parametrize(
    ("side", "channels", "workspace"),
    [(56, 64, "sums"), (7, 320, "sums"), (8, 320, "transposed"), (7, 2048, "transposed"), (1, 320, None)],
)
def test_the_workspace_of_a_planar_convolutions_weight_gradient(side, channels, workspace):
    with torch.device("meta"):
        convolution = nn.Conv2d(channels, 4 * channels, 1, bias=False).bfloat16()
        x = torch.empty(64, channels, side, side, dtype=torch.bfloat16)
    ops = program_graph(gemmscope.from_module(convolution, x, mode="train")).ops
    (call,) = (op for op in ops if op.label == "convolution_wgrad")
    weights = convolution.weight.numel()
    sizes = {"sums": 4 * 64 * weights, "transposed": 2 * (5 * x.numel() + weights), None: 0}
    assert call.workspace_bytes == sizes[workspace]


def test_tokens_are_counted_when_some_are_replaced_before_the_embedding():
    class Replacing(nn.Module):
        def __init__(self):
            super().__init__()
            self.places, self.words = nn.Embedding(8, 16), nn.Embedding(32, 16)

        def forward(self, tokens):
            places = self.places(torch.arange(8, device=tokens.device))
            return places + self.words(torch.where(tokens == 31, 0, tokens))

    program = gemmscope.from_module(Replacing(), torch.randint(32, (3, 8)), mode="train")
    assert decompose(program).deployment.tokens == 24
