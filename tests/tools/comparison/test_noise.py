import math

import pytest

import engine
from engine.tools.comparison.compare import compare
from tests.helpers import timed_alone
from tests.tools.comparison.made import only, pair_of, recorded, step, variant

TWO_H100S = (
    {"attn.qkv": 23.33, "attn.scores": 26.20, "attn.softmax": 35.00, "attn.context": 25.28, "mlp.up": 32.49},
    {"attn.qkv": 23.52, "attn.scores": 26.61, "attn.softmax": 35.28, "attn.context": 26.17, "mlp.up": 32.66},
)
"""The steps of bert's cublas/none/fp16 that differed most between two cards."""


def test_a_second_card_is_no_change():
    first, second = (timed_alone(only(recorded("traces/bert.json"), "cublas/none/fp16")) for _ in range(2))
    for result, time_us, steps_us in zip((first, second), (2849.6, 2871.3), TWO_H100S, strict=True):
        result.variants[0].time_us = time_us
        for each in result.variants[0].steps:
            each.time_us = steps_us.get(each.name.partition(".")[2], each.time_us)
    (pair,) = compare(first, second).pairs
    assert max(match.per_call.relative for match in pair.matches) > 0.03
    assert {pair.total.verdict, *(match.per_call.verdict for match in pair.matches)} == {"same"}


def test_one_program_under_two_profilers_is_no_change():
    comparison = compare(recorded("tests/data/traces/torch.json.gz"), recorded("tests/data/traces/nsys_nodes.sqlite"))
    (pair,) = comparison.pairs
    matched = [match for match in pair.matches if match.a and match.b]
    assert len(matched) == 33
    assert {pair.total.verdict, *(match.per_call.verdict for match in matched)} == {"same"}
    assert not any(match.notes for match in matched)
    assert "profiler" in [each.field for each in comparison.differences]


@pytest.mark.parametrize(
    ("a", "b", "b_us", "verdict"),
    [
        ("measured", "measured", 104.9, "same"),
        ("measured", "measured", 105.1, "slower"),
        ("measured", "measured", 95, "faster"),
        ("traced", "traced", 110, "same"),
        ("traced", "traced", 111, "slower"),
        ("measured", "traced", 116, "same"),
        ("measured", "traced", 118, "slower"),
        ("predicted", "measured", 119, "same"),
        ("predicted", "measured", 121, "slower"),
        ("predicted", "measured", 91, "same"),
        ("predicted", "measured", 89, "faster"),
        ("measured", "predicted", 110, "same"),
        ("measured", "predicted", 112, "slower"),
        ("predicted", "traced", 126, "same"),
        ("predicted", "traced", 127, "slower"),
        ("predicted", "predicted", 100, "same"),
        ("predicted", "predicted", 123, "same"),
        ("predicted", "predicted", 124, "slower"),
    ],
)
def test_a_step_of_100_us_is_judged_by_its_sources(a, b, b_us, verdict):
    """A made prediction's interval is from -10% to +20%."""
    (match,) = pair_of([step("x", 100, (8, 8, 8), a)], [step("x", b_us, (8, 8, 8), b)]).matches
    assert match.per_call.verdict == verdict


def test_a_wide_spread_raises_the_noise():
    (match,) = pair_of([step("x", 100, spread_us=4)], [step("x", 110, spread_us=7)]).matches
    assert (match.per_call.noise_us, match.per_call.verdict) == (11, "same")


def test_a_pass_is_steadier_than_a_list():
    a, b = [step("x", 100)], [step("x", 103)]
    assert (pair_of(a, b).total.verdict, pair_of(a, b, "gemm").total.verdict) == ("slower", "same")


def test_a_prediction_without_an_interval_gives_no_verdict():
    pair = pair_of([step("x", 100, source="predicted", prediction=None)], [step("x", 300)])
    assert (pair.matches[0].per_call.verdict, pair.total.verdict, pair.total.noise_us) == ("unknown", "unknown", None)
    assert "interval" in pair.reason


def test_steps_that_two_predictions_share_add_no_noise():
    shared = step("body", 1000, source="predicted")
    pair = pair_of([shared, step("head", 100, source="predicted")], [shared, step("head", 150, source="predicted")])
    assert (pair.total.noise_us, pair.total.verdict) == (pytest.approx(math.hypot(20, 15)), "slower")


def predicted(time_us, **prediction):
    figures = {"time_us": time_us, "low_us": time_us * 0.9, "high_us": time_us * 1.2, "kernels": 1, "outside_share": 0}
    whole = {"profile": "p", "profile_source": "calibrated", **figures, **prediction}
    return variant(step("x", time_us, source="predicted"), prediction=whole)


def test_only_calibrated_passes_are_told_apart_more_finely_than_their_intervals():
    assert pair_of(predicted(100), predicted(107)).total.verdict == "slower"
    assert pair_of(predicted(100), predicted(107, outside_share=1)).total.verdict == "same"
    assert pair_of(predicted(100), predicted(107), "gemm").total.verdict == "same"


def test_the_second_stream_excuses_only_a_lower_measurement():
    def verdict(measured_us):
        return pair_of(predicted(3, second_stream_us=0.34), [step("x", measured_us)]).matches[0].per_call.verdict

    assert [verdict(time_us) for time_us in (2.3, 2.4, 3.7)] == ["faster", "same", "slower"]


def test_a_prediction_agrees_with_the_measurement_of_its_workload():
    comparison = compare(engine.profile("mlp", device="h100", error=False), recorded("traces/mlp.json"))
    assert [pair.total.verdict for pair in comparison.pairs] == ["same"] * 5


def test_a_capture_is_compared_for_one_of_its_passes():
    capture = variant(step("x", 100, source="traced", covers=["x"], count=5), passes=5, kernels=5)
    pair = pair_of([step("x", 101)], capture)
    assert (pair.b.time_us, pair.b.kernels, pair.matches[0].b.calls, pair.total.verdict) == (100, 1, 1, "same")


def test_traces_of_different_lengths_have_no_total_but_their_calls_compare():
    a, b = ([step("f.mm", 100, (8, 8, 8), "traced", count=count)] for count in (3, 6))
    pair = pair_of(a, b)
    assert (pair.total.verdict, pair.matched.verdict, pair.matches[0].impact_us) == ("unknown", "same", 0)
    assert pair_of(a, [*a, step("f.copy", 50, source="traced")]).total.verdict == "slower"
