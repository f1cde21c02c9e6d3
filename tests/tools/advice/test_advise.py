import csv
import io
import json
from pathlib import Path

import pytest

import engine
from engine.base.files import bundled
from engine.result.schema import StepResult
from engine.runner.profiling import Selection
from engine.tools.advice import rows
from engine.tools.advice.advise import advise_result, advise_workload
from engine.tools.advice.difference import Difference
from engine.traces.traced import import_trace
from tests.tools.messages import names
from tests.traces.made import RECORDED, TorchTrace


def advised(name, device="h100", backend="cublaslt", fusion="framework", error=False, **fields):
    return advise_workload(engine.load(name, **fields), device, Selection.parse(backend, fusion, None), error)


def of(advice, cause):
    return [item for item in advice.items if item.cause == cause]


def predicted(name, backend="cublaslt", fusion="framework", device="h100", **fields):
    workload = engine.load(name, **fields)
    return engine.profile(workload, device=device, backend=backend, fusion=fusion, error=False).variants[0]


def settings(item):
    return dict(word.split("=") for word in item.options[1::2])


@pytest.mark.parametrize(("backend", "fusion"), [("cublas", "none"), ("cublaslt", "framework")])
def test_gpt2s_vocabulary_comes_first_and_saves_what_the_padded_model_does(backend, fusion):
    advice = advised("gpt2", backend=backend, fusion=fusion)
    top = advice.items[0]
    assert (top.cause, top.steps, settings(top), top.keeps_function) == (
        "alignment",
        ["head.lm"],
        {"vocab": "50304"},
        True,
    )
    before, after = predicted("gpt2", backend, fusion), predicted("gpt2", backend, fusion, vocab=50304)
    assert top.saved_us == pytest.approx(before.steps_time_us - after.steps_time_us)
    assert top.share == pytest.approx(top.saved_us / before.time_us)
    assert (top.before_us, top.after_us) == pytest.approx((3002, 440), rel=0.1)  # as measured on an H100
    assert all(item.saved_us > item.uncertainty_us for item in advice.items)
    assert advice.items == sorted(advice.items, key=lambda item: (not item.keeps_function, -item.saved_us))


@pytest.mark.parametrize(
    ("name", "fields", "padded", "keeps"),
    [
        ("bert", {"layers": 2, "ffn": 3001}, {"ffn": "3008"}, True),
        ("bert", {"layers": 2, "hidden": 780, "head_dim": 64}, {"hidden": "784"}, False),
        ("bert", {"layers": 2, "ffn": 3080, "tensor_parallel": 2}, {"ffn": "3088"}, True),
        ("mlp", {"widths": [1024, 4097, 1024]}, {"widths.1": "4160"}, True),
        ("mlp", {"widths": [1001, 4095]}, {"widths.0": "1008", "widths.1": "4096"}, True),
        ("gemm", {}, {"gemms.1.n": "50264"}, True),
    ],
)
def test_other_misaligned_sizes(name, fields, padded, keeps):
    (item,) = of(advised(name, **fields), "alignment")
    assert (settings(item), item.keeps_function) == (padded, keeps)
    before, after = predicted(name, **fields), predicted(name, **fields | padded)
    assert item.saved_us == pytest.approx(before.steps_time_us - after.steps_time_us)


def test_a_tail_is_judged_for_each_flop_and_alters_the_model():
    (item,) = (each for each in of(advised("bert", seq_len=520), "wave tail") if "seq_len" in each.change)
    before, after = predicted("bert", seq_len=520), predicted("bert", seq_len=512)
    assert (settings(item), item.keeps_function) == ({"seq_len": "512"}, False)
    assert item.saved_us == pytest.approx(before.steps_time_us - after.steps_time_us * before.flops / after.flops)


@pytest.mark.parametrize(
    ("name", "fields", "change", "keeps"),
    [
        ("mlp", {"batch": 1160, "widths": [8192, 1536]}, {"batch": "1152"}, True),
        (
            "bert",
            {"batch": 9, "seq_len": 128, "hidden": 8192, "heads": 64, "ffn": 1600, "layers": 1},
            {"ffn": "1536"},
            False,
        ),
        ("gemm", {"gemms": [{"m": 1160, "n": 1536, "k": 8192}]}, {"gemms.0.m": "1152"}, True),
    ],
)
def test_one_row_of_tiles_more_than_fills_an_a100(name, fields, change, keeps):
    tails = of(advised(name, "a100", "cublas", "none", dtype="bf16", **fields), "wave tail")
    assert (change, keeps) in [(settings(item), item.keeps_function) for item in tails]


def test_a_head_size_that_the_kernels_suit():
    assert settings(*of(advised("bert", hidden=960, batch=2, seq_len=2048), "head size")) == {"heads": "15"}


def test_fusions_are_those_that_the_framework_leaves_and_another_gelu_is_set_apart():
    advice = advised("bert")
    gelus = {item.keeps_function: item for item in of(advice, "fusion") if "layer0.mlp.act" in item.steps}
    assert ("hgemm" in gelus[True].change, "tanh" in gelus[False].change) == (True, True)
    saving = [
        s for s in predicted("bert", fusion="full").savings if (s.baseline, s.rule) == ("framework", "activation")
    ]
    assert gelus[False].saved_us == pytest.approx(sum(s.before.time_us - s.after.time_us for s in saving))
    assert not any("layer0.attn.scores" in item.steps for item in advice.items)
    assert "hgemm" in of(advice, "backend")[0].change
    assert not of(advice, "launch")


def test_a_small_pass_needs_a_graph():
    """Eager PyTorch took 2,366 us over these 120 steps on an H100's host."""
    advice = advised("bert", batch=1, seq_len=128)
    top, *others = advice.items
    assert (top.cause, top.before_us) == ("launch", pytest.approx(2366, rel=0.05))
    assert (advice.time_us, advice.time_of, bool(others)) == (top.before_us, "eager", True)
    assert [item.share for item in advice.items] == pytest.approx([i.saved_us / top.before_us for i in advice.items])


def test_one_padding_of_two_rows_is_one_item():
    gemms = [{"m": m, "n": 50257, "k": 768} for m in (2048, 4096)]
    (item,) = of(advised("gemm", gemms=gemms), "alignment")
    before, after = predicted("gemm", gemms=gemms), predicted("gemm", gemms=gemms, **settings(item))
    assert sorted(settings(item)) == ["gemms.0.n", "gemms.1.n"]
    assert item.saved_us == pytest.approx(before.steps_time_us - after.steps_time_us)


@pytest.mark.parametrize(("name", "fields"), [("gpt2", {"layers": 2}), ("resnet50", {}), ("gemm", {})])
def test_a_workload_its_result_and_the_end_of_its_run_agree_on_each_saving(name, fields):
    result = engine.profile(engine.load(name, **fields), device="h100", error=False)
    of_workload, of_result = advised(name, **fields), advise_result(result, error=False)
    assert of_workload.items == of_result.items
    assert advise_result(result, error=False, only_top=True).items[0] == of_result.items[0]
    assert len({item.change for item in of_result.items}) == len(of_result.items)


def test_decode_gains_from_its_batch_and_from_fp8_at_an_error():
    small = {"layers": 1, "seq_len": 16, "batch": 4, "hidden": 2048, "heads": 16, "ffn": 4096, "vocab": 8192}
    batch, int4, fp8 = of(advised("llama3-8b-decode", error=True, **small), "memory")
    before, doubled = (predicted("llama3-8b-decode", **small | {"batch": size}) for size in (4, 8))
    assert (batch.keeps_function, fp8.keeps_function) == (True, False) and int4.error_after > fp8.error_after
    assert batch.saved_us == pytest.approx(before.steps_time_us - doubled.steps_time_us / 2)
    workload = engine.load("llama3-8b-decode", **small)
    errors = engine.profile(workload, device="h100", backend="cublaslt", fusion="framework", dtype="bf16,fp8").variants
    assert (fp8.error_before, fp8.error_after) == pytest.approx([variant.error for variant in errors])


@pytest.mark.parametrize(
    ("name", "backend", "fields", "narrowed"),
    [
        ("llama3-8b-decode", "cublaslt", {"batch": 1}, ("cublaslt", "fp8")),
        ("llama3-8b-decode", "hgemm", {}, ("best", "fp8")),
        ("bert", "cublas", {"dtype": "fp32"}, ("cublas", "tf32")),
    ],
)
def test_a_narrower_dtype_saves_what_its_run_does_with_all_its_quantising(name, backend, fields, narrowed):
    (item,) = (each for each in advised(name, backend=backend, **fields).items if narrowed[1] in each.options)
    assert item.options[:4] == ["--dtype", narrowed[1], "--backend", narrowed[0]]
    before, after = predicted(name, backend, **fields), predicted(name, narrowed[0], **fields | {"dtype": narrowed[1]})
    assert item.saved_us == pytest.approx(before.steps_time_us - after.steps_time_us)


def test_fp8_is_not_advised_where_quantising_eats_its_gain():
    assert not any("FP8" in item.change for item in advised("gpt2", mode="decode", batch=1).items)


@pytest.mark.parametrize(
    ("device", "fields", "is_told"),
    [("h100", {}, True), ("a100", {}, False), ("h100", {"mode": "train"}, False), ("h100", {"batch": 8}, False)],
)
def test_it_says_where_fp8_was_not_tried_but_may_pay(device, fields, is_told):
    notes = advised("mlp", device, "best", "full", **fields).notes
    assert any("--dtype fp16,fp8" in note for note in notes) == is_told


def test_a_large_saving_that_is_too_uncertain_is_named_and_not_denied(monkeypatch):
    monkeypatch.setattr(Difference, "uncertainty_us", lambda self, work_ratio=1.0: 1.01 * abs(self.saved_us))
    advice = advised("gpt2")
    assert (of(advice, "alignment"), advice.is_complete) == ([], False)
    assert any("pad vocab to 50304" in note for note in advice.notes)


def test_a_batch_that_would_not_fit_is_not_advised():
    advice = advised("llama3-8b-decode", "l4")
    assert not any("batch" in item.change for item in advice.items)
    assert (advice.is_complete, "batch=32 it would not fit" in " ".join(advice.notes)) == (False, True)


def test_a_list_that_does_not_fit_is_told_so_first(tmp_path):
    (tmp_path / "big.csv").write_text("m,n,k\n200000,200000,8192\n")
    assert advised(tmp_path / "big.csv").notes[0].startswith("It does not fit, which comes first: it needs 80.6 GiB")


def test_tf32_is_advised_for_the_fp32_rows_of_a_mixed_list(tmp_path):
    for dtype in ("fp32", "tf32"):
        (tmp_path / f"{dtype}.csv").write_text(f"name,m,n,k,dtype\na,1024,1024,1024,{dtype}\nb,256,256,256,fp16\n")
    (item,) = of(advised(tmp_path / "fp32.csv", error=True), "precision")
    before, after = predicted(tmp_path / "fp32.csv"), predicted(tmp_path / "tf32.csv")
    assert (item.steps, item.options, item.keeps_function) == (["a"], [], False)
    assert item.error_after > 10 * item.error_before
    assert item.saved_us == pytest.approx(before.steps_time_us - after.steps_time_us)


def test_top_advice_that_saves_more_than_the_run_takes_names_its_total(cli):
    out = cli("run", "mlp", "--set", "widths=[32,32,32,32,32,32,32,32]", "--device", "h100", "--no-error")[1]
    assert "CUDA graph" in (text := " ".join(out.split())) and "launching it step by step" in text


def test_a_measured_result_gives_its_candidates_and_convolutions():
    result = engine.Result.load(bundled("traces") / "resnet50.json")
    advice, variant = advise_result(result), result.variants[1]
    (im2col,), (candidate,) = of(advice, "im2col"), of(advice, "candidate")
    assert (advice.variant, im2col.source, candidate.source) == ("cublaslt/framework/fp16", "measured", "measured")
    bare_us = sum(max(0, c.im2col_us + c.gemm_us - c.cudnn_us) for c in variant.convolutions if c.im2col_us)
    assert im2col.saved_us == pytest.approx(bare_us, rel=0.1)
    tunings = [step.tuning for step in variant.steps if step.name in candidate.steps]
    assert candidate.saved_us == pytest.approx(sum(t.first_time_us - t.candidates[t.chosen].time_us for t in tunings))
    assert {item.source for item in of(advice, "fusion")} == {"predicted"}

    (foreseen,) = of(advised("resnet50"), "im2col")
    names = set(foreseen.steps)
    measured_us = sum(c.im2col_us + c.gemm_us - c.cudnn_us for c in variant.convolutions if c.site in names)
    assert abs(foreseen.saved_us - measured_us) < foreseen.uncertainty_us


def test_without_a_profile_a_measured_result_says_what_was_not_tried():
    result = engine.Result.load(bundled("traces") / "gpt2.json")
    result.environment["gpu"] = "NVIDIA Future"
    advice = advise_result(result)
    assert (of(advice, "alignment"), advice.is_complete, "calibrate" in advice.notes[0]) == ([], False, True)
    assert advise_result(result, "h200").items[0].cause == "alignment"


def test_a_difference_within_the_changed_steps_own_noise_is_not_a_saving():
    def step(time_us, spread_us):
        return StepResult(name="a", layer="a", kind="gemm", source="measured", time_us=time_us, spread_us=spread_us)

    assert Difference([step(100, 3)] * 2, [step(90, 4)] * 2).uncertainty_us() == 10
    assert Difference([step(300, 0)], [step(400, 0)]).uncertainty_us() == 5


def test_a_long_lists_costliest_rows_are_tried_under_their_own_places(monkeypatch):
    monkeypatch.setattr(rows, "MAX_ROWS", 1)
    gemms = [{"name": "a", "m": 64, "n": 64, "k": 64}, {"name": "a", "m": 512, "n": 1001, "k": 1024, "count": 10}]
    advice = advised("gemm", gemms=gemms)
    (item,) = of(advice, "alignment")
    assert (item.steps, settings(item)) == (["a~2"], {"gemms.1.n": "1008"})
    assert item.before_us == pytest.approx(10 * predicted("gemm", gemms=gemms).steps[1].time_us)
    assert "1 costliest of the 2 rows" in advice.notes[0]


def test_a_trace():
    result = import_trace(RECORDED / "torch.json.gz")
    advice, ranking = advise_result(result), result.variants[0].recoverable
    assert [item.cause for item in advice.items[:3]] == ["idle", "launch", "alignment"]
    padding, view = of(advice, "alignment")
    assert padding.steps == ["model.addmm 384x1001x1024", "backward.mm 384x1024x1001"]
    assert padding.saved_us == pytest.approx(ranking[0].recoverable_us + ranking[1].recoverable_us)
    assert view.saved_us == pytest.approx(ranking[2].recoverable_us)
    assert [item.saved_us / item.share for item in advice.items] == pytest.approx(
        [result.variants[0].span_us] * len(advice.items)
    )
    assert not advice.is_complete


def test_a_traces_unfused_kernel_and_its_fp32(tmp_path):
    trace = TorchTrace().gemm(4096, 4096, 4096, 10, 2800, dtype="float").gemm(4096, 3072, 768, 2810, 31)
    advice = advise_result(trace.kernel("gelu_kernel", 2811, 2841, 60).imported(tmp_path))
    fusion, tf32 = advice.items
    assert (fusion.cause, fusion.before_us, 0 <= fusion.after_us < 10) == ("fusion", 60, True)
    assert (tf32.cause, tf32.keeps_function, tf32.before_us) == ("precision", False, 2800)
    assert not of(advise_result(import_trace(bundled("traces") / "bert-capture.sqlite")), "launch")


def test_a_good_workload_gets_that_answer(cli):
    Path("good.csv").write_text("m,n,k\n4096,4096,4096\n")
    status, out, _ = cli("advise", "good.csv", "--device", "h100")
    assert (status, "Nothing is worth changing" in out) == (0, True)
    assert cli("advise", "good.csv", "--device", "h100", "--format", "csv")[1].count("\n") == 1
    assert not Path("results").exists()


def test_a_run_ends_with_the_top_item_of_its_saved_result(cli):
    _, out, _ = cli("run", "gpt2", "--device", "h100", "--no-error", "--dtype", "bf16", "--out", "a.json")
    status, printed, _ = cli("advise", "a.json", "--format", "json", "--out", "advice.json")
    advice = json.loads(printed)
    assert (status, advice["variant"]) == (0, "cublaslt/framework/bf16")
    assert advice == json.loads(Path("advice.json").read_text())
    top, told = advice["items"][0], " ".join(out.split()).partition("Top advice")[2]
    assert top["change"] in told and names(told, f"head.lm {top['saved_us'] / 1000:.2f} ms")
    (first, *_) = csv.DictReader(io.StringIO(cli("advise", "a.json#cublas/none/bf16", "--format", "csv")[1]))
    assert (first["steps"], first["options"]) == ("head.lm", "'--set vocab=50304")
    table = cli("advise", "a.json#cublas/none/bf16", "--details")[1]
    assert table.index("keep the model's function") < table.index("vocab") < table.index("alter") < table.index("heads")


@pytest.mark.parametrize(
    "arguments",
    [
        ("bert", "--backend", "cublas,hgemm"),
        ("bert", "--set", "hidden=770"),
        (bundled("traces") / "bert.json", "--set", "batch=2"),
        (bundled("traces") / "bert.json", "--out", bundled("traces") / "bert.json"),
        (f"{bundled('traces') / 'bert.json'}#other",),
    ],
)
def test_bad_input(cli, arguments):
    status, out, err = cli("advise", *arguments)
    assert (status, out, err.count("\n")) == (2, "", 1)
