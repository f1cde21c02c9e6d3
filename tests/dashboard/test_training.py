"""Every page shows a training step, and What if can switch to one."""

import pytest

from engine.base.units import size_text, time_text
from engine.tools.standing import subject
from tests.dashboard.driver import RESULT_PAGES, example
from tests.training.results import phase_us, recorded, step, tiny, usual

MEMORY = "Memory through the step, computed"


def test_every_page_shows_a_training_step(dashboard):
    variant = subject(tiny())
    cards = dashboard.start(tiny()).cards
    assert list(cards)[:4] == ["step", "memory", "gradients", "advice"]
    assert f"backward {time_text(phase_us(variant, 'backward'))}" in cards["step"][1]
    assert cards["gradients"][0] == f"{variant.error:.1e}"
    for page in ("kernels", "fusion", "roofline"):
        assert dashboard.page(page).charts
    layers = dashboard.page("layers").tables["layers"]
    assert layers["backward_us"].sum() == pytest.approx(phase_us(variant, "backward"))
    areas = [trace["y"] for trace in dashboard.charts[MEMORY]["data"] if "stackgroup" in trace]
    assert max(map(sum, zip(*areas, strict=True))) == pytest.approx(variant.memory_bytes / 2**20)
    assert "Each of the 3 micro-batches" in dashboard.said("caption")
    errors = dashboard.page("precision").charts["Gradient error, predicted"]["data"][0]["y"]
    assert errors == [each.gradient_error for each in variant.layers if each.gradient_error]
    axis = dashboard.charts["Accumulated error, predicted"]["layout"]["xaxis"]
    assert axis["ticktext"].count("embed") == 2 and "backward" in axis["title"]["text"]
    phases = dashboard.page("compare").tables["phases"].set_index("phase")
    assert phases["a_time_us"]["forward"] == pytest.approx(phase_us(variant, "forward"))


def test_every_page_shows_the_measured_example(dashboard):
    result = example("gpt2-medium-train")
    variant, cards = subject(result), dashboard.example("gpt2-medium-train").cards
    assert "measured on NVIDIA H100" in dashboard.said("text")
    assert f"backward {time_text(phase_us(variant, 'backward'))}" in cards["step"][1]
    assert cards["gradients"][0] == f"{variant.error:.1e}"
    assert dashboard.charts["Total time, measured"]["data"][0]["x"] == [each.time_us for each in result.variants]
    layers = dashboard.page("layers").choose(variant=variant.id).tables["layers"]
    assert layers["backward_us"].sum() == pytest.approx(phase_us(variant, "backward"))
    names = dashboard.page("kernels").tables["kernels"]
    assert set(names["kernel"]) == {kernel for each in variant.steps for kernel in each.kernel_names}
    for page in ("fusion", "precision", "roofline", "compare"):
        assert any(
            title.endswith(("measured", "measured alone", "measured in the pass"))
            for title in dashboard.page(page).charts
        ), page
    predicted = dashboard.page("what_if").choose(workload="That of the open result").csv("prediction")
    assert set(predicted["source"]) == {"predicted"}


@pytest.mark.slow
def test_every_page_shows_a_recorded_step(dashboard):
    pytest.importorskip("torch")
    cards = dashboard.start(recorded()).cards
    assert cards["memory"][0].startswith(size_text(subject(recorded()).memory_bytes))
    assert "error" not in cards and any(each.gradient_error for each in subject(recorded()).layers)
    for page in RESULT_PAGES[1:]:
        dashboard.page(page)
    assert MEMORY in dashboard.visit("what_if", workload="result").charts


def test_what_if_sets_the_training_fields(dashboard):
    fields = {"recompute": "full", "micro_batches": "2", "lora.rank": "8", "master_weights": "false"}
    dashboard.visit("what_if", workload="gpt2", mode="train", precision="bf16", set="layers=2 vocab=50304", **fields)
    wanted = usual(step(**fields)).variants[0]
    assert dashboard.metrics["Time, predicted"] == time_text(wanted.time_us)
    assert dashboard.says(size_text(wanted.memory_bytes), wanted.memory.peak_step)


def test_what_if_names_the_change_that_fits_and_can_leave_training(dashboard):
    usual(step(batch=512, recompute="attention")).save(dashboard.results / "result.json")
    assert dashboard.visit("what_if", workload="result").says("To fit", "micro-batches")
    assert MEMORY not in dashboard.enter({"Mode": "forward"}).charts
    assert not dashboard.said("error")
