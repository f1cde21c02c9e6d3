"""An eager pass makes a program's calls in PyTorch one by one, with PyTorch's own allocator and kernels."""

import statistics
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from engine.backends.torch.activity import Activity, activities
from engine.ops.aten.call import TorchCall
from engine.ops.aten.invoke import BoundCall, torch

_CALLS_BETWEEN_WAITS = 128  # a launch blocks once about a thousand are queued, and that is no work of the host's
_REPEATS = 200


class EagerPass:
    """`sources` has the flat storage of each input and weight by name."""

    def __init__(self, ops: Sequence[TorchCall], sources: Mapping[str, Any], device: Any) -> None:
        self._ops, self._sources, self._device = ops, sources, device
        bound = {op: BoundCall(op, device) for op in set(ops)}
        self._calls = [bound[op] for op in ops]

    @property
    def relaid(self) -> list[str]:
        """Return the names of the calls whose results this PyTorch lays out otherwise than they were recorded."""
        return [op.name for op, call in zip(self._ops, self._calls, strict=True) if call.has_copied]

    def run(self, after_call: Callable[[BoundCall], None] = lambda call: None) -> dict[str, Any]:
        """Return the storages that outlive the pass, by name."""
        live = dict(self._sources)
        for op, call in zip(self._ops, self._calls, strict=True):
            results = call.run([live[tensor.name] for tensor in op.inputs])
            for place in op.updates:
                if place is not None:
                    live.pop(op.inputs[place].name, None)
            live.update(zip((tensor.name for tensor in op.results), results, strict=True))
            del results
            for name in op.frees:
                live.pop(name, None)
            after_call(call)
        return live

    def profiled(self) -> list[list[Activity]]:
        """Run the pass, and return what the GPU did for each call."""

        def work(mark: Callable[[], None]) -> None:
            self.run(lambda call: mark())

        return activities(work)

    def calls_us(self) -> list[float]:
        """Run the pass, and return the host's time in each of PyTorch's calls."""
        spent_us: list[float] = []

        def note(call: BoundCall) -> None:
            spent_us.append(call.host_us)
            if not len(spent_us) % _CALLS_BETWEEN_WAITS:
                torch.cuda.synchronize()

        self.run(note)
        torch.cuda.synchronize()
        return spent_us

    def between_calls_us(self) -> list[float]:
        """Return the host's time before each call, in views and in calling modules."""
        view_us, module_us = view_and_module_us(self._device)
        return [op.views * view_us + op.modules * module_us for op in self._ops]


def view_and_module_us(device: Any) -> tuple[float, float]:
    """Measure what the host takes to make a view, and to call a module that does nothing."""
    tensor, module = torch.empty(4, 4, device=device), torch.nn.Identity()

    def call_us(call: Callable[[], object]) -> float:
        return 1e6 * statistics.median(timeit.repeat(call, timer=time.perf_counter, number=_REPEATS)) / _REPEATS

    return call_us(lambda: tensor.view(2, 8)), call_us(lambda: module(tensor))
