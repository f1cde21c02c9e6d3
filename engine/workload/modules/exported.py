"""A `.pt2` is recorded by calling the operators of its graph, in order. None of its text is ever run as code."""

import math
import operator
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from traceback import FrameSummary
from typing import Any

import torch

from engine.base.errors import InputError
from engine.base.values import parse_dtype, shown
from engine.workload.modules.archive import SAVE_AGAIN, Archive, empty_like_meta, example_value, torch_dtype
from engine.workload.modules.settings import Settings
from engine.workload.programs.devices import AUTOCAST
from engine.workload.programs.record import described, record, torch_floats
from engine.workload.programs.recorder import Recorder
from engine.workload.programs.tape import DTYPE_NAMES, UnrecordableError, custom_op_error, higher_order_error

_ARITHMETIC = "add sub mul truediv floordiv mod neg pos eq ne lt le gt ge and_ or_"
_ON_SIZES: dict[str, Callable[..., Any]] = {
    **{f"_operator.{name}": getattr(operator, name) for name in _ARITHMETIC.split()},
    **{f"math.{name}": getattr(math, name) for name in ("ceil", "floor", "trunc")},
    **{"torch.sym_max": max, "torch.sym_min": min, "torch.sym_int": int, "torch.sym_float": float},
    **{"torch.sym_not": operator.not_, "torch._sym_sqrt": math.sqrt, "torch.sym_sum": lambda *terms: sum(*terms)},
    "_operator.pow": lambda base, power: base ** min(power, 64),
}
_CHECKS = ("_assert_", "_functional_assert", "sym_constrain_range", "_functional_sym_constrain", "_print")
_MEMORY_FORMATS = (None, torch.contiguous_format, torch.channels_last, torch.channels_last_3d, torch.preserve_format)
_HELD = {"parameter": "parameter", "buffer": "buffer", "tensor_constant": "buffer"}
_FRAME = re.compile(r'File "([^"]*)", line (\d+)')
_TEXT_ARGUMENTS = ("approximate", "rounding_mode", "reduce", "mode", "padding", "padding_side", "side", "indexing",
                   "equation", "interpolation", "norm", "ord", "p", "UPLO")  # fmt: skip
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, LookupError, TypeError, ValueError, AttributeError, RuntimeError)


def record_archive(path: Path, settings: Settings) -> dict[str, Any]:
    source, dtype = settings.document.source, settings.peek("dtype", parse_dtype)
    if settings.training():
        why = "(train) needs the module, since an exported graph has no training mode or autograd; run model.py:build"
        raise settings.document.error(("mode",), why)
    settings.refuse_others("an exported graph", "export it again with other example inputs, or run model.py:build")
    try:
        with zipfile.ZipFile(path) as file:
            replay = _Replay(Archive(file, source), dtype)
            fields = record(replay.prepared, source).fields
    except InputError:
        raise
    except UnrecordableError as error:
        raise InputError(f"{source}: the graph {error}") from None
    except OSError as error:
        raise InputError(f"{source}: cannot be read: {error.strerror}") from None
    except _DAMAGE as error:
        raise InputError(f"{source}: is no archive of torch.export ({described(error)}); {SAVE_AGAIN}") from None
    return fields | {"notes": [*replay.notes, *fields["notes"]]}


class _Replay:
    def __init__(self, archive: Archive, dtype: str | None) -> None:
        self._archive, module = archive, archive.program["graph_module"]
        self._graph, self._specs = module["graph"], module["signature"]["input_specs"]
        self._saved_floats = self._main_floats()
        self._floats = torch_floats(dtype) if dtype else self._saved_floats
        self._read = set(_names([each["arg"] for node in self._graph["nodes"] for each in node["inputs"]]))
        self._running: list[str] = []
        self.notes: list[str] = []
        if self._floats != self._saved_floats:
            saved = DTYPE_NAMES[self._saved_floats]
            self.notes.append(f"The graph was exported in {saved}, so it has the casts that the module makes in that.")
        if archive.program["range_constraints"]:
            self.notes.append("The graph's dynamic sizes are those of the example that it was exported with.")

    def _main_floats(self) -> Any:
        """Return the float dtype that most of the parameters have, or without any, that of the first input."""
        elements = Counter[Any]()
        for spec, argument in zip(self._specs, self._graph["inputs"], strict=True):
            meta = self._graph["tensor_values"].get(argument.get("as_tensor", {}).get("name"))
            if meta and torch_dtype(meta["dtype"]).is_floating_point:
                sizes = map(example_value, meta["sizes"])
                elements[torch_dtype(meta["dtype"])] += math.prod(sizes) if "parameter" in spec else 0
        return max(elements, key=elements.__getitem__, default=torch.float32)

    def _dtype(self, code: int) -> Any:
        return self._floats if torch_dtype(code) == self._saved_floats else torch_dtype(code)

    def prepared(self, recorder: Recorder) -> Callable[[], Any]:
        self._recorder, recorder.frames = recorder, []
        examples = iter(self._archive.example_inputs())
        inputs = [self._input(*pair, examples) for pair in zip(self._specs, self._graph["inputs"], strict=True)]
        return partial(self._run, self._graph, inputs)

    def _input(self, spec: dict[str, Any], argument: dict[str, Any], examples: Iterator[Any]) -> Any:
        ((kind, details),), values = spec.items(), self._graph["tensor_values"]
        if "as_sym_int" in argument and "as_name" in argument["as_sym_int"]:
            return self._graph["sym_int_values"][argument["as_sym_int"]["as_name"]]["as_expr"]["hint"]["as_int"]
        if "as_tensor" not in argument:
            return self._decoded(argument, {})
        name = argument["as_tensor"]["name"]
        if kind == "parameter" and self._archive.is_hollow(details["parameter_name"]) and self._seems_tied(name):
            unread = shown(details["parameter_name"], 100)
            self.notes.append(f"The archive has no weights, so {unread}, which is never read, is taken to be tied.")
            return None
        dtype = self._dtype(values[name]["dtype"])
        if kind in _HELD:
            name, meta = details[f"{kind}_name"], values[name]
            real = self._archive.held(name, meta, dtype, has_values=kind != "parameter")
            is_on_host = kind == "tensor_constant" and not real.dim() and not real.is_meta
            twin = real if is_on_host else self._recorder.twins.of(real, name, _HELD[kind])
            return twin.requires_grad_(meta["requires_grad"])  # which decides how matmul folds its batch
        real, example = empty_like_meta(values[name], dtype), next(examples, None)
        if example is not None and (example.shape, example.stride()) == (real.shape, real.stride()):
            real = example.to(dtype)
        elif not dtype.is_floating_point:
            self.notes.append(f"The archive has no values to read for {shown(name)}, so zeros stand in for them.")
        return self._recorder.twins.of(real, f"input.{name}", "input")

    def _seems_tied(self, name: str) -> bool:
        """A graph reads tied parameters under only one of their names."""
        values = self._graph["tensor_values"]
        read = (spec["parameter"]["arg"]["name"] for spec in self._specs if "parameter" in spec)
        return name not in self._read and any(each in self._read and values[each] == values[name] for each in read)

    def _run(self, graph: dict[str, Any], inputs: Sequence[Any]) -> list[Any]:
        """Each value is dropped after its last reader, as in the module that PyTorch makes of the graph."""
        values = {name: each for given, each in zip(graph["inputs"], inputs, strict=True) for name in _names(given)}
        nodes = graph["nodes"]
        used = [list(_names([node["outputs"], [each["arg"] for each in node["inputs"]]])) for node in nodes]
        last = {name: index for index, names in enumerate([*used, _names(graph["outputs"])]) for name in names}
        for index, node in enumerate(nodes):
            self._enter(node["metadata"])
            _bind(node["outputs"], self._call(node, values), values)
            for name in used[index]:
                if last[name] == index:
                    values.pop(name, None)
        return [self._decoded(each, values) for each in graph["outputs"]]

    def _enter(self, metadata: dict[str, str]) -> None:
        """Each entry of the stack is a key, a path and a class, and the key tells a module's calls apart."""
        stack, recorder = metadata.get("nn_module_stack", ""), self._recorder
        entries = [entry for entry in stack.split(";") if entry.count(",") > 1 and not entry.startswith("_empty")]
        if entries:
            recorder.tape.modules += len(set(entries) - set(self._running))
            self._running, recorder.modules[:] = entries, [entries[-1].split(",")[1]]
        frames = _FRAME.findall(metadata.get("stack_trace", ""))
        own = [(file, int(line)) for file, line in frames if not re.search(r"(^|[/\\])torch[/\\]", file)]
        recorder.frames = [FrameSummary(file, line, "", lookup_line=False) for file, line in own[-1:]]

    def _call(self, node: dict[str, Any], values: dict[str, Any]) -> Any:
        target, inputs = node["target"], node["inputs"]
        namespace, name, overload = (*target.removeprefix("torch.ops.").split("."), "", "")[:3]
        if namespace == "aten" and name.startswith(_CHECKS):
            return None
        if namespace not in ("aten", "higher_order") and target not in _ON_SIZES:
            raise custom_op_error(shown(f"{namespace}::{name}", 80))
        args = [self._decoded(each["arg"], values) for each in inputs]
        if namespace == "higher_order":
            return self._wrapped(name, args)
        if target in _ON_SIZES:
            return _ON_SIZES[target](*args)
        function = getattr(getattr(torch.ops.aten, name, None), overload, None)
        if not isinstance(function, torch._ops.OpOverload):
            raise UnrecordableError(f"calls {shown(target, 80)}, which this PyTorch lacks; use the one that saved it")
        named = {each["name"]: value for each, value in zip(inputs, args, strict=True)}
        if texts := [key for key, value in named.items() if isinstance(value, str) and key not in _TEXT_ARGUMENTS]:
            raise UnrecordableError(f"passes text as {shown(texts[0])} of {name}, which could name a file; remove that")
        if any(each.name == "device" for each in function._schema.arguments) and name != "_to_copy":
            named["device"] = torch.device("meta")
        first = [named.pop("self")] if next(iter(named), None) == "self" else []
        return function(*first, **named)

    def _wrapped(self, name: str, args: list[Any]) -> Any:
        """Run the graph inside a higher-order op. A condition chooses its branch if its value is known."""
        if name == "wrap_with_set_grad_enabled":
            return self._run(args[1], args[2:])
        if name == "wrap_with_autocast":
            if args[2]:
                raise UnrecordableError(AUTOCAST)
            return self._run(args[4], args[5:])
        if name == "cond":
            return self._run(args[1] if args[0] else args[2], args[3])
        if name.startswith(("auto_functionalized", "with_effects", "triton", "call_torchbind")):
            raise custom_op_error(shown(next((each for each in args if isinstance(each, str)), name), 80))
        raise higher_order_error(shown(name))

    def _decoded(self, argument: dict[str, Any], values: dict[str, Any]) -> Any:
        ((kind, value),) = argument.items()
        match kind:
            case "as_tensor":
                return values[value["name"]]
            case "as_tensors":
                return [values[each["name"]] for each in value]
            case "as_name":
                return values[value]
            case "as_sym_int" | "as_sym_float" | "as_sym_bool" | "as_optional_tensor":
                return self._decoded(value, values)
            case "as_sym_ints" | "as_sym_floats" | "as_sym_bools" | "as_optional_tensors":
                return [self._decoded(each, values) for each in value]
            case "as_float":
                return float(value)  # infinities are saved as text
            case "as_floats":
                return list(map(float, value))
            case "as_int" | "as_ints" | "as_int_lists" | "as_bool" | "as_bools" | "as_string" | "as_operator":
                return value
            case "as_none":
                return None
            case "as_scalar_type":
                return self._dtype(value)
            case "as_memory_format":
                return _MEMORY_FORMATS[value]
            case "as_layout":
                return torch.strided
            case "as_device":
                return torch.device("meta")
            case "as_graph":
                return value["graph"]
        raise UnrecordableError(f"has an argument of the kind {shown(kind)}, which a program cannot hold")


def _names(argument: Any) -> Iterator[str]:
    """Yield the names of the values in an argument, or in a list of arguments."""
    if isinstance(argument, list):
        for each in argument:
            yield from _names(each)
    elif isinstance(argument, dict) and "as_graph" not in argument:
        for key, value in argument.items():
            yield from [value] if key in ("name", "as_name") else _names(value)


def _bind(outputs: list[dict[str, Any]], returned: Any, values: dict[str, Any]) -> None:
    """Give each part of what a call returned its name. One output stands for the whole, or for a list of one."""
    is_whole = len(outputs) == 1 and ("as_tensors" in outputs[0] or not isinstance(returned, tuple | list))
    for output, value in zip(outputs, [returned] if is_whole else returned or (), strict=False):
        values.update(zip(_names(output), value if isinstance(value, tuple | list) else [value], strict=False))
