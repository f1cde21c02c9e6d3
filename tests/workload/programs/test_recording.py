"""The recorder takes modules as people write them, leaves them as they are, and explains what it cannot take."""

import copy
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.nn import functional

import gemmscope
from engine.workload.programs.graph import program_graph
from tests.workload.messages import names
from tests.workload.programs.tiny import Lines, doubled, ops_of

X = torch.ones(2, 4)


def under_autocast(self, x):
    with torch.autocast("cuda", torch.bfloat16):
        return x @ x.T


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda self, x: x if x.sum() > 0 else -x, "control flow on data"),
        (lambda self, x: x * x.max().item(), "control flow on data"),
        (lambda self, x: x[x > 0], "control flow on data"),
        (lambda self, x: x.tolist(), "control flow on data"),
        (lambda self, x: x.nonzero(), "control flow on data"),
        (lambda self, x: doubled(x), "custom op gemmscope_tests::double"),
        (lambda self, x: x @ x, "raises RuntimeError"),
        (lambda self, x: x.to(torch.float8_e5m2), "float8_e5m2"),
        (lambda self, x: torch.ops.higher_order.cond(x.any(), torch.sin, torch.cos, (x,)), "control flow on data"),
        (under_autocast, "autocast"),
        (lambda self, x: x.half() @ x.T, "torch.float16 by torch.float32"),
        (lambda self, x: nn.utils.rnn.pack_padded_sequence(x[None], [1], batch_first=True), "packs sequences"),
    ],
)
def test_what_cannot_be_recorded_names_the_module_and_the_line(function, cause):
    net = nn.Sequential(nn.Linear(4, 4), Lines(function))
    line = inspect.getsourcelines(function)[1] + (function is under_autocast)
    with pytest.raises(gemmscope.InputError) as error:
        gemmscope.from_module(net, X)
    assert names(error.value, f"module 1 at test_recording.py:{line} ... {cause}") and "\n" not in str(error.value)
    assert ops_of(gemmscope.from_module(net[0], X)) == ["addmm"]


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_modules_that_hide_their_tensors_or_calls_are_refused():
    sparse = Lines(lambda self, x: x, weight=nn.Parameter(torch.eye(2).to_sparse()))
    for module, cause in (
        (nn.Sequential(torch.jit.trace(nn.ReLU(), X)), "module 0 is TorchScript"),
        (nn.LazyLinear(3), "weight, ... call the module once"),
        (sparse, "weight, ... dense"),
        (nn.Identity(), "launches nothing"),
        (len, "must be a torch.nn.Module"),
    ):
        with pytest.raises(gemmscope.InputError) as error:
            gemmscope.from_module(module, X)
        assert names(error.value, cause)


def test_control_flow_on_masks_and_positions_follows_the_example_with_a_note():
    def masked(self, x, mask):
        places = torch.arange(4, device=x.device).repeat(2, 1)
        assert places[:, [-1]].sum() == 6 and places.new_tensor([1, 2]).sum() == 3
        return x.sin() if mask.all() else x[mask].cos()

    whole, part = (gemmscope.from_module(Lines(masked), X, torch.tensor([True, flag])) for flag in (True, False))
    assert (ops_of(whole)[-1], ops_of(part)[-1]) == ("sin", "cos")
    assert part.tensors[part.outputs[0]].shape == (1, 4) and names(part.notes[0], "example's ... test_recording.py")


def test_a_value_that_is_read_late_is_not_spoilt_by_a_later_write():
    def overwriting(self, x):
        places = torch.arange(3, device=x.device)
        total = places.sum()
        places.add_(10)
        return x.new_ones(int(places[0]), int(total))

    program = gemmscope.from_module(Lines(overwriting), X)
    assert program.tensors[program.outputs[0]].shape == (10, 3) and not program.notes


def test_pytorchs_own_encoder_sees_that_a_mask_is_causal():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16), 1, enable_nested_tensor=False)
    program = gemmscope.from_module(encoder, torch.ones(5, 2, 8), nn.Transformer.generate_square_subsequent_mask(5))
    (call,) = (call for call in program.calls if "attention" in call.op)
    assert dict(call.args)["is_causal"] and "attn_mask" not in dict(call.args)


def test_pytorchs_own_encoder_is_recorded_without_its_fast_path_and_says_so():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), 1)
    padding = {"src_key_padding_mask": torch.tensor([[False, False, True]])}
    program = gemmscope.from_module(encoder, torch.ones(1, 3, 8), kwargs=padding)
    assert "scaled_dot_product_attention" in ops_of(program) and "fast path" in program.notes[0]


def test_tied_weights_are_counted_and_held_once():
    net = nn.Sequential(nn.Embedding(50, 8), nn.Linear(8, 50, bias=False), nn.Linear(50, 8, bias=False))
    net[1].weight = net[0].weight
    program = gemmscope.from_module(net, torch.tensor([[1, 49]]))
    assert program.parameters == 800 and program_graph(program).weight_bytes == 3200
    assert [each.bounds for each in program.held if each.role == "input"] == [(1, 49)]


@dataclass
class Batch:
    x: torch.Tensor
    seen: list


def test_the_module_and_its_arguments_are_left_as_they_are():
    def caching(self, batch):
        self.cache = self.norm(batch.x.mul_(2)) + self.tables[0] + torch.rand(4)
        self.tables[0].zero_()
        batch.seen.append(self.cache)
        return self.cache

    net = Lines(caching, norm=nn.BatchNorm1d(4), tables=[torch.ones(4)], lock=threading.Lock(), library=functional)
    before, batch, seed = copy.deepcopy(net.state_dict()), Batch(X.clone(), []), torch.get_rng_state()
    program = gemmscope.from_module(net, batch, dtype="fp16")
    assert {"input.0.x", "tables.0", "norm.running_var"} <= {each.name for each in program.held}
    torch.testing.assert_close(net.state_dict(), before)
    assert net.training and not hasattr(net, "cache") and net.tables[0].all() and not net.norm._forward_hooks
    assert batch.x.equal(X) and not batch.seen and torch.get_rng_state().equal(seed)


def test_a_module_that_names_a_gpu_is_recorded_without_one():
    def on_gpu(self, x):
        with torch.autocast(x.device.type, enabled=False):
            return x.cuda() + torch.ones(4, device="cuda:0") * torch.tensor([2.0]).to("cuda")

    assert ops_of(gemmscope.from_module(Lines(on_gpu), X)) == ["ones", "mul", "add"]


@pytest.mark.filterwarnings("ignore:.*[Dd]isabling")
def test_autocast_as_a_decorator_is_refused_or_noted():
    def decorated(**options):
        return Lines(torch.autocast("cuda", **options)(lambda self, x: x @ x.T))

    with pytest.raises(gemmscope.InputError, match="autocast"):
        gemmscope.from_module(decorated(dtype=torch.bfloat16), X)
    if not torch.cuda.is_available():
        assert "autocast" in gemmscope.from_module(decorated(), X).notes[0]
    assert not gemmscope.from_module(decorated(dtype=torch.float32, enabled=False), X).notes


def test_a_dtype_records_the_module_as_if_it_were_converted():
    def norm(self, x):
        return self.linear(x.float().pow(2).to(x.dtype))

    net = Lines(norm, linear=nn.Linear(4, 4))
    asked = gemmscope.from_module(net, X, dtype="bfloat16")
    assert asked == gemmscope.from_module(copy.deepcopy(net).bfloat16(), X.bfloat16())
    assert ops_of(asked).count("_to_copy") == 2 and ops_of(gemmscope.from_module(net, X)) == ["pow", "addmm"]
    assert gemmscope.from_module(net, X, dtype="fp8").recorded_dtype == "bf16"


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_where_and_how_the_module_is_held_makes_no_difference():
    net = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.LayerNorm(8))
    plain = gemmscope.from_module(net, X).calls
    assert gemmscope.from_module(copy.deepcopy(net).to("meta"), X.to("meta")).calls == plain
    assert gemmscope.from_module(torch.compile(net), X).calls == plain
    with torch.inference_mode():
        assert ops_of(gemmscope.from_module(net, X.clone())) == ["addmm", "native_layer_norm"]
    with ThreadPoolExecutor(3) as pool:
        assert all(each.calls == plain for each in pool.map(lambda _: gemmscope.from_module(net, X), range(6)))


def test_a_tensor_is_freed_when_the_module_lets_go_of_it():
    def holding(self, x):
        held = x.sin()
        return held.cos().tan().exp()

    calls = gemmscope.from_module(Lines(holding), X).calls
    assert [len(call.frees) for call in calls] == [0, 0, 1, 2]


def test_a_repeated_call_keeps_the_strides_and_dtype_of_its_own_arguments():
    def repeated(self, x):
        return x.T.sin(), x.T.contiguous().sin(), x.T.sin(), x.int() * 2, x.int() * 2.0

    program, real = gemmscope.from_module(Lines(repeated), X), repeated(None, X)
    found = [program.tensors[place] for place in program.outputs]
    assert [each.strides for each in found] == [each.stride() for each in real]
    assert [each.dtype for each in found[3:]] == ["int32", "fp32"]


def test_layers_are_the_modules_paths():
    block = nn.Sequential(nn.Linear(4, 4), nn.ReLU())
    net = Lines(lambda self, x: self.head(self.blocks(x)), blocks=nn.Sequential(block, copy.deepcopy(block)))
    net.head = nn.Linear(4, 2)
    ops = program_graph(gemmscope.from_module(net, X)).ops
    assert [(op.name, op.layer) for op in ops[1:]] == [
        *(("blocks.0.1", "blocks.0"), ("blocks.1.0", "blocks.1"), ("blocks.1.1", "blocks.1"), ("head", "head"))
    ]


def test_a_size_of_a_program_cannot_be_set():
    with pytest.raises(gemmscope.InputError, match="batch is fixed when a program is recorded"):
        gemmscope.from_module(nn.Linear(4, 4), X, batch=8)
