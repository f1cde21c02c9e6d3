"""The pages show each step's time in the pass where a result has it, and say so."""

import pytest

from tests.dashboard.driver import stack_heights
from tests.helpers import bert_with_times_in_the_pass


def test_layers_steps_and_the_roofline_use_the_times_in_the_pass(dashboard):
    result = bert_with_times_in_the_pass()
    variant = result.variants[0]
    assert list(dashboard.start(result).csv("variants")["energy_j"].dropna()) == [1.25]
    widths = stack_heights(dashboard.charts["Time by kind of step, measured in the pass"], "y", "x")
    assert widths == pytest.approx({each.id: each.in_pass_us for each in result.variants})

    dashboard.page("layers").choose(variant=variant.id)
    assert list(dashboard.tables["layers"]["time_us"]) == pytest.approx([each.in_pass_us for each in variant.layers])
    areas = dashboard.charts["Time by layer and step, measured in the pass"]["data"][0]["values"]
    assert sum(areas) == pytest.approx(variant.in_pass_us)
    add = dashboard.csv("steps").set_index("step").loc["attn.residual"]
    assert add["calls"] == 12 and add["time_us"] / add["alone_us"] == pytest.approx(1.51, abs=0.005)

    steps = dashboard.page("roofline").csv("roofline").set_index("step")
    assert steps["total_us"].sum() == pytest.approx(variant.in_pass_us)
    assert steps.loc["attn.residual", "ceiling"] == "L2"
    assert steps.loc["attn.residual", "reached"] == pytest.approx(add["bytes"] / 8e6 / add["time_us"])
    assert "L2, 8,000 GB/s" in dashboard.traces("Steps that only move data, measured in the pass")
