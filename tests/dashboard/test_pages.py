"""Every page against measured, predicted, traced and empty data."""

import json
import re
from operator import attrgetter

import pytest

import engine
from dashboard.style import BACKEND_COLOURS, DTYPE_COLOURS, FASTER_COLOUR
from engine.analysis.summary import fold_steps
from engine.base.files import bundled
from engine.base.units import time_text
from engine.result.in_pass import with_time
from engine.traces.traced import import_trace
from tests.dashboard.driver import (
    FUSED_ROW,
    PAGES,
    RESULT_PAGES,
    example,
    labels,
    result_json,
    stack_heights,
    unit_us,
)
from tests.helpers import case
from tests.traces.made import RECORDED, TorchTrace

EXAMPLES = sorted(path.stem for path in bundled("traces").glob("*.json") if not path.stem.endswith("-train"))
"""A training step has other cards and charts, so test_training.py opens its example."""
SOURCES = ("measured", "measured alone", "measured in the pass", "predicted", "traced", "computed")
BARE_STEP = {"name": "a", "layer": "a", "kind": "new", "source": "traced"}


def of_steps(source, variant):
    return source if source != "measured" else "measured in the pass" if variant.in_pass_us else "measured alone"


def shown(variant):
    """Return the variant with the times that views of its steps show, which are those in the pass if it has any."""
    if not variant.in_pass_us:
        return variant
    steps = [with_time(step, step.in_pass_us) for step in variant.steps]
    layers = [layer.model_copy(update={"time_us": layer.in_pass_us}) for layer in variant.layers]
    return variant.model_copy(update={"steps": steps, "layers": layers, "steps_time_us": variant.in_pass_us})


def folded(variant):
    """Return one of each set of equal steps, with their mean time."""
    return [each.first for each in fold_steps(variant)]


def check_overview(dashboard, result, source):
    variants = list(map(shown, result.variants))
    assert dashboard.says("fastest", time_text(min(v.time_us for v in variants)))
    usual, cards = variants[1], dashboard.cards
    assert list(cards) == ["time", "kernels", "fusion", "error", "advice"]
    assert [cards[name][0] for name in ("time", "kernels", "error")] == [
        time_text(usual.time_us),
        f"{usual.kernels} launches",
        f"{usual.error:.1e}",
    ]
    assert time_text(max(layer.time_us for layer in usual.layers)) in cards["time"][1]
    bars = dashboard.charts[f"Total time, {source}"]["data"][0]
    assert (bars["y"], bars["x"]) == ([v.id for v in variants], [v.time_us for v in variants])
    assert bars["marker"]["color"] == [BACKEND_COLOURS[v.backend] for v in variants]
    sample = " on a sample" * variants[0].error_coverage.sampled
    assert dashboard.charts[f"Error against float64{sample}, {source}"]["data"][0]["x"] == [v.error for v in variants]
    widths = stack_heights(dashboard.charts[f"Time by kind of step, {of_steps(source, usual)}"], "y", "x")
    assert widths == pytest.approx({v.id: v.steps_time_us for v in variants})


def check_layers(dashboard, result, variant, source):
    source, distinct, variant = of_steps(source, variant), folded(variant), shown(variant)
    assert sum(dashboard.charts[f"Time by layer and step, {source}"]["data"][0]["values"]) == pytest.approx(
        variant.steps_time_us
    )
    ends = [
        base + x
        for t in dashboard.charts[f"Timeline, {source}"]["data"]
        for base, x in zip(t["base"], t["x"], strict=True)
    ]
    assert max(ends) * unit_us(dashboard.charts[f"Timeline, {source}"]) == pytest.approx(
        variant.steps_time_us, rel=1e-3
    )
    layers = dashboard.tables["layers"]
    assert list(layers["layer"]) == [layer.name for layer in variant.layers]
    for field in ("time_us", "kernels", "error", "accumulated_error"):
        assert list(layers[field]) == pytest.approx([getattr(layer, field) for layer in variant.layers])
    assert list(layers["share"]) == pytest.approx(list(100 * layers["time_us"] / variant.steps_time_us))
    slowest, worst = (max(variant.layers, key=attrgetter(field)) for field in ("time_us", "error"))
    first_tied = next(layer for layer in variant.layers if layer.time_us >= 0.97 * slowest.time_us)
    assert dashboard.says(first_tied.name, time_text(slowest.time_us), worst.name, f"{worst.error:.1e}")
    steps = dashboard.tables["steps"]
    assert (steps["total_us"].sum(), steps["share"].sum()) == pytest.approx((variant.steps_time_us, 100))
    assert steps["roofline_share"].max() == pytest.approx(100 * max(step.roofline_share for step in distinct))
    assert dashboard.metrics[f"One call, {source}"] == time_text(steps["time_us"].iloc[0])

    heights = stack_heights(dashboard.choose(view="each").charts[f"Time per layer, {source}"])
    assert heights == pytest.approx({layer.name: layer.time_us for layer in variant.layers})
    by_variant = dashboard.choose(view="all").traces(f"Time per layer, {source}")
    for each in map(shown, result.variants):
        assert by_variant[each.id]["x"] == [layer.name for layer in each.layers]
        assert by_variant[each.id]["y"] == pytest.approx([layer.time_us for layer in each.layers])


def check_kernels(dashboard, result, variant, source):
    assert dashboard.app.selectbox("variant").value == variant.id
    assert dashboard.charts[f"Kernels of each variant, {source}"]["data"][0]["x"] == [
        v.kernels for v in result.variants
    ]
    heights = stack_heights(dashboard.charts[f"Kernels per layer, {source}"])
    assert heights == {layer.name: layer.kernels for layer in variant.layers}
    costs = dashboard.csv("launches")
    assert list(costs["work_us"] + costs["fixed_us"]) == pytest.approx([v.steps_time_us for v in result.variants])
    assert (costs["fixed_us"] / costs["kernels"]).between(0.8, 1.6).all()


def check_fusion(dashboard, variant, source):
    source = "measured alone" if source == "measured" else source
    present = {saving.baseline for saving in variant.savings}
    assert present
    for baseline in present:
        if len(present) > 1:
            dashboard.choose(baseline=baseline)
        own = [saving for saving in variant.savings if saving.baseline == baseline]
        saved_us = sum((s.before.time_us - s.after.time_us) * s.count for s in own)
        name = {"framework": "PyTorch's fusions", "none": "no fusion"}[baseline]
        change = f"{time_text(abs(saved_us))} {'faster' if saved_us > 0 else 'slower'}"
        assert dashboard.metrics[f"Time, {source}"] == change
        gains, losses = dashboard.charts[f"By site, against {name}, {source}"]["data"][:2]
        assert sum(gains["x"] + losses["x"]) == pytest.approx(saved_us)
        bars = dashboard.traces(f"Rule by rule, against {name}, {source}")
        first, last = filter(None, bars["total"]["x"])
        assert (first - last, last) == pytest.approx((saved_us, variant.steps_time_us))
        assert first + sum(filter(None, bars["gain"]["x"] + bars["loss"]["x"])) == pytest.approx(last)
        assert bars["gain"]["marker"]["color"] == FASTER_COLOUR
        assert dashboard.csv("sites")["error_before"].iloc[0] == pytest.approx(own[0].before.error)


def check_precision(dashboard, result, variant, source):
    dtypes = list({v.dtype for v in result.variants})
    assert len(dashboard.traces(f"Accumulated error, {source}")) == len(dtypes)
    dashboard.app.toggle("every_variant").set_value(True)
    dashboard.run()
    for title, field in (("Accumulated error", "accumulated_error"), ("Each step's own error", "error")):
        line = dashboard.traces(f"{title}, {source}")[variant.id]
        assert dashboard.charts[f"{title}, {source}"]["layout"]["yaxis"]["type"] == "log"
        assert line["y"] == [getattr(step, field) or None for step in variant.steps]
        assert line["line"]["color"] == (DTYPE_COLOURS[variant.dtype] if dtypes[1:] else BACKEND_COLOURS["hgemm"])
    point = dashboard.traces(f"Speed against error, {source}")[variant.id]
    assert (point["x"], point["y"]) == (
        [variant.time_us / unit_us(dashboard.charts[f"Speed against error, {source}"])],
        [variant.error],
    )
    assert variant.error_coverage.description in dashboard.said("text")


def check_roofline(dashboard, variant, source):
    steps = dashboard.csv("roofline")
    assert steps["total_us"].sum() == pytest.approx(shown(variant).steps_time_us)
    assert set(steps["reached"].round(6)) == {round(min(1, step.roofline_share), 6) for step in folded(variant)}
    traces, roofline = dashboard.traces(f"Steps that multiply matrices, {of_steps(source, variant)}"), variant.roofline
    points = set(zip(traces["gemm"]["x"], traces["gemm"]["y"], strict=True))
    assert points == {(step.intensity, step.tflops) for step in folded(variant) if step.kind == "gemm"}
    peak, slope = roofline.peak_tflops[variant.dtype], traces[f"memory, {roofline.bandwidth_gbs:,.0f} GB/s"]
    assert traces[f"{variant.dtype}, {peak:,.0f} TFLOP/s"]["y"] == [peak, peak]
    assert (slope["x"][1], slope["y"][1]) == pytest.approx((1e3 * peak / roofline.bandwidth_gbs, peak))


def check_compare(dashboard, result, a, source):
    b = result.variants[0]
    dashboard.enter({"Variant B": b.id})
    assert [dashboard.metrics[f"{side}, {source}"] for side in "AB"] == [time_text(v.time_us) for v in (a, b)]
    assert dashboard.csv("comparison")["impact_us"].sum() == pytest.approx(
        shown(b).steps_time_us - shown(a).steps_time_us
    )


def check_every_page(dashboard, result, source):
    variant = next(variant for variant in result.variants if variant.backend == "hgemm")
    assert f"{source}]" in dashboard.said("markdown")
    check_overview(dashboard, result, source)
    check_layers(dashboard.page("layers").choose(variant=variant.id), result, variant, source)
    check_kernels(dashboard.page("kernels"), result, variant, source)
    check_fusion(dashboard.page("fusion"), variant, source)
    check_precision(dashboard.page("precision"), result, variant, source)
    check_roofline(dashboard.page("roofline"), variant, source)
    check_compare(dashboard.page("compare"), result, variant, source)
    predicted = dashboard.page("what_if").choose(workload="That of the open result").csv("prediction")
    assert set(predicted["source"]) == {"predicted"}
    assert predicted["time_us"][0] == pytest.approx(result.variants[0].time_us, rel=0.1)
    assert "The ladder, measured" in dashboard.page("hgemm").charts


def test_predicted_figures_are_the_results(dashboard, predicted):
    check_every_page(dashboard.start(predicted), predicted, "predicted")
    assert "cuda" in dashboard.page("kernels").said("info")


@pytest.mark.parametrize("name", [case(name, slow=name not in ("bert", "gemm", "resnet50")) for name in EXAMPLES])
def test_measured_figures_are_the_examples(dashboard, name):
    result = example(name)
    assert f"measured on {result.environment['gpu']}" in dashboard.example(name).said("text")
    check_every_page(dashboard, result, "measured")

    names = dashboard.page("kernels").tables["kernels"]
    steps = result.variants[FUSED_ROW].steps
    assert set(names["kernel"]) == {kernel for step in steps for kernel in step.kernel_names}
    assert names["launches"].sum() == sum(step.kernels * step.count for step in steps)


def test_a_traced_result_on_every_page(dashboard):
    result = import_trace(RECORDED / "torch.json.gz")
    (variant,) = result.variants
    dashboard.start(result)
    assert dashboard.says(*map(time_text, (variant.time_us, variant.span_us, variant.idle_us)))
    (first, (recoverable, _)), *_ = dashboard.cards.items()
    assert (first, recoverable.split()[0]) == (
        "ranking",
        time_text(sum(e.recoverable_us or 0 for e in variant.recoverable)).split()[0],
    )
    undone_us = sum(entry.total_us for entry in variant.unfused)
    assert time_text(undone_us) in dashboard.cards["fusion"][0]
    assert dashboard.charts["Total time, traced"]["data"][0]["x"] == [variant.time_us]
    assert "launch-bound" in dashboard.said("text")
    assert "burst" not in dashboard.helps

    tables = dashboard.page("layers").tables
    assert tables["steps"]["total_us"].sum() == pytest.approx(variant.time_us)
    assert list(tables["gemms"]["recoverable_us"]) == [entry.recoverable_us for entry in variant.recoverable]
    assert next(iter(tables)) == "gemms"
    assert "pad n from 1001 to 1008" in tables["gemms"].set_index("shape")["fix"]["384x1001x1024"]
    starts = [start for trace in dashboard.charts["Timeline, traced"]["data"] for start in trace["base"]]
    scale = unit_us(dashboard.charts["Timeline, traced"])
    assert sorted(scale * start for start in starts) == pytest.approx(variant.timeline.start_us)

    assert dashboard.page("kernels").tables["kernels"]["launches"].sum() == variant.kernels
    idle_us = variant.gaps.launch_us + variant.gaps.graph_us
    assert dashboard.metrics["GPU idle, traced"].startswith(time_text(idle_us))
    assert dashboard.page("fusion").tables["unfused"]["total_us"].sum() == pytest.approx(undone_us)
    assert "gemmscope run" in dashboard.page("precision").said("info")
    assert "Ceilings, predicted" in dashboard.page("roofline").said("markdown")
    assert "h100" in dashboard.said("text")
    gemms_us = sum(step.time_us * step.count for step in variant.steps if step.bytes)
    assert dashboard.tables["roofline"]["total_us"].sum() == pytest.approx(gemms_us)
    assert "are not drawn" in dashboard.said("markdown")
    assert {"A, traced", "B, measured"} < set(dashboard.page("compare").metrics)
    assert "--gemms" in dashboard.page("what_if").choose(workload="That of the open result").said("info")
    assert dashboard.page("hgemm").charts


def test_a_trace_without_kernels_on_every_page(dashboard, tmp_path):
    dashboard.start(TorchTrace().op("aten::relu", 0, 1).imported(tmp_path))
    assert "no GPU kernels" in dashboard.said("text")
    for page in PAGES:
        assert not dashboard.page(page).app.error


@pytest.mark.parametrize("name", ["bert", "bert trace", "bert sweep", "ladder"])
def test_every_chart_says_its_source_and_units_and_every_table_downloads(dashboard, name):
    dashboard.example(name)
    for page in PAGES:
        for title, figure in dashboard.page(page).charts.items():
            assert title.endswith(SOURCES)
            axes = [axis for key, axis in figure["layout"].items() if "axis" in key]
            assert any("title" in axis for axis in axes) or re.search(
                r"\d [um]?s|launch|error", title.lower() + str(figure["data"])
            )
        assert set(dashboard.tables) <= set(dashboard.downloads)
        for file in set(dashboard.downloads) - {"environment", "workload"}:
            assert set(dashboard.csv(file).filter(like="source").to_numpy().flat) & set(SOURCES), file


def test_with_nothing_to_show_every_page_names_the_command(dashboard, monkeypatch, tmp_path):
    monkeypatch.setattr("dashboard.files.bundled", lambda folder: tmp_path / folder)
    dashboard.results.rmdir()
    dashboard.start()
    for page in RESULT_PAGES:
        assert dashboard.page(page).app.button("Run BERT")
    assert "`gemmscope bench --ladder`" in dashboard.page("hgemm").said("info")
    assert "Time, predicted" in dashboard.page("what_if").metrics


def test_pages_without_their_data_have_a_button_that_makes_it(dashboard, small_bert, monkeypatch):
    started = []
    monkeypatch.setattr("dashboard.job_panel.start", lambda task, **_: started.append(task))
    dashboard.start(engine.profile(small_bert, device="h100", fusion="none", error=False))
    assert [dashboard.cards[name][0] for name in ("fusion", "error")] == ["unknown", "unknown"]
    assert {"Try fusion", "Find its error"} <= {button.label for button in dashboard.app.button}
    for page, button in (("fusion", "Try fusion"), ("precision", "Find its error")):
        assert not dashboard.page(page).charts
        dashboard.click(button)
    fusing, finding = (set(task.options) for task in started)
    assert {"--device=h100", "--fusion=full"} <= fusing
    assert {"--device=h100", "--fusion=none"} <= finding and "--no-error" not in finding


@pytest.mark.parametrize(
    "variants",
    [[], [{"id": "a", "source": "traced"}], [{"id": "a", "source": "traced", "steps": [BARE_STEP]}]],
    ids=["no variants", "no steps", "no figures"],
)
def test_a_bare_result_draws_no_bars(dashboard, variants):
    (dashboard.results / "bare.json").write_bytes(result_json(*variants))
    dashboard.start()
    for page in RESULT_PAGES[:-1]:
        bars = [t for figure in dashboard.page(page).charts.values() for t in figure["data"] if t["type"] == "bar"]
        assert all(value is None for bar in bars for value in bar["x" if "orientation" in bar else "y"])
    assert not dashboard.page("compare").app.error


@pytest.mark.slow
def test_a_hundred_thousand_steps_are_aggregated_and_still_add_up(dashboard, monkeypatch):
    result = engine.profile(
        engine.load("gemm", gemms=[{"m": 8, "n": 8, "k": 8, "bias": True}]), device="h100", backend="hgemm"
    )
    (variant,), names = result.variants, [f"row{index}" for index in range(100_000)]
    variant.steps = [
        variant.steps[0].model_copy(update={"name": name, "layer": name, "time_us": 1 + index / 1000})
        for index, name in enumerate(names)
    ]
    variant.savings = [variant.savings[0].model_copy(update={"site": name, "layer": name}) for name in names]
    variant.time_us = variant.steps_time_us = sum(step.time_us for step in variant.steps)
    (dashboard.results / "result.json").touch()
    monkeypatch.setattr("dashboard.files.load", lambda path: result)
    dashboard.start()
    for page in RESULT_PAGES[1:-1]:
        assert "of 100,000" in dashboard.page(page).said("caption")
        assert len(json.dumps(dashboard.charts)) < 600_000

    areas = dashboard.page("layers").charts["Time by layer and step, predicted"]["data"][0]
    assert sum(areas["values"]) == pytest.approx(variant.time_us)
    assert areas["labels"][-1].startswith("99,700 smaller steps")
    assert sum(dashboard.traces("Timeline, predicted")["gemm"]["x"]) == pytest.approx(variant.time_us / 1e6)
    assert len(dashboard.csv("steps")) == 100_000
    dashboard.app.slider("window").set_value((99.5, 100.0))
    assert dashboard.run().traces("Timeline, predicted")["gemm"]["hovertext"][-1].startswith("row99999<br>101 us")
    assert dashboard.choose(view="each").traces("Time per layer, predicted")["gemm"]["x"] == names[-100:]
    assert labels(dashboard.charts["By kind, predicted"]) == [[time_text(variant.time_us)]]
