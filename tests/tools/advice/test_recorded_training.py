"""Advice on a module's training step records it again, and is checked by running what it says."""

import pytest

import gemmscope
from engine.base.progress import silent
from engine.tools.advice.request import checked_request

pytest.importorskip("torch")

MODULE = """
import torch
from torch import nn

def stack(rows, width):
    blocks = (nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)) for _ in range(4))
    return nn.Sequential(*blocks).bfloat16(), (torch.empty(rows, 512, width, dtype=torch.bfloat16),)

def build(batch=8, width=1024):
    return stack(batch, width)

def fixed(rows=8):
    return stack(rows, 1024)

def doubled(batch=4):
    return stack(2 * batch, 1024)
"""


@pytest.fixture
def script(tmp_path):
    (tmp_path / "net.py").write_text(MODULE)
    return str(tmp_path / "net.py")


def advice_on(source, *settings):
    return checked_request(source, "h100", (None, None, None), ["mode=train", *settings]).find(False, silent)


def followed(source, item, **fields):
    settings = dict(each.split("=") for each in item.options[1::2])
    workload = gemmscope.load(source, **{"mode": "train"} | fields | settings)
    return gemmscope.profile(workload, device="h100", backend="torch", error=False).variants[0]


def test_each_change_has_the_time_and_the_memory_of_recording_it(script):
    source, fields = f"{script}:build", {"batch": 2, "micro_batches": 8, "recompute": "full"}
    advice = advice_on(source, "batch_size=2", "micro_batches=8", "recompute=full")
    items = [each for each in advice.items if each.memory_after_bytes]
    tried = {option for each in items for option in each.options}
    assert {"recompute=none", "lora.rank=16", "master_weights=false"} <= tried
    assert "micro-batches" in {each.cause for each in items}
    assert not any("Not tried" in note or "fixed in a recording" in note for note in advice.notes)
    before = followed(source, items[0].model_copy(update={"options": []}), **fields)
    for item in items:
        after = followed(source, item, **fields)
        assert item.memory_after_bytes == after.memory_bytes
        assert item.saved_us == pytest.approx(before.steps_time_us - after.steps_time_us / item.work_ratio)


def test_the_change_that_fits_is_timed(script):
    first = advice_on(f"{script}:build", "batch=4096").items[0]
    after = followed(f"{script}:build", first, batch=4096)
    assert (first.cause, first.keeps_function, first.memory_after_bytes) == ("fit", True, after.memory_bytes)
    assert after.memory.fits


def test_without_a_parameter_for_the_batch_the_one_that_fits_is_worked_out(script):
    advice = advice_on(f"{script}:fixed", "rows=32768")
    assert "which was not timed" in advice.items[0].change
    assert any(note.startswith("Not tried, batch=") and "cannot be set for fixed()" in note for note in advice.notes)


def test_a_parameter_that_is_not_the_batch_is_not_advised_as_one(script):
    advice = advice_on(f"{script}:doubled")
    assert not any("batch=" in option for each in advice.items for option in each.options)
    assert any("the step's batch differs" in note for note in advice.notes)
