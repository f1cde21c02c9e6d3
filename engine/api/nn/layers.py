"""These are PyTorch's linear layers with hgemm in their forward pass. A layer becomes one by a change of its class."""

from typing import Any

import torch

from engine.api.nn.functional import linear


class HgemmLinear(torch.nn.Linear):  # type: ignore[misc]
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)


def replacement(layer: torch.nn.Module) -> type[torch.nn.Module] | None:
    """Return the layer's new class. A subclass has none, since its own forward pass may do more."""
    if is_conv1d(layer):
        from engine.api.nn.conv1d import HgemmConv1D

        return HgemmConv1D
    return HgemmLinear if type(layer) is torch.nn.Linear else None


def is_conv1d(layer: torch.nn.Module) -> bool:
    return (type(layer).__module__, type(layer).__name__) == ("transformers.pytorch_utils", "Conv1D")


def weight_of(layer: Any) -> Any:
    """Return the weight as [n, k]."""
    return layer.weight.t() if is_conv1d(layer) else layer.weight
