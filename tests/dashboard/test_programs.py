"""Every page opens on a recorded program's result."""

import pytest

from engine.base.units import time_text
from tests.dashboard.driver import RESULT_PAGES
from tests.programs import BLOCKS, predicted


def test_every_page_shows_a_program(dashboard):
    result = predicted(8, error=True)
    eager, _, best = result.variants
    dashboard.start(result)
    assert dashboard.says("torch/eager/bf16 (PyTorch itself)")
    assert dashboard.cards["kernels"][1].startswith("The host limits torch/eager/bf16")
    assert dashboard.says("stays PyTorch's", "special_i0e")
    for page in RESULT_PAGES:
        dashboard.page(page)
    layers = dashboard.page("layers").tables["layers"].set_index("layer")
    assert layers["kernels"][f"layers.* ({BLOCKS})"] == BLOCKS * eager.layers[1].kernels
    assert layers["share"].sum() == pytest.approx(100)
    assert dashboard.page("kernels").metrics["Host's time, predicted"] == time_text(eager.host_time_us)
    saved = time_text(eager.steps_time_us - best.steps_time_us)
    assert dashboard.page("fusion").metrics["Time, predicted"] == f"{saved} faster"
