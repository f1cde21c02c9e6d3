"""The predictions of our own variants' training steps, against the times that are kept."""

import json
import statistics

import pytest

from benchmarks import training_steps
from tests.helpers import ROOT


def test_the_kept_times_are_of_the_listed_steps_and_variants():
    variants = {f"{backend}/{fusion}/bf16" for backend, fusion in training_steps.VARIANTS}
    kept = json.loads(training_steps.kept_file("h200").read_text())
    assert kept.keys() <= training_steps.STEPS.keys()
    assert {variant for times in kept.values() for variant in times} == variants


@pytest.mark.slow
def test_the_predictions_are_close_and_the_manual_has_them():
    found = dict(training_steps.misses("h200"))
    assert statistics.mean(abs(miss) for each in found.values() for _, miss in each.values()) < 0.04
    assert "\n".join(training_steps.table(found)) in (ROOT / "docs" / "training.md").read_text()
