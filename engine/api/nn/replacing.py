"""`replace_linears` gives hgemm those of a model's layers on which it is faster."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

import torch

from engine.api.nn.layer_race import speedup
from engine.api.nn.layers import HgemmLinear, is_conv1d, replacement, weight_of
from engine.base.arguments import flag, wrong_type
from engine.base.display import Row, Summarised, Summary
from engine.base.errors import InputError
from engine.base.names import first_of
from engine.gpu.torch_linear import DTYPES

if TYPE_CHECKING:
    import pandas as pd

_TRAINING_ROWS = (512, 8192)
_INFERENCE_ROWS = (16, *_TRAINING_ROWS)
_LEAST_GAIN, _MOST_LOSS = 1.03, 0.99


@dataclass(frozen=True)
class Layer:
    name: str
    replaced: bool
    reason: str
    least_speedup: float | None = None
    most_speedup: float | None = None
    """These are PyTorch's measured time over ours, among the numbers of rows that were tried."""


@dataclass(frozen=True, repr=False)
class Replacements(Summarised):
    """This tells of each linear layer whether it now runs on hgemm, and why."""

    layers: tuple[Layer, ...]

    def to_frame(self) -> "pd.DataFrame":
        """Return a table with one row for each layer."""
        import pandas as pd

        return pd.DataFrame(map(asdict, self.layers), columns=list(Layer.__dataclass_fields__))

    def _summary(self) -> Summary:
        alike: defaultdict[tuple[object, ...], list[Layer]] = defaultdict(list)
        for layer in sorted(self.layers, key=lambda each: not each.replaced):
            alike[layer.reason, layer.least_speedup].append(layer)
        title = f"Replaced {sum(layer.replaced for layer in self.layers):,} of {len(self.layers):,} linear layers"
        return Summary(title, map(_row, alike.values()), len(alike), "groups", ("measured speed",))


def _row(alike: list[Layer]) -> Row:
    first = alike[0]
    return {
        "layers": first_of([layer.name for layer in alike]),
        "now on": "hgemm" if first.replaced else "PyTorch",
        "measured speed": f"{first.least_speedup:.2f}x to {first.most_speedup:.2f}x" if first.most_speedup else None,
        "reason": first.reason,
    }


def replace_linears(
    net: torch.nn.Module, *, rows: int | Iterable[int] | None = None, tune: bool = False
) -> Replacements:
    """Run a model's linear layers on hgemm where that is faster, in place, and report what changed and what did not.

    Each shape of layer is timed on its GPU with these numbers of `rows`, and with its gradients if the model is in
    training mode. It is replaced if it gains on one and loses on none. `tune` first races hgemm's tiles for those rows.
    The parameters, the hooks and the `state_dict` stay as they are.
    """
    if not isinstance(net, torch.nn.Module):
        raise wrong_type("net", net, "a torch.nn.Module")
    rows = (_TRAINING_ROWS if net.training else _INFERENCE_ROWS) if rows is None else rows
    counts, tunes = list(rows) if isinstance(rows, Iterable) else [rows], flag("tune", tune)
    if not counts or not all(type(count) is int and count > 0 for count in counts):
        raise InputError("rows must be one or more positive whole numbers, such as the tokens of a batch")
    layers = {name or "(the model)": each for name, each in net.named_modules() if _is_linear(each)}
    found = {name: Layer(name, _is_ours(each), why) for name, each in layers.items() if (why := _refusal(each))}
    alike: defaultdict[object, list[str]] = defaultdict(list)
    for name in (name for name in layers if name not in found):
        layer, w = layers[name], layers[name].weight
        alike[type(layer), w.shape, w.dtype, w.device, w.requires_grad, layer.bias is None].append(name)
    for names in alike.values():
        speedups = [speedup([layers[name] for name in names], count, net.training, tunes) for count in counts]
        reason = _loss(counts, speedups)
        found |= {
            name: Layer(name, not reason, reason or "it is faster", min(speedups), max(speedups)) for name in names
        }
    for name, layer in layers.items():  # only now, so that a failed race leaves the model as it was
        if found[name].replaced and (new_class := replacement(layer)):
            layer.__class__ = new_class
    return Replacements(tuple(found[name] for name in layers))


def _is_ours(layer: Any) -> bool:
    return type(layer).__module__.startswith(HgemmLinear.__module__.rpartition(".")[0])


def _is_linear(layer: Any) -> bool:
    return isinstance(layer, torch.nn.Linear) or is_conv1d(layer) or _is_ours(layer)


def _refusal(layer: Any) -> str | None:
    if _is_ours(layer):
        return "it was replaced before"
    if not replacement(layer) or "forward" in vars(layer) or type(layer.weight) is not torch.nn.Parameter:
        return "its class, its forward pass or its weight is not PyTorch's plain one"
    w = weight_of(layer)
    if not w.is_cuda:
        return "it is not on a GPU; move the model there first"
    if w.dtype not in DTYPES:
        return f"it is in {w.dtype}, and hgemm takes fp16 and bf16"
    return None if math.prod(w.shape) else "it is empty"


def _loss(counts: list[int], speedups: list[float]) -> str | None:
    if min(speedups) < _MOST_LOSS:
        return f"it is slower on {counts[speedups.index(min(speedups))]:,} rows"
    return "it is no faster" if max(speedups) < _LEAST_GAIN else None
