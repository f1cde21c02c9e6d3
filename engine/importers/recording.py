"""What every reader gives: a trace's events as columns, which a million kernels fit in. Times are nanoseconds."""

from array import array
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from engine.importers.labels import Label
from engine.names import printable

Ints: TypeAlias = NDArray[np.int64]
UNKNOWN = -1
FOREVER = 2**63 - 1

Key = TypeVar("Key", bound=Hashable)


class Numbering(dict[Key, int], Generic[Key]):
    """Gives each new key the next number."""

    def __missing__(self, key: Key) -> int:
        self[key] = number = len(self)
        return number


class Rows:
    """A table of whole numbers that grows by eight bytes a cell."""

    def __init__(self, width: int) -> None:
        self._width, self._cells = width, array("q")
        self.add = self._cells.extend

    def add_all(self, rows: Iterable[Iterable[int]]) -> None:
        self._cells.extend(chain.from_iterable(rows))

    def columns(self) -> Ints:
        return np.frombuffer(self._cells, np.int64).reshape(-1, self._width).T


def looked_up(wanted: Ints, keys: Ints, *values: Ints) -> list[Ints]:
    """For each of `values`, its entry at the first key that equals each wanted one, or `UNKNOWN`."""
    if not len(keys):
        return [np.full(len(wanted), UNKNOWN) for _ in values]
    order = np.argsort(keys, kind="stable")
    places = order[np.minimum(np.searchsorted(keys[order], wanted), len(keys) - 1)]
    return [np.where(keys[places] == wanted, column[places], UNKNOWN) for column in values]


class Moments(NamedTuple):
    """For each kernel, a point on a host thread. The thread is `UNKNOWN` where the trace has none."""

    thread: Ints
    at: Ints


class Spans(NamedTuple):
    start: Ints
    end: Ints
    gpu: Ints


class Kernels(NamedTuple):
    start: Ints
    end: Ints
    gpu: Ints
    stream: Ints
    name: Ints
    blocks: Ints
    launch: Ints
    """Alike for the kernels of one graph replay."""


class Ranges(NamedTuple):
    """NVTX ranges and PyTorch ops."""

    start: Ints
    end: Ints
    thread: Ints
    label: Ints


@dataclass(frozen=True)
class Gpu:
    name: str | None = None
    capability: int | None = None
    sms: int | None = None
    memory_bytes: int | None = None

    @classmethod
    def of(cls, name: Any, major: Any, minor: Any, sms: Any, memory_bytes: Any) -> "Gpu":
        """From whatever a file holds in those places."""
        major, minor, sms, size = (each if type(each) is int else None for each in (major, minor, sms, memory_bytes))
        capability = None if major is None or minor is None else 10 * major + minor
        return cls(printable(name).strip() or None if isinstance(name, str) else None, capability, sms, size)


@dataclass(frozen=True)
class Recording:
    profiler: str
    gpus: dict[int, Gpu]
    kernels: Kernels
    kernel_names: list[str]
    launched: Moments
    ranges: Ranges
    labels: list[Label]
    transfers: Spans
    """Copies and memsets."""
    whole_graphs: Spans = field(default_factory=lambda: Spans(*Rows(3).columns()))
    """Replays that were recorded without their kernels."""
    captured: Moments | None = None
    """When a replayed kernel was put into its graph."""
    is_amd: bool = False
