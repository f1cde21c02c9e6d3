"""A module hides places with -inf or a huge negative number. Those are no overflow, and would drown every error."""

import math

from engine.base.arrays import Array, ArrayLibrary

_LEAST_MASK = 9e3  # the smallest in common use is -10,000
_GAP = 100  # a mask is at least this many times as large as any value beside it


def masked_places(lib: ArrayLibrary, reference: Array) -> Array | None:
    """Return where a float64 tensor holds a mask or is not finite, or None if it does so nowhere."""
    if float(reference.min()) > -_LEAST_MASK and math.isfinite(float(reference.max())):
        return None
    xp, is_finite = lib.xp, lib.xp.isfinite(reference)
    is_huge = is_finite & (reference <= -_LEAST_MASK)
    others = float(xp.where(is_finite & ~is_huge, abs(reference), 0).max())
    is_mask = _GAP * others < -float(xp.where(is_huge, reference, -math.inf).max())
    return is_huge | ~is_finite if is_mask else ~is_finite
