"""A run plans and times every variant of a workload, and compares it with float64."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import product

from engine.backends.registry import BACKENDS
from engine.base.arguments import flag, name_list, path_text
from engine.base.error_limit import ErrorLimit
from engine.base.errors import InputError
from engine.base.progress import Keep, Progress, keep_nothing, silent
from engine.base.training_fields import trains
from engine.base.values import choice, parse_accumulation, parse_dtype, shown
from engine.base.weight_formats import WORKLOAD_DTYPES
from engine.passes.fusion_rules import FUSIONS
from engine.passes.precision import decompose
from engine.plan.planner import TORCH_EAGER, USUAL
from engine.result.schema import Result, Skipped
from engine.runner.devices import Device, open_device
from engine.runner.result_builder import ResultBuilder
from engine.runner.runs import Run, Strategy, prepare, timed, with_errors
from engine.workload.loading import load
from engine.workload.programs.schema import Program
from engine.workload.schema import GemmList, Workload, with_dtype

Names = str | Iterable[str] | None

MAX_STEPS = 1_000_000

_DEFAULT_STRATEGIES = (
    ("cublas", "none"),
    USUAL,
    ("cublaslt", "epilogues"),
    ("hgemm", "epilogues"),
    ("best", "full"),
)
_PROGRAM_STRATEGIES = (TORCH_EAGER, ("cublaslt", "full"), ("best", "full"))


def profile(
    workload: Workload | str | os.PathLike[str],
    *,
    device: str | os.PathLike[str] = "auto",
    backend: Names = None,
    fusion: Names = None,
    dtype: Names = None,
    accumulate: Names = None,
    error: bool = True,
    error_budget: float | str | None = None,
) -> Result:
    """Measure or predict a workload, as `gemmscope run` does.

    `backend`, `fusion`, `dtype` and `accumulate` each take a name, names joined by commas, or a list; every combination
    runs. With `error_budget`, it looks for the fastest mix of dtypes whose error is at most that, or that keeps
    to a limit such as "kl=0.01" or "top1=99%".
    Raises `InputError` for a wrong argument, and `MachineError` if no variant can run.
    """
    device = path_text("device", device, 'a str such as "auto", "cuda:0" or "h100", or the path of a profile')
    selection, error = Selection.parse(backend, fusion, dtype, accumulate, error_budget), flag("error", error)
    if not isinstance(workload, Workload):
        workload = load(path_text("workload", workload, "what load returns, or a name or path that it takes"))
    return run_variants(workload, device, selection, error, silent, keep_nothing)


@dataclass(frozen=True)
class Selection:
    """A selection has the variants that were asked for. With no dtype or accumulation, the workload's own apply."""

    asked: tuple[Strategy, ...]
    """These strategies were asked for. With none, the workload's kind has its defaults."""
    dtypes: tuple[str, ...]
    accumulations: tuple[str, ...] = ()
    error_budget: ErrorLimit | None = None

    @classmethod
    def parse(
        cls, backend: Names, fusion: Names, dtype: Names, accumulate: Names = None, error_budget: object = None
    ) -> "Selection":
        backends = parse_names("backend", backend, choice(*BACKENDS, TORCH_EAGER[0]))
        accumulations = parse_names("accumulate", accumulate, parse_accumulation)
        try:
            limit = None if error_budget is None else ErrorLimit.parse(error_budget)
        except ValueError as error:
            raise InputError(f"the error budget {error}") from None
        if limit is not None and not backends:
            backends = ("best",)
        strategies = _strategies(backends, parse_names("fusion", fusion, choice(*FUSIONS, TORCH_EAGER[1])))
        if limit is not None and max(len(strategies), len(accumulations)) > 1:
            raise InputError("an error budget is searched for one backend, fusion and accumulation; give one of each")
        return cls(strategies, parse_names("dtype", dtype, parse_dtype), accumulations, limit)

    def strategies(self, workload: Workload) -> tuple[Strategy, ...]:
        return self.asked or (_PROGRAM_STRATEGIES if isinstance(workload, Program) else _DEFAULT_STRATEGIES)


def _strategies(backends: tuple[str, ...], fusions: tuple[str, ...]) -> tuple[Strategy, ...]:
    """Combine the backends and fusion sets. `torch` and `eager` go only with each other, and either implies both."""
    eager = (TORCH_EAGER,) if TORCH_EAGER[0] in backends or TORCH_EAGER[1] in fusions else ()
    ours = [name for name in backends if name in BACKENDS]
    if rule_sets := [name for name in fusions if name in FUSIONS]:
        if backends and not ours:
            raise InputError(f"fusion ({rule_sets[0]}) needs one of our backends, since torch runs only as eager")
        return *eager, *product(ours or BACKENDS, rule_sets)
    if fusions and ours:
        raise InputError(f"backend ({ours[0]}) needs one of our fusion sets, since only torch runs as eager")
    return *eager, *((name, BACKENDS[name].default_fusion) for name in ours)


def parse_names(option: str, names: Names, parse: Callable[[str], str]) -> tuple[str, ...]:
    listed = name_list(option, names)
    try:
        return tuple(dict.fromkeys(map(parse, listed)))
    except ValueError as error:
        raise InputError(f"{option} {error}") from None


def run_variants(
    workload: Workload, device_name: str, selection: Selection, error: bool, progress: Progress, keep: Keep
) -> Result:
    if selection.error_budget is not None and not error:
        raise InputError("an error budget needs the error pass; do not skip it")
    if selection.error_budget is not None and trains(workload):
        raise InputError("an error budget chooses among quantised formats, which have no backward pass; leave one out")
    summed = [workload.model_copy(update={"accumulate": name}) for name in selection.accumulations] or [workload]
    with closing(open_device(device_name)) as device:
        if selection.error_budget is not None:
            from engine.runner.mixing.search import Search  # SciPy's solver is slow to import

            _require_few_steps(workload, len(decompose(workload).ops), len(selection.dtypes or WORKLOAD_DTYPES) + 1)
            search = Search(summed[0], device, selection.asked[0], selection.error_budget, progress)
            return search.result(selection.dtypes, keep)
        builder = ResultBuilder(workload, device, keep)
        builder.gather(time_variants(summed, device, selection, progress))
        if error:
            builder.update(with_errors(builder.runs, device, progress))
        return builder.finish(progress)


def time_variants(
    workloads: Sequence[Workload], device: Device, selection: Selection, progress: Progress
) -> Iterator[Run | Skipped]:
    precisions = list(product(selection.dtypes or [None], workloads))
    variants = len(precisions) * len(selection.strategies(workloads[0]))
    for done, (dtype, workload) in enumerate(precisions):
        if isinstance(workload, GemmList):  # known long before its graph is
            _require_few_steps(workload, len(workload.gemms), variants)
        typed = with_dtype(workload, dtype) if dtype else workload
        graph = decompose(typed)
        if not done:  # FP8's few more steps must not end a run that is under way
            _require_few_steps(workload, len(graph.ops), variants)
        prepare(graph, selection.strategies(workload), device)
        for strategy in selection.strategies(workload):
            yield timed(typed, graph, strategy, device, progress)


def _require_few_steps(workload: Workload, steps: int, variants: int) -> None:
    if steps * variants > MAX_STEPS:
        plural = "s" if variants > 1 else ""
        raise InputError(
            f"{shown(workload.name)}: {steps:,} unfused steps in {variants} variant{plural} are over the "
            f"limit of {MAX_STEPS:,} steps in a run; make it smaller, or ask for fewer backends, fusions or dtypes"
        )
