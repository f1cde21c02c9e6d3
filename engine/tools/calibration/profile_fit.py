"""This module fits a profile to measurements.

A first fit leaves a fifth of the steps out, and its misses on those are the profile's accuracy and intervals. The
profile then gets trees grown on all steps.
"""

from collections.abc import Mapping, Sequence, Set
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.base.errors import InputError
from engine.base.progress import Progress, silent
from engine.result.measurements import Measurements
from engine.result.profile import Fit, Profile, StreamCost
from engine.result.specs import Specs
from engine.simulate.classify import fittable, kinds_of
from engine.simulate.floors import floor_us
from engine.simulate.kinds import KINDS
from engine.simulate.model import Estimates
from engine.simulate.physics import Constants
from engine.simulate.trees import OPTIONAL_FEATURES, features
from engine.simulate.work import Floats, Table
from engine.tools.calibration.accuracy import FOLDS, LEAST_FOR_INTERVAL, digest, scores
from engine.tools.calibration.fit import fit_constants, fit_correction, fit_kernels, fit_passes, rounded
from engine.tools.calibration.misses import UNSURE, Misses

_LEAST_ROWS, _LEAST_EAGER_ROWS = 8, 60  # PyTorch's kinds rely on their trees, and are better borrowed than left without
_MOST_OFF = 8.0
_STREAMING, _LEAST_FOR_OFFSET = 0.7, 30
_MANY_KERNELS = 8  # more than one convolution takes with its padding and transposing
_MOST_GRID_POINTS, _LEAST_ROWS_PER_POINT = 64, 4
_NOT_ON_A_GRID = ("m_multiple", "n_multiple", "n_octave", "align_x", "align_w", "align_y")
"""On a grid of sizes these only tell its points apart, and would make the sizes between them zigzag."""


class Steps(NamedTuple):
    work: Table
    times_us: Floats
    kernels: Floats
    """The number of each step's kernels, or zero where they were not counted."""
    runs: NDArray[Any]
    kinds: NDArray[Any]

    def only(self, rows: NDArray[Any]) -> "Steps":
        return Steps._make(column[rows] for column in self)


class Checked(NamedTuple):
    profile: Profile
    rows: NDArray[Any]
    """These of all the runs' steps were held out, and are behind the profile's accuracy."""
    found: Estimates


def fit_profile(
    runs: Sequence[Measurements], name: str, credit: str | None = None, progress: Progress = silent
) -> Profile:
    """Fit a profile of the last run's GPU. Runs on another GPU with the same chip add to the fit but not the scores.

    Their times are scaled by the ratio of the two cards' physics. A kind with too few steps is left out, and is then
    borrowed from another GPU.
    """
    return fit_and_check(runs, name, credit, progress).profile


def fit_and_check(
    runs: Sequence[Measurements], name: str, credit: str | None = None, progress: Progress = silent, turns: int = 1
) -> Checked:
    """So many fifths of the steps take `turns` at being held out. More take longer, and give steadier intervals."""
    _check_alike(runs)
    samples, last, gpu = [sample for run in runs for sample in run.steps], runs[-1], runs[-1].specs
    origins = np.repeat(range(len(runs)), [len(run.steps) for run in runs])
    work = Table.of([sample.work for sample in samples])
    work = work.with_columns(operand_sets=np.array([run.operand_sets for run in runs])[origins])
    times_us, kernels = np.array([(sample.time_us, sample.kernels or 0) for sample in samples]).T
    is_own, from_table = np.array([run.gpu == last.gpu for run in runs])[origins], last.source == "table"
    # cuBLAS picks other kernels on another GPU, so that one's steps stay with the kinds that any GPU has.
    older = kinds_of(work, fittable(None, from_table))
    kinds = np.where(is_own, kinds_of(work, fittable(gpu.capability, from_table)), older)
    digests = np.array([digest(sample.work, sample.family) for sample in samples])
    steps, is_held = Steps(work, times_us, kernels, origins, kinds), digests % FOLDS == 0
    _check_plausible(steps.only(_fitted_to("vendor", kinds)), gpu)
    own, others = [run for run in runs if run.gpu == last.gpu], [run for run in runs if run.gpu != last.gpu]
    _check_enough(is_own & (kinds_of(work, fitted=()) == "vendor"), is_held)
    for name_of_other, other in {run.gpu: run.specs for run in others}.items():
        rows = np.array([run.gpu == name_of_other for run in runs])[origins]
        times_us[rows] *= _carried_over(steps.only(rows), is_held[rows], other, gpu, progress)

    own_runs, folds = set(origins[is_own]), digests % FOLDS
    first, final = _fit_kinds(steps, is_held, own_runs, gpu, progress)
    tried = [first, *(_fit_kinds(steps, folds == fold, own_runs, gpu, progress, False)[0] for fold in range(1, turns))]
    held = np.flatnonzero(np.any([(folds == fold) & np.isin(kinds, list(fits)) for fold, fits in enumerate(tried)], 0))
    # A kind that is replaced keeps too few steps for its intervals, so it is also tried on those that it lost.
    lost = held[older[held] != kinds[held]]
    rows = np.concatenate([held, lost])
    misses = Misses.of(tried, work[rows], np.concatenate([kinds[held], older[lost]]), times_us[rows], folds[rows], gpu)
    found, judged = misses.cross_checked(digests[rows] // FOLDS % FOLDS), held[is_own[held]]
    found = Estimates._make(column[: len(held)][is_own[held]] for column in found)
    passes, pass_scores = fit_passes(*([each for run in group for each in run.passes] for group in (own, others)))
    shares = [run.sustained_share for run in own if run.sustained_share]
    profile = Profile(
        name=name,
        gpu=last.gpu,
        source=last.source,
        credit=credit,
        specs=gpu,
        environment=last.environment,
        accuracy=[*scores([samples[row] for row in judged], found), *pass_scores],
        operand_sets=last.operand_sets,
        sustained_share=round(float(np.mean(shares)), 3) if shares else None,
        second_stream=_second_stream(runs),
        host=next((run.host for run in reversed(runs) if run.host), None),
        passes=passes,
        fits={kind: misses.with_intervals(kind, fit) for kind, fit in final.items()},
    )
    return Checked(profile, judged, found)


def beyond_limits(runs: Sequence[Measurements]) -> list[str]:
    """Return a warning for each run that has times shorter than its GPU's specifications, or any prediction, allow."""
    warnings = []
    for run in runs:
        limits_us = floor_us(Table.of([sample.work for sample in run.steps], run.operand_sets), run.specs)
        if count := np.count_nonzero([sample.time_us for sample in run.steps] < limits_us):
            warnings.append(
                f"{count:,} of {len(run.steps):,} times are shorter than the bandwidth and peaks of {run.gpu} allow, "
                "so such steps will be predicted too slow. Check its specifications, and give --operand-sets if a "
                "CSV's weights stayed in L2."
            )
    return warnings


def _fit_kinds(
    steps: Steps, is_held: NDArray[Any], own_runs: Set[int], gpu: Specs, progress: Progress, has_final: bool = True
) -> tuple[dict[str, Fit], dict[str, Fit]]:
    """Return each kind's fit without the held-out steps, and with them. A kind with too few steps is in neither."""
    tried, final, offsets = {}, {}, {}
    for done, kind in enumerate(KINDS):
        progress("Fitting", done, len(KINDS))
        rows = _fitted_to(kind, steps.kinds)
        seen = steps.only(rows & ~is_held)
        if len(seen.work) >= (_LEAST_EAGER_ROWS if seen.work.eager.any() else _LEAST_ROWS):
            constants = fit_constants(KINDS[kind], seen.work, seen.times_us, gpu)
            if kind == "vendor":  # the first
                offsets = _bandwidth_offsets(seen, own_runs, constants, gpu)
            tried[kind] = fit_kind(kind, constants, seen, offsets, gpu)
            if has_final:
                final[kind] = fit_kind(kind, constants, steps.only(rows), offsets, gpu)
    return tried, final


def _fitted_to(kind: str, kinds: NDArray[Any]) -> NDArray[Any]:
    feeding = (name for name, each in KINDS.items() if each.feeds_older and each.split_from == kind)
    return np.isin(kinds, (kind, *feeding))


def _carried_over(steps: Steps, is_held: NDArray[Any], source: Specs, target: Specs, progress: Progress) -> Floats:
    """Return the factor by which the physics, fitted on the source GPU, scales each step's time on the target."""
    factors = np.ones(len(steps.work))
    for done, (name, kind) in enumerate(KINDS.items()):
        progress("Carrying another GPU's times over", done, len(KINDS))
        if (rows := steps.kinds == name).any():
            seen = steps.only(_fitted_to(name, steps.kinds) & ~is_held)
            constants = fit_constants(kind, seen.work, seen.times_us, source) if len(seen.work) else kind.start
            there, here = (kind.parts(steps.work[rows], gpu, constants).time_us for gpu in (source, target))
            factors[rows] = here / there
    return factors


def _second_stream(runs: Sequence[Measurements]) -> StreamCost | None:
    """Return the highest cost of a second stream that any run saw, since it differs between machines."""
    if not (costs := [run.second_stream for run in runs if run.second_stream]):
        return None
    early_us = max((cost.early_us for cost in costs if cost.early_us is not None), default=None)
    return StreamCost(late_us=max(cost.late_us for cost in costs), early_us=early_us)


def _check_alike(runs: Sequence[Measurements]) -> None:
    last = runs[-1]
    if other := next((run for run in runs if run.gpu != last.gpu and not run.specs.has_chip_of(last.specs)), None):
        raise InputError(f"{other.gpu} and {last.gpu} have different chips; fit the measurements of each on their own")
    with_gemms = (run for run in runs if any(step.work.kernel == "gemm" for step in run.steps))
    if any(run.operand_sets != last.operand_sets for run in with_gemms):
        raise InputError("the measurements were not all taken on as many sets of operands; fit each on its own")
    if lacked := {step.work.dtype for run in runs for step in run.steps if not last.specs.supports(step.work.dtype)}:
        raise InputError(f"the measurements have steps in {min(lacked)}, which the GPU's peak_tflops lacks")


def _check_plausible(plain: Steps, gpu: Specs) -> None:
    """Refuse times in a wrong unit or of a wrong GPU, which the constants would otherwise absorb."""
    if len(plain.work):
        expected_us = KINDS["vendor"].parts(plain.work, gpu, KINDS["vendor"].start).time_us
        if not 1 / _MOST_OFF < (ratio := np.median(plain.times_us / expected_us)) < _MOST_OFF:
            raise InputError(
                f"the times are {ratio:.3g} times what the GPU's specifications suggest; check that they are in "
                "microseconds, and of that GPU"
            )


def _check_enough(is_plain: NDArray[Any], is_held: NDArray[Any]) -> None:
    if min(np.count_nonzero(is_plain & side) for side in (is_held, ~is_held)) < LEAST_FOR_INTERVAL:
        raise InputError(
            f"{np.count_nonzero(is_plain):,} aligned 16-bit GEMMs cannot both fit and check a profile; it takes about "
            f"{2 * FOLDS * LEAST_FOR_INTERVAL} or more, with many different pairs of n and k"
        )


def _bandwidth_offsets(plain: Steps, own_runs: Set[int], constants: Constants, gpu: Specs) -> dict[int, float]:
    """Return how much slower than the runs' mean each run's memory-bound GEMMs were, as a logarithm.

    Cards of one model differ by some percent in bandwidth. The offsets make the profile the mean card's, however long
    each run was.
    """
    parts = KINDS["vendor"].parts(plain.work, gpu, constants)
    misses, is_streaming = np.log(plain.times_us / parts.time_us), parts.memory_us > _STREAMING * parts.time_us
    by_run = {int(run): misses[is_streaming & (plain.runs == run)] for run in np.unique(plain.runs)}
    medians = {run: float(np.median(own)) for run, own in by_run.items() if len(own) >= _LEAST_FOR_OFFSET}
    levels = [median for run, median in medians.items() if run in own_runs]
    return {run: median - sum(levels) / len(levels) for run, median in medians.items()} if levels else {}


def fit_kind(kind: str, constants: Constants, steps: Steps, offsets: Mapping[int, float], gpu: Specs) -> Fit:
    """Grow a kind's trees on what its constants leave. The fit's interval is yet to be found."""
    work = steps.work
    parts = KINDS[kind].parts(work, gpu, constants)
    every = features(work, parts, gpu.sms).items()
    columns = {name: column for name, column in every if name not in OPTIONAL_FEATURES or column.any()}
    if is_on_grid := _is_on_grid(steps):
        columns = {name: column for name, column in columns.items() if name not in _NOT_ON_A_GRID}
    levelling = np.array([offsets.get(run, 0.0) for run in steps.runs]) * (parts.memory_us / parts.time_us) ** 2
    sizes = ("m", "n", "k", "batch", "nbytes", "flops") if work.flops.any() else ("nbytes",)
    is_eager, misses = bool(work.eager.all()), np.log(steps.times_us / parts.time_us) - levelling
    is_detailed = is_eager or KINDS[kind].is_detailed
    return Fit.model_validate({
        "constants": constants,
        "interval": UNSURE,
        "ranges": {size: [rounded(end(getattr(work, size)), 3) for end in (np.min, np.max)] for size in sizes},
        "seen": {label: np.unique(getattr(work, label)).tolist() for label in ("backend", "dtype")},
        "kernels": fit_kernels(columns, _leaves(steps), is_eager) if steps.kernels.all() else None,
        "correction": fit_correction(columns, misses, is_detailed, is_on_grid, KINDS[kind].is_rough),
    })  # fmt: skip


def _is_on_grid(steps: Steps) -> bool:
    """Tell whether the steps are a table's, with few distinct sizes. Only a table has no counts of kernels."""
    most_points = min(_MOST_GRID_POINTS, len(steps.work) / _LEAST_ROWS_PER_POINT)
    return not steps.kernels.any() and len(set(steps.work.n.tolist())) <= most_points


def _leaves(steps: Steps) -> Floats:
    """Return the steps' kernels as a tree holds them. cuDNN runs some grouped convolutions one group at a time."""
    groups = steps.work.batch
    is_by_group = (steps.work.eager > 0) & (groups > 1) & (steps.kernels >= np.maximum(groups, _MANY_KERNELS))
    return np.where(is_by_group, -np.rint(steps.kernels / groups), steps.kernels)
