"""This module gives each group of matched steps its figures, its verdict, and notes on what else differs."""

from collections.abc import Callable, Iterable, Iterator

from engine.analysis.summary import shape_text
from engine.result.figures import total
from engine.result.in_pass import shown_us
from engine.result.parallel import exposed_end_us
from engine.result.schema import Source, Status, StepResult, Variant
from engine.tools.comparison.matching import Group, Part, match_steps
from engine.tools.comparison.noise import change, noise
from engine.tools.comparison.records import Match, Side
from engine.traces.kernel_names import function_name

_WORST_FIRST: tuple[Status, ...] = ("wrong", "overflow", "ok")
_IN_PASS_NOISE_US = 0.5  # where one kernel ends and the next begins moves by up to this much between runs


def matches_of(a: Variant, b: Variant) -> list[Match]:
    shapes_a, shapes_b = ({(g.m, g.n, g.k) for step in variant.steps if (g := step.gemm)} for variant in (a, b))
    matches = []
    for group in match_steps(a, b):
        left, right = group.a and _side(group.a, a), group.b and _side(group.b, b)
        if left and right:
            noise_us = noise(left, right, (_source(group.a, a), _source(group.b, b)))
            if noise_us is not None:
                noise_us += _second_stream_us(left, a, right, b) + _second_stream_us(right, b, left, a)
                if a.in_pass_us is not None:
                    noise_us = max(noise_us, _IN_PASS_NOISE_US)
            per_call = change(left.time_us, right.time_us, noise_us)
            impact_us = per_call.change_us and per_call.change_us * left.calls
            notes = list(_notes(group, left, right))
        elif left:
            per_call, impact_us = change(left.time_us, None, None), left.total_us and -left.total_us
            notes = list(_packing(left, shapes_b, "B"))
        elif right:
            per_call, impact_us = change(None, right.time_us, None), right.total_us
            notes = list(_packing(right, shapes_a, "A"))
        matches.append(Match(group.by, left, right, per_call, impact_us, notes))
    return matches


def _source(part: Part | None, variant: Variant) -> Source:
    """A collective is predicted in any variant. A bubble follows from the variant's own steps, and has their noise."""
    return "predicted" if part and part.steps[0].collective else variant.source


def _second_stream_us(side: Side, variant: Variant, other_side: Side, other: Variant) -> float:
    """Return how much lower a measurement may be for lacking the second stream that a prediction includes."""
    if (variant.source, other.source) != ("predicted", "measured") or not variant.prediction:
        return 0
    is_lower = (other_side.time_us or 0) < (side.time_us or 0)
    return (variant.prediction.second_stream_us or 0) * (side.kernels or 0) if is_lower else 0


def _side(part: Part, variant: Variant) -> Side:
    steps, first = part.steps, part.steps[0]

    def per_call(figure: Callable[[StepResult], float | None]) -> float | None:
        summed = 0.0
        for step in steps:
            if (value := figure(step)) is None or part.calls <= 0:
                return None
            summed += value * (step.count / part.calls)
        return summed

    time_us, calls = per_call(shown_us), part.calls / (variant.passes or 1)
    is_predicted = _source(part, variant) == "predicted"
    statuses = {step.status for step in steps}
    return Side(
        time_us=time_us,
        spread_us=per_call(lambda step: step.spread_us),
        low_us=per_call(lambda step: exposed_end_us(step, "low_us")) if is_predicted else None,
        high_us=per_call(lambda step: exposed_end_us(step, "high_us")) if is_predicted else None,
        steps=[step.name for step in steps],
        layer=first.layer,
        phase=first.phase,
        ops=list(dict.fromkeys(op for step in steps for op in step.ops)),
        gemm=first.gemm,
        dtype=first.dtype,
        status=next(status for status in _WORST_FIRST if status in statuses),
        calls=calls,
        total_us=time_us and time_us * calls,
        kernels=per_call(lambda step: step.kernels),
        bytes=per_call(lambda step: step.bytes),
        error=max((step.error for step in steps if step.error is not None), default=None),
    )


def _notes(group: Group, a: Side, b: Side) -> Iterator[str]:
    assert group.a and group.b
    left, right = group.a.steps, group.b.steps
    is_one_to_one = len(left) == len(right) == 1
    if a.gemm and b.gemm:
        if (was := shape_text(a.gemm)) != (now := shape_text(b.gemm)):
            yield f"shape {was} -> {now}"
        if (a.gemm.trans_x, a.gemm.trans_w) != (b.gemm.trans_x, b.gemm.trans_w):
            yield "other transposes"
    elif _differ(_flops(left), _flops(right)) or (is_one_to_one and a.dtype == b.dtype and _differ(a.bytes, b.bytes)):
        yield "another size"
    if _differ(a.dtype, b.dtype):
        yield f"dtype {a.dtype} -> {b.dtype}"
    for name, own, other in (("A", a, b), ("B", b, a)):
        if extra := [op for op in own.ops if op not in other.ops]:
            yield f"only {name} has {'+'.join(extra)}"
    if a.calls != b.calls:
        yield "other counts"
    if _differ(left[0].backend, right[0].backend):
        yield f"{left[0].backend} -> {right[0].backend}"
    elif is_one_to_one and _differ(_functions(left[0]), _functions(right[0])):
        yield "other kernels"


def _differ(a: object, b: object) -> bool:
    return a is not None and b is not None and a != b


def _flops(steps: Iterable[StepResult]) -> int | None:
    return total(step.flops for step in steps if step.covers)


def _functions(step: StepResult) -> list[str] | None:
    """Return the kernels' names without their template arguments, which profilers spell differently."""
    return step.kernel_names and list(map(function_name, step.kernel_names))


def _packing(side: Side, shapes: set[tuple[int, int, int]], other: str) -> Iterator[str]:
    """Note a packed QKV projection. It has no match, since a trace counts Q, K and V with the output projection."""
    gemm = side.gemm
    if gemm and side.steps[0].endswith(".qkv") and gemm.n % 3 == 0 and (gemm.m, gemm.n // 3, gemm.k) in shapes:
        yield f"packs Q, K and V, which {other} may run as three calls of {gemm.m}x{gemm.n // 3}x{gemm.k}"
