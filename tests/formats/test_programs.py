"""A saved program keeps opening, needs no PyTorch, and gets a clear error however it is damaged."""

import json
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import engine
from engine.workload.models import plain_graph
from tests.formats.kinds import FORMAT_2
from tests.helpers import ROOT
from tests.workload.messages import names

FILE = FORMAT_2 / "program.json"
TEXT = FILE.read_text()
# It has 2 images of 4 patches and 2 sequences of 4 tokens, 16 wide, with 2 heads and a tied head over 50 tokens.
PRODUCTS = 8 * 16 * 48 + 16 * 48 * 16 + 2 * (4 * 8 * 8 * 8) + 16 * 50 * 16
PARAMETERS = 16 * 49 + 50 * 16 + 2 * 16 + 48 * 17
WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
from engine.cli import main
main(["run", sys.argv[1], "--device=h100", "--format=json"])
"""


def test_it_opens_whole_and_is_saved_as_it_was(tmp_path):
    program = engine.load(FILE)
    assert plain_graph(program).flops == 2 * PRODUCTS and program.batch == 2
    program.save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(TEXT)


def test_a_training_step_opens_whole_and_means_what_it_did(tmp_path):
    """It has two blocks of two linear layers, 16 and 32 wide, with adapters of rank 4, and recomputes the blocks."""
    file = FORMAT_2 / "program-training.json"
    engine.load(file).save(tmp_path / "again.json")
    assert json.loads((tmp_path / "again.json").read_text()) == json.loads(file.read_text())
    (eager,) = engine.profile(file, device="h100", backend="torch", error=False).variants
    assert eager.trained_parameters == 4 * 4 * (16 + 32)
    assert {step.phase for step in eager.steps} >= {"forward", "backward", "optimizer"}


def test_it_is_predicted_without_pytorch(tmp_path):
    command = [sys.executable, "-c", WITHOUT_TORCH, FILE]
    done = subprocess.run(command, cwd=tmp_path, env={"PYTHONPATH": str(ROOT)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    eager = json.loads(done.stdout)["variants"][0]
    assert (eager["id"], eager["parameters"], eager["error"]) == ("torch/eager/bf16", PARAMETERS, None)
    assert eager["time_us"] > 0 and "PyTorch" in eager["error_coverage"]["description"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_it_opens_as_an_editor_saves_it(tmp_path, encoding):
    text = json.dumps(json.loads(TEXT), indent=4, sort_keys=True)
    (tmp_path / "net.txt").write_text(text, encoding, newline="\r\n")
    assert engine.load(tmp_path / "net.txt") == engine.load(FILE)


def test_it_opens_with_comments_and_trailing_commas(tmp_path):
    text = "// recorded on Monday\n" + TEXT.replace("\n]", ",  // the last\n]")
    (tmp_path / "net.json").write_text(text)
    assert engine.load(tmp_path / "net.json") == engine.load(FILE)


def test_it_may_be_larger_than_other_workloads(tmp_path):
    (tmp_path / "large.json").write_text(TEXT + " " * (33 << 20))
    assert engine.load(tmp_path / "large.json") == engine.load(FILE)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT[:700], "is not valid JSON, or is cut short"),
        (TEXT.replace('"calls": [', '"calls": ' + "[" * 100_000), "nests deeper"),
        (TEXT.replace('"calls": [', '"calls": [' + '{"op":' * 200_001), "more than the limit of 200,000 calls"),
        (TEXT.replace('"parameters": ', '"parameters": ' + "9" * 5000), "too many digits"),
        (TEXT.replace('"dtype": "bf16"', '"dtype": "bf16", "dtype": "fp16"'), "dtype is given twice"),
        (TEXT.replace('{"tensor":0}', '{"tensor":999}'), "refers to number 999"),
        (TEXT.replace("[2,3,8,8]", "[2,3,8,9]"), "reaches past the end"),
        (TEXT.replace("gelu.default", "__import__('os')"), "op is wrong"),
        (TEXT.replace('"mat2"', '"mat3"'), "do not suit"),
        (TEXT.replace('"condition":{"tensor":20}', '"condition":{"tensor":2}'), "do not suit where.self"),
        (TEXT.replace('"input":{"tensor":8}', '"input":"x"'), "do not suit native_layer_norm"),
        (TEXT.replace('"outputs":[25]', '"outputs":[20]'), "do not suit scaled_dot_product_attention"),
        (TEXT.replace('"kind"', '"config": "model.py:build", "kind"'), "only from the command line"),
        (TEXT.replace('"kind"', '"weights": ".", "kind"'), "weights is not a known field"),
    ],
    ids=lambda value: value if len(value) < 50 else "",
)
def test_damage_is_named(tmp_path, text, message):
    (tmp_path / "net.json").write_text(text)
    with pytest.raises(engine.InputError) as error:
        plain_graph(engine.load(tmp_path / "net.json"))
    assert names(error.value, message) and "\n" not in str(error.value)


def test_a_call_cannot_have_a_file_opened(tmp_path):
    pytest.importorskip("torch")
    fields, target = json.loads(TEXT), tmp_path / "made"
    fields["calls"][-1] |= {"op": "from_file.default", "args": {"filename": str(target), "shared": True, "size": 800}}
    (tmp_path / "net.json").write_text(json.dumps(fields))
    (eager,) = engine.profile(tmp_path / "net.json", device="h100", backend="torch").variants
    assert not target.exists() and eager.error is None and "is not run with" in eager.error_coverage.description


def places(value, path=()):
    children = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    return [place for key, child in children for place in ((*path, key), *places(child, (*path, key)))]


VALUES = [None, True, 0, 1, 2, 7, -1, 0.5, 2**40, 1e300, "", "bool", "fp32", "mm.default", [], [0], {}, {"tensor": 1}]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.sampled_from(places(json.loads(TEXT))), st.sampled_from(VALUES))
def test_an_edited_program_is_predicted_or_gets_a_clear_error(tmp_path_factory, place, value):
    holder = fields = json.loads(TEXT)
    for key in place[:-1]:
        holder = holder[key]
    holder[place[-1]] = value
    path = tmp_path_factory.getbasetemp() / "edited.json"
    path.write_text(json.dumps(fields))
    try:
        assert engine.profile(path, device="h100", error=False).variants[0].time_us > 0
    except (engine.InputError, engine.MachineError) as error:
        assert "\n" not in str(error)
