"""This times single calls of PyTorch's as they run in a model: on warm activations, and on weights from memory."""

import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from engine.backends.torch.activity import Activity, Mark, activities
from engine.graph.tensor import Tensor
from engine.ops.aten.call import TorchCall
from engine.ops.aten.invoke import BoundCall, torch, torch_dtype
from engine.tools.calibration.torch_cases import MOST_BYTES
from engine.workload.programs.graph import IntegersWithin

_TIMED_CALLS = 3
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
        call.run([self._storage(tensor.base) for tensor in op.inputs])
        return call

    def times(self, calls: Sequence[BoundCall]) -> list[CallTime]:
        host_us: list[float] = []

        def work(mark: Mark) -> None:
            for call in calls:
                self._repeat(call, mark)
                host_us.append(call.host_us)

        groups, count = activities(work), 1 + _TIMED_CALLS
        return [
            CallTime(statistics.median(sum(each.time_us for each in one) for one in timed), timed[-1], spent_us)
            for place, spent_us in enumerate(host_us)
            for timed in [groups[place * count + 1 : (place + 1) * count]]
        ]

    def _repeat(self, call: BoundCall, mark: Mark) -> None:
        """The first group of activities is not timed. It fills the operands, and leaves them in L2 if they fit."""
        bases = [tensor.base for tensor in call.op.inputs]
        warm = {base.name: self._storage(base) for base in bases if not base.is_weight}
        for _ in range(1 + _TIMED_CALLS):
            call.run([warm[base.name] if base.name in warm else self._storage(base) for base in bases])
            mark()

    def _storage(self, base: Tensor) -> Any:
        dtype = torch_dtype(base.dtype)
        if base.dtype.is_index:
            table = base.table if isinstance(base.table, IntegersWithin) else IntegersWithin(0, 1)
            return torch.randint(table.least, table.greatest + 1, (base.size,), dtype=dtype, device=self._device)
        if dtype not in self._pools:
            self._pools[dtype] = torch.randn(_POOL_BYTES // dtype.itemsize, dtype=dtype, device=self._device)
        pool, start = self._pools[dtype], self._next_weight.get(dtype, 0)
        start = start if start + base.size <= len(pool) else 0
        self._next_weight[dtype] = start + -(-base.size // _ALIGNED) * _ALIGNED
        values = pool[start : start + base.size]
        return values if base.is_weight else values.clone()
