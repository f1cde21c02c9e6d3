"""This module gives each layer of a training step its phases side by side, with its gradients' errors."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from engine.analysis.folding import is_block, path_pattern
from engine.analysis.summary import shape_text
from engine.result.figures import total
from engine.result.schema import StepResult, Variant
from engine.result.training import PHASES, phase_times


class LayerPhases(NamedTuple):
    """A phase's time is 0 if the layer has no step in it, and None if it is unknown."""

    layer: str
    forward_us: float | None
    backward_us: float | None
    optimizer_us: float | None
    time_us: float | None
    gradient_error: float | None
    underflow_share: float | None


def layer_phases(variant: Variant, folds: bool = False) -> list[LayerPhases]:
    """Return the layers in the model's order. A folded row has its layers' summed times and their worst errors."""
    steps: defaultdict[str, list[StepResult]] = defaultdict(list)
    for step in variant.steps:
        steps[step.layer].append(step)
    groups = defaultdict(list)
    for layer in variant.layers:
        shape = next((shape_text(step.gemm) for step in steps[layer.name] if step.gemm), "")
        groups[(re.sub(r"\d+", "*", layer.name), layer.flops, shape) if folds else layer.name].append(layer)
    rows = []
    for layers in groups.values():
        times = phase_times(step for layer in layers for step in steps[layer.name])
        forward_us, backward_us, optimizer_us = (times.get(phase, 0.0) for phase in PHASES)
        name, time_us = _name([layer.name for layer in layers]), total(times.values())
        error, underflow = _worst(x.gradient_error for x in layers), _worst(x.underflow_share for x in layers)
        rows.append(LayerPhases(name, forward_us, backward_us, optimizer_us, time_us, error, underflow))
    return rows


def _worst(figures: Iterable[float | None]) -> float | None:
    return max((figure for figure in figures if figure is not None), default=None)


def _name(layers: Sequence[str]) -> str:
    if not layers[1:]:
        return layers[0]
    return f"{path_pattern(layers) if is_block(layers[0]) else f'{layers[0]} to {layers[-1]}'} ({len(layers):,})"
