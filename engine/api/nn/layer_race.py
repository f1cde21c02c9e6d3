"""This times a model's equal layers through hgemm and through PyTorch, launched from Python as the model would."""

import statistics
from collections.abc import Callable, Sequence
from itertools import cycle, islice
from typing import Any

import torch

import engine
from engine.api.nn.functional import linear
from engine.api.nn.layers import weight_of
from engine.gpu.torch_linear import forget_choices, wait_for_compiler

_CALLS, _ROUNDS = 12, 5


def speedup(layers: Sequence[Any], rows: int, trains: bool, tunes: bool) -> float:
    """Return PyTorch's time over ours. The layers take turns, so that their weights come from memory."""
    first = weight_of(layers[0])
    random = torch.Generator(first.device).manual_seed(0)  # the model's own random numbers must stay as they were
    x, dy = (
        torch.randn(rows, size, dtype=first.dtype, device=first.device, generator=random) for size in first.shape[::-1]
    )
    if tunes:
        _tune(x, dy if trains else None, layers[0])
    x.requires_grad_(trains)

    def time_ms(function: Callable[..., Any]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for layer in islice(cycle(layers), _CALLS):
            y = function(x, weight_of(layer), layer.bias)
            if trains:
                torch.autograd.grad(y, [x, *(each for each in layer.parameters() if each.requires_grad)], dy)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end))

    with torch.cuda.device(first.device), torch.set_grad_enabled(trains):
        for _ in range(2):
            time_ms(torch.nn.functional.linear), time_ms(linear)
            wait_for_compiler()
        return statistics.median(time_ms(torch.nn.functional.linear) / time_ms(linear) for _ in range(_ROUNDS))


def _tune(x: Any, dy: Any, layer: Any) -> None:
    """`engine.linear` races the tiles, and keeps the winners where the op looks first."""
    w = weight_of(layer).detach()
    engine.linear(x, w, None if layer.bias is None else layer.bias.detach())
    if dy is not None:
        engine.linear(dy, w.t())
        engine.linear(*(dy.t(), x.t())[:: 1 if w.stride(1) == 1 else -1])
    forget_choices()
