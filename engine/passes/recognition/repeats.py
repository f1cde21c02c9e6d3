"""A module often works out the same positions or the same mask again in each layer. Only the first time is kept."""

from engine.ops.aten.pointwise import Pointwise
from engine.passes.recognition.dataflow import Dataflow


def drop_repeats(flow: Dataflow) -> None:
    """Only what follows from integers, truths and constants is kept alive like this, and never an activation."""
    firsts: dict[tuple[object, ...], Pointwise] = {}
    shared: set[str] = set()
    for call in flow.each(Pointwise):
        if call.overwritten is not None or not all(t.dtype.is_index or t.name in shared for t in call.inputs):
            continue
        # The arguments' text tells 0 from 0.0 and from -0.0, which are equal.
        first = firsts.setdefault((call, repr(call.arguments), *(each.name for each in call.inputs)), call)
        if first is not call and flow.redirected(call.result, first.result) is not None:
            flow.redirect(call.result, first.result)
            flow.drop(call)
        else:
            shared.add(call.result.name)
