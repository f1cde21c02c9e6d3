"""The recorder watches a module run on the meta device, which stands in for the GPU, and keeps its ATen calls.

Ops on the CPU's tensors really run, as they would on the host, and are not recorded.
"""

import sysconfig
import threading
import traceback
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from engine.base.values import shown
from engine.ops.aten.invoke import wanted_results
from engine.workload.programs.devices import AUTOCAST
from engine.workload.programs.known_values import KnownValues, call_with, tensors_in
from engine.workload.programs.meta_calls import MetaCalls
from engine.workload.programs.on_cuda import COMPOSITES, ON_CUDA, aten, with_host_scalars
from engine.workload.programs.schema import MAX_CALLS
from engine.workload.programs.tape import (
    Tape,
    TooManyCallsError,
    UnrecordableError,
    custom_op_error,
    higher_order_error,
    named_arguments,
)
from engine.workload.programs.twins import Twins

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ALLOCATIONS = ("empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided")
_NOT_THE_MODULE = (Path(torch.__file__).parent, Path(__file__).parents[2])
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib"))
_MOST_NOTES = 3
_ONE_AT_A_TIME = threading.Lock()  # a recording registers kernels for the whole process


class Recorder(TorchDispatchMode):  # type: ignore[misc]
    supports_higher_order_operators = True  # so that they come here to be refused
    composites: ClassVar[Mapping[Any, Any]] = COMPOSITES
    on_cuda: ClassVar[Mapping[Any, Any]] = ON_CUDA

    def __init__(self, floats: Any = None, most_per_module: int = MAX_CALLS) -> None:
        super().__init__()
        self._most_per_module, self._calls, self._meta = most_per_module, Counter[str](), MetaCalls()
        self.tape = Tape()
        self.known = KnownValues(self.tape)
        self.twins = Twins(self.tape, self.known, floats)
        self.modules: list[str] = []
        """The paths of the modules that are running, the innermost last."""
        self.frames: Sequence[traceback.FrameSummary] | None = None
        """A pass that replays an exported graph keeps the running node's stack here."""
        self.notes: dict[str, None] = {}

    @property
    def module(self) -> str:
        return self.modules[-1] if self.modules else ""

    def enter(self, path: str) -> None:
        self.modules.append(path)

    def leave(self, path: str) -> None:
        while self.modules.pop() != path:  # an inner module has raised, and this one has caught that
            pass

    def unwind(self, path: str) -> None:
        """Note that a module has ended, perhaps by raising. An error names the module, so here it stays listed."""

    def place(self, frames: Sequence[traceback.FrameSummary]) -> str:
        """Name the running module, and its line among the frames."""
        line = own_line(frames if self.frames is None else self.frames)
        return (f"the module {self.module}" if self.module else "the top module") + (line and f" at {line}")

    @contextmanager
    def recording(self) -> Iterator[None]:
        with _ONE_AT_A_TIME, torch.library._scoped_library("aten", "IMPL") as library, torch.no_grad(), self:
            for func, on_cuda in self.composites.items():
                library.impl(func, partial(self._composite, func, on_cuda), "AutogradMeta")
            yield

    def _composite(self, func: Any, on_cuda: Any, *args: Any, **kwargs: Any) -> Any:
        return on_cuda(named_arguments(func, args, kwargs), partial(self._record, func))

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if isinstance(func, torch._ops.HigherOrderOperator):
            raise higher_order_error(func.name())
        is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE)
        if (
            is_composite and func not in self.on_cuda and func not in self.composites
        ):  # only under inference mode are these not taken apart already
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        tensors, device = tensors_in((args, kwargs)), kwargs.get("device")
        if all(each.is_cpu for each in tensors) and (device is None or device.type == "cpu"):
            return func(*args, **kwargs)
        if func.namespace != "aten":
            raise custom_op_error(func.name())
        if torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"):
            raise UnrecordableError(AUTOCAST)
        arguments = named_arguments(func, args, kwargs)
        if self._is_download(func, arguments):
            return self._from_values(func, arguments)
        if func is aten._to_copy.default and not args[0].is_meta and device is not None:
            return self.twins.constant(call_with(func, arguments | {"device": "cpu"}), self.module)
        if not all(each.is_meta for each in tensors):
            arguments = with_host_scalars(func, arguments)
            arguments = tree_map_only(torch.Tensor, partial(self.twins.constant, module=self.module), arguments)
        if func in self.on_cuda:
            with self:
                return self.on_cuda[func](arguments, partial(self._record, func))
        return self._record(func, arguments)

    def _is_download(self, func: Any, arguments: dict[str, Any]) -> bool:
        if func is aten.copy_.default:
            return bool(arguments["self"].is_cpu)
        is_to_cpu = func is aten._to_copy.default and arguments["device"] == torch.device("cpu")
        return is_to_cpu or func in (aten._local_scalar_dense.default, aten.equal.default, aten.allclose.default)

    def _record(self, func: Any, arguments: dict[str, Any], result: Any = None) -> Any:
        with torch._C._DisableTorchDispatch(), torch._C._AutoDispatchBelowAutograd():
            tape, inputs = self.tape, tensors_in(arguments)
            storages = set(map(tape.storage, inputs))
            returned = self._on_meta(func, arguments) if result is None else result
            written = [each.name for each in func._schema.arguments if each.alias_info and each.alias_info.is_write]
            outputs = tensors_in(wanted_results(returned, arguments) if result is None else result)
            outputs = outputs or tensors_in([arguments[name] for name in written])
            is_view = not written and all(tape.storage(each) in storages for each in outputs)
            if is_view or torch.Tag.inplace_view in func.tags:
                tape.views += 1
            elif func._schema.name.partition("::")[2] in _ALLOCATIONS or not any(each.numel() for each in outputs):
                self.known.allocate([each for each in outputs if tape.storage(each) not in storages])
            else:
                self._calls[self.module] += 1
                if len(tape.calls) == MAX_CALLS or self._calls[self.module] > self._most_per_module:
                    raise TooManyCallsError(f"passes the limit of {MAX_CALLS:,} calls; record a smaller example")
                tape.add_call(func, arguments, outputs, self.module)
                self.known.follow(func, arguments, outputs)
            return returned

    def _on_meta(self, func: Any, arguments: dict[str, Any]) -> Any:
        """Return the op's result. Where its shape depends on values, those must be known."""
        is_dynamic = torch.Tag.dynamic_output_shape in func.tags
        if is_dynamic and func is aten.index.Tensor:
            masks = [each for each in tensors_in(arguments["indices"]) if each.dtype in (torch.bool, torch.uint8)]
            if not masks:
                return call_with(func, arguments)
            values = [
                self._value(each) if any(each is mask for mask in masks) else each for each in arguments["indices"]
            ]
            places = [part for each in values for part in _as_places(each)]
            return aten.index.Tensor(arguments["self"], places)
        if is_dynamic and arguments.get("output_size") is None:
            return tree_map_only(torch.Tensor, _like_on_meta, self._from_values(func, arguments))
        return self._meta.result(func, arguments)

    def _value(self, tensor: Any) -> Any:
        return self._from_values(aten.clone.default, {"self": tensor, "memory_format": None})

    def _from_values(self, func: Any, arguments: dict[str, Any]) -> Any:
        if func is aten.copy_.default:
            return arguments["self"].copy_(self._value(arguments["src"]))
        tensors = tensors_in(arguments)
        if not self.known.knows(tensors):
            raise UnrecordableError(
                "reads a tensor's values on the host, as control flow on data does, and a program is one fixed list of "
                "calls; remove that, or record the part before or after it"
            )
        if self.known.depends_on_example(tensors) and len(self.notes) < _MOST_NOTES:
            where = self.place(traceback.extract_stack())
            self.notes[f"The program follows the example's own values, which {where} reads on the host."] = None
        return self.known.on_cpu(func, arguments)


def _like_on_meta(tensor: Any) -> Any:
    return torch.empty_like(tensor, device="meta")


def _as_places(index: Any) -> list[Any]:
    """A mask stands for the places of its true elements, along as many axes as it has."""
    return [index] if index is None or index.is_meta else list(map(_like_on_meta, index.nonzero(as_tuple=True)))


def own_line(frames: Sequence[traceback.FrameSummary]) -> str:
    """Return the file and number of the innermost line that is not Python's, PyTorch's or ours, if there is one."""

    def is_own(file: Path) -> bool:
        is_standard = file.is_relative_to(_STANDARD_LIBRARY) and "site-packages" not in file.parts
        return not (is_standard or file.name.startswith("<frozen") or any(map(file.is_relative_to, _NOT_THE_MODULE)))

    own = [frame for frame in frames if is_own(Path(frame.filename))]
    return f"{shown(Path(own[-1].filename).name, 80)}:{own[-1].lineno}" if own else ""
