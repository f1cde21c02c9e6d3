"""These functions compare an output with its float64 reference, a block at a time."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from engine.base.arrays import BLOCK_ELEMENTS, Array, ArrayLibrary, blocks
from engine.result.schema import HeadAgreement


class Distance(NamedTuple):
    """Both fields are None if the output is not finite."""

    relative: float | None = None
    """The relative error, ‖output - reference‖ / ‖reference‖."""
    largest: float | None = None
    """The largest absolute error of an element."""


def squared_distance(outputs: Sequence[Array], references: Sequence[Array]) -> tuple[float, float]:
    """Return the sums of the squares of the errors, and of the references."""
    return _sums(outputs, references)[:2]


def _sums(outputs: Sequence[Array], references: Sequence[Array]) -> tuple[float, float, float]:
    missed = expected = largest = 0.0
    for output, reference in zip(outputs, references, strict=True):
        for part in blocks(reference.size):
            wanted = reference.reshape(-1)[part]
            miss = output.reshape(-1)[part].astype(wanted.dtype) - wanted
            missed, expected = missed + float(miss.dot(miss)), expected + float(wanted.dot(wanted))
            largest = max(largest, magnitude(miss))
    return missed, expected, largest


def distance(outputs: Sequence[Array], references: Sequence[Array]) -> Distance:
    missed, expected, largest = _sums(outputs, references)
    if missed == 0:
        return Distance(0.0, 0.0)
    return Distance(math.sqrt(missed / expected), largest) if expected > 0 and math.isfinite(missed) else Distance()


def magnitude(array: Array) -> float:
    return max(float(array.max()), -float(array.min()))


def head_agreement(lib: ArrayLibrary, logits: Array, reference: Array) -> HeadAgreement:
    """Each row along the last axis is one prediction. One that is not finite agrees with nothing."""
    xp, classes = lib.xp, reference.shape[-1]
    rows, agreeing, divergence = reference.size // classes, 0, 0.0
    for part in blocks(rows, BLOCK_ELEMENTS // 16 // classes):
        ours, wanted = (each.reshape(rows, classes)[part].astype(xp.float64) for each in (logits, reference))
        agreeing += int(((ours.argmax(axis=1) == wanted.argmax(axis=1)) & xp.isfinite(ours).all(axis=1)).sum())
        ours, wanted = _log_softmax(lib, ours), _log_softmax(lib, wanted)
        divergence += float((xp.exp(wanted) * (wanted - ours)).sum())
    mean = max(0.0, divergence / rows) if math.isfinite(divergence) else None
    return HeadAgreement(predictions=rows, classes=classes, top1_agreement=agreeing / rows, kl_divergence=mean)


def _log_softmax(lib: ArrayLibrary, rows: Array) -> Array:
    rows = rows - rows.max(axis=1, keepdims=True)
    return rows - lib.xp.log(lib.xp.exp(rows).sum(axis=1, keepdims=True))
