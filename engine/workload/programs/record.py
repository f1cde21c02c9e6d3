"""This records one forward pass of a module as a program. The module and its weights are left as they are."""

import copy
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import keystr, tree_map_with_path

from engine.base.errors import InputError, first_line
from engine.base.values import shown
from engine.workload.programs.known_values import tensors_in
from engine.workload.programs.recorder import Recorder, place_of
from engine.workload.programs.tape import DTYPE_NAMES, UnrecordableError
from engine.workload.programs.twins import CudaAsMeta

Runner = Callable[[Recorder, Any, Sequence[Any], Mapping[str, Any]], Any]
"""A runner calls a module with its arguments and keywords, and keeps the recorder's `modules` up to date."""

_FLOATS = ("fp32", "fp16", "bf16")


def call_module(recorder: Recorder, module: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def enter(path: str, *_: object) -> None:
        recorder.modules.append(path)
        recorder.tape.modules += 1

    def leave(*_: object) -> None:
        recorder.modules.pop()

    for path, each in module.named_modules():
        each.register_forward_pre_hook(partial(enter, path), prepend=True)
        each.register_forward_hook(leave)
    return module.eval()(*args, **kwargs)


def recorded_fields(
    module: Any, args: Sequence[Any], kwargs: Mapping[str, Any], source: str, run: Runner = call_module
) -> dict[str, Any]:
    """Return the fields of the program, in evaluation mode and without gradients. Errors start with `source`."""
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError(f"{source}: is TorchScript, which hides its modules; give the nn.Module that it was made from")
    recorder = Recorder()
    try:
        twin = _twin_of(getattr(module, "_orig_mod", module), recorder)  # torch.compile wraps a module so
        inputs = tree_map_with_path(partial(_input_twin, recorder), (tuple(args), dict(kwargs)))
        with recorder.recording(), CudaAsMeta():
            returned = run(recorder, twin, *inputs)
        outputs = [recorder.tape.place(each) for each in tensors_in(returned) if each.is_meta]
    except Exception as error:  # the module's own code can raise anything
        where = place_of(recorder.module, traceback.extract_tb(error.__traceback__))
        cause = error if isinstance(error, UnrecordableError) else f"raises {_described(error)}"
        raise InputError(f"{source}: {where} {cause}") from error
    finally:
        recorder.tape.close()
    tape = recorder.tape
    if not tape.calls:
        raise InputError(f"{source}: the module launches nothing on these arguments; give it tensors that it works on")
    dtype = _main_dtype(recorder, source)
    return {
        "kind": "program",
        "dtype": dtype,
        "recorded_dtype": dtype,
        "recorded_with": f"torch {torch.__version__.partition('+')[0]}",
        "notes": list(recorder.notes),
        "parameters": sum(each.numel() for each in twin.parameters()),
        "storages": tape.storages,
        "held": tape.held,
        "tensors": list(tape.tensors),
        "calls": tape.calls,
        "outputs": outputs,
    }


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {shown(first_line(error), 300)}"


def _twin_of(module: Any, recorder: Recorder) -> Any:
    """Return a copy of the module whose tensors are twins. What the pass caches then stays out of the user's own."""
    twins: dict[int, Any] = {}
    for name, each in module.named_parameters():
        twins[id(each)] = torch.nn.Parameter(recorder.twins.of(each, name, "parameter"), each.requires_grad)
    attributes = [
        (f"{path}.{name}".lstrip("."), value)
        for path, each in module.named_modules()
        for name, value in vars(each).items()
        if isinstance(value, torch.Tensor) and value.dim()  # a scalar among them stays on the host
    ]
    for name, each in (*module.named_buffers(), *attributes):
        if id(each) not in twins:
            twins[id(each)] = recorder.twins.of(each, name, "buffer")
    return copy.deepcopy(module, twins)


def _input_twin(recorder: Recorder, path: Any, value: Any) -> Any:
    if not isinstance(value, torch.Tensor):
        return value
    name = keystr(path[1:]).replace("'", "").replace("][", ".").strip("[]")
    twin = recorder.twins.of(value, f"input.{name}", "input")
    recorder.tape.place(twin)  # so that an input's first view has the shape that the module was given
    return twin


def _main_dtype(recorder: Recorder, source: str) -> str:
    """Return the float dtype that most of the parameters have, or without any, most of the storages."""
    tape = recorder.tape
    parameters = [tape.storages[each["storage"]] for each in tape.held if each["role"] == "parameter"]
    elements = Counter[str]()
    for storage in parameters or tape.storages:
        elements[storage.dtype] += storage.elements
    if not (found := [name for name, _ in elements.most_common() if name in _FLOATS]):
        has = ", ".join(str(dtype) for dtype, name in DTYPE_NAMES.items() if name in elements)
        raise InputError(
            f"{source}: the module is in {has}; convert it to float32, float16 or bfloat16 with .to(dtype)"
        )
    return found[0]
