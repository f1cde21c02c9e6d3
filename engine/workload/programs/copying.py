"""This copies a module and its arguments with twins for their tensors, so that the pass changes none of the user's."""

import copy
import types
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from engine.workload.programs.twins import Twins

_ATOMS = (str, bytes, int, float, type, types.NoneType, types.FunctionType, types.BuiltinFunctionType)
_PICKLE_PROTOCOL = 4  # the one that `copy` asks for


def twin_copy(
    twins: Twins, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
    copies: dict[int, Any] = {}
    for name, each in module.named_parameters():
        copies[id(each)] = torch.nn.Parameter(twins.of(each, name, "parameter"), each.requires_grad)
        vars(copies[id(each)]).update(vars(each))
    for name, each in module.named_buffers():
        copies.setdefault(id(each), twins.of(each, name, "buffer"))
    seen: dict[int, Any] = {}
    for name, each in _tensors(module, "", seen, copies):  # `.to` neither moves nor converts a plain attribute
        copies[id(each)] = twins.of(each, name, "buffer", converts=False) if each.dim() else _on_host(each, twins, name)
    for key, argument in (*enumerate(args), *kwargs.items()):
        for name, each in _tensors(argument, f"input.{key}", seen, copies):
            copies[id(each)] = twins.of(each, name, "input")
    twins.release_inputs()
    return copy.deepcopy((module, tuple(args), dict(kwargs)), copies)


def _on_host(scalar: Any, twins: Twins, name: str) -> Any:
    return scalar.detach().clone() if scalar.is_cpu else twins.of(scalar, name, "buffer", converts=False)


def _tensors(root: Any, name: str, seen: dict[int, Any], copies: dict[int, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the tensors that an object holds, at any depth. What cannot be copied, such as a lock, is shared."""
    waiting = deque([(name, root)])
    while waiting:
        name, value = waiting.popleft()
        if isinstance(value, _ATOMS) or id(value) in seen or id(value) in copies:
            continue
        seen[id(value)] = value
        if isinstance(value, torch.Tensor):
            yield name, value
        elif not _can_be_copied(value):
            copies[id(value)] = value
        else:
            waiting += ((f"{name}.{key}".strip("."), part) for key, part in _parts(value))


def _parts(value: Any) -> Iterator[tuple[Any, Any]]:
    if isinstance(value, dict):
        yield from value.items()
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from enumerate(value)
    elif isinstance(value, types.MethodType):
        yield "", value.__self__
    elif isinstance(value, partial):
        yield from (("", value.func), *enumerate(value.args), *value.keywords.items())
    for key, part in getattr(value, "__dict__", {}).items():
        yield from part.items() if key == "_modules" else [(key, part)]
    for key in getattr(type(value), "__slots__", ()):
        if not key.startswith("__"):
            yield key, getattr(value, key, None)


def _can_be_copied(value: Any) -> bool:
    if isinstance(value, torch.nn.Module | dict | list | tuple) or hasattr(type(value), "__deepcopy__"):
        return True
    try:
        value.__reduce_ex__(_PICKLE_PROTOCOL)
    except Exception:  # each class refuses in its own way
        return False
    return True
