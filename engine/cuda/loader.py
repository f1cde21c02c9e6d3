"""The loader compiles `.cu` files on demand, and keeps them loaded on one GPU."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from engine.base.cores import usable_cores
from engine.base.progress import Progress, silent
from engine.cuda.compiler import cached_cubin
from engine.cuda.driver import Launcher, Module
from engine.cuda.launch import Kernel, KernelSource, Pointers, Recipe

_SPARE_CORES = 2


@dataclass
class KernelLoader:
    capability: int
    max_shared_bytes: int
    current_stream: Callable[[], int]
    scratch: Callable[[str, int], Any]
    _modules: dict[KernelSource, Module] = field(default_factory=dict)
    _ahead: dict[KernelSource, Future[bytes]] = field(default_factory=dict)
    _background: ThreadPoolExecutor | None = None

    def kernels(self, recipes: dict[str, Recipe]) -> list[Kernel]:
        self.load(recipes.values())
        return [self.kernel(name, recipe) for name, recipe in recipes.items()]

    def kernel(self, name: str, recipe: Recipe) -> Kernel:
        launchers = self.launchers(recipe)

        def launch(pointers: Pointers) -> None:
            if recipe.scratch_bytes:
                pointers = [*pointers, self.scratch("repacked", recipe.scratch_bytes).ptr]
            for launcher in launchers:
                launcher(self.current_stream(), pointers)

        return Kernel(name, launch)

    def launchers(self, recipe: Recipe) -> list[Launcher]:
        if not self.has(recipe):
            self.load([recipe])
        return [self._modules[launch.source].launcher(launch) for launch in recipe.launches]

    def has(self, recipe: Recipe) -> bool:
        return not self._missing([recipe])

    def module(self, source: KernelSource) -> Module:
        if source not in self._modules:
            self._modules[source] = Module(self._cubin(source), source.name, self.max_shared_bytes)
        return self._modules[source]

    def compile_ahead(self, recipes: Iterable[Recipe]) -> list[Future[bytes]]:
        """Start to compile in the background, on all but the cores that launching needs, and return the jobs."""
        self._background = self._background or ThreadPoolExecutor(max(1, usable_cores() - _SPARE_CORES))
        missing = self._missing(recipes)
        for source in missing:
            if source not in self._ahead:
                self._ahead[source] = self._background.submit(cached_cubin, source, self.capability)
        return [self._ahead[source] for source in missing]

    def stop_compiling_ahead(self) -> None:
        while self._ahead:
            self._ahead.popitem()[1].cancel()

    def load(self, recipes: Iterable[Recipe], progress: Progress = silent) -> None:
        """Compile what is not yet loaded, on every core."""
        missing = self._missing(recipes)
        with ThreadPoolExecutor() as pool:
            cubins = pool.map(self._cubin, missing)
            for done, (source, cubin) in enumerate(zip(missing, cubins, strict=True)):
                progress("Compiling kernels", done, len(missing))
                self._modules[source] = Module(cubin, source.name, self.max_shared_bytes)

    def _missing(self, recipes: Iterable[Recipe]) -> list[KernelSource]:
        sources = (launch.source for recipe in recipes for launch in recipe.launches)
        return [source for source in dict.fromkeys(sources) if source not in self._modules]

    def _cubin(self, source: KernelSource) -> bytes:
        started = self._ahead.pop(source, None)
        return started.result() if started and not started.cancel() else cached_cubin(source, self.capability)

    def close(self) -> None:
        self.stop_compiling_ahead()
        while self._modules:
            self._modules.popitem()[1].unload()
