"""What the result pages show in place of figures that a result lacks."""

from dashboard import missing, widgets
from engine.result.programs import is_program
from engine.result.schema import Result, Variant
from engine.result.training import is_training


def errors(result: Result, variant: Variant) -> None:
    if variant.source == "traced" and not variant.passes:
        widgets.needs("A trace has no error figures.", "gemmscope run WORKLOAD")
    elif is_program(result) and is_training(variant):
        widgets.text("A recorded step has gradient errors only if it is small, has no dropout, and the error pass ran.")
    else:
        missing.in_result("This result has no error figures.", "Find its error", result)


def savings(result: Result) -> None:
    fusions = "eager,full" if is_program(result) else "full"
    missing.in_result("This result has no fused variant.", "Try fusion", result, f"--fusion={fusions}")
