"""What the page of a sweep draws and concludes."""

from engine.base.units import time_text
from engine.tools.sweep.journal import load_sweep
from tests.dashboard.driver import RECORDED_SWEEP


def test_an_unfinished_sweep_says_so_and_marks_each_failure_by_name(dashboard):
    sweep = load_sweep(RECORDED_SWEEP)
    sweep.points = sweep.points[:5]
    sweep.points[2].status, sweep.points[4].status, sweep.points[4].time_us = "overflow", "failed", None
    (dashboard.results / "sweep.json").write_text(sweep.model_dump_json())
    assert "4 of its 14" in dashboard.start().said("warning")  # the one that failed is to run again
    traces = dashboard.traces("Time, measured")
    assert (traces["overflow"]["x"], traces["failed"]["x"], traces["fp16"]["y"][-1]) == ([2], [4], None)


def sweep_of_two_gpus():
    """The recorded sweep, and after its points the same again on a GPU that is three times as slow."""
    sweep = load_sweep(RECORDED_SWEEP)
    sweep.axes = {"device": ["cuda", "cuda:1"]} | {key: sweep.axes[key] for key in ("batch", "dtype")}
    sweep.devices["cuda:1"] = sweep.devices["cuda"].model_copy(update={"gpu": "a small GPU"})
    sweep.points[2].time_us *= 10  # which takes it off the front
    sweep.points[2].tokens_per_s /= 10
    for point in list(sweep.points):
        slower = {"time_us": 3 * point.time_us, "tokens_per_s": point.tokens_per_s / 3}
        sweep.points.append(point.model_copy(update={"index": len(sweep.points), "device": "cuda:1"} | slower))
    return sweep


def test_a_stored_sweep_has_a_front_for_each_device_in_its_table_and_chart(dashboard):
    (dashboard.results / "sweep.json").write_text(sweep_of_two_gpus().model_dump_json())
    table = dashboard.start().choose(result="sweep.json").tables["sweep"]
    off_front = (2, 9)  # at batch 16, bf16 was measured slower than fp16, and has more error
    assert list(table["front"] == "yes") == 2 * [index not in off_front for index in range(14)]
    lines = dashboard.traces("Time, measured")
    for (device, dtype), rows in table.groupby(["device", "dtype"]):
        symbols = lines[f"{device}, {dtype}"]["marker"]["symbol"]
        assert [not symbol.endswith("-open") for symbol in symbols] == list(rows["front"] == "yes")
    assert lines["cuda, fp16"]["line"]["color"] != lines["cuda:1, fp16"]["line"]["color"]


def test_a_sweeps_table_and_chart_keep_each_device_when_they_are_cut(dashboard, monkeypatch):
    monkeypatch.setattr("dashboard.sweep_view.MAX_SERIES", 2)
    monkeypatch.setattr("dashboard.widgets.MAX_ROWS", 4)
    (dashboard.results / "sweep.json").write_text(sweep_of_two_gpus().model_dump_json())
    table = dashboard.start().tables["sweep"]
    assert list(table["device"]) == 2 * ["cuda", "cuda:1"] and set(table["front"]) == {"yes"}
    assert {name.split(",")[0] for name in dashboard.traces("Time, measured")} == {"cuda", "cuda:1"}


def test_a_sweep_has_a_line_for_each_dtype_and_other_pages_link_to_it(dashboard):
    sweep = load_sweep(RECORDED_SWEEP)
    lines = dashboard.example("bert sweep").traces("Time, measured")
    for dtype in ("fp16", "bf16"):
        points = [point for point in sweep.points if point.dtype == dtype]
        assert (lines[dtype]["x"], lines[dtype]["y"]) == (
            [p.values["batch"] for p in points],
            [p.time_us for p in points],
        )
    assert dashboard.enter({"X axis": "dtype"}).traces("Time, measured")["batch=64"]["x"] == ["fp16", "bf16"]
    assert dashboard.page("layers").app.main.get("page_link") and not dashboard.charts


def test_a_sweeps_best_point_has_the_most_throughput_within_the_limit(dashboard):
    sweep = load_sweep(RECORDED_SWEEP)
    within = sorted((point for point in sweep.points if point.time_us <= 2000), key=lambda point: -point.tokens_per_s)
    within[0].status, best = "overflow", within[1]
    (dashboard.results / "sweep.json").write_text(sweep.model_dump_json())
    assert dashboard.start().says("batch=1,2,4,8,16,32,64", "fp16,bf16", "cublaslt", "seq_len=512")
    for limit in ("2", "2000 µs", ".002s"):
        assert dashboard.enter({"Latency limit": limit}).metrics["Time, measured"] == time_text(best.time_us)
    assert dashboard.says("2.00 ms", f"batch={best.values['batch']}", best.dtype)
    assert dashboard.traces("Time, measured")["best"]["y"] == [best.time_us]
    assert dashboard.enter({"Latency limit": "1 us"}).app.warning and not dashboard.metrics
    assert dashboard.enter({"Latency limit": "soon"}).app.warning and dashboard.charts
