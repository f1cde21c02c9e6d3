"""The ranked advice for a variant of a result, or for a workload."""

from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import chain

from engine.advice import decoding, kernels, precision, recorded, rows, sizes
from engine.advice.schema import Advice, Item
from engine.advice.traced import traced_items
from engine.advice.trials import Trials, is_worthwhile
from engine.analysis.context import warning_lines
from engine.analysis.origins import own_profile, own_workload, profile_name
from engine.analysis.standing import subject
from engine.analysis.trace_summary import copy_lines
from engine.devices import Device, open_device
from engine.errors import InputError, WrongOutputError
from engine.plan.backends import BACKENDS
from engine.plan.fusion import FUSIONS
from engine.profiling import Selection, time_variants
from engine.progress import Progress, silent
from engine.result.assemble import assemble
from engine.result.schema import Result, Variant
from engine.runs import Run, separated
from engine.simulate.predictor import Predictor
from engine.simulate.simulator import Simulator
from engine.workload.schema import GemmList, Workload, without_real_values
from engine.workload.values import shown

MAX_ITEMS = 8

_MOST_STEPS_AFTER_A_RUN = 1000  # for the many changes of architecture, which would take longer than the run


def advise_workload(
    workload: Workload, device_name: str, selection: Selection, error: bool = True, progress: Progress = silent
) -> Advice:
    """For the selection's one variant. Every change is measured or predicted as the workload is."""
    with closing(open_device(device_name)) as device:
        run, variant = _first_run(workload, device, selection, progress)
        return _advice(workload.name, variant, run.workload, device, error, progress, list(run.timing.notes))


def _first_run(workload: Workload, device: Device, selection: Selection, progress: Progress) -> tuple[Run, Variant]:
    (run,), _ = separated(time_variants([workload], device, selection, progress))
    return run, assemble(run.plan, run.timing, None, has_savings=False)


def advise_result(
    result: Result,
    device_name: str | None = None,
    error: bool = True,
    progress: Progress = silent,
    only_top: bool = False,
) -> Advice:
    """For its `subject`. Changes are predicted for its own GPU, unless a device is named."""
    variant = subject(result)
    name, is_traced = result.workload.get("name"), result.workload.get("kind") == "trace"
    if device_name and not is_traced:
        with closing(open_device(device_name)) as device:
            return _advice(name, variant, own_workload(result, variant), device, error, progress, [], only_top)
    if device_name:
        raise InputError("a trace's GEMMs were ranked as it was imported; give --device to `trace import`")
    profile, notes = own_profile(result, variant)
    notes = notes if profile else [_lack_of_profile(variant)]
    if is_traced:
        notes = [*variant.notes, *copy_lines(variant, "us")]
        is_complete = bool(profile) and all(step.gemm for step in variant.steps if step.kind == "gemm")
        return _ranked(
            name, variant, traced_items(variant, Simulator(profile) if profile else None), notes, is_complete
        )
    predictor = Predictor(profile) if profile else None
    return _advice(name, variant, own_workload(result, variant), predictor, error, progress, notes, only_top)


def _lack_of_profile(variant: Variant) -> str:
    if name := profile_name(variant):
        return f"The profile {name} is not on this machine, so no change was tried; give it as --device."
    return "No profile is of its GPU, so no change was tried; `gemmscope calibrate` makes one, or use --device cuda."


def _advice(
    name: str | None, variant: Variant, workload: Workload, device: Device | None, error: bool, progress: Progress,
    notes: list[str], only_top: bool = False,
) -> Advice:  # fmt: skip
    if variant.backend not in BACKENDS or variant.fusion not in FUSIONS:
        raise InputError(f"{shown(variant.id)} has no backend and fusion that this gemmscope knows")
    strategy = str(variant.backend), str(variant.fusion)
    if variant.source == "traced":  # our own capture, whose figures are not those of one pass
        if device is None:
            return _ranked(name, variant, traced_items(variant, None), notes, False)
        _, variant = _first_run(without_real_values(workload), device, Selection((strategy,), ()), progress)
    if variant.time_us is None:
        raise WrongOutputError(f"{variant.id} has a kernel whose output is wrong, and so no time to improve")
    items = [*recorded.candidates(variant), *recorded.buffers(variant)]
    places: dict[str, int] = {}
    if isinstance(workload, GemmList):
        if len(workload.gemms) > rows.MAX_ROWS:
            notes.append(f"Changes were tried on the {rows.MAX_ROWS} costliest of the {len(workload.gemms):,} rows.")
        workload, places = rows.costliest_rows(workload, variant)
    else:
        items += recorded.launches(variant)
    is_complete = False
    if device:
        trials = Trials(workload, strategy, device, variant.time_us, progress)
        first, second = _stages(trials, places, error)
        items += first
        has_top = any(item.keeps_function and is_worthwhile(item, variant.time_us) for item in items)
        is_whole = not only_top or (not has_top and len(variant.steps) <= _MOST_STEPS_AFTER_A_RUN)
        items += second if is_whole else ()
        doubts = _doubts(trials.doubtful, items, variant.time_us)
        notes += trials.notes + doubts + warning_lines(device.warnings())
        is_complete = is_whole and not trials.notes and not doubts
    return _ranked(name, variant, items, notes, is_complete)


def _stages(trials: Trials, places: dict[str, int], error: bool) -> tuple[list[Item], Iterator[Item]]:
    """The first has every change that keeps the model's function. The second is tried only as it is read."""
    workload, before = trials.workload, trials.before
    others = [*kernels.fusions(trials), *kernels.backends(trials)]
    if isinstance(workload, GemmList):
        return [*rows.reshaped_rows(trials, workload, places), *others], precision.narrower(trials, error)
    padding, padded = sizes.paddings(trials)
    is_weight_bound = bool(decoding.weight_bound_cause(before))
    if before.memory and not before.memory.fits:
        trials.notes.append("It does not fit in the GPU's memory, which comes first; no other batch was tried.")
    else:
        others += (decoding.larger_batch if is_weight_bound else sizes.batch_tail)(trials, workload.batch)
    tails = () if is_weight_bound else sizes.architecture_tails(trials, padded)  # few rows fill no wave at any width
    return [*padding, *others], chain(tails, sizes.head_sizes(trials), precision.narrower(trials, error))


def _doubts(doubtful: list[Item], items: list[Item], total_us: float) -> list[str]:
    """The largest of each cause that has no item."""
    listed = {item.cause for item in items}
    largest = {
        item.cause: item for item in sorted(doubtful, key=lambda item: item.saved_us) if item.cause not in listed
    }
    return [
        f"Only measuring can tell whether this helps, as its predicted {item.saved_us / total_us:.0%} is within the "
        f"uncertainty: {item.change}."
        for item in largest.values()
    ]


def _ranked(name: str | None, variant: Variant, found: Iterable[Item], notes: list[str], is_complete: bool) -> Advice:
    total_us = variant.time_us or 0
    items = [item for item in found if total_us and is_worthwhile(item, total_us)]
    for item in items:
        item.share = item.share or item.saved_us / total_us
    items.sort(key=lambda item: -item.saved_us)
    kept = [[item for item in items if item.keeps_function is keeps][:MAX_ITEMS] for keeps in (True, False)]
    return Advice(
        workload=name,
        variant=variant.id,
        source=variant.source,
        device=variant.device,
        time_us=variant.time_us,
        is_complete=is_complete,
        items=kept[0] + kept[1],
        notes=list(dict.fromkeys(notes)),
    )
