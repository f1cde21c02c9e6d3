"""The predictions of our own variants' training steps, against the times that are kept."""

import json
import statistics

import pytest

from benchmarks import training_steps
from tests.helpers import ROOT


def test_every_step_has_a_measured_time_for_each_variant_but_the_known_gaps():
    variants = [f"{backend}/{fusion}/bf16" for backend, fusion in training_steps.VARIANTS]
    unmeasured = {"bert-base", "resnet50", "smollm2-135m", "llama3.2-1b-lora", "bert-large"}
    wanted = dict.fromkeys(training_steps.STEPS.keys() - unmeasured, variants) | {"tiny-mixtral": variants[:2]}
    kept = json.loads(training_steps.kept_file("h200").read_text())
    assert {name: list(times) for name, times in kept.items()} == wanted


@pytest.mark.slow
def test_the_predictions_are_close_and_the_manual_has_them():
    found = dict(training_steps.misses("h200"))
    assert statistics.mean(abs(miss) for each in found.values() for _, miss in each.values()) < 0.04
    assert "\n".join(training_steps.table(found)) in (ROOT / "docs" / "training.md").read_text()
