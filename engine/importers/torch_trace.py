"""The PyTorch profiler's Chrome trace into a `Recording`."""

import math
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Any

import numpy as np

from engine.errors import InputError
from engine.importers.json_stream import first_value, streamed
from engine.importers.labels import SIZED_OPS, Label, named_label, op_label
from engine.importers.recording import (
    UNKNOWN,
    Gpu,
    Kernels,
    Moments,
    Numbering,
    Ranges,
    Recording,
    Rows,
    Spans,
    looked_up,
)
from engine.names import printable
from engine.progress import Progress
from engine.workload.values import shown

PROFILER = "PyTorch profiler"

_AMD_WARP = 64
_NUMBERS = (Decimal, int)
_LATEST_US = 4 * 10**15  # so that an end still fits 64 bits as nanoseconds

Event = dict[str, Any]


def read_torch_trace(path: Path, is_bare_list: bool, progress: Progress) -> Recording:
    events = _Events()
    for index, event in enumerate(streamed(path, "item" if is_bare_list else "traceEvents.item", progress)):
        try:
            events.add(event)
        except (KeyError, TypeError, ValueError, AttributeError, ArithmeticError):
            raise InputError(
                f"{path}: event {index:,} ({shown(event)}) lacks a name or a time, or has one of the wrong type; "
                "export the trace again"
            ) from None
    if not events.is_recognised:
        raise InputError(
            f"{path}: is JSON, but has none of the PyTorch profiler's events; give a file from "
            "torch.profiler's export_chrome_trace, or from Nsight Systems"
        )
    if events.is_merged():
        raise InputError(
            f"{path}: merges the traces of several processes, whose kernels cannot be told apart; import each one's "
            "own file"
        )
    listed = None if is_bare_list else first_value(path, "deviceProperties")
    return events.recording([each for each in listed if isinstance(each, dict)] if isinstance(listed, list) else [])


def _times(event: Event) -> tuple[int, int]:
    start, time = event["ts"], event["dur"]
    if type(start) not in _NUMBERS or type(time) not in _NUMBERS or max(abs(start), abs(time)) > _LATEST_US:
        raise TypeError
    start = round(start * 1000)
    return start, start + round(time * 1000)


def _without_points(value: Any) -> Any:
    """A trace that has been through a table has 12.0 for 12."""
    if isinstance(value, list):
        return list(map(_without_points, value))
    return int(value) if type(value) in (Decimal, float) and -(2**63) < value < 2**63 and value % 1 == 0 else value


def _whole(value: Any) -> int:
    value = value if type(value) is int else _without_points(value)
    return value if type(value) is int and 0 <= value < 2**63 else UNKNOWN


def _external_id(args: Event) -> int:
    return _whole(args.get("External id", args.get("external id")))


class _Events:
    """Only what is needed of each event is kept."""

    def __init__(self) -> None:
        self.is_recognised = self._calls_hip = False
        self._kernels, self._launches, self._ranges, self._transfers = Rows(8), Rows(3), Rows(5), Rows(3)
        self._threads: Numbering[tuple[str, str]] = Numbering()
        self._names: Numbering[str] = Numbering()
        self._labels: Numbering[Label] = Numbering()
        self._known_ops: dict[object, int] = {}
        # The capitalised categories are those of PyTorch 1.
        self._readers: dict[str, Callable[[Event, Event], None]] = {
            **dict.fromkeys(("kernel", "Kernel"), self._kernel),
            **dict.fromkeys(("cuda_runtime", "cuda_driver", "Runtime"), self._launch),
            **dict.fromkeys(("cpu_op", "Operator"), self._op),
            **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), self._transfer),
            "user_annotation": self._annotation,
            "Trace": lambda event, args: None,
        }

    def add(self, event: Any) -> None:
        if type(event) is dict and event.get("ph") == "X" and (read := self._readers.get(event.get("cat", ""))):
            self.is_recognised = True
            read(event, event.get("args") or {})

    def _thread(self, event: Event) -> int:
        return self._threads[str(event.get("pid")), str(event.get("tid"))]

    def _kernel(self, event: Event, args: Event) -> None:
        name, grid = self._names[str(event["name"])], (args.get("grid") or [None])[:3]
        blocks = _whole(math.prod(map(_whole, grid)))
        stream = _whole(args.get("stream", event.get("tid")))
        ids = _whole(args.get("correlation")), _external_id(args)
        self._kernels.add((*_times(event), _gpu(event, args), stream, name, blocks, *ids))

    def _transfer(self, event: Event, args: Event) -> None:
        self._transfers.add((*_times(event), _gpu(event, args)))

    def _launch(self, event: Event, args: Event) -> None:
        """At its middle, since a time in whole microseconds can put its start on the edge of the op before."""
        self._calls_hip |= event["name"].startswith("hip")
        if (correlation := _whole(args.get("correlation"))) != UNKNOWN:
            self._launches.add((correlation, self._thread(event), sum(_times(event)) // 2))

    def _annotation(self, event: Event, args: Event) -> None:
        self._range(event, args, self._labels[named_label(str(event["name"]))])

    def _op(self, event: Event, args: Event) -> None:
        name = str(event["name"])
        details: tuple[Any, ...] = ()
        if name.startswith(("ProfilerStep#", "Optimizer.")):
            return self._annotation(event, args)
        if name in SIZED_OPS:
            dims = args.get("Input Dims", args.get("Input dims"))
            details = (dims, *map(args.get, ("Input Strides", "Input type", "Concrete Inputs")))
        key = (name, repr(details)) if details else name
        if key not in self._known_ops:
            self._known_ops[key] = self._labels[op_label(name, *map(_without_points, details))]
        return self._range(event, args, self._known_ops[key])

    def _range(self, event: Event, args: Event, label: int) -> None:
        self._ranges.add((*_times(event), self._thread(event), label, _external_id(args)))

    def is_merged(self) -> bool:
        """A kernel names its launch by a number that each process counts for itself."""
        correlation, thread, _ = self._launches.columns()
        _, process = np.unique([pid for pid, _ in self._threads], return_inverse=True)
        (first,) = looked_up(correlation, correlation, process[thread])
        return bool(((first != process[thread]) & (correlation > 0)).any())

    def recording(self, devices: list[Event]) -> Recording:
        *columns, op_ids = self._kernels.columns()
        *spans, range_ids = self._ranges.columns()
        kernels, ranges = Kernels(*columns), Ranges(*spans)
        launched = Moments(*looked_up(kernels.launch, *self._launches.columns()))
        # Some versions lose a launch, or number its thread differently from the ops'. The kernel still names its op,
        # except in those versions that give it its correlation there.
        of_op = Moments(*looked_up(op_ids, range_ids, ranges.thread, ranges.start))
        is_lost = ~np.isin(launched.thread, ranges.thread) & (op_ids > 0) & (op_ids != kernels.launch)
        is_lost &= of_op.thread != UNKNOWN
        fields = ("name", "computeMajor", "computeMinor", "numSms", "totalGlobalMem")
        return Recording(
            profiler=PROFILER,
            gpus={_whole(d.get("id")): Gpu.of(*(_without_points(d.get(field)) for field in fields)) for d in devices},
            kernels=kernels,
            kernel_names=list(map(printable, self._names)),
            launched=Moments(*np.where(is_lost, of_op, launched)),
            ranges=ranges,
            labels=list(self._labels),
            transfers=Spans(*self._transfers.columns()),
            is_amd=self._calls_hip or any(device.get("warpSize") == _AMD_WARP for device in devices),
        )


def _gpu(event: Event, args: Event) -> int:
    return max(0, _whole(args.get("device", event.get("pid"))))
