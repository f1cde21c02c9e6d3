"""hgemm as an op of PyTorch's, and in a model's layers. Importing this imports PyTorch."""

from engine.base.pytorch import import_torch

import_torch("gemmscope.nn")

from engine.api.nn.functional import linear  # noqa: E402
from engine.api.nn.replacing import Replacements, replace_linears  # noqa: E402

__all__ = ["Replacements", "linear", "replace_linears"]
