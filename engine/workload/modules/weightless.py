"""This builds a module without allocating its weights.

Its parameters and other large tensors go to the meta device. Small buffers and example inputs keep their values, since
the recorder follows masks and positions only if it has those.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from engine.workload.programs.devices import is_gpu
from engine.workload.programs.known_values import tensors_in
from engine.workload.programs.twins import WITHOUT_VALUES

_SMALL_ELEMENTS = 1 << 18
_BUDGET_BYTES = 384 << 20
"""Larger tensors have values only if they could be masks or indices, and only until they add up to this."""
_WEIGHT_FACTORIES = ("empty", "empty_strided", "new_empty", "rand", "randn", "normal")
_FACTORIES = (*_WEIGHT_FACTORIES, "zeros", "ones", "full", "new_zeros", "new_ones", "new_full", "randint")
_SET_DATA = torch.Tensor.data.__set__


@contextmanager
def weightless() -> Iterator[None]:
    """The random values are seeded, so that the same source always gives the same program."""
    moved = WeakIdKeyDictionary()

    def on_meta(module: Any, name: str, parameter: Any) -> Any:
        if parameter is None or torch.nn.parameter.is_lazy(parameter) or parameter.is_meta:
            return None
        if parameter not in moved:  # two modules may be given one parameter
            moved[parameter] = torch.nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad)
            vars(moved[parameter]).update(vars(parameter))
        return moved[parameter]

    hook = torch.nn.modules.module.register_module_parameter_registration_hook(on_meta)
    with hook, torch.random.fork_rng(devices=[]), _LargeOnMeta(), _WithoutGpus():
        torch.default_generator.manual_seed(0)
        yield


class _WithoutGpus(TorchFunctionMode):  # type: ignore[misc]
    """Under this mode, what is put on a GPU stays where it is."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if func == _SET_DATA and args[0].is_meta:
            args = (args[0], args[1].to("meta"))
        if func is torch.Tensor.to and len(args) > 1 and is_gpu(args[1]):
            args = (args[0], args[0].device, *args[2:])
        if is_gpu(kwargs.get("device")):
            kwargs["device"] = "cpu"
        return func(*args, **kwargs)


class _LargeOnMeta(TorchDispatchMode):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self._left_bytes = _BUDGET_BYTES

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        is_on_meta = any(each.is_meta for each in tensors_in((args, kwargs)))
        if is_on_meta and func._schema.is_mutable and args and isinstance(args[0], torch.Tensor):
            if not args[0].is_meta:
                WITHOUT_VALUES.add(args[0].untyped_storage())
                return args[0]
            if torch.Tag.nondeterministic_seeded in func.tags and func._schema.arguments[0].alias_info:
                return args[0]  # initialising takes long even on the meta device
        if is_on_meta:
            args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to("meta"), (args, kwargs))
        if (is_on_meta and "device" in kwargs) or self._is_large(func, args, kwargs.get("dtype")):
            kwargs["device"] = torch.device("meta")
        return func(*args, **kwargs)

    def _is_large(self, func: Any, args: Sequence[Any], dtype: Any) -> bool:
        name = func._schema.name.partition("::")[2]
        if name not in _FACTORIES:
            return False
        sizes = (
            value for declared, value in zip(func._schema.arguments, args, strict=False) if declared.name == "size"
        )
        if (elements := math.prod(next(sizes, ()))) <= _SMALL_ELEMENTS:
            return False
        nbytes = elements * (dtype or torch.get_default_dtype()).itemsize
        if name in _WEIGHT_FACTORIES or nbytes > self._left_bytes:
            return True
        self._left_bytes -= nbytes
        return False
