"""GPT-2's linear layer, which holds its weight transposed. Only a model that has one needs transformers."""

import torch
from transformers.pytorch_utils import Conv1D

from engine.api.nn.functional import linear


class HgemmConv1D(Conv1D):  # type: ignore[misc]
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.weight.t(), self.bias)
