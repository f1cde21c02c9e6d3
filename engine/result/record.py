"""The base classes and the bounded numbers that every stored file is built on."""

from collections.abc import Iterable, Mapping
from functools import cache
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field

from engine.base.display import BriefModel

# The bounds are beyond any run, and keep the sums and products of a file's figures finite.
Amount = Annotated[float, Field(ge=0, le=1e60)]
Rate = Annotated[float, Field(ge=1e-9, le=1e60)]
Count = Annotated[int, Field(ge=0, le=10**60)]
Size = Annotated[int, Field(ge=1, le=2**62)]

_set = object.__setattr__


class StrictRecord(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class Record(BriefModel):
    """A part of a stored file. Unknown fields are kept, so that opening and saving a file loses nothing."""

    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)

    @classmethod
    def computed(cls, *fields: Mapping[str, Any] | Iterable[tuple[str, Any]]) -> Self:
        """Build a record from values that have their fields' types already, every list among them, without checks.

        This is for the records that a run has one of for each step: validating is four times slower, and
        `model_construct` slower still. A time that is not finite is still refused, in its variant's total.
        """
        defaults, names = _template(cls)
        record, values = object.__new__(cls), defaults.copy()
        for some in fields:
            values.update(some)
        _set(record, "__dict__", values)
        _set(record, "__pydantic_fields_set__", names)
        _set(record, "__pydantic_extra__", {})
        _set(record, "__pydantic_private__", None)
        return record


@cache
def _template(record: type[Record]) -> tuple[dict[str, Any], set[str]]:
    """Return the defaults, in the file's order, and the fields' names."""
    return {name: field.default for name, field in record.model_fields.items()}, set(record.model_fields)
