"""Our own kernels, `hgemm` and those between the GEMMs, compiled and loaded on demand."""

from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from engine.gpu.card import Card
from engine.gpu.compiler import cached_cubin
from engine.gpu.driver import Kernel, Module
from engine.gpu.launches import KernelSource, Launch, hgemm_launch, memory_launch
from engine.plan.steps import Step
from engine.plan.tiles import shortlist
from engine.progress import Progress, silent


class OwnKernels:
    def __init__(self, card: Card) -> None:
        self._card = card
        self._modules: dict[KernelSource, Module] = {}

    def candidates(self, step: Step) -> list[Kernel]:
        return [self.kernel(name, launch) for name, launch in self._launches(step).items()]

    def kernel(self, name: str, launch: Launch) -> Kernel:
        self.load([launch.source])
        return Kernel(name, partial(self._modules[launch.source].launch, launch, self._card.stream.ptr))

    def prepare(self, steps: Iterable[Step], progress: Progress) -> None:
        """Compile for many steps at once, on every core."""
        ours = (step for step in steps if step.backend in (None, "hgemm"))
        self.load([launch.source for step in ours for launch in self._launches(step).values()], progress)

    def _launches(self, step: Step) -> dict[str, Launch]:
        if step.gemm is None:
            return {step.kind: memory_launch(step)}
        tiles = shortlist(step.gemm, self._card.sms, self._card.max_shared_bytes)
        return {tile.name: hgemm_launch(step, step.gemm, tile) for tile in tiles}

    def load(self, sources: Iterable[KernelSource], progress: Progress = silent) -> None:
        missing = [source for source in dict.fromkeys(sources) if source not in self._modules]
        with ThreadPoolExecutor() as pool:
            cubins = pool.map(partial(cached_cubin, capability=self._card.capability), missing)
            for done, (source, cubin) in enumerate(zip(missing, cubins, strict=True)):
                progress("Compiling kernels", done, len(missing))
                self._modules[source] = Module(cubin, source.name, self._card.max_shared_bytes)

    def close(self) -> None:
        while self._modules:
            self._modules.popitem()[1].unload()
