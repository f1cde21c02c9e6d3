"""A GPU as its datasheet describes it."""

import re
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from engine.dtypes import DTYPES
from engine.plan.backends import HOPPER
from engine.workload.fields import FieldError, Fields
from engine.workload.values import Large, Positive, Size, keyword, parse_dtype, shown

DATACENTRE_BLACKWELL = range(100, 120)


def within(least: float, most: float) -> AfterValidator:
    """Wide of any GPU, and narrow enough to catch a wrong unit."""

    def check(value: float) -> float:
        if not least <= value <= most:
            raise ValueError(f"({value:g}) must be from {least:,g} to {most:,.0f}; check its unit")
        return value

    return AfterValidator(check)


def _capability(value: Any) -> int:
    """`8.9`, `89` and `sm_89` are the same."""
    text = keyword(value).removeprefix("sm").lstrip("_").removesuffix("a")
    major, dot, minor = text.replace(",", ".").partition(".")
    digits = major + minor if dot and len(minor) == 1 else text
    if not (digits.isascii() and digits.isdigit() and len(digits) <= 3 and 75 <= int(digits) < 200):
        raise ValueError(f"({shown(value)}) must be a compute capability of 7.5 or later with its dot, such as 9.0")
    return int(digits)


def _by_dtype(value: Any) -> dict[str, Any]:
    if not isinstance(value, dict) or not value:
        raise ValueError(f"({shown(value)}) must give a rate for each dtype, such as {{fp16: 312, fp32: 19.5}}")
    renamed = {parse_dtype(key): rate for key, rate in value.items()}
    if len(renamed) < len(value):
        raise ValueError("names one dtype twice; remove one")
    return renamed


class Specs(Fields):
    capability: Annotated[int, BeforeValidator(_capability)]
    sms: Annotated[Size, within(1, 2000)]
    clock_mhz: Annotated[Large, within(100, 10_000)]
    memory_gib: Annotated[Positive, within(0.5, 2000)]
    bandwidth_gbs: Annotated[Large, within(20, 100_000)]
    l2_mib: Annotated[Positive, within(0.25, 1000)]
    power_w: Annotated[Large, within(5, 10_000)]
    peak_tflops: Annotated[dict[str, Annotated[Large, within(0.1, 100_000)]], BeforeValidator(_by_dtype)]
    """Dense, with fp32 accumulation. A dtype that is left out is one that the GPU lacks."""

    def has_chip_of(self, other: "Specs") -> bool:
        """Its libraries then have the same kernels, which fill the same waves."""
        return (self.capability, self.sms) == (other.capability, other.sms)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        for name in self.peak_tflops:
            if (least := DTYPES[name].min_capability) > self.capability:
                raise FieldError(
                    f"needs sm_{least} or later, and this GPU is sm_{self.capability}", "peak_tflops", name
                )
        return self


def short_name(gpu: str) -> str:
    """`h100` for `NVIDIA H100 80GB HBM3`, and `rtx4090` for `NVIDIA GeForce RTX 4090`."""
    model = re.search(r"\b(?:[rg]tx (?=\d))?[a-z]*\d+[a-z]*", gpu.lower())
    return model[0].replace(" ", "") if model else gpu.lower()


def peak_tflops(gpu: str, capability: int, sms: int, clock_mhz: float) -> dict[str, float]:
    """From an SM's FLOPs in a clock, since CUDA does not tell. GeForce cards halve them for fp32 accumulation."""
    narrow = {80: 2048, 87: 2048, 90: 4096}.get(capability, 8192 if capability in DATACENTRE_BLACKWELL else 1024)
    narrow //= 2 if "geforce" in gpu.lower() else 1
    per_clock = {"fp32": 128 if capability <= 80 else 256, "tf32": narrow // 2, "fp16": narrow, "bf16": narrow}
    per_clock |= {"fp8": 2 * narrow} | ({"fp8_row": 2 * narrow} if capability == HOPPER else {})
    return {
        name: round(flops * sms * clock_mhz / 1e6, 1)
        for name, flops in per_clock.items()
        if DTYPES[name].min_capability <= capability
    }
