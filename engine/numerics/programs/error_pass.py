"""The error pass of a program. PyTorch's calls and the ops that they became each have their own float64 reference."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from importlib.util import find_spec

from engine.base.errors import MachineError, first_line
from engine.base.progress import Progress
from engine.base.pytorch import INSTALL, import_torch
from engine.graph.graph import Graph
from engine.numerics.findings import Findings, PlanErrors
from engine.numerics.lockstep import Executor
from engine.numerics.programs.gradients import ProgramTrainingLockstep, two_passes, why_no_gradients
from engine.numerics.programs.lockstep import ProgramLockstep
from engine.numerics.sample_plans import affordable, sample_plans
from engine.numerics.sampling import Budget
from engine.numerics.threads import in_turn
from engine.ops.aten.call import TorchCall
from engine.plan.steps import Plan
from engine.result.figures import STOPS_BECAUSE
from engine.result.schema import ErrorCoverage, Source
from engine.workload.programs.schema import Program
from engine.workload.schema import Workload

_DIMENSIONS = {"batch": "batch", "seq_len": "sequence", "vocab": "vocabulary"}


def program_errors(
    program: Program, runs: Sequence[tuple[Workload, Plan]], executor: Executor, budget: Budget, progress: Progress,
    has_steps: bool,
) -> list[PlanErrors]:  # fmt: skip
    """Return the errors of plans of one program, which may be in other dtypes in their own workloads."""
    if program.trains and (reason := why_no_gradients(runs[0][1].graph.eager or runs[0][1].graph, budget)):
        return [PlanErrors(ErrorCoverage(description=reason)) for _ in runs]
    lack = _lack_of_torch(executor.source)
    found = {
        place: PlanErrors(ErrorCoverage(description=f"The error pass of PyTorch's own calls needs {lack}."))
        for place, (_, plan) in enumerate(runs)
        if lack and any(isinstance(op, TorchCall) for op in plan.graph.ops)
    }
    if len(found) == len(runs):
        return list(found.values())
    able = {place: run for place, run in enumerate(runs) if place not in found}
    sampled, sizes, uncut = program, dict[str, int](), list[str]()
    if program.trains:
        sampled = two_passes(program)
    elif find_spec("torch"):
        from engine.numerics.programs.sample import sample_program

        sampled, sizes, uncut = sample_program(program, [plan.graph.plain for _, plan in able.values()], budget)
    groups: defaultdict[object, dict[int, Plan]] = defaultdict(dict)
    for place, plan in zip(able, sample_plans(list(able.values()), sampled), strict=True):
        groups[plan.is_eager, *(op.name for op in plan.graph.plain.ops)][place] = plan
    lockstep = ProgramTrainingLockstep if program.trains else ProgramLockstep
    walks = [
        Findings(lockstep(_plain(plans), list(plans.values()), executor, has_steps, len(program.outputs)))
        for plans in groups.values()
    ]
    budget = replace(budget, max_flops=budget.max_flops / len(walks))
    reaches = _reaches(walks, [_plain(plans) for plans in groups.values()], budget)
    for number, (plans, walk) in enumerate(zip(groups.values(), walks, strict=True)):
        done, stop = 0, "the rest exceed the budget"
        try:
            for index in range(reaches[number]):
                progress("Error against float64", sum(reaches[:number]) + index, sum(reaches))
                walk.add(index, in_turn)
                done += 1
        except (MachineError, ValueError) as error:  # the steps before it are still worth having
            stop = STOPS_BECAUSE + first_line(error)
        coverage = _coverage(walk, done, stop, sizes, uncut, executor.source)
        own = {op.name for ops in walk.lockstep.partitions for op in ops}
        if program.trains:
            coverage.description = f"{coverage.description} A variant's is that of its gradients."
        elif lacking := sum(op.name not in own for op in runs[min(plans)][1].graph.plain.ops):
            coverage.description = f"{coverage.description} It lacks {lacking:,} ops, as its sizes suit other ones."
        found.update(zip(plans, walk.errors(coverage), strict=True))
    return [found[place] for place in range(len(runs))]


def _lack_of_torch(source: Source) -> str | None:
    if not find_spec("torch"):
        return f"PyTorch; {INSTALL}"
    if source == "measured" and not import_torch("the error pass").cuda.is_available():
        return "a PyTorch that is built for CUDA"
    return None


def _plain(plans: dict[int, Plan]) -> Graph:
    return next(iter(plans.values())).graph.plain


def _reaches(walks: Sequence[Findings], graphs: Sequence[Graph], budget: Budget) -> list[int]:
    """Return how many partitions each walk takes. All end with the same whole layer, so that their errors compare."""
    counts = [len(list(affordable(g, walk.lockstep.partitions, budget))) for walk, g in zip(walks, graphs, strict=True)]
    left_out = {layer for walk, count in zip(walks, counts, strict=True) for layer in walk.left_out(range(count))}
    reaches = []
    for walk, count in zip(walks, counts, strict=True):
        partitions = enumerate(walk.lockstep.partitions[:count], 1)
        reaches.append(max((end for end, ops in partitions if ops[0].layer not in left_out), default=count))
    return reaches


def _coverage(
    walk: Findings, done: int, stop: str, sizes: dict[str, int], uncut: Sequence[str], source: Source
) -> ErrorCoverage:
    total, left_out = len(walk.layers), len(walk.left_out(range(done)))
    how = "Measured with the GPU's kernels" if source == "measured" else "Predicted by emulating the rounding"
    extent = "the whole program"
    if sizes:
        extent = "a sample with " + " and ".join(f"{name} {size}" for name, size in sizes.items())
        extent += ", whose own shapes run untuned kernels" if source == "measured" else ""
    reach = f", through {total - left_out} of {total} layers; {stop}" if left_out else ""
    if left_out and uncut and not stop.startswith(STOPS_BECAUSE):
        reach += f", and its calls allow no smaller {' or '.join(_DIMENSIONS[name] for name in uncut)}"
    return ErrorCoverage(
        source=source,
        sampled=bool(sizes),
        sample=sizes,
        layers_covered=total - left_out,
        layers_total=total,
        description=f"{how} with drawn weights and inputs, on {extent}{reach}.",
    )
