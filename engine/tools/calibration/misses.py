"""A fit's misses on the steps that it did not see give its intervals."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from engine.result.profile import Fit, Interval
from engine.result.specs import Specs
from engine.simulate.kinds import KINDS
from engine.simulate.model import Basis, Estimates, corrected_us, estimate, interval_groups
from engine.simulate.trees import features
from engine.simulate.work import Floats, Table
from engine.tools.calibration.accuracy import LEAST_FOR_INTERVAL, interval_of

UNSURE = Interval(low=0.8, high=1.25)
"""A kind's interval is at least this when few of its steps were held out."""
_LEAST_FOR_OWN_INTERVAL = 60


@dataclass(frozen=True)
class Misses:
    tried: Sequence[Mapping[str, Fit]]
    """For each turn, these are the fits that lack the steps which it held out."""
    gpu: Specs
    work: Table
    kinds: NDArray[Any]
    turns: NDArray[Any]
    ratios: Floats
    """Each step's measured time over its predicted one."""
    groups: NDArray[Any]

    @classmethod
    def of(
        cls, tried: Sequence[Mapping[str, Fit]], work: Table, kinds: NDArray[Any], times_us: Floats,
        turns: NDArray[Any], gpu: Specs,
    ) -> Self:  # fmt: skip
        ratios, groups = np.empty(len(work)), np.empty(len(work), object)
        for turn, kind in set(zip(turns.tolist(), kinds.tolist(), strict=True)):
            rows, fit = (turns == turn) & (kinds == kind), tried[turn][kind]
            parts = KINDS[kind].parts(work[rows], gpu, fit.constants)
            ratios[rows] = times_us[rows] / corrected_us(parts, fit.correction, features(work[rows], parts, gpu.sms))
            groups[rows] = interval_groups(kind, work[rows], parts)
        return cls(tried, gpu, work, kinds, turns, ratios, groups)

    def with_intervals(self, kind: str, fit: Fit, among: NDArray[Any] | bool = True) -> Fit:
        rows = among & (self.kinds == kind)
        if not rows.any():
            return fit
        ratios, names = self.ratios[rows], self.groups[rows]
        interval = interval_of(ratios)
        if len(ratios) < LEAST_FOR_INTERVAL:
            interval = Interval(low=min(interval.low, UNSURE.low), high=max(interval.high, UNSURE.high))
        groups = {name: ratios[names == name] for name in sorted(set(names.tolist()))}
        own = {name: interval_of(group) for name, group in groups.items() if len(group) >= _LEAST_FOR_OWN_INTERVAL}
        return fit.model_copy(update={"interval": interval, "intervals": own})

    def cross_checked(self, folds: NDArray[Any]) -> Estimates:
        """Predict each fold of the steps with intervals from the others, or they would hold by construction."""
        found = Estimates.empty(len(folds))
        for turn, fold in set(zip(self.turns.tolist(), folds.tolist(), strict=True)):
            rows, fits = (self.turns == turn) & (folds == fold), self.tried[turn]
            bases = {kind: Basis(self.with_intervals(kind, fit, folds != fold)) for kind, fit in fits.items()}
            found.put(rows, estimate(self.work[rows], self.gpu, bases))
        return found
