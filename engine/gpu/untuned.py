"""This gives a GEMM one of hgemm's kernels at once, by the cost function, where a race would take seconds."""

from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future
from typing import NamedTuple

from engine.backends import hgemm
from engine.backends.hgemm.launches import hgemm_recipe
from engine.backends.hgemm.library import Hgemm
from engine.backends.hgemm.tile_choice import Tile
from engine.base.errors import MachineError
from engine.cuda.context import GpuContext
from engine.cuda.driver import Launcher
from engine.ops.gemm import gemm_of
from engine.plan.linear_call import LinearCall


class Choice(NamedTuple):
    launchers: Sequence[Launcher]
    scratch_bytes: int
    compiling: Sequence[Future[bytes]] = ()
    """This choice only stands in until these are done."""


class UntunedKernels:
    def __init__(self, index: int) -> None:
        context = GpuContext(index)
        if context.capability < (needed := hgemm.BACKEND.min_capability):
            raise MachineError(f"hgemm needs sm_{needed} or later, and this GPU is sm_{context.capability}")
        self._loader, self._hgemm = context.loader, Hgemm(context)
        self._used: defaultdict[object, dict[Tile, int]] = defaultdict(dict)
        """Each kind of call has the tiles that it has run on, with the size of the last GEMM on each."""

    def choose(self, call: LinearCall, waits: bool) -> Choice:
        """Unless it `waits`, a tile that is not yet compiled gives way to the one that served the nearest size."""
        step, size = call.step(), call.m * call.n * call.k
        gemm, tile = gemm_of(step), self._hgemm.likeliest(step)
        used = self._used[call.dtype, call.x.transposed, call.w.transposed, call.bias, call.activation, call.residual]
        recipe = hgemm_recipe(step, gemm, tile)
        compiling = [] if waits else [job for job in self._loader.compile_ahead([recipe]) if not job.done()]
        for other in sorted(used, key=lambda each: max(used[each] / size, size / used[each])) if compiling else ():
            if other.can_run(step, gemm) and self._loader.has(stand_in := hgemm_recipe(step, gemm, other)):
                return Choice(self._loader.launchers(stand_in), stand_in.scratch_bytes, compiling)
        used[tile] = size
        return Choice(self._loader.launchers(recipe), recipe.scratch_bytes)
