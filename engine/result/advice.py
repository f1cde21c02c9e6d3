"""The advice format. docs/advice.md describes each field."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import Field

from engine.base.arguments import path_text
from engine.base.display import Summarised, Summary
from engine.base.files import write_atomically
from engine.base.units import size_text
from engine.result.record import Record
from engine.result.schema import Source

if TYPE_CHECKING:
    import pandas as pd

FORMAT = 1
OVERFLOW, FIT = "overflow", "fit"
"""Items with these causes come first, whatever they save."""
UNDERFLOW, FOOTPRINT = "underflow", "footprint"
"""Items with these causes come last, whatever they save."""

TimeOf = Literal["kernels", "span", "eager"]


class Item(Record):
    """One suggested change. Its times are over all calls of its steps."""

    cause: str
    why: str
    change: str
    options: list[str] = Field(default_factory=list)
    """The options of `gemmscope run` that try the change."""
    keeps_function: bool = True
    steps: list[str]
    source: Source
    before_us: float
    after_us: float
    work_ratio: float = 1.0
    """The work that `after_us` does, over that of `before_us`."""
    saved_us: float = Field(default_factory=lambda item: item["before_us"] - item["after_us"] / item["work_ratio"])
    uncertainty_us: float
    share: float | None = None
    error_before: float | None = None
    error_after: float | None = None
    error_of: str | None = None
    memory_before_bytes: int | None = None
    memory_after_bytes: int | None = None
    """These are the peaks of a training step's tensors, for a change that is about its memory too."""

    @property
    def is_for_speed(self) -> bool:
        return self.cause not in (OVERFLOW, FIT, UNDERFLOW, FOOTPRINT)

    @property
    def is_timed(self) -> bool:
        """A way to fit that could not be tried has the step's own time on both sides."""
        return self.cause != FIT or self.memory_after_bytes is not None


def memory_change_text(item: Item) -> str | None:
    if item.memory_before_bytes is None or item.memory_after_bytes is None:
        return None
    return f"{size_text(item.memory_before_bytes)} to {size_text(item.memory_after_bytes)}"


class Advice(Summarised, Record):
    """Advice has the changes that would make one variant faster, ranked."""

    type: Literal["advice"] = "advice"
    format: int = FORMAT
    workload: str | None
    variant: str
    source: Source
    device: str | None
    time_us: float | None
    """The time that every item's share is of."""
    time_of: TimeOf = "kernels"
    kernel_time_us: float | None = None
    is_complete: bool
    """This says whether every change could be tried and judged."""
    warnings: list[str] = Field(default_factory=list)
    items: list[Item]
    notes: list[str]

    def to_frame(self) -> "pd.DataFrame":
        """Return a table with one row for each change, in the order of their ranks."""
        import pandas as pd

        floats = [name for name, field in Item.model_fields.items() if field.annotation in (float, float | None)]
        sizes = dict.fromkeys(("memory_before_bytes", "memory_after_bytes"), "Int64")
        table = pd.DataFrame(list(item_rows(self)), columns=list(Item.model_fields))
        return table.astype(dict.fromkeys(floats, "float64") | sizes | {"keeps_function": "bool"})

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the JSON that `gemmscope advise --out` does, atomically."""
        write_atomically(Path(path_text("path", path)), advice_json(self).encode())

    def _summary(self) -> Summary:
        from engine.result.summaries import advice_summary

        return advice_summary(self)


def advice_json(advice: Advice) -> str:
    return advice.model_dump_json(indent=1, ensure_ascii=True) + "\n"


def item_rows(advice: Advice) -> Iterator[list[Any]]:
    """Yield each item's fields, with its lists joined."""
    for item in advice.items:
        yield list((item.model_dump() | {"steps": "; ".join(item.steps), "options": " ".join(item.options)}).values())
