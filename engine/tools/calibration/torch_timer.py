"""This times single calls of PyTorch's as they run in a model: on warm activations, and on weights from memory.

A call's time is the sum of its kernels, memsets and copies in PyTorch's profiler.
"""

import math
from collections.abc import Sequence
from statistics import median
from typing import Any, NamedTuple

from engine.backends.torch.activity import Activity, Mark, activities
from engine.base.arrays import blocks
from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall
from engine.ops.aten.invoke import BoundCall, torch, torch_dtype
from engine.tools.calibration.torch_cases import GROUP_ENDS, MOST_BYTES
from engine.workload.programs.graph import IntegersWithin

_TIMED_CALLS, _HOST_CALLS, _TURNS = 3, 5, 12
_POOL_BYTES = 2 * MOST_BYTES
_ALIGNED = 256  # elements


class CallTime(NamedTuple):
    time_us: float
    launched: list[Activity]
    host_us: float


class TorchTimer:
    def __init__(self, device: Any) -> None:
        self._device = device
        self._pools: dict[Any, Any] = {}
        self._next_weight: dict[Any, int] = {}

    def prepared(self, op: TorchCall) -> BoundCall:
        """Make the call once, so that PyTorch has chosen and loaded its kernels. Raises `MachineError` if it cannot."""
        call = BoundCall(op, self._device)
        call.run(self._storages(op))
        return call

    def times(self, calls: Sequence[BoundCall]) -> list[CallTime]:
        """The calls take turns in groups, as a layer's do. One that is repeated at once finds its code in the cache."""
        order = [place for group in blocks(len(calls), _TURNS) for place in [*range(len(calls))[group]] * _TIMED_CALLS]
        launched: list[list[list[Activity]]] = [[] for _ in calls]

        def work(mark: Mark) -> None:
            for place in order:
                storages = self._storages(calls[place].op)
                mark()
                calls[place].run(storages)
                mark()
                del storages

        host_us = list(map(self._host_us, calls))
        for place, group in zip(order, activities(work)[1::2], strict=True):
            launched[place].append(group)
        return [
            CallTime(median(sum(each.time_us for each in one) for one in own), own[-1], spent_us)
            for own, spent_us in zip(launched, host_us, strict=True)
        ]

    def _host_us(self, call: BoundCall) -> float:
        """The call is repeated at once, without the profiler, as a model's layers repeat a few kernels.

        In turn with many unlike calls, a GEMM takes the host twice as long as it does in a model.
        """
        storages, spent_us = self._storages(call.op), []
        for _ in range(_HOST_CALLS):
            call.run(storages)
            spent_us.append(call.host_us)
            torch.get_device_module(self._device).synchronize()
        return median(spent_us)

    def _storages(self, op: TorchCall) -> list[Any]:
        """What a call updates is kept out of the pool and positive, as a variance must be."""
        found = {name: self._storage(base) for name, base in {each.name: each.base for each in op.inputs}.items()}
        for place in op.overwrites.values() if op.updates_several else ():
            found[op.inputs[place].name] = found[op.inputs[place].name].abs()
        if sums := op["logsumexp"]:  # with drawn ones the weights would overflow, and infinities take less power
            found[sums.name] = torch.full_like(found[sums.name], math.log(op.depth) + 0.5)
        return [found[each.name] for each in op.inputs]

    def _storage(self, base: Tensor) -> Any:
        """An activation is written afresh, as by the kernel before. A weight is the next part of a large pool."""
        dtype = torch_dtype(base.dtype)
        if base.dtype.is_index:
            table = base.table if isinstance(base.table, IntegersWithin) else IntegersWithin(0, 1)
            if base.name.startswith(GROUP_ENDS):
                ends = (0.5 + torch.rand(base.size, device=self._device)).cumsum(0)
                return (ends * (table.greatest / ends[-1])).to(dtype)
            return torch.randint(table.least, table.greatest + 1, (base.size,), dtype=dtype, device=self._device)
        if base.nbytes > _POOL_BYTES:
            return torch.randn(base.size, dtype=dtype, device=self._device)
        if dtype not in self._pools:
            self._pools[dtype] = torch.randn(_POOL_BYTES // dtype.itemsize, dtype=dtype, device=self._device)
        pool, start = self._pools[dtype], self._next_weight.get(dtype, 0)
        start = start if start + base.size <= len(pool) else 0
        self._next_weight[dtype] = start + -(-base.size // _ALIGNED) * _ALIGNED
        values = pool[start : start + base.size]
        return values if base.is_cold else values.clone()
