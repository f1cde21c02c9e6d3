import json
import os
import re

import pytest

import engine
from engine.files import bundled
from engine.importers.traced import import_trace
from engine.result.schema import ConvolutionResult, Result
from tests.importers.made import RECORDED, TorchTrace

PAGES = ("overview", "layers", "kernels", "fusion", "precision")
MARKDOWN = ("markdown", "caption", "header", "subheader", "error", "warning", "info")
FUSED = "hgemm/epilogues/fp16"
FUSED_ROW = 3
EXAMPLES = sorted(path.stem for path in bundled("traces").glob("*.json"))


def stack_heights(figure):
    heights = {}
    for trace in figure["data"]:
        for layer, value in zip(trace["x"], trace["y"], strict=True):
            heights[layer] = heights.get(layer, 0) + value
    return heights


def labels(figure):
    """The text beside the bars, for each panel."""
    return [[text.strip() for text in trace["text"]] for trace in figure["data"] if trace.get("mode") == "text"]


def variant_of(result, variant_id):
    return next(variant for variant in result.variants if variant.id == variant_id)


def hgemm_of(result):
    return next(variant for variant in result.variants if variant.backend == "hgemm")


def check_every_page(dashboard, result, source):
    variants, fused = result.variants, hgemm_of(result)

    assert dashboard.traces(f"Total time, {source}")[None]["y"] == [v.id for v in variants]
    assert dashboard.charts[f"Total time, {source}"]["data"][0]["x"] == [v.time_us for v in variants]
    assert dashboard.charts[f"Error against float64, {source}"]["data"][0]["x"] == [v.error for v in variants]
    for variant in variants:
        bars = dashboard.traces(f"Time per layer, {source}")[variant.id]
        assert bars["x"] == [layer.name for layer in variant.layers]
        assert bars["y"] == pytest.approx([layer.time_us for layer in variant.layers])

    dashboard.page("layers").choose(variant=fused.id)
    heights = stack_heights(dashboard.charts[f"Time per layer, {source}"])
    assert heights == pytest.approx({layer.name: layer.time_us for layer in fused.layers})
    steps = dashboard.app.dataframe[0].value
    assert steps["total_us"].sum() == pytest.approx(fused.steps_time_us)
    assert steps["share"].sum() == pytest.approx(100)
    assert steps["roofline_share"].max() == pytest.approx(100 * max(step.roofline_share for step in fused.steps))
    assert "L2" in dashboard.said("caption")

    dashboard.page("kernels")
    assert dashboard.app.selectbox("variant").value == fused.id
    assert dashboard.charts[f"Kernels of each variant, {source}"]["data"][0]["x"] == [v.kernels for v in variants]
    heights = stack_heights(dashboard.charts[f"Kernels per layer, {source}"])
    assert heights == {layer.name: layer.kernels for layer in fused.layers}

    dashboard.page("fusion")
    present = {saving.baseline for saving in fused.savings}
    assert present
    for baseline in present:
        if len(present) > 1:
            dashboard.choose(baseline_framework=baseline)
        saved_us = sum((s.before.time_us - s.after.time_us) * s.count for s in fused.savings if s.baseline == baseline)
        assert dashboard.app.metric[0].value == f"{abs(saved_us):,.1f} µs"
        for title in ("By rule", "By site"):
            gains, losses = dashboard.charts[f"{title}, against {baseline}, {source}"]["data"][:2]
            assert sum(gains["x"] + losses["x"]) == pytest.approx(saved_us)

    dashboard.page("precision")
    for title, field in (("Accumulated error", "accumulated_error"), ("Each step's own error", "error")):
        assert dashboard.charts[f"{title}, {source}"]["layout"]["yaxis"]["type"] == "log"
        assert dashboard.traces(f"{title}, {source}")[fused.id]["y"] == [getattr(s, field) or None for s in fused.steps]
    assert fused.error_coverage.description in dashboard.said("text")


def test_predicted_figures_are_the_results(dashboard, predicted):
    check_every_page(dashboard.start(predicted), predicted, "predicted")
    assert "--device cuda" in dashboard.page("kernels").said("code")


@pytest.mark.parametrize("name", EXAMPLES)
def test_measured_figures_are_the_examples(dashboard, name):
    result = Result.load(bundled("traces") / f"{name}.json")
    dashboard.start()
    assert dashboard.app.selectbox("result").value == "bert (example)"
    dashboard.choose(result=f"{name} (example)")
    assert f"measured on {result.environment['gpu']}" in dashboard.said("text")
    check_every_page(dashboard, result, "measured")

    names = dashboard.page("kernels").app.dataframe[0].value
    steps = hgemm_of(result).steps
    assert set(names["kernel"]) == {kernel for step in steps for kernel in step.kernel_names}
    assert names["launches"].sum() == sum(step.kernels * step.count for step in steps)


def test_errors_carry_their_own_source(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    for variant in result.variants:
        variant.source = "measured"
    assert {"Total time, measured", "Error against float64, predicted"} < set(dashboard.start(result).charts)
    assert "Accumulated error, predicted" in dashboard.page("precision").charts


def test_a_backend_keeps_its_colour(dashboard, predicted):
    colour = dashboard.start(predicted).charts["Total time, predicted"]["data"][0]["marker"]["color"][FUSED_ROW]
    assert dashboard.traces("Time per layer, predicted")[FUSED]["marker"]["color"] == colour
    dashboard.page("fusion").choose(variant=FUSED)
    assert dashboard.traces("By rule, against framework, predicted")["gain"]["marker"]["color"] == colour
    assert dashboard.page("precision").traces("Accumulated error, predicted")[FUSED]["line"]["color"] == colour


def test_pages_without_their_data_name_the_command(dashboard, small_bert):
    dashboard.start(engine.profile(small_bert, device="h100", fusion="none", error=False))
    assert list(dashboard.charts) == ["Total time, predicted", "Time per layer, predicted"]
    assert dashboard.page("layers").charts
    assert dashboard.page("kernels").charts
    for page, option in (("fusion", "--fusion full"), ("precision", "without --no-error")):
        assert not dashboard.page(page).charts
        assert option in dashboard.said("code")


def test_overflow_is_marked_and_keeps_its_time(dashboard):
    workload = engine.load("mlp", batch=32, widths=[64, 64, 64], input_scale=30000)
    result = engine.profile(workload, device="h100", backend="hgemm", dtype="fp16,bf16,fp32")
    fp16, bf16 = result.variants
    dashboard.start(result)
    assert dashboard.charts["Total time, predicted"]["data"][0]["x"] == [fp16.time_us, bf16.time_us]
    assert dashboard.charts["Error against float64, predicted"]["data"][0]["x"] == [None, bf16.error]
    assert labels(dashboard.charts["Error against float64, predicted"])[0][0] == "overflow"
    assert f"hgemm/epilogues/fp32: {result.skipped[0].reason}" in dashboard.said("text")
    for page in PAGES[1:]:
        assert dashboard.page(page).charts

    traces = dashboard.traces("Accumulated error, predicted")
    assert traces[fp16.id]["y"] == [None, None]
    assert traces["overflow"]["x"] == traces[fp16.id]["x"]
    first = dashboard.app.dataframe[0].value.iloc[0]
    assert (first["name"], first["nan_count"]) == (fp16.steps[0].name, fp16.steps[0].nan_count)


def test_a_wrong_kernel_is_never_drawn_as_zero(dashboard, wrong):
    total = dashboard.start(wrong).charts["Total time, predicted"]
    assert (total["data"][0]["x"][FUSED_ROW], labels(total)[0][FUSED_ROW]) == (None, "wrong kernel")
    assert dashboard.traces("Time per layer, predicted")[FUSED]["y"] == [None, None]
    assert "wrong" in dashboard.said("error")
    assert "off by 0.5" in dashboard.said("text")

    traces = dashboard.page("layers").choose(variant=FUSED).traces("Time per layer, predicted")
    assert traces["gemm"]["y"] == [None, None]
    assert traces["part unknown, not drawn"]["x"] == ["layer0", "layer1"]
    steps = dashboard.app.dataframe[0].value
    assert list(steps.iloc[0][["step", "status"]]) == ["mlp.up", "wrong"]
    assert "share" not in steps

    assert dashboard.page("kernels").charts
    assert dashboard.page("fusion").app.metric[0].value == "unknown"
    sites = dashboard.charts["By site, against framework, predicted"]
    row = sites["data"][0]["y"].index("mlp.up (2 sites)")
    assert (sites["data"][0]["x"][row], labels(sites)[0][row]) == (None, "unknown")
    assert len(dashboard.page("precision").traces("Accumulated error, predicted")["wrong kernel"]["x"]) == 2


def test_a_loss_is_shown_as_one(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    for saving in variant_of(result, FUSED).savings:
        if saving.rule == "activation":
            saving.after.time_us, saving.outcome = saving.before.time_us + 500, "slower"
    rules = dashboard.start(result).page("fusion").choose(variant=FUSED).charts["By rule, against framework, predicted"]
    row = rules["data"][1]["y"].index("activation")
    assert rules["data"][1]["x"][row] == pytest.approx(-1000)
    assert labels(rules)[0][row] == "-1,000.0 (loss)"
    assert dashboard.app.metric[0].label == "Time lost, predicted"
    assert dashboard.app.dataframe[0].value["outcome"].iloc[0] == "slower"


def test_savings_are_against_the_framework_unless_there_are_none_or_it_is_changed(dashboard, predicted, small_bert):
    def beyond(fusion):
        """Planned apart from the variant whose savings are shown."""
        other = engine.profile(small_bert, device="h100", backend="best", fusion=fusion, error=False)
        return f"{other.variants[0].steps_time_us - variant_of(predicted, 'best/full/fp16').steps_time_us:,.1f} µs"

    assert dashboard.start(predicted).page("fusion").app.metric[0].value == beyond("framework")
    assert "By rule, against none, predicted" in dashboard.choose(variant="cublaslt/framework/fp16").charts
    assert dashboard.choose(variant="best/full/fp16").app.metric[0].value == beyond("framework")
    assert dashboard.choose(baseline_framework="none").app.metric[0].value == beyond("none")


def test_predicted_times_have_their_intervals_and_flags(dashboard, small_bert):
    result = engine.profile(small_bert, device="t4", backend="cublas", error=False)
    (variant,), totals = result.variants, dashboard.start(result).app.dataframe[0].value
    assert (totals["low_us"][0], totals["high_us"][0]) == (variant.prediction.low_us, variant.prediction.high_us)
    steps = dashboard.page("layers").app.dataframe[0].value
    assert (steps["high_us"] > 1.5 * steps["time_us"]).all() and "specifications alone" in steps["outside"].iloc[0]


def test_a_served_model_shows_its_rate_memory_and_backends(dashboard, experts):
    rates, memory, _, workload = (table.value for table in dashboard.start(experts).app.dataframe)
    assert list(rates["tokens_per_s"]) == pytest.approx([2048e6 / variant.time_us for variant in experts.variants])
    assert set(memory["cache"]) == {2 * 2 * 2048 * 4 * 128 * 2 / 2**30} and set(memory["fits"]) == {"yes"}
    assert ["experts.top_k", "2"] in workload.to_numpy().tolist()
    assert "Not timed: 4 all-reduces" in dashboard.said("text")
    steps = dashboard.page("layers").choose(variant="best/full/bf16").app.dataframe[0].value
    assert steps.set_index("step")["backend"]["attn.scores"] == "cudnn"
    colours = [trace["marker"]["color"] for trace in dashboard.traces("Time per layer, predicted").values()]
    assert len(set(colours)) == len(colours) > 3


def test_a_layer_that_the_first_variant_lacks_keeps_its_place(dashboard, experts):
    result = experts.model_copy(deep=True)
    result.variants.reverse()
    result.variants[0].steps = [step for step in result.variants[0].steps if step.layer != "final"]
    axis = dashboard.start(result).charts["Time per layer, predicted"]["layout"]["xaxis"]
    assert axis["categoryarray"] == ["layer0", "layer1", "final", "head"]


def test_a_summed_total_says_so(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    for variant in result.variants:
        variant.source = "measured"
    result.variants[0].summed_blocks, result.variants[0].time_us = 2, 50.0
    first, *others = labels(dashboard.start(result).charts["Total time, measured"])[0]
    assert first == "50.0 µs (summed)" and "summed" not in "".join(others)
    assert "block by block and summed" in dashboard.said("text")
    assert "measured one at a time, to 50.0 µs" in dashboard.page("layers").said("caption")


def test_convolutions_stand_beside_cudnn(dashboard, predicted):
    result = predicted.model_copy(deep=True)
    result.variants[0].convolutions = [
        ConvolutionResult(site=site, layer=site, kernel=[3, 3], source="measured", im2col_us=4, gemm_us=5, cudnn_us=us)
        for site, us in (("a", 6), ("b", 10), ("c", 6))
    ]
    table = dashboard.start(result).page("layers").app.dataframe[1].value
    assert table[["site", "verdict", "saved_us"]].to_numpy().tolist() == [["a", "loses", -6], ["b", "pays", 1]]
    assert "against cuDNN, measured" in dashboard.said("subheader")
    assert len(dashboard.choose(variant=FUSED).app.dataframe) == 1


def test_a_refusal_gives_its_reason(dashboard, small_bert):
    result = engine.profile(small_bert, device="h100", backend="cublas", fusion="epilogues", error=False)
    said = dashboard.start(result).page("fusion").choose(baseline_framework="none").said("text")
    assert "layer0.attn.qkv and 7 more: the bias did not fuse, because cuBLAS has no epilogues." in said


def test_the_newest_result_opens_and_a_rewritten_one_is_read_again(dashboard, predicted, wrong):
    for seconds, name in enumerate(("b.json", "c.json", "a.json"), start=1):
        predicted.save(dashboard.results / name)
        os.utime(dashboard.results / name, (seconds, seconds))
    assert dashboard.start().app.selectbox("result").options[:3] == ["a.json", "c.json", "b.json"]
    assert not dashboard.app.error
    wrong.save(dashboard.results / "a.json")
    assert dashboard.page("overview").app.error


def test_with_nothing_to_show_every_page_names_the_command(dashboard, monkeypatch, tmp_path):
    monkeypatch.setattr("dashboard.library.bundled", lambda folder: tmp_path / folder)
    dashboard.results.rmdir()
    dashboard.start()
    for page in PAGES:
        assert dashboard.page(page).said("code") == "gemmscope run bert"


def result_json(*variants):
    return json.dumps({"type": "result", "format": 1, "variants": variants}).encode()


BARE_STEP = {"name": "a", "layer": "a", "kind": "new", "source": "traced"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"type": "result", "for', "cut short"),
        (b"\xff\x00\x01", "not UTF-8"),
        (b'{"type": "sweep", "format": 1}', "is not a result file"),
        (b'{"type": "result", "format": 99}', "upgrade"),
        (result_json({"id": "a"}), "variants.0.source"),
        (result_json({"id": "a", "source": "traced", "steps": [BARE_STEP | {"kernels": 10**30}]}), "out of range"),
    ],
    ids=["truncated", "binary", "foreign", "newer", "incomplete", "absurd"],
)
def test_a_bad_file_gets_a_message(dashboard, content, message):
    (dashboard.results / "bad.json").write_bytes(content)
    dashboard.start()
    for page in PAGES:
        assert "cannot be shown" in dashboard.page(page).said("error")
        assert "bad.json" in dashboard.said("text")
        assert message in dashboard.said("text")


@pytest.mark.parametrize(
    "variants",
    [[], [{"id": "a", "source": "traced"}], [{"id": "a", "source": "traced", "steps": [BARE_STEP]}]],
    ids=["no variants", "no steps", "no figures"],
)
def test_a_bare_result_draws_no_bars(dashboard, variants):
    (dashboard.results / "bare.json").write_bytes(result_json(*variants))
    dashboard.start()
    for page in PAGES:
        bars = [t for figure in dashboard.page(page).charts.values() for t in figure["data"] if t["type"] == "bar"]
        assert all(value is None for bar in bars for value in bar["x" if "orientation" in bar else "y"])


def test_names_stay_text(dashboard, wrong):
    markup = "<b>![x](y)%{x}"
    text = wrong.model_dump_json()
    for word in ("layer0", "mlp.up", "softmax", "activation", "epilogues", "bert", "h100", "off by", "NumPy"):
        text = re.sub(rf"{re.escape(word)}(?!s_bytes)", word + markup, text)
    (dashboard.results / "*a*.json").write_text(text)
    dashboard.start()
    assert f"bert{markup}" in dashboard.said("text")
    for page in PAGES:
        figures = json.dumps(dashboard.page(page).charts)
        assert "&lt;b&gt;" in figures
        assert "<b>" not in figures
        assert "%{x}" not in figures
        widget_labels = "".join(widget.label for widget in (*dashboard.app.metric, *dashboard.app.selectbox))
        assert "![x]" not in dashboard.said(*MARKDOWN) + widget_labels


def test_a_long_list_shows_its_largest_rows_and_says_so(dashboard):
    workload = engine.load("gemm", gemms=[{"m": 8, "n": 8, "k": 8, "bias": True}])
    result = engine.profile(workload, device="h100", backend="hgemm")
    variant = result.variants[0]
    names = [f"row{index}" for index in range(20_000)]
    variant.steps = [
        variant.steps[0].model_copy(update={"name": name, "layer": name, "time_us": index + 1.0})
        for index, name in enumerate(names)
    ]
    variant.savings = [variant.savings[0].model_copy(update={"site": name, "layer": name}) for name in names]
    assert dashboard.start(result).traces("Time per layer, predicted")[FUSED]["x"] == names[-100:]
    for page in PAGES:
        assert "of 20,000" in dashboard.page(page).said("caption")
        assert len(json.dumps(dashboard.charts)) < 500_000


def test_precision_shows_a_budgets_plan_and_each_steps_figures(dashboard):
    model = engine.load("gpt2", batch=2, seq_len=16, layers=1, hidden=64, heads=2, ffn=96, vocab=104)
    result = engine.profile(model, device="h100", dtype="fp16,fp8", error_budget=0.01)
    dashboard.start(result).page("precision").choose(variant="best/full/fp8")
    summary, steps = (table.value for table in dashboard.app.dataframe)
    assert list(summary["kl_divergence"]) == [variant.head.kl_divergence for variant in result.variants]
    assert list(steps["max_error"]) == [step.max_error for step in result.variants[1].steps]
    assert len({trace["x"][-1] for trace in dashboard.traces("Accumulated error, predicted").values()}) == 1
    assert "Error budget 0.01: best/full/fp16" in dashboard.said("text")
    assert "not the model's accuracy" in dashboard.said("caption")


def test_a_traced_result_on_every_page(dashboard):
    result = import_trace(RECORDED / "torch.json.gz")
    (variant,) = result.variants
    dashboard.start(result)
    assert dashboard.charts["Total time, traced"]["data"][0]["x"] == [variant.time_us]
    assert "launch-bound" in dashboard.said("text")
    assert "burst" not in dashboard.said("caption")

    dashboard.page("layers")
    steps, ranking, unfused = (table.value for table in dashboard.app.dataframe)
    assert steps["total_us"].sum() == pytest.approx(variant.time_us)
    assert list(ranking["recoverable_us"]) == [entry.recoverable_us for entry in variant.recoverable]
    assert unfused["total_us"].sum() == pytest.approx(sum(entry.total_us for entry in variant.unfused))
    assert "384x1001x1024: pad n from 1001 to 1008" in dashboard.said("text")

    assert dashboard.page("kernels").app.dataframe[0].value["launches"].sum() == variant.kernels
    for page in ("fusion", "precision"):
        assert "gemmscope run" in dashboard.page(page).said("code")


def test_a_trace_without_kernels_on_every_page(dashboard, tmp_path):
    dashboard.start(TorchTrace().op("aten::relu", 0, 1).imported(tmp_path))
    assert "no GPU kernels" in dashboard.said("text")
    for page in PAGES:
        assert not dashboard.page(page).app.error
