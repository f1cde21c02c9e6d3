"""A module that names a GPU must run without one. While it is built or recorded, another device stands in."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
import torch._dynamo  # if it first loaded among the patches below, torch.compile would take them for PyTorch's own
from torch.overrides import TorchFunctionMode

from engine.workload.programs.tape import UnrecordableError

AUTOCAST = "runs under autocast, which is not recorded; convert the module with .to(dtype)"
_MAYBE_AUTOCAST = (
    "The module has an autocast decorator, which is off without a GPU. If it would switch autocast on, the real pass "
    "runs in fp16 and this one does not; convert the module with .to(dtype)."
)
_ARRAY_MAKERS = (torch.tensor, torch.as_tensor, torch.asarray)
_INDEXING = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)


class _GpusAsMeta(TorchFunctionMode):  # type: ignore[misc]
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0].to("meta")
        if func in _INDEXING and args[0].is_meta:
            args = (args[0], _with_tensors(args[1]), *args[2:])
        if func is torch.Tensor.to and len(args) > 1 and _is_on_gpu(args[1]):
            args = (args[0], "meta", *args[2:])
        if func is torch.Tensor.new_tensor and _is_on_gpu(kwargs.get("device") or args[0].device):
            func, args, kwargs = torch.tensor, args[1:], {"dtype": args[0].dtype, **kwargs, "device": "meta"}
        if _is_on_gpu(kwargs.get("device")):
            kwargs["device"] = "meta"
            if func in _ARRAY_MAKERS and args and not isinstance(args[0], torch.Tensor):
                return _from_host(func, args, kwargs)
        return func(*args, **kwargs)


def _from_host(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Make a tensor from a list on the host, since on the meta device it would drop its values."""
    return func(*args, **kwargs | {"device": "cpu"}).to("meta")


def _with_tensors(index: Any) -> Any:
    """Turn the lists and arrays in an index into tensors as PyTorch does, but keep their values."""
    if isinstance(index, tuple):
        return tuple(map(_with_tensors, index))
    is_listed = isinstance(index, list | range) and len(index) > 0 and all(isinstance(each, int) for each in index)
    return torch.tensor(index, device="cpu").to("meta") if is_listed or isinstance(index, np.ndarray) else index


def is_gpu(device: Any) -> bool:
    return (isinstance(device, str | torch.device) and str(device).startswith("cuda")) or type(device) is int


def _is_on_gpu(device: Any) -> bool:
    return is_gpu(device) or (isinstance(device, str | torch.device) and str(device) == "meta")


@contextmanager
def gpus_as_meta(note: Callable[[str], None]) -> Iterator[None]:
    """Within this, what a module puts on a GPU goes to the meta device.

    Autocast rejects that device even to switch itself off, and without a GPU it only warns where it is switched on.
    """
    construct, enter, is_enabled = torch.autocast.__init__, torch.autocast.__enter__, torch.is_autocast_enabled

    def autocast(self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **rest: Any) -> None:
        if enabled and dtype != torch.float32:
            raise UnrecordableError(AUTOCAST)
        construct(self, "cpu", None, False)

    def enter_autocast(self: Any) -> Any:
        """A decorator was made before the recording, and without a GPU it has forgotten whether it was switched on."""
        if self.device == "cuda" and not torch.cuda.is_available():
            if self.fast_dtype == torch.bfloat16:
                raise UnrecordableError(AUTOCAST)
            if self.fast_dtype == torch.float16:
                note(_MAYBE_AUTOCAST)
        return enter(self)

    def is_autocast_enabled(device_type: str = "cuda") -> Any:
        return is_enabled("cuda" if device_type == "meta" else device_type)

    with (
        patch.object(torch.autocast, "__init__", autocast),
        patch.object(torch.autocast, "__enter__", enter_autocast),
        patch.object(torch, "is_autocast_enabled", is_autocast_enabled),
        patch.object(torch.backends.mha, "get_fastpath_enabled", lambda: False),  # it has no form for this device
        _GpusAsMeta(),
    ):
        yield
