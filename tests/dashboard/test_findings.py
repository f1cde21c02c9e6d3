"""What the pages conclude, and how they show failures, losses and unknowns."""

import pandas as pd
import pytest

import engine
from dashboard.answers import what_precision_costs
from dashboard.style import DTYPE_COLOURS, SLOWER_COLOUR, speedup_text
from dashboard.tables import _in_own_unit
from engine.base.files import bundled
from engine.base.units import size_text, time_text
from engine.result.benchmark import Bench
from engine.result.schema import ConvolutionResult
from tests.dashboard.driver import FUSED, FUSED_ROW, RESULT_PAGES, example, labels, stack_heights, variant_of
from tests.traces.made import TorchTrace


def test_the_first_page_says_where_berts_time_goes_what_fusion_saves_and_what_bf16_costs(dashboard):
    bert, says = example("bert"), dashboard.start().says
    usual, fp16, bf16 = (
        variant_of(bert, name) for name in ("cublaslt/framework/fp16", "best/full/fp16", "best/full/bf16")
    )
    speedup = variant_of(bert, "cublaslt/framework/bf16").time_us / bf16.time_us
    assert says(bf16.id, "fastest", f"{speedup:.2f}", "cublaslt/framework/bf16")
    up_us = sum(step.in_pass_us for step in usual.steps if step.name.endswith("mlp.up"))
    assert says("mlp.up", f"{up_us / usual.in_pass_us:.0%}")
    bars = dashboard.charts[f"Layers of {usual.id}, measured in the pass"]
    assert stack_heights(bars) == pytest.approx({layer.name: layer.in_pass_us for layer in usual.layers})
    beyond_us, saved_us = (
        sum(s.before.time_us - s.after.time_us for s in fp16.savings if s.baseline == name)
        for name in ("framework", "none")
    )
    assert dashboard.cards["fusion"][0].startswith(f"{1 + beyond_us / fp16.steps_time_us:.2f}x faster")
    assert says(fp16.id, time_text(beyond_us), "on our kernels", time_text(saved_us), "no fusion")
    assert says(bf16.id, f"{fp16.time_us / bf16.time_us:.2f}x faster", f"{bf16.error / fp16.error:.1f}x")

    cards = dashboard.choose(variant="hgemm/epilogues/bf16").cards
    assert cards["time"][0] == time_text(variant_of(bert, "hgemm/epilogues/bf16").time_us)
    assert "x slower" in cards["fusion"][0]


@pytest.mark.parametrize(("ratio", "is_tie"), [(1.015, True), (1.03, False)])
def test_two_dtypes_whose_measured_times_are_close_are_within_noise(ratio, is_tie):
    bert = example("bert")
    variant_of(bert, "best/full/fp16").time_us = ratio * variant_of(bert, "best/full/bf16").time_us
    said = what_precision_costs(bert)
    assert "faster than fp16" in said and ("(within noise)" in said) == is_tie


def test_a_convolution_nets_gain_is_also_given_against_cudnn(dashboard):
    resnet = example("resnet50")
    usual, best = variant_of(resnet, "cublaslt/framework/fp16"), min(resnet.variants, key=lambda v: v.time_us)
    with_cudnn_us = usual.time_us - sum(c.im2col_us + c.gemm_us - c.cudnn_us for c in usual.convolutions)
    ratios = [f"{time_us / best.time_us:.2f}x faster" for time_us in (usual.time_us, with_cudnn_us)]
    assert dashboard.example("resnet50").says(ratios[0], "on our kernels", "im2col", "cuDNN", ratios[1])
    assert "cuDNN" in dashboard.cards["fusion"][0]

    for variant in resnet.variants:
        variant.convolutions[0].cudnn_us = None
    assert "cuDNN" not in dashboard.start(resnet).cards["fusion"][0]
    assert dashboard.page("fusion").says("im2col takes") and not dashboard.says("cuDNN", "x faster")


def test_an_error_pass_that_stops_short_shows_its_last_layer(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    for variant in result.variants:
        variant.error, variant.error_coverage.layers_covered = None, 1
        for each in (variant.layers[1], *(step for step in variant.steps if step.layer == "layer1")):
            each.error = each.accumulated_error = None
    errors = [variant.layers[0].accumulated_error for variant in result.variants]
    assert dashboard.start(result).cards["error"][0].startswith(f"{errors[1]:.1e}")
    assert dashboard.charts["Error against float64 at layer0, predicted"]["data"][0]["x"] == errors
    assert dashboard.csv("variants")["error"].isna().all()
    for page in ("overview", "layers", "precision"):
        assert dashboard.page(page).says("layer0", "because", "1 of 2")


def test_the_dtypes_of_a_lists_rows_are_told_apart(dashboard):
    dtypes = ["fp16", "bf16", "fp32"]
    rows = [{"name": "a", "m": 64, "n": 64, "k": 64, "dtype": dtype} for dtype in dtypes]
    dashboard.start(engine.profile(engine.load("gemm", gemms=rows), device="h100", backend="cublas"))
    colours = {DTYPE_COLOURS[dtype] for dtype in dtypes}
    assert set(dashboard.charts["Largest errors, predicted"]["data"][0]["marker"]["color"]) == colours
    for table in ("layers", "steps"):
        assert set(dashboard.page("layers").tables[table]["dtype"]) == set(dtypes)
    for page, title in (("precision", "Accumulated error"), ("roofline", "Steps that multiply matrices")):
        points = [t for t in dashboard.page(page).traces(f"{title}, predicted").values() if t["mode"] == "markers"]
        assert {trace["name"].split()[-1]: trace["marker"]["color"] for trace in points} == {
            dtype: DTYPE_COLOURS[dtype] for dtype in dtypes
        }
        assert len({trace["marker"]["symbol"] for trace in points}) == 3


@pytest.mark.parametrize(("gain", "is_tie"), [(0.01, True), (0.03, False)])
def test_a_measured_gain_within_the_noise_is_called_so(dashboard, gain, is_tie):
    bert = example("bert")
    fp16, bf16 = variant_of(bert, "best/full/fp16"), variant_of(bert, "best/full/bf16")
    bert.variants[bert.variants.index(bf16)] = bf16.model_copy(update={"time_us": fp16.time_us * (1 - gain)})
    says = dashboard.start(bert).says
    assert says("fastest", "noise", fp16.id) == is_tie
    assert says(f"{1 / (1 - gain):.2f}x faster than fp16")
    assert says("than fp16", "noise") == is_tie


def test_only_what_a_comparison_cannot_tell_apart_is_a_tie(dashboard):
    result = engine.profile(engine.load("mlp"), device="h100", error=False)
    winner, usual = min(result.variants, key=lambda v: v.time_us), variant_of(result, "cublaslt/framework/fp16")
    assert usual.prediction.low_us < winner.prediction.high_us
    ties = dashboard.start(result).said("text").partition("Within uncertainty: ")[2].partition("\n")[0]
    assert "best/full/fp16" in ties and usual.id not in ties
    assert "faster" in dashboard.page("compare").metrics["B against A"]


def test_a_variant_over_the_error_budget_or_too_large_does_not_win(dashboard, small_bert, predicted):
    result = engine.profile(small_bert, device="h100", dtype="fp32,fp16", error_budget=1e-5)
    assert dashboard.start(result).says("best/full/fp32", "fastest", "budget")
    assert "best/full/fp32" in dashboard.cards["fusion"][1] and "Error budget 1e-05" in dashboard.said("text")

    result = predicted.model_copy(deep=True)
    first, second, *_ = sorted(result.variants, key=lambda variant: variant.time_us)
    first.memory.fits = False
    assert f"{second.id} is fastest" in dashboard.start(result).said("text")
    assert "In 1 of its 5 variants it does not fit" in dashboard.said("warning")


def test_a_dtypes_cost_and_pytorchs_variant_are_with_the_same_sums(dashboard, small_bert):
    options = {"backend": "cublaslt", "fusion": "framework", "dtype": "fp16,bf16", "accumulate": "fp16,fp32"}
    result = engine.profile(small_bert, device="h100", **options)
    fp16, bf16 = (variant_of(result, f"cublaslt/framework/{dtype}") for dtype in ("fp16", "bf16"))
    assert dashboard.start(result).says(bf16.id, f"{bf16.error / fp16.error:.1f}x the error")
    assert "fp16_sums (PyTorch" not in dashboard.said("text")
    assert dashboard.page("layers").app.selectbox("variant").value == fp16.id


def test_the_top_advice_for_gpt2_is_to_pad_its_vocabulary(dashboard):
    _, first = dashboard.example("gpt2").cards["advice"]
    assert "predicted" in first and "--set vocab=" in first


def test_repeated_layers_fold_and_one_step_opens(dashboard):
    variant = variant_of(example("gpt2"), "cublaslt/framework/fp16")
    areas = dashboard.example("gpt2").page("layers").charts["Time by layer and step, measured in the pass"]["data"][0]
    layers = [
        label.partition(":")[0] for label, parent in zip(areas["labels"], areas["parents"], strict=True) if not parent
    ]
    assert layers == ["layer0 and 11 more", "final", "head"]
    box = dashboard.field("One step")
    box.select_index(box.options.index("mlp.up"))
    dashboard.run().app.toggle("candidates").set_value(True)
    step, said = next(step for step in variant.steps if step.name == "layer0.mlp.up"), dashboard.run().said("text")
    each_us = sum(each.in_pass_us for each in variant.steps if each.name.endswith("mlp.up")) / 12
    assert dashboard.metrics["TFLOP/s"] == f"{step.useful_flops / each_us / 1e6:,.1f}"
    assert f"m {step.gemm.m:,}, n 3,072, k 768" in said and "Bound: compute" in said and step.kernel_names[0] in said
    assert list(dashboard.tables["candidates"]["time_us"]) == [each.time_us for each in step.tuning.candidates]


def test_tiny_steps_wait_for_python(dashboard, predicted):
    variant = variant_of(predicted, "cublaslt/framework/fp16")
    waiting_us = 20 * len(variant.steps) + variant.steps[-1].time_us - variant.steps_time_us
    assert dashboard.start(predicted).page("kernels").metrics["Eager wait, predicted"] == time_text(waiting_us)


def test_a_measurement_stands_against_its_own_prediction(dashboard):
    variant = variant_of(example("bert"), "cublaslt/framework/fp16")
    dashboard.start().page("compare").choose(other="A's own prediction")
    assert dashboard.metrics["B, predicted"] == time_text(variant.prediction.time_us)
    rows = dashboard.tables["comparison"].set_index("step")
    step = next(step for step in variant.steps if step.name == "layer0.mlp.up")
    assert list(rows.loc["mlp.up", ["a_time_us", "b_time_us"]]) == pytest.approx(
        [step.time_us, step.prediction.time_us]
    )
    assert dashboard.charts["One call, measured alone and predicted"]["layout"]["yaxis"]["title"]["text"].startswith(
        "B, predicted"
    )


def test_two_results_are_compared_by_the_same_variant(dashboard):
    slower = example("mlp")
    for variant in slower.variants:
        variant.time_us *= 1.5
        variant.steps[0].in_pass_us *= 3
        variant.memory_bytes *= 2
    dashboard.start(slower).choose(result="mlp (example)").page("compare").choose(other="result.json")
    assert dashboard.metrics["B against A"] == "1.50x slower"
    assert list(dashboard.tables["comparison"].iloc[0][["step", "change"]]) == ["layer0.linear", "3.00x slower"]
    bars = dashboard.charts["B against A, measured in the pass"]["data"][0]
    assert bars["x"][0] < 0 and bars["marker"]["color"][0] == SLOWER_COLOUR
    memory = next(metric for metric in dashboard.app.metric if "memory" in metric.label)
    a_bytes = variant_of(example("mlp"), dashboard.field("Variant A").value).memory_bytes
    assert (memory.value, memory.delta) == (size_text(2 * a_bytes), f"A: {size_text(a_bytes)}")


def test_the_hgemm_page_has_the_benchmarks_figures_and_marks_losses(dashboard):
    shapes, ladder = (Bench.load(bundled("benchmarks") / name) for name in ("h100.json", "h100_ladder.json"))
    rows = [row for row in shapes.rows if (row.group, row.dtype) == ("model", "bf16")]
    dashboard.start().page("hgemm").enter({"Dtype": "bf16"})
    title = "hgemm against the vendor's best, measured"
    assert dashboard.traces(title)["hgemm"]["x"] == [row.tflops for row in rows]
    assert labels(dashboard.charts[title]) == [[speedup_text(row.time_us, row.time_us * row.ratio) for row in rows]]
    colours = dashboard.traces(title)["ratio"]["marker"]["color"]
    assert [colour == SLOWER_COLOUR for colour in colours] == [row.ratio < 1 for row in rows]
    assert any(row.ratio < 1 for row in rows)
    rungs = [row for row in ladder.rows if row.name == ladder.rows[-1].name]
    expected = [*(row.tflops for row in rungs), rungs[0].vendor_tflops]
    assert dashboard.charts["The ladder, measured"]["data"][0]["x"] == expected

    rows[0].status, rows[0].ratio, rows[0].tflops = "wrong", None, None
    shapes.save(dashboard.results / "mine.json")
    assert labels(dashboard.start().page("hgemm").enter({"Dtype": "bf16"}).charts[title])[0][0] == "wrong"


def test_errors_carry_their_own_source(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    for variant in result.variants:
        variant.source = "measured"
    assert {"Total time, measured", "Error against float64, predicted"} < set(dashboard.start(result).charts)
    titles = {"Accumulated error, predicted", "Speed against error, measured and predicted"}
    assert titles < set(dashboard.page("precision").charts)


def test_overflow_is_marked_keeps_its_time_and_does_not_win(dashboard):
    workload = engine.load("mlp", batch=32, widths=[64, 64, 64], input_scale=30000)
    result = engine.profile(workload, device="h100", backend="hgemm", dtype="fp16,bf16,fp32")
    fp16, bf16 = result.variants
    fp16.time_us /= 2
    dashboard.start(result)
    assert dashboard.says(bf16.id, "fastest", time_text(bf16.time_us))
    assert dashboard.charts["Total time, predicted"]["data"][0]["x"] == [fp16.time_us, bf16.time_us]
    assert dashboard.charts["Error against float64, predicted"]["data"][0]["x"] == [None, bf16.error]
    assert labels(dashboard.charts["Error against float64, predicted"])[0][0] == "overflow"
    assert f"hgemm/epilogues/fp32: {result.skipped[0].reason}" in dashboard.said("text")
    assert "overflow in fp16" in dashboard.said("text")
    for page in RESULT_PAGES[1:]:
        assert dashboard.page(page).charts

    traces = dashboard.page("precision").traces("Accumulated error, predicted")
    assert traces[fp16.id]["y"] == [None, None]
    assert traces["overflow"]["x"] == traces[fp16.id]["x"]
    assert dashboard.traces("Speed against error, predicted")["overflow"]["x"] == [fp16.time_us]
    first = dashboard.tables["failures"].iloc[0]
    assert (first["name"], first["nan_count"]) == (fp16.steps[0].name, fp16.steps[0].nan_count)


def test_a_wrong_kernel_is_never_drawn_as_zero(dashboard, wrong):
    total = dashboard.start(wrong).charts["Total time, predicted"]
    assert (total["data"][0]["x"][FUSED_ROW], labels(total)[0][FUSED_ROW]) == (None, "wrong kernel")
    assert FUSED not in dashboard.traces("Time by kind of step, predicted")["gemm"]["y"]
    assert "wrong" in dashboard.said("error")
    assert "off by 0.5" in dashboard.said("text")

    areas = dashboard.page("layers").choose(variant=FUSED).charts["Time by layer and step, predicted"]["data"][0]
    assert "mlp.up" not in "".join(areas["labels"]) and "%" not in "".join(areas["labels"])
    traces = dashboard.choose(view="each").traces("Time per layer, predicted")
    assert traces["gemm"]["y"] == [None, None]
    assert traces["part unknown, not drawn"]["x"] == ["layer0", "layer1"]
    steps = dashboard.tables["steps"]
    assert list(steps.iloc[0][["step", "status"]]) == ["mlp.up", "wrong"]
    assert "share" not in steps

    assert dashboard.page("kernels").metrics["Launch cost, predicted"] == "unknown"
    assert dashboard.page("fusion").app.metric[0].value == "unknown"
    sites = dashboard.charts["By site, against PyTorch's fusions, predicted"]
    row = sites["data"][0]["y"].index("mlp.up (2 sites)")
    assert (sites["data"][0]["x"][row], labels(sites)[0][row]) == (None, "unknown")
    assert (
        labels(dashboard.choose(baseline="none").charts["Rule by rule, against no fusion, predicted"])[0][0]
        == "unknown"
    )
    assert len(dashboard.page("precision").traces("Accumulated error, predicted")["wrong kernel"]["x"]) == 2
    assert "1 of " in dashboard.page("roofline").said("markdown")
    assert "A's output is wrong" in dashboard.page("compare").said("text")


def test_a_loss_is_shown_as_one(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    for saving in variant_of(result, FUSED).savings:
        if saving.rule == "activation":
            saving.after = saving.after.model_copy(update={"time_us": saving.before.time_us + 500, "error": 1.0})
            saving.outcome = "slower"
    variant_of(result, FUSED).steps_time_us += 1000
    rules = (
        dashboard.start(result)
        .page("fusion")
        .choose(variant=FUSED)
        .charts["Rule by rule, against PyTorch's fusions, predicted"]
    )
    row = rules["layout"]["yaxis"]["ticktext"].index("activation")
    assert rules["data"][2]["x"][row] == pytest.approx(1000)
    assert labels(rules)[0][row] == "1.00 ms slower"
    assert dashboard.metrics["Time, predicted"].endswith("slower")
    assert dashboard.tables["savings"]["outcome"].iloc[0] == "slower"
    sites = dashboard.charts["By site, against PyTorch's fusions, predicted"]
    assert labels(sites)[3][sites["data"][0]["y"].index("mlp.up (2 sites)")].endswith("% more")


def test_savings_are_against_the_framework_unless_there_are_none_or_it_is_changed(dashboard, predicted, small_bert):
    def beyond(fusion):
        """Planned apart from the variant whose savings are shown."""
        other = engine.profile(small_bert, device="h100", backend="best", fusion=fusion, error=False)
        saved_us = other.variants[0].steps_time_us - variant_of(predicted, "best/full/fp16").steps_time_us
        return f"{time_text(saved_us)} faster"

    assert dashboard.start(predicted).page("fusion").metrics["Time, predicted"] == beyond("framework")
    assert "By site, against no fusion, predicted" in dashboard.choose(variant="cublaslt/framework/fp16").charts
    assert dashboard.choose(variant="best/full/fp16").metrics["Time, predicted"] == beyond("framework")
    assert dashboard.choose(baseline="none").metrics["Time, predicted"] == beyond("none")


def test_predicted_times_have_their_intervals_and_flags(dashboard, small_bert):
    result = engine.profile(small_bert, device="t4", backend="cublas", error=False)
    (variant,), totals = result.variants, dashboard.start(result).tables["variants"]
    assert (totals["low_us"][0], totals["high_us"][0]) == (variant.prediction.low_us, variant.prediction.high_us)
    steps = dashboard.page("layers").tables["steps"]
    assert (steps["high_us"] > 1.5 * steps["time_us"]).all() and "specifications alone" in dashboard.said("text")


def test_a_served_model_shows_its_rate_memory_and_backends(dashboard, experts):
    rates, memory, workload = map(dashboard.start(experts).tables.get, ("variants", "memory", "workload"))
    assert list(rates["tokens_per_s"]) == pytest.approx([2048e6 / variant.time_us for variant in experts.variants])
    assert set(memory["cache"]) == {2 * 2 * 2048 * 4 * 128 * 2 / 2**30} and set(memory["fits"]) == {"yes"}
    assert ["experts.top_k", "2"] in workload.to_numpy().tolist()
    assert dashboard.says("busiest of 2 GPUs", "Communication, predicted", "all of it exposed")
    steps = dashboard.page("layers").choose(variant="best/full/bf16").tables["steps"]
    assert steps.set_index("step")["backend"]["attn.scores"] == "cudnn"
    colours = dashboard.charts["By kind, predicted"]["data"][0]["marker"]["color"]
    assert len(set(colours)) == len(colours) > 3


def test_a_layer_that_the_first_variant_lacks_keeps_its_place(dashboard, experts):
    result = experts.model_copy(deep=True)
    result.variants.reverse()
    result.variants[0].steps = [step for step in result.variants[0].steps if step.layer != "final"]
    dashboard.start(result).page("layers").choose(view="all")
    axis = dashboard.charts["Time per layer, predicted"]["layout"]["xaxis"]
    assert axis["categoryarray"] == ["layer0", "layer1", "final", "head"]


def test_a_summed_total_says_so(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    for variant in result.variants:
        variant.source = "measured"
    result.variants[0].summed_blocks, result.variants[0].time_us = 2, 50.0
    first, *others = labels(dashboard.start(result).charts["Total time, measured"])[0]
    assert first == "50.0 us (summed)" and "summed" not in "".join(others)
    assert "block by block and summed" in dashboard.said("text")
    assert "one at a time, to 50.0 us" in dashboard.page("layers").choose(variant=result.variants[0].id).helps


def test_convolutions_stand_beside_cudnn(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    result.variants[0].convolutions = [
        ConvolutionResult(site=site, layer=site, kernel=[3, 3], source="measured", im2col_us=4, gemm_us=5, cudnn_us=us)
        for site, us in (("a", 6), ("b", 10), ("c", 6))
    ]
    table = dashboard.start(result).page("layers").choose(variant=result.variants[0].id).tables["convolutions"]
    assert table[["site", "verdict", "saved_us"]].to_numpy().tolist() == [["a", "loses", -6], ["b", "pays", 1]]
    assert "against cuDNN, measured" in dashboard.said("markdown")
    assert "convolutions" not in dashboard.choose(variant=FUSED).tables


def test_a_refusal_gives_its_reason(dashboard, small_bert):
    result = engine.profile(small_bert, device="h100", backend="cublas", fusion="epilogues", error=False)
    (reason,) = {saving.reason for saving in result.variants[0].savings if saving.rule == "bias"}
    dashboard.start(result).page("fusion").choose(baseline="none")
    assert "cuBLAS" in reason and dashboard.says("layer0.attn.qkv", "7 more", "bias", reason)


def test_precision_shows_a_budgets_plan_and_each_steps_figures(dashboard):
    model = engine.load("gpt2", batch=2, seq_len=16, layers=1, hidden=64, heads=2, ffn=96, vocab=104)
    result = engine.profile(model, device="h100", dtype="fp16,fp8", error_budget=0.01)
    dashboard.start(result).page("precision").choose(variant="best/full/fp8")
    _, by_gemm, summary, steps = dashboard.tables.values()
    assert list(by_gemm["name"]) == [each.name for each in result.error_budget.sensitivities]
    assert list(summary["kl_divergence"]) == [variant.head.kl_divergence for variant in result.variants]
    assert list(steps["max_error"]) == [step.max_error for step in result.variants[1].steps]
    assert len({trace["x"][-1] for trace in dashboard.traces("Accumulated error, predicted").values()}) == 1
    assert "Error budget 0.01: best/full/fp16" in dashboard.said("text")
    assert "not the model's accuracy" in dashboard.helps


def test_of_many_dtypes_only_the_fastest_are_put_in_words():
    model = engine.load("mlp", batch=1, widths=[4096, 4096])
    result = engine.profile(model, device="h100", backend="best", dtype="fp32,bf16,int8,int4,mxfp4", error=False)
    said = what_precision_costs(result)
    assert "/int4 is" in said and "/bf16" not in said and said.endswith("2 more dtypes are in the result.")


def test_an_overflow_is_the_top_advice(dashboard):
    result = engine.profile(engine.load("mlp", batch=8, widths=[64, 64], input_scale=1e5), device="h100")
    _, first = dashboard.start(result).cards["advice"]
    assert result.variants[1].first_overflow in first and "--dtype bf16" in first


def test_a_damaged_trace_says_so_first_and_says_what_share_it_judged(dashboard, tmp_path):
    trace = TorchTrace().gemm(4096, 4096, 4096, 100, 180).call("cudaLaunchKernel", 200).kernel("sgemm", 210, 300, 60)
    texts = [text.value for text in dashboard.start(trace.imported(tmp_path)).app.main.text]
    assert any(text.startswith("1 of 3 launches") for text in texts[:2])
    assert any("75% of the GEMM time" in text for text in texts)
    assert any("75% of the GEMM time" in text.value for text in dashboard.page("layers").app.text)


@pytest.mark.parametrize(
    ("times_us", "first"),
    [([43_600, 2e6, 9e6], "43.6 ms"), ([524, 2e5, 9e6], "0.524 ms"), ([4e5, 2e6, 9e6], "0.40 s"), ([3, 25], "3.0 us")],
)
def test_a_columns_shortest_time_keeps_its_digits(times_us, first):
    scaled, form = _in_own_unit(pd.Series(times_us, dtype="float64"))
    assert form.replace(",", "") % scaled[0] == first
