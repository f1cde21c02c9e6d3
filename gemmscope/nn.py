"""hgemm in PyTorch. Only the names in `__all__` are a stable interface."""

from engine.api.nn import Replacements, linear, replace_linears

__all__ = ["Replacements", "linear", "replace_linears"]
