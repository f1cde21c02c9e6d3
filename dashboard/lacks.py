"""What the result pages show in place of figures that a result lacks."""

from dashboard import missing, widgets
from engine.result.programs import is_program
from engine.result.schema import Result, Variant


def errors(result: Result, variant: Variant) -> None:
    if variant.source == "traced" and not variant.passes:
        widgets.needs("A trace has no error figures.", "gemmscope run WORKLOAD")
    else:
        missing.in_result("This result has no error figures.", "Find its error", result)


def savings(result: Result) -> None:
    fusions = "eager,full" if is_program(result) else "full"
    missing.in_result("This result has no fused variant.", "Try fusion", result, f"--fusion={fusions}")
