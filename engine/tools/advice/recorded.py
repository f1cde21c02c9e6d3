"""This module gives the advice that follows from a variant's own figures, with no further run."""

import math
from collections.abc import Iterator

from engine.analysis.launches import HOST_US, QUICK_HOST_US, eager_pass_us
from engine.result.advice import Item
from engine.result.parallel import is_wait, own_steps
from engine.result.schema import Variant
from engine.result.training import whole_name
from engine.tools.advice.difference import Difference, margin_us, time_us

_RACE_NOISE = 0.02  # a race's bursts are shorter than a step's
_COSTLY_BUFFER = 0.7  # of its GEMM's time; with the predictions' error, it may cost more than that
_IMPLICIT_GEMM_NOISE = 0.35  # how much longer than the GEMM alone cuDNN may take


def candidates(variant: Variant) -> Iterator[Item]:
    """Yield what timing cuBLASLt's candidates saves. The variant's own time is of the winners already."""
    steps, first_us, chosen_us = [], 0.0, 0.0
    for step in variant.steps:
        if step.backend == "cublaslt" and (tuning := step.tuning):
            first, chosen = tuning.first_time_us, tuning.candidates[tuning.chosen].time_us
            if first and chosen and first > chosen * (1 + 2 * _RACE_NOISE):
                steps.append(step.name)
                first_us, chosen_us = first_us + first * step.count, chosen_us + chosen * step.count
    if steps:
        yield Item(
            cause="candidate",
            why="cuBLASLt's first candidate, which a framework takes, is not its fastest",
            change="time cuBLASLt's candidates, as this run did; PyTorch does with PYTORCH_TUNABLEOP_ENABLED=1",
            steps=steps,
            source=variant.source,
            before_us=first_us,
            after_us=chosen_us,
            uncertainty_us=_RACE_NOISE * math.hypot(first_us, chosen_us),
        )


def launches(variant: Variant) -> Iterator[Item]:
    """Advise a CUDA graph, but only if even a quick host would hold the GPU up."""
    graph_us = variant.time_us
    eager_us, quick_us = eager_pass_us(variant.steps, HOST_US), eager_pass_us(variant.steps, QUICK_HOST_US)
    if graph_us and quick_us - QUICK_HOST_US > 1.1 * graph_us:
        waits_us = time_us(list(filter(is_wait, variant.steps)))
        each_us = (graph_us - waits_us) / sum(step.count for step in own_steps(variant))
        why = f"Python takes about {HOST_US:g} us to launch a step, and these run for {each_us:.1f} us each"
        change = f"replay the {whole_name(variant)} as a CUDA graph, as this run's time assumes"
        yield graph_item(variant, why, change, eager_us, graph_us, eager_us - quick_us)


def graph_item(
    variant: Variant, why: str, change: str, eager_us: float, graph_us: float, uncertainty_us: float
) -> Item:
    return Item(
        cause="launch",
        why=why,
        change=change,
        steps=[step.name for step in own_steps(variant)],
        source="predicted",
        before_us=eager_us,
        after_us=graph_us,
        uncertainty_us=uncertainty_us,
    )


def _gemm_beside(im2col: str) -> str:
    """Name the GEMM that reads the step's buffer, or in a backward pass the one that writes it."""
    return im2col.replace(".im2col.grad", ".dgrad").replace(".im2col", "")


def buffers(variant: Variant) -> Iterator[Item]:
    """Yield what im2col's buffers cost against cuDNN where that was measured, and otherwise against the GEMM alone."""
    steps, cudnn = {step.name: step for step in variant.steps}, {each.site: each for each in variant.convolutions}
    buffered, gemms = [], []
    for im2col in (step for step in variant.steps if step.kind == "im2col"):
        gemm = steps.get(_gemm_beside(im2col.name))
        if gemm and gemm.time_us and im2col.time_us:
            if (timed := cudnn.get(gemm.name)) and timed.cudnn_us and timed.gemm_us:
                implicit_us = timed.cudnn_us + max(0.0, gemm.time_us - timed.gemm_us)  # with the GEMM's epilogue
                if implicit_us < im2col.time_us + gemm.time_us:
                    buffered += [im2col, gemm]
                    gemms.append(gemm.model_copy(update={"time_us": implicit_us}))
            elif not cudnn and im2col.time_us > _COSTLY_BUFFER * gemm.time_us:
                buffered += [im2col, gemm]
                gemms.append(gemm)
    if gemms:
        writing_us, gemms_us = time_us(buffered[::2]), time_us(buffered[1::2])
        item = Difference(buffered, gemms).item(
            cause="im2col",
            why=f"writing {len(gemms)} buffers takes {writing_us:,.0f} us, and their GEMMs {gemms_us:,.0f}",
            change="use cuDNN's convolutions, which need no buffer",
        )
        if not cudnn:
            item.uncertainty_us = math.hypot(margin_us(buffered[::2], "low_us"), _IMPLICIT_GEMM_NOISE * item.after_us)
        yield item
