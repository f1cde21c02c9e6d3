"""Real traces of tests/data/traces/record.py, whose calls are known, and of our own capture."""

import gzip
import json
import re
import shutil
import sqlite3
from collections import Counter
from contextlib import closing
from functools import cache

import pytest

import engine
from engine.base.files import bundled
from engine.traces.traced import import_trace
from tests.traces.made import RECORDED, sizes

CAPTURE = bundled("traces") / "bert-capture.sqlite"
TORCH, NODES, GRAPHS = (RECORDED / name for name in ("torch.json.gz", "nsys_nodes.sqlite", "nsys_graphs.sqlite"))
CLOSE_RACE = ("attn.out", "attn.residual", "attn.norm")
"""`best` gave this residual to the GEMM in the capture, and to the norm in the run."""

imported = cache(import_trace)


def kernel_times(path):
    if path.suffix == ".gz":
        events = json.loads(gzip.decompress(path.read_bytes()))["traceEvents"]
        return [event["dur"] for event in events if event.get("cat") == "kernel"]
    with closing(sqlite3.connect(f"{path.as_uri()}?immutable=1", uri=True)) as database:
        return [us for (us,) in database.execute("SELECT (end - start) / 1e3 FROM CUPTI_ACTIVITY_KIND_KERNEL")]


@pytest.mark.parametrize("path", [TORCH, NODES, GRAPHS, CAPTURE, RECORDED / "linears.json.gz"], ids=lambda p: p.name)
def test_every_kernel_is_counted_once(path, tmp_path):
    imported(path).save(tmp_path / "result.json")
    variants, times = engine.Result.load(tmp_path / "result.json").variants, kernel_times(path)
    steps = [(step, step.count) for variant in variants for step in variant.steps]
    layers = [(layer, 1) for variant in variants for layer in variant.layers]
    for parts in (steps, layers, [(variant, 1) for variant in variants]):
        assert sum(part.kernels * count for part, count in parts) == len(times)
        assert sum(part.time_us * count for part, count in parts) == pytest.approx(sum(times))
        assert {part.source for part, _ in parts} == {"traced"}
    assert sorted(us for variant in variants for us in variant.timeline.time_us) == pytest.approx(sorted(times))
    for variant in variants:
        assert len({step.name for step in variant.steps}) == len(variant.steps)


@pytest.mark.parametrize("path", [TORCH, NODES], ids=lambda p: p.name)
def test_each_call_has_the_programs_shape_dtype_and_phase(path):
    (variant,) = imported(path).variants
    found = [
        (s.layer, *sizes(s.gemm), s.gemm.batch, s.gemm.trans_x, s.gemm.trans_w, s.dtype, s.phase, s.ops[1:], s.count)
        for s in variant.steps
        if s.gemm and s.layer != "replays"
    ]
    assert found == [
        ("model", 384, 1024, 256, 1, False, False, "bf16", "forward", ["bias"], 2),
        ("model", 384, 1001, 1024, 1, False, False, "bf16", "forward", ["bias"], 2),
        ("backward", 384, 1024, 1001, 1, False, True, "bf16", "backward", [], 2),
        ("backward", 1001, 1024, 384, 1, False, True, "bf16", "backward", [], 2),  # of a copy of the sum's gradient
        ("backward", 384, 256, 1024, 1, False, True, "bf16", "backward", [], 2),
        ("backward", 1024, 256, 384, 1, True, True, "bf16", "backward", [], 2),
        ("batched", 80, 112, 64, 12, False, False, "fp16", "forward", [], 1),
        ("batched", 80, 112, 64, 12, False, False, "fp16", "forward", ["residual"], 1),
        ("unfused", 200, 768, 512, 1, False, True, "fp16", "forward", [], 1),
        ("view", 200, 768, 512, 1, False, True, "fp16", "forward", [], 1),
        ("single", 300, 500, 400, 1, False, True, "fp32", "forward", [], 1),
        ("single", 300, 500, 400, 1, False, True, "tf32", "forward", [], 1),
        ("scaled", 128, 2048, 512, 1, False, False, "fp8", "forward", [], 1),
    ]
    kinds = {step.launched_by: step.kind for step in variant.steps if step.kind != "copy" or "cat" in step.name}
    assert kinds.items() >= {
        ("aten::native_layer_norm", "norm"), ("aten::gelu", "pointwise"), ("aten::cat", "copy"),
        ("aten::_cudnn_attention_forward", "attention"), ("aten::cudnn_convolution", "convolution"),
    }  # fmt: skip
    assert next(step.phase for step in variant.steps if "_foreach_add_" in step.name) == "optimizer"


@pytest.mark.parametrize("path", [TORCH, NODES], ids=lambda p: p.name)
def test_the_misaligned_calls_and_the_unfused_kernels_are_found(path):
    (variant,) = imported(path).variants
    assert [(entry.steps, entry.cause) for entry in variant.recoverable[:3]] == [
        (["model.addmm 384x1001x1024"], "alignment"),
        (["backward.mm 384x1024x1001"], "alignment"),
        (["view.mm 200x768x512"], "alignment"),
    ]
    assert ("515 apart" if path == TORCH else "a view") in variant.recoverable[2].fix  # emit_nvtx has no strides
    steps = {step.name: step for step in variant.steps}
    unfused = {(steps[each.after].layer, *each.ops, each.count) for each in variant.unfused}
    assert unfused == {("model", "gelu", 2), ("unfused", "bias", 1), ("unfused", "relu", 1), ("replays", "tanh", 3)}
    for each in variant.unfused:
        assert each.total_us == pytest.approx(steps[each.step].time_us * each.count)
    assert variant.gaps.launch_bound


def test_replayed_kernels_go_to_the_replays_range_and_to_their_op_if_its_capture_was_traced():
    def replays(path):
        return [(s.kind, sizes(s.gemm), s.count) for s in imported(path).variants[0].steps if s.layer == "replays"]

    assert replays(NODES) == [("gemm", (56, 768, 512), 3), ("pointwise", None, 3)]
    assert replays(TORCH) == [("gemm", None, 3), ("pointwise", None, 3)]
    assert replays(GRAPHS) == []
    assert re.match("3 graph replays .*--cuda-graph-trace=node", imported(GRAPHS).variants[0].notes[0])


def test_our_capture_has_the_steps_and_kernels_of_a_measured_run():
    """The run is of all twelve layers, and of another process."""
    captured, run = imported(CAPTURE), engine.Result.load(bundled("traces") / "bert.json")
    assert captured.environment["gpu"] == run.environment["gpu"]
    for traced, measured in zip(captured.variants, [v for v in run.variants if v.dtype == "fp16"], strict=True):
        fields = ("id", "backend", "fusion", "dtype", "device")
        assert [getattr(traced, field) for field in fields] == [getattr(measured, field) for field in fields]
        steps = [step for step in measured.steps if step.layer in ("layer0", "layer1")]
        assert [op for step in traced.steps for op in step.covers] == [op for step in steps for op in step.covers]
        assert traced.kernels == sum(step.kernels for step in steps)
        raced = CLOSE_RACE if traced.backend == "best" else ()
        ours, theirs = ([s for s in each if not s.name.endswith(raced)] for each in (traced.steps, steps))
        for field in ("name", "layer", "kind", "dtype", "ops", "covers", "gemm", "kernels", "flops", "bytes", "count"):
            assert [getattr(step, field) for step in ours] == [getattr(step, field) for step in theirs], field
        traced_us, measured_us = (sum(s.time_us for s in each if s.gemm) for each in (traced.steps, steps))
        assert traced_us == pytest.approx(measured_us, rel=0.1)
        assert traced.passes == 1


@pytest.mark.parametrize("path", [CAPTURE, *sorted(RECORDED.glob("*.sqlite")), *sorted(RECORDED.glob("*.gz"))])
def test_a_committed_trace_says_nothing_of_its_host(path):
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    assert not re.search(rb"/(usr|opt|tmp|home|root)/|PATH=|PROCESSES|SYSTEM_ENV|host_name", content)


def test_a_database_is_left_as_it_was_even_in_wal_mode(tmp_path):
    path = tmp_path / "odd name?#%20.sqlite"
    shutil.copy(NODES, path)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA journal_mode = WAL")
    before = path.read_bytes()
    assert import_trace(path).variants[0].kernels == 64
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_padding_recovers_what_the_ranking_says():
    """The trace has each misaligned linear layer, and the same padded. The manual states these bounds."""
    ranking = imported(RECORDED / "linears.json.gz").variants[0].recoverable
    observed = {sizes(entry.gemm): entry.observed_us for entry in ranking}
    assert Counter(entry.cause for entry in ranking) == {"alignment": 7, "slow kernel": 4, "wave tail": 1, None: 132}
    for entry in ranking[:7]:
        gained_us = entry.observed_us - observed[sizes(entry.nearby)]
        assert 0.8 * gained_us < entry.recoverable_us / entry.count < 1.01 * gained_us
    assert ranking[0].fix.startswith("pad n from 50257 to 50304")
    assert max(entry.recoverable_us / entry.count for entry in ranking[7:]) < 1
