"""The result builder collects a run's variants as they finish, so that an interrupted run still has a result."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from engine.base.progress import Keep, Progress
from engine.result.schema import Result, Skipped
from engine.runner.assemble import assemble
from engine.runner.devices import Device
from engine.runner.eager_savings import with_eager_savings
from engine.runner.last_timings import load_order, with_in_pass, with_sustained
from engine.runner.runs import Run, separated, software, stored_workload
from engine.workload.quantisation import UNKNOWN_FORMAT
from engine.workload.schema import Workload
from engine.workload.transformer import Transformer


@dataclass
class ResultBuilder:
    workload: Workload
    device: Device
    keep: Keep
    runs: list[Run] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)

    def gather(self, outcomes: Iterable[Run | Skipped]) -> None:
        """Add the outcomes as they come, and raise `MachineError` if all are skipped."""
        for outcome in outcomes:
            if isinstance(outcome, Skipped):
                self.skipped.append(outcome)
            else:
                self.update([*self.runs, outcome])
        separated([*self.runs, *self.skipped])

    def update(self, runs: Iterable[Run]) -> None:
        self.runs = list(runs)
        self.keep(self._unfinished, sum(len(run.plan.steps) for run in self.runs))

    def finish(self, progress: Progress) -> Result:
        """Add the times within the pass, and last the sustained ones, whose load would slow any later bursts."""
        for done, run in enumerate(self.runs):
            progress("Steps in the pass", done, len(self.runs))
            self.runs[done] = with_in_pass(run, self.device)
        for done, (place, with_energy) in enumerate(load_order(self.runs)):
            progress("Sustained load", done, len(self.runs))
            self.runs[place] = with_sustained(self.runs[place], self.device, with_energy)
        return self._result()

    def _unfinished(self) -> Result:
        return self._result("The run did not finish, so it lacks any later variants, errors and sustained times.")

    def _result(self, *warnings: str) -> Result:
        return Result(
            workload=stored_workload(self.workload),
            environment=software() | self.device.environment(),
            warnings=[*warnings, *_size_warnings(self.workload), *self.device.warnings()],
            skipped=self.skipped,
            variants=with_eager_savings([assemble(run.plan, run.timing, run.errors) for run in self.runs]),
        )


def _size_warnings(workload: Workload) -> Iterator[str]:
    if isinstance(workload, Transformer) and (stored := workload.quantisation) and stored.dtype == UNKNOWN_FORMAT:
        yield f"The checkpoint's format is not known, so the sizes here are wrong: {stored.method or 'no method'}."
