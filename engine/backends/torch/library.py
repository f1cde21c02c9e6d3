"""PyTorch as a library, for the calls that stay its own among our ops. It is imported only once one is launched."""

import sys
from collections.abc import Sequence
from contextlib import nullcontext

from engine.backends.backend import Library
from engine.base.arrays import Array
from engine.cuda.launch import Kernel, Pointers
from engine.graph.fusion_group import FusionGroup
from engine.ops.aten.call import TorchCall


class Torch(Library):
    def __init__(self) -> None:
        self._is_used = False
        self._seed_owners: list[object] = []

    def candidates(self, group: FusionGroup) -> list[Kernel]:
        from engine.backends.torch.bridge import (
            as_array,
            current_device,
            drawing_in_capture,
            on_current_stream,
            storage_at,
        )
        from engine.ops.aten.invoke import BoundCall

        op, device, self._is_used = group.anchor, current_device(), True
        assert isinstance(op, TorchCall)
        call, reads, overwrites = BoundCall(op, device), len(group.inputs), op.overwrites.items()

        def results(pointers: Pointers) -> dict[str, Array]:
            addresses = dict(zip((tensor.name for tensor in (*group.inputs, *group.outputs)), pointers, strict=True))
            for output, source in overwrites:  # the output starts as a copy of that input, or is that input
                addresses[op.inputs[source].name] = pointers[reads + output]
            storages = [storage_at(addresses[tensor.name], tensor, device) for tensor in group.inputs]
            with drawing_in_capture(self._seed_owners) if op.is_random else nullcontext():
                return dict(zip((tensor.name for tensor in op.results), call.run(storages), strict=True))

        def launch_anywhere(pointers: Pointers) -> Sequence[Array]:
            with on_current_stream(op.dtype):
                found = results(pointers)
            return [as_array(found[tensor.name], tensor) for tensor in group.outputs]

        def launch(pointers: Pointers) -> None:
            with on_current_stream(op.dtype):
                found = results(pointers)
                for tensor, address in zip(group.outputs, pointers[reads:], strict=True):
                    if found[tensor.name].data_ptr() != address:
                        storage_at(address, tensor, device).copy_(found[tensor.name])

        return [Kernel(op.target, launch, launch_anywhere)]

    def close(self) -> None:
        self._seed_owners.clear()
        if self._is_used:
            sys.modules["torch"].cuda.empty_cache()
