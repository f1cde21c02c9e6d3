"""This module fits curves to the times of collectives, and scores them on sizes that were left out."""

import math
from collections.abc import Mapping
from typing import Literal, NamedTuple

import numpy as np
from scipy.optimize import nnls

from engine.graph.transfer import CollectiveName
from engine.result.links import Curve, Library, LinkFit
from engine.result.profile import COLLECTIVES, Interval, Score
from engine.simulate.work import Floats
from engine.tools.calibration.accuracy import FOLDS
from engine.tools.calibration.fit import rounded

Times = Mapping[int, float]
"""These are microseconds by the size in bytes."""

_STIFFNESS = 0.4
_OUTLIER = 0.03  # a miss in the logarithm beyond this counts by its size, and not by its square
_REWEIGHTINGS = 12
_LEAST_US = 0.01
_MOST_HELD_OUT = 40
_NARROWEST = 1.02  # a smooth log has smaller misses than two runs of it differ by


class Series(NamedTuple):
    """The measurements of a series make one curve."""

    op: CollectiveName
    library: Library
    ranks: int
    nodes: int = 1


def fit_curve(series: Series, times: Times) -> Curve:
    """Fit a rising curve with a knot at about each doubling, by robust least squares with a penalty on its bends."""
    sizes, logs = np.log2(np.array(list(times), float)), np.log(np.array(list(times.values())) / _LEAST_US)
    places = np.linspace(sizes.min(), sizes.max(), max(2, round(np.ptp(sizes)) + 1))
    # The unknowns are the rises from knot to knot, so that a solver for non-negative ones keeps the curve from falling.
    sums = np.tri(len(places))
    design = np.stack([np.interp(sizes, places, column) for column in sums.T], axis=1)
    bends = _STIFFNESS * np.diff(sums, 2, axis=0)
    weights = np.ones(len(sizes))
    for _ in range(_REWEIGHTINGS):
        rises, _ = nnls(np.vstack([design * weights[:, None], bends]), np.r_[logs * weights, np.zeros(len(bends))])
        weights = np.sqrt(_OUTLIER / np.maximum(np.abs(design @ rises - logs), _OUTLIER))
    fitted_us = _LEAST_US * np.exp(np.cumsum(rises))
    knots = tuple((round(2**place), rounded(time_us, 4)) for place, time_us in zip(places, fitted_us, strict=True))
    (size, time_us), (last_size, last_us) = knots[-2:]
    # The last two knots may be noisy, so their slope is held between the last one's mean rate and twice that.
    us_per_byte = np.clip((last_us - time_us) / (last_size - size), last_us / last_size / 2, last_us / last_size)
    return Curve(**series._asdict(), gbs=rounded(1e-3 / us_per_byte, 4), knots=knots)


def held_out_ratios(series: Series, times: Times) -> Floats:
    """Return the measured time over the predicted one for each inner size, from a fit to all the other sizes."""
    inner = sorted(times)[1:-1]
    ratios = []
    for size in inner[:: math.ceil(len(inner) / _MOST_HELD_OUT)]:
        others = {other: time_us for other, time_us in times.items() if other != size}
        ratios.append(times[size] / fit_curve(series, others).time_us(size))
    return np.array(ratios)


def _interval(ratios: Floats) -> Interval:
    low, high = np.quantile(ratios, [0.05, 0.95], method="weibull")
    return Interval.clipped(min(rounded(low, 4), rounded(1 / _NARROWEST, 4)), max(rounded(high, 4), _NARROWEST))


def fit_links(
    measured: Mapping[Series, Times], source: Literal["table", "nccl-tests"], credit: str | None
) -> tuple[LinkFit, Score]:
    """Return the curves and their score. Coverage is counted with each fifth judged by the interval of the others."""
    ratios = np.concatenate([held_out_ratios(series, times) for series, times in measured.items()])
    folds, covered = np.arange(len(ratios)) % FOLDS, 0
    for fold in np.unique(folds):
        others, own = _interval(ratios[folds != fold]), ratios[folds == fold]
        covered += int(np.sum((others.low <= own) & (own <= others.high)))
    errors, interval = np.abs(1 / ratios - 1), _interval(ratios)
    mean, p95, share = (round(float(x), 4) for x in (errors.mean(), np.quantile(errors, 0.95), covered / len(ratios)))
    curves = tuple(fit_curve(series, times) for series, times in measured.items())
    fit = LinkFit(source=source, credit=credit, low=interval.low, high=interval.high, curves=curves)
    return fit, Score(cases=COLLECTIVES, count=len(ratios), mean=mean, p95=p95, covered=share)
