"""This module gathers the advice for a variant of a result, or for a workload."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import chain

from engine.analysis.origins import own_profile, own_workload, profile_name
from engine.analysis.trace_summary import judged_lines
from engine.backends.registry import BACKENDS
from engine.backends.user.function import is_function
from engine.base.errors import InputError, WrongOutputError
from engine.base.names import first_of
from engine.base.progress import Progress, silent
from engine.base.training_fields import trains
from engine.base.values import shown
from engine.passes.fusion_rules import FUSIONS
from engine.plan.planner import TORCH_EAGER
from engine.result.advice import Advice, Item
from engine.result.parallel import has_untimed_collectives
from engine.result.programs import is_eager, limit
from engine.result.schema import Result, Variant
from engine.runner.devices import Device, open_device
from engine.runner.predictor import Predictor
from engine.runner.profiling import Selection, time_variants
from engine.runner.runs import separated, with_errors
from engine.simulate.simulator import Simulator
from engine.tools.advice import kernels, precision, recorded, rows, sizes, splits, training
from engine.tools.advice.fitting import fit_item, more_ranks
from engine.tools.advice.overflow import can_overflow, overflow_item
from engine.tools.advice.programs import eager
from engine.tools.advice.programs import fusion as program_fusion
from engine.tools.advice.programs import padding as program_padding
from engine.tools.advice.ranking import ranked, total_time
from engine.tools.advice.trials import Recorder, Trials, is_worthwhile, variant_of
from engine.tools.comparison.matching import timed_steps
from engine.tools.standing import subject
from engine.workload.programs.schema import Program
from engine.workload.schema import GemmList, Workload, without_real_values
from engine.workload.transformer import Transformer

_MOST_STEPS_AFTER_A_RUN = 1000  # for the many changes of architecture, which would take longer than the run
_NEEDS_RECORDING = (
    "Recomputation, the batch, micro-batches, LoRA and master weights are fixed in a recording, so they were not "
    "tried. `gemmscope advise` tries them when it is given the module's function or config with --set mode=train."
)


def advise_workload(
    workload: Workload, device_name: str, selection: Selection, error: bool = True, progress: Progress = silent,
    recorder: Recorder | None = None,
) -> Advice:  # fmt: skip
    """Advise on the selection's one variant. Every change is measured or predicted as the workload is."""
    with closing(open_device(device_name)) as device:
        (run,), _ = separated(time_variants([workload], device, selection, progress))
        variant, notes = variant_of(run), list(run.timing.notes)
        if error and variant.status == "ok" and can_overflow(run.workload, variant):
            (run,) = with_errors([run], device, progress)
            variant = variant_of(run)
        return _advice(workload.name, variant, run.workload, device, error, progress, notes, recorder=recorder)


def advise_result(
    result: Result,
    device_name: str | None = None,
    error: bool = True,
    progress: Progress = silent,
    only_top: bool = False,
) -> Advice:
    """Advise on the result's `subject`. Changes are predicted for its own GPU, unless a device is named.

    With `only_top`, changes that cannot come first are not tried, and the error pass only checks an overflow's cure.
    """
    variant = subject(result)
    if result.workload.get("kind") == "trace":
        if device_name:
            raise InputError("a trace's GEMMs were ranked as it was imported; give --device to `trace import`")
        return _trace_advice(result, variant)
    variant = variant.model_copy(update={"steps": timed_steps(variant)})
    name, notes = result.workload.get("name"), list(_other_overflows(result, variant))
    if is_function(variant.backend):
        lack = f"No change was tried, since nothing can predict {variant.backend} and a result never runs its code."
        advice = _advice(name, variant, own_workload(result, variant), None, error, progress, [lack, *notes], only_top)
    elif device_name:
        with closing(open_device(device_name)) as device:
            advice = _advice(name, variant, own_workload(result, variant), device, error, progress, notes, only_top)
    else:
        profile, choice = own_profile(result, variant)
        notes = [*(choice if profile else [_lack_of_profile(variant)]), *notes]
        predictor = Predictor(profile) if profile else None
        advice = _advice(name, variant, own_workload(result, variant), predictor, error, progress, notes, only_top)
    advice.warnings = list(dict.fromkeys([*result.warnings, *advice.warnings]))
    return advice


def _trace_advice(result: Result, variant: Variant) -> Advice:
    from engine.tools.advice.traced import traced_items  # it loads the trace readers, which a run does not need

    profile, _ = own_profile(result, variant)
    capability = result.environment.get("capability")
    items = traced_items(
        variant, Simulator(profile) if profile else None, capability if type(capability) is int else None
    )
    is_judged = all(step.prediction for step in variant.steps if step.kind == "gemm")
    notes = [*judged_lines(variant), *variant.notes]
    is_complete = bool(profile) and is_judged and not result.warnings
    return ranked(result.workload.get("name"), variant, items, notes, is_complete, result.warnings)


def _other_overflows(result: Result, variant: Variant) -> Iterator[str]:
    others = [each for each in result.variants if each.status == "overflow"]
    if others and variant.status != "overflow":
        yield (
            f"{first_of([each.id for each in others])} overflowed at {others[0].first_overflow}, unlike {variant.id}; "
            f"advise on FILE#{others[0].id} for a cure."
        )


def _lack_of_profile(variant: Variant) -> str:
    if name := profile_name(variant):
        return f"The profile {name} is not on this machine, so no change was tried; give it as --device."
    return "No profile is of its GPU, so no change was tried; `gemmscope calibrate` makes one, or use --device cuda."


def _advice(
    name: str | None, variant: Variant, workload: Workload, device: Device | None, error: bool, progress: Progress,
    notes: list[str], only_top: bool = False, recorder: Recorder | None = None,
) -> Advice:  # fmt: skip
    is_pytorchs = is_eager(variant) and isinstance(workload, Program)
    is_known = variant.backend in BACKENDS or (device is None and is_function(variant.backend))
    if not is_pytorchs and (not is_known or variant.fusion not in FUSIONS):
        raise InputError(f"{shown(variant.id)} has no backend and fusion that this gemmscope knows")
    strategy = str(variant.backend), str(variant.fusion)
    if variant.source == "traced":  # our own capture, whose figures are not those of one pass
        if device is None:
            from engine.tools.advice.traced import traced_items

            return ranked(name, variant, traced_items(variant, None, None), notes, False, [])
        selection = Selection((strategy,), ())
        (run,), _ = separated(time_variants([without_real_values(workload)], device, selection, progress))
        variant = variant_of(run)
    if variant.time_us is None:
        raise WrongOutputError(f"{variant.id} has a kernel whose output is wrong, and so no time to improve")
    items = [*recorded.candidates(variant), *recorded.buffers(variant)]
    if variant.status == "overflow":
        cures = Trials(workload, strategy, device, variant.time_us, progress) if device else None
        items.append(overflow_item(variant, workload, cures, error))
        device = None if only_top else device
    indices: dict[str, int] = {}
    if isinstance(workload, GemmList):
        if variant.memory and not variant.memory.fits:
            notes.insert(0, f"It does not fit, which comes first: {variant.memory.shortfall(variant.device)}.")
        if len(workload.gemms) > rows.MAX_ROWS:
            notes.append(f"Changes were tried on the {rows.MAX_ROWS} costliest of the {len(workload.gemms):,} rows.")
        workload, indices = rows.costliest_rows(workload, variant)
    else:
        items += (eager.launches if is_pytorchs else recorded.launches)(variant)
    notes += splits.split_notes(variant)
    if limit(variant) == "host":
        notes.append("The host is the limit, so the GPU's time that a change saves shows only in a CUDA graph.")
    if device is None:
        return ranked(name, variant, items, notes, False, [])
    counts_waits = not has_untimed_collectives(variant)
    trials = Trials(workload, strategy, device, variant.time_us, progress, recorder, counts_waits)
    if way_to_fit := _way_to_fit(trials):
        items.append(way_to_fit)
        if only_top:
            return ranked(name, variant, items, notes + trials.notes, False, device.warnings())
    first, second = _stages(trials, indices, error and not only_top)
    items += first
    has_top = any(item.keeps_function and is_worthwhile(item, variant.time_us) for item in items)
    tries_all = not only_top or (not has_top and len(variant.steps) <= _MOST_STEPS_AFTER_A_RUN)
    if tries_all:
        items += second
        notes += precision.untried_fp8(trials)
    if trains(workload) and not isinstance(workload, Program):
        items += training.underflow(trials, variant)
    elif trains(workload) and not recorder:
        notes.append(_NEEDS_RECORDING)
    doubts = _doubts(trials.doubtful, items, total_time(variant, items)[0])
    is_complete = tries_all and not trials.notes and not doubts
    return ranked(name, variant, items, notes + trials.notes + doubts, is_complete, device.warnings())


def _way_to_fit(trials: Trials) -> Item | None:
    model, memory = trials.workload, trials.before.memory
    if memory is None or memory.fits:
        return None
    if trains(model):
        return fit_item(trials, memory)
    return more_ranks(trials, model, memory) if isinstance(model, Transformer) else None


def _stages(trials: Trials, indices: dict[str, int], error: bool) -> tuple[list[Item], Iterator[Item]]:
    """Return every change that keeps the model's function, and the others, which are tried only as they are read."""
    workload, before = trials.workload, trials.before
    if isinstance(workload, Program):
        return _program_stages(trials, workload, error)
    others = [*kernels.fusions(trials), *kernels.backends(trials)]
    if isinstance(workload, GemmList):
        return [*rows.reshaped_rows(trials, workload, indices), *others], precision.narrower(trials, error)
    padding, padded = sizes.paddings(trials)
    if trains(workload):
        reshaped = chain(sizes.architecture_tails(trials, padded), sizes.head_sizes(trials))
        larger = chain(splits.more_micro_batches(trials, workload), training.other_steps(trials, workload))
        others += [*training.faster_steps(trials, workload), *splits.smaller_micro_batches(trials, workload)]
        return [*padding, *others], chain(larger, reshaped, precision.narrower(trials, error))
    is_weight_bound = bool(sizes.weight_bound_cause(before))
    if before.memory and not before.memory.fits:
        trials.notes.append("It does not fit in the GPU's memory, which comes first; no other batch was tried.")
    elif workload.batch:
        others += (sizes.larger_batch if is_weight_bound else sizes.batch_tail)(trials, workload.batch)
    tails = () if is_weight_bound else sizes.architecture_tails(trials, padded)  # few rows fill no wave at any width
    dtypes = chain(precision.narrower(trials, error), precision.unquantised(trials))
    return [*padding, *others], chain(tails, sizes.head_sizes(trials), dtypes)


def _program_stages(trials: Trials, program: Program, error: bool) -> tuple[list[Item], Iterator[Item]]:
    """A program has no field for a size. Those of its training can be tried only if its module is at hand."""
    if trials.strategy == TORCH_EAGER:
        keeping, altering = [*program_fusion.fusions(trials)], eager.narrower(trials, error)
    else:
        keeping, altering = [*kernels.fusions(trials), *kernels.backends(trials)], precision.narrower(trials, error)
    if program.trains and trials.recorder:
        keeping += training.faster_steps(trials, program)
        altering = chain(training.other_steps(trials, program), altering)
    return [*program_padding.paddings(trials), *keeping], altering


def _doubts(doubtful: list[Item], items: list[Item], total_us: float) -> list[str]:
    """Return a note on the largest doubtful saving of each cause whose items together save under half as much."""
    listed_us: defaultdict[str, float] = defaultdict(float)
    for item in items:
        listed_us[item.cause] += item.saved_us
    largest = {
        item.cause: item
        for item in sorted(doubtful, key=lambda item: item.saved_us)
        if item.saved_us > 2 * listed_us[item.cause]
    }
    return [
        f"Only measuring can tell whether this helps, as its predicted {item.saved_us / total_us:.0%} is within the "
        f"uncertainty: {item.change}."
        for item in largest.values()
    ]
