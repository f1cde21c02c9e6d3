"""These are the parts that a run's screen has only for a training step."""

import math

from engine.analysis.training_layers import LayerPhases, layer_phases
from engine.cli.cells import Row, duration, number, share
from engine.cli.layout import Line
from engine.cli.screen import Part, Room, sentences, table
from engine.result.in_pass import shown_source, shown_sum_us
from engine.result.schema import Variant
from engine.result.training import percent_text, phases_text, training_lines

LAYER_HEADERS = ("layer", "forward", "backward", "total", "share", "gradient error", "fp16 underflow")
UNDERFLOW_MEANING = "The underflow is the share of a layer's output gradients that fp16 loses without loss scaling."

_LEAST_LAYERS, _MOST_LAYERS = 3, 8


def layer_row(layer: LayerPhases, whole_us: float | None) -> Row:
    return (
        layer.layer,
        *("" if time_us == 0 else duration(time_us) for time_us in (layer.forward_us, layer.backward_us)),
        duration(layer.time_us),
        share(layer.time_us, whole_us),
        number(layer.gradient_error, ".1e"),
        percent(layer.underflow_share),
    )


def percent(part: float | None) -> str:
    return "-" if part is None else percent_text(part)


def layers_part(variant: Variant) -> Part:
    """Return the table of layers under the time of each phase. A long one keeps the slowest, in the model's order."""
    layers = layer_phases(variant, folds=True)
    ranked = sorted(range(len(layers)), key=lambda place: -(layers[place].time_us or math.inf))
    title = f"The step of {variant.id}, {shown_source(variant)}: {phases_text(variant)}."

    def draw(count: int, room: Room) -> list[Line]:
        rows = [layer_row(layers[place], shown_sum_us(variant)) for place in sorted(ranked[:count])]
        return table(room, title, LAYER_HEADERS, rows, 1, ("share", "total"))

    return Part(draw, "layer", len(layers), _LEAST_LAYERS, _MOST_LAYERS)


def memory_part(variant: Variant) -> Part:
    return sentences([*training_lines(variant)], "finding", least=2, has_gap=False)
