"""These records make up a comparison. docs/comparing.md describes each field."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from pydantic import TypeAdapter

from engine.base.arguments import path_text
from engine.base.display import Summarised, Summary
from engine.base.files import write_atomically
from engine.result.gemm_shape import GemmShape
from engine.result.in_pass import WITH_WAITS
from engine.result.schema import Source, Status

if TYPE_CHECKING:
    import pandas as pd

Verdict = Literal["faster", "slower", "same", "unknown"]
MatchedBy = Literal["name", "covers", "shape", "only_a", "only_b"]
Extent = Literal["pass", "list", "trace"]


@dataclass(frozen=True)
class Timed:
    time_us: float | None
    spread_us: float | None
    low_us: float | None
    high_us: float | None
    """The ends of the 90% interval, where the time is predicted."""


@dataclass(frozen=True)
class Side(Timed):
    """A side is one variant's steps in a match. Its figures are for one call, except `calls` and `total_us`."""

    steps: list[str]
    layer: str
    phase: str | None
    ops: list[str]
    gemm: GemmShape | None
    dtype: str | None
    status: Status
    calls: float
    total_us: float | None
    kernels: float | None
    bytes: float | None
    error: float | None


@dataclass(frozen=True)
class Change:
    """A change goes from A's time to B's."""

    a_us: float | None
    b_us: float | None
    change_us: float | None
    relative: float | None
    noise_us: float | None
    verdict: Verdict


@dataclass(frozen=True)
class Match:
    by: MatchedBy
    a: Side | None
    b: Side | None
    per_call: Change
    impact_us: float | None
    """The change over A's calls, so that another count does not pass for another speed."""
    notes: list[str]

    @property
    def lead(self) -> Side:
        """The side that names the match."""
        side = self.a or self.b
        assert side
        return side


@dataclass(frozen=True)
class VariantTotals(Timed):
    """The figures of a whole variant. Those of a capture are for one of its passes."""

    id: str
    source: Source
    extent: Extent
    status: Status
    steps_source: str
    """This says how its steps' times were found: a measured one's are within the pass, or alone."""
    steps_time_us: float | None
    matched_share: float | None
    sustained_time_us: float | None
    kernels: float | None
    memory_bytes: int | None
    error: float | None
    error_source: Source | None

    @property
    def time_source(self) -> str:
        return self.source + (WITH_WAITS if self.steps_source.endswith(WITH_WAITS) else "")


@dataclass(frozen=True)
class Difference:
    about: Literal["environment", "workload", "variant"]
    field: str
    a: str | None
    b: str | None


@dataclass(frozen=True)
class Pair:
    a: VariantTotals
    b: VariantTotals
    total: Change
    reason: str | None
    """The reason why the total's verdict is unknown."""
    matched: Change
    differences: list[Difference]
    matches: list[Match] = field(repr=False)
    phases: dict[str, Change] = field(default_factory=dict)
    """If both sides train, this has the change of each phase's time in one training step."""

    @property
    def how_measured(self) -> str:
        """These words end a title with the way in which any measured steps were timed."""
        return next((f", {side.steps_source}" for side in (self.a, self.b) if side.source == "measured"), "")

    @property
    def title(self) -> str:
        return self.a.id if self.a.id == self.b.id else f"{self.a.id} against {self.b.id}"


@dataclass(frozen=True)
class Unpaired:
    side: Literal["A", "B"]
    id: str
    status: Status | Literal["skipped"]
    reason: str


@dataclass(frozen=True)
class Origin:
    headline: str
    file: str | None
    warnings: list[str]


@dataclass(frozen=True)
class Gate:
    limit: float
    passed: bool
    failures: list[str]
    warnings: list[str]


@dataclass(frozen=True, kw_only=True, repr=False)
class Comparison(Summarised):
    """A comparison sets the variants of B against those of the baseline A."""

    type: Literal["comparison"] = "comparison"
    format: int = 1
    a: Origin
    b: Origin
    differences: list[Difference]
    unpaired: list[Unpaired]
    gate: Gate | None = None
    pairs: list[Pair]

    def to_json(self, indent: int | None = None) -> bytes:
        return TypeAdapter(Comparison).dump_json(self, indent=indent, ensure_ascii=True) + b"\n"

    def to_frame(self) -> "pd.DataFrame":
        """Return a table with one row for each match of steps in each pair of variants."""
        from engine.tools.comparison.table import match_table

        return match_table(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON that `gemmscope compare --out` does, atomically."""
        write_atomically(Path(path_text("path", path)), self.to_json())

    def _summary(self) -> Summary:
        from engine.tools.comparison.summary import comparison_summary

        return comparison_summary(self)
