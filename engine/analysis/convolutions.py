"""This module finds where im2col plus GEMM beats cuDNN's implicit GEMM, and where it loses."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from engine.analysis.summary import shape_text
from engine.result.figures import SAME_WITHIN, total
from engine.result.schema import ConvolutionResult, Variant

CONVOLUTION_NOTE = (
    "Both sides are the bare convolution, without bias or activation. "
    "A convolution whose input is already the GEMM's operand, as under a 1x1 kernel, needs no im2col."
)


@dataclass(frozen=True)
class FoldedConvolution:
    """The convolutions of one shape, under the first one's name. Times are for one call."""

    site: str
    kernel: str
    shape: str
    calls: int
    im2col_us: float | None
    gemm_us: float | None
    cudnn_us: float | None
    reason: str | None

    @property
    def saved_us(self) -> float | None:
        """The time that im2col plus GEMM saves against cuDNN, over all calls. A negative figure is a loss."""
        if self.im2col_us is None or self.gemm_us is None or self.cudnn_us is None:
            return None
        return (self.cudnn_us - self.im2col_us - self.gemm_us) * self.calls

    @property
    def has_im2col(self) -> bool:
        return self.im2col_us != 0

    @property
    def outcome(self) -> str:
        """The word for how the GEMM, with its im2col if it has one, compares with cuDNN."""
        if self.saved_us is None or self.cudnn_us is None:
            return "unknown"
        if abs(self.saved_us) <= SAME_WITHIN * self.cudnn_us * self.calls:
            return "ties"
        return "pays" if self.saved_us > 0 else "loses"

    @property
    def verdict(self) -> str:
        """The verdict on im2col, which gets neither credit nor blame where it does not run."""
        return self.outcome if self.has_im2col else "not needed"


def fold_convolutions(variant: Variant) -> list[FoldedConvolution]:
    """Group the convolutions that share a timing. The key has the times, as two strides can give one GEMM shape."""
    groups: defaultdict[object, list[ConvolutionResult]] = defaultdict(list)
    for c in variant.convolutions:
        groups[tuple(c.kernel), shape_text(c.gemm), c.im2col_us, c.gemm_us, c.cudnn_us, c.reason].append(c)
    return [
        FoldedConvolution(
            site=first.site,
            kernel="x".join(map(str, first.kernel)),
            shape=shape_text(first.gemm),
            calls=1 + len(others),
            im2col_us=first.im2col_us,
            gemm_us=first.gemm_us,
            cudnn_us=first.cudnn_us,
            reason=first.reason,
        )
        for first, *others in groups.values()
    ]


def im2col_us(variant: Variant) -> float:
    return sum((step.time_us or 0) * step.count for step in variant.steps if step.kind == "im2col")


def saved_by_cudnn_us(variant: Variant) -> float | None:
    """Return the time that cuDNN's convolutions would save in place of im2col and the GEMMs, if all were measured."""
    ours_us = total(fold.saved_us for fold in fold_convolutions(variant)) if variant.convolutions else None
    return None if ours_us is None else -ours_us


def fastest_at_convolutions(variants: Iterable[Variant]) -> list[Variant]:
    """Return each dtype's variant with the fastest bare GEMMs. The other two times do not depend on the variant."""
    by_dtype: defaultdict[str | None, list[Variant]] = defaultdict(list)
    for variant in variants:
        if variant.convolutions:
            by_dtype[variant.dtype].append(variant)
    return [
        min(rivals, key=lambda variant: sum(c.gemm_us or float("inf") for c in variant.convolutions))
        for rivals in by_dtype.values()
    ]


def convolution_lines(folded: list[FoldedConvolution], unit: str) -> list[str]:
    """Describe the total gains and losses, and why any of cuDNN's times is missing. `unit` spells microseconds."""
    buffered, direct = [c for c in folded if c.has_im2col], [c for c in folded if not c.has_im2col]
    lines = [
        *_outcome_lines(buffered, {"pays": "im2col pays", "loses": "im2col loses"}, "that need it", unit),
        *_outcome_lines(
            direct, {"pays": "A plain GEMM beats cuDNN", "loses": "A plain GEMM loses"}, "that need no im2col", unit
        ),
    ]
    return lines + [f"cuDNN has no time: {reason}." for reason in dict.fromkeys(c.reason for c in folded) if reason]


def _outcome_lines(folded: list[FoldedConvolution], subjects: dict[str, str], which: str, unit: str) -> Iterator[str]:
    total = sum(c.calls for c in folded)
    for outcome, subject in subjects.items():
        if group := [c for c in folded if c.outcome == outcome]:
            calls, by_us = sum(c.calls for c in group), abs(sum(c.saved_us or 0 for c in group))
            yield f"{subject} at {calls:,} of {total:,} convolutions {which}, by {by_us:,.1f} {unit} in all."
