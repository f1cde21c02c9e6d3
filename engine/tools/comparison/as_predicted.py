"""A measured variant carries a prediction, which this module turns into a variant to compare it with."""

from engine.result.schema import PassPrediction, Prediction, Variant
from engine.tools.comparison.matching import timed_steps

_MEASURED_ONLY = dict.fromkeys(("in_pass_us", "spread_us", "clocks", "tflops", "roofline_share", "error"))


def has_prediction(variant: Variant) -> bool:
    is_predicted = bool(variant.prediction) and all(step.prediction for step in timed_steps(variant))
    return variant.source == "measured" and is_predicted


def as_predicted(variant: Variant) -> Variant:
    """Return the same steps with their predicted times and no errors, so that only the time model's miss shows.

    A wait for other ranks is predicted already, so it keeps its time and its overlap.
    """
    steps = [step.model_copy(update=_figures(step.prediction)) for step in timed_steps(variant)]
    totals = {"steps": steps, "sustained_time_us": None, "summed_blocks": None}
    return variant.model_copy(update=_figures(variant.prediction) | totals)


def _figures(prediction: Prediction | PassPrediction | None) -> dict[str, object]:
    assert prediction
    own = {"source": "predicted", "status": "ok", "time_us": prediction.time_us, "kernels": prediction.kernels}
    return _MEASURED_ONLY | own
