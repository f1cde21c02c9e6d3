"""The dashboard shows quantised weights."""

import pytest

import gemmscope
from engine.base.units import size_text
from tests.helpers import case, small


@pytest.fixture(scope="module")
def formats():
    return gemmscope.profile(small("grouped"), device="h100", backend="best", dtype="bf16,int8,int4")


def test_one_chart_has_each_formats_size_speed_and_error(dashboard, formats):
    traces = dashboard.start(formats).page("precision").traces("Speed against error, predicted")
    for variant in formats.variants:
        trace, weights = traces[variant.id], variant.memory.weights_bytes
        assert list(trace["y"]) == [variant.error] and size_text(weights) in trace["text"][0]
        share = (trace["marker"]["size"] / traces["best/full/bf16"]["marker"]["size"]) ** 2
        assert share == pytest.approx(weights / formats.variants[0].memory.weights_bytes)


@pytest.mark.parametrize(
    "page", ["overview", *(case(each, slow=True) for each in ("layers", "kernels", "fusion", "roofline"))]
)
def test_every_page_draws_a_quantised_variant(dashboard, formats, page):
    quantised = formats.model_copy(update={"variants": formats.variants[2:]})
    assert dashboard.start(quantised).page(page).charts
