"""Running or predicting a workload with something changed."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from pydantic import ValidationError

from engine.advice.difference import Difference, differences
from engine.advice.schema import Item
from engine.devices import Device
from engine.errors import MachineError
from engine.graph.graph import Graph
from engine.models import decompose
from engine.progress import Progress
from engine.result.assemble import assemble
from engine.result.schema import Skipped, Variant
from engine.runs import Run, Strategy, timed
from engine.workload.schema import GemmList, Workload

LEAST_SHARE = 0.01

Changes = Mapping[str, Any]
"""Values by the names that `--set` takes."""


def is_worthwhile(item: Item, total_us: float) -> bool:
    return item.saved_us > item.uncertainty_us and item.saved_us >= LEAST_SHARE * total_us


def changed(workload: Workload, changes: Changes) -> Workload | None:
    """None if the model cannot have those sizes."""
    fields = workload.model_dump(mode="json", exclude_none=True)
    for name, value in changes.items():
        *outer, last = (int(part) if part.isdigit() else part for part in name.split("."))
        holder: Any = fields
        for part in outer:
            holder = holder[part]
        holder[last] = value
    try:
        return type(workload).model_validate(fields)
    except ValidationError:
        return None


def set_options(changes: Changes) -> list[str]:
    return [word for name, value in changes.items() for word in ("--set", f"{name}={value}")]


class Trials:
    """Both sides of each are on one device, so that no saving is a measurement less a prediction."""

    def __init__(
        self, workload: Workload, strategy: Strategy, device: Device, total_us: float, progress: Progress
    ) -> None:
        self.given, self.strategy, self.device, self.total_us = workload, strategy, device, total_us
        self.progress = progress
        self.notes: list[str] = []
        drawn = {} if isinstance(workload, GemmList) else dict.fromkeys(("weights", "text", "input"))
        self.workload = workload.model_copy(update=drawn)
        """Without real weights, which would not fit other sizes."""

    @cached_property
    def _graph(self) -> Graph:
        return decompose(self.workload)

    @cached_property
    def before(self) -> Variant:
        run = self.run(self.workload, self.strategy)
        if isinstance(run, Skipped):
            raise MachineError(f"{run.id} cannot run: {run.reason}")
        return assemble(run.plan, run.timing, None)

    def run(self, workload: Workload, strategy: Strategy) -> Run | Skipped:
        graph = self._graph if workload is self.workload else decompose(workload)
        return timed(workload, graph, strategy, self.device, self.progress)

    def tried(self, what: str, workload: Workload | None, strategy: Strategy | None = None) -> list[Difference]:
        """Nothing, with a note, if the changed workload cannot run or no longer fits."""
        if workload is None:
            return []
        before = self.before
        self.progress(f"Trying {what}", 0, 1)
        run = self.run(workload, strategy or self.strategy)
        if isinstance(run, Skipped):
            self.notes.append(f"Not tried, {what}: {run.reason}.")
            return []
        after = assemble(run.plan, run.timing, None)
        if after.status == "wrong":
            self.notes.append(f"With {what} a kernel's output is wrong, and its steps are left out.")
        if before.memory and after.memory and before.memory.fits and not after.memory.fits:
            self.notes.append(f"With {what} it would not fit in the GPU's memory.")
            return []
        return list(differences(before, after))

    def resized(self, changes: Changes) -> Difference | None:
        """Of the steps that the changes touch."""
        found = self.tried(" ".join(set_options(changes)[1::2]), changed(self.workload, changes))
        parts = [part for part in found if part.is_other_work]
        return Difference.sum(parts) if parts else None

    def best(self, items: list[Item]) -> list[Item]:
        """Of rival changes, the smallest first, the one worth making. A larger change must be clearly better."""
        chosen: list[Item] = []
        for item in items:
            if is_worthwhile(item, self.total_us) and (not chosen or item.saved_us > 1.1 * chosen[0].saved_us):
                chosen = [item]
        return chosen
