"""An archive of torch.export gives the program of its module, and nothing in it is ever run as code."""

import pickle
import zipfile
from pathlib import Path

import pytest
import torch
from torch import nn

import gemmscope
from engine.workload.programs.graph import program_graph
from tests.workload.messages import names
from tests.workload.programs.tiny import Lines, counted_flops, doubled, language_model, ops_of, replayed

TOKENS = torch.tensor([[1, 2, 3, 4], [5, 6, 1, 2], [0, 0, 0, 0]])


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.blocks = nn.Embedding(10, 8), nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 10, bias=False))
        self.blocks[1].weight = self.tokens.weight
        self.register_buffer("offsets", torch.arange(4), persistent=False)

    def forward(self, x, scale=2):
        with torch.no_grad():
            hidden = self.tokens(x + self.offsets)
        first, second = self.blocks(hidden).view(x.shape[0] * 2, -1, 10).split(1, 1)
        return first.max(-1, keepdim=True)[0] + second.masked_fill(second > 1, -torch.inf).exp() * scale


def saved(path, module, args, kwargs=None, **options):
    torch.export.save(torch.export.export(module.eval(), args, kwargs, **options), path)
    return path


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    shapes = {"x": {0: torch.export.Dim("batch")}, "scale": None}
    return saved(
        tmp_path_factory.mktemp("archive") / "tied.pt2", Tied(), (TOKENS,), {"scale": 3}, dynamic_shapes=shapes
    )


def edited(archive, path, suffix, edit):
    with zipfile.ZipFile(archive) as old, zipfile.ZipFile(path, "w") as new:
        for name in old.namelist():
            new.writestr(name, edit(old.read(name)) if name.endswith(suffix) else old.read(name))
    return path


def test_it_has_the_calls_modules_and_output_of_its_module(archive):
    net = Tied()
    program, direct = gemmscope.load(archive), gemmscope.from_module(net, TOKENS, kwargs={"scale": 3})
    assert [(call.op, call.module) for call in program.calls] == [(call.op, call.module) for call in direct.calls]
    assert (program.name, program.parameters) == ("tied", 96) and "dynamic sizes" in program.notes[0]
    assert {each.name: each.bounds for each in program.held if each.bounds} == {"offsets": (0, 3), "input.x": (0, 6)}
    torch.testing.assert_close(replayed(program, net, x=TOKENS)[0].float(), net(TOKENS, 3).detach())


def test_a_language_model_in_another_dtype(tmp_path):
    model, kwargs = language_model("llama")
    logits = Lines(lambda self, x: self.model(input_ids=x, use_cache=False).logits, model=model)
    program = gemmscope.load(saved(tmp_path / "llama.pt2", logits, (kwargs["input_ids"],)), dtype="bf16")
    assert program_graph(program).flops == counted_flops(model, **kwargs) and program.recorded_dtype == "bf16"
    assert ops_of(program).count("scaled_dot_product_attention") == 2 and "exported in fp32" in program.notes[0]
    assert "model.model.layers.1.mlp.down_proj" in {call.module for call in program.calls}


def test_one_from_the_meta_device_keeps_its_weights_apart_unless_they_are_tied(tmp_path):
    with torch.device("meta"):
        net = nn.Sequential(nn.Embedding(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
        net[2].weight = net[0].weight
    program = gemmscope.load(saved(tmp_path / "a.pt2", net, (TOKENS.to("meta"),)))
    assert program.parameters == 2 * 64 + 2 * 8 and "taken to be tied" in program.notes[0]


def test_one_from_a_gpu_needs_neither_that_nor_its_weights(archive, tmp_path, monkeypatch):
    on_gpu = edited(archive, tmp_path / "tied.pt2", ".json", lambda text: text.replace(b'"cpu"', b'"cuda"'))
    assert b'"cuda"' in on_gpu.read_bytes()
    opened, read = [], zipfile.ZipFile.read
    monkeypatch.setattr(zipfile.ZipFile, "read", lambda self, info: opened.append(info.filename) or read(self, info))
    assert gemmscope.load(on_gpu) == gemmscope.load(archive)
    assert opened and not [name for name in opened if "/weight_" in name]


def test_a_custom_op_or_control_flow_names_the_module_and_the_line(tmp_path):
    for function, cause in (
        (lambda self, x: doubled(x), "custom op gemmscope_tests::double"),
        (lambda self, x: x.nonzero(), "control flow on data"),
    ):
        with pytest.raises(gemmscope.InputError) as error:
            gemmscope.load(saved(tmp_path / "a.pt2", nn.Sequential(nn.ReLU(), Lines(function)), (torch.ones(2),)))
        assert names(error.value, f"module 1 at ... {cause}") and ".py:" in str(error.value)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("ran"),)


def test_no_pickle_or_expression_in_it_is_run(archive, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    program = gemmscope.load(edited(archive, "a.pt2", "model.pt", lambda content: pickle.dumps(Touches())))
    assert any("no values to read for x" in note for note in program.notes)
    gemmscope.load(edited(archive, "a.pt2", "model.json", lambda text: text.replace(b"Symbol(", b"open('ran','w'),(")))
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("suffix", "old", "new", "message"),
    [
        ("weights_config.json", b'"use_pickle": false', b'"use_pickle": true', "tokens.weight, which is pickled"),
        ("model.json", b"torch.ops.aten.exp.default", b"builtins.exec", "custom op builtins::exec"),
        ("model.json", b"aten.exp.default", b"aten.nothing.default", "this PyTorch lacks"),
        ("model.json", b'{"as_float": "-Infinity"}', b'{"as_string": "file"}', "passes text"),
        ("model.json", b'"major": 8', b'"major": 9', "another schema"),
        ("model.json", b'"graph_module"', b'"module"', "is no archive of torch.export"),
        ("model.json", b"}", b"", "is no archive of torch.export"),
    ],
)
def test_an_edited_one_gets_a_clear_error(archive, tmp_path, suffix, old, new, message):
    with pytest.raises(gemmscope.InputError) as error:
        gemmscope.load(edited(archive, tmp_path / "a.pt2", suffix, lambda text: text.replace(old, new)))
    assert names(error.value, message)


def test_a_cut_one_and_a_size_get_clear_errors(archive, tmp_path):
    (tmp_path / "cut.pt2").write_bytes(archive.read_bytes()[:2000])
    with pytest.raises(gemmscope.InputError, match="is no archive"):
        gemmscope.load(tmp_path / "cut.pt2")
    with pytest.raises(gemmscope.InputError, match=r"batch cannot be set .* export it again"):
        gemmscope.load(archive, batch=8)


def test_under_another_name_it_is_not_read(archive, tmp_path):
    (tmp_path / "model.pt").write_bytes(archive.read_bytes())
    with pytest.raises(gemmscope.InputError, match=r"archive of torch\.export"):
        gemmscope.load(tmp_path / "model.pt")
