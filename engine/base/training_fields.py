"""The fields of a training step, which every kind of model has. docs/training.md describes each."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from engine.base.fields import FieldError, Fields, WorkloadFields
from engine.base.values import Flag, Name, Size, choice, shown

TRAIN = "train"
TRAINING_FIELDS = ("optimizer", "master_weights", "recompute", "micro_batches", "lora")
RANK_FIELDS = ("tensor_parallel", "expert_parallel", "pipeline_parallel", "data_parallel")
"""These fields of a workload set how many GPUs it takes."""
SHARDINGS = ("none", "optimizer", "full")
SPLIT_FIELDS = (*RANK_FIELDS, "sharding")
_SPLIT_DEFAULTS = {"expert_parallel": 1, "pipeline_parallel": 1, "data_parallel": 1, "sharding": "none"}


def _patterns(value: Any) -> Any:
    """Take `a,b`, as `--set` gives it, for a list."""
    return [pattern.strip() for pattern in value.split(",")] if isinstance(value, str) else value


class Lora(Fields):
    rank: Size
    targets: Annotated[tuple[Name, ...], Field(min_length=1), BeforeValidator(_patterns)] | None = None
    """These are patterns of the names of GEMMs. Without any, all those in the blocks are meant."""

    @staticmethod
    def matches(pattern: str, name: str) -> bool:
        """A pattern matches a whole name, or its last parts."""
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def _adapters(value: Any) -> Any:
    if value is None or isinstance(value, Mapping | Lora):
        return value
    rank = value if type(value) is int and value > 0 else 16
    raise ValueError(f"({shown(value)}) must be none, or have a rank, as in {{rank: {rank}}} or --set lora.rank={rank}")


class TrainableFields(WorkloadFields):
    mode: Annotated[str, BeforeValidator(choice("forward", TRAIN))] = "forward"
    optimizer: Annotated[str, BeforeValidator(choice("adamw", "sgd", "none"))] = "adamw"
    master_weights: Flag = True
    recompute: Annotated[str, BeforeValidator(choice("none", "attention", "full"))] = "none"
    micro_batches: Size = 1
    lora: Annotated[Lora | None, BeforeValidator(_adapters)] = None
    data_parallel: Size = 1
    sharding: Annotated[str, BeforeValidator(choice(*SHARDINGS))] = "none"

    @property
    def trains(self) -> bool:
        return self.mode == TRAIN

    @property
    def unsplit_fields(self) -> list[str]:
        return [field for field, default in _SPLIT_DEFAULTS.items() if getattr(self, field, default) == default]

    @model_validator(mode="after")
    def _trains_if_told_how(self) -> Self:
        for field in () if self.trains else (*TRAINING_FIELDS, "sharding"):
            if getattr(self, field) != TrainableFields.model_fields[field].default:
                raise FieldError("has no effect without training; add mode: train, or remove it", field)
        if self.recompute == "attention" and self.kind in ("mlp", "conv"):
            raise FieldError("(attention) needs a model with attention; use full or none", "recompute")
        return self

    @model_serializer(mode="wrap")
    def _without_idle_fields(self, serializer: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A workload that neither trains nor is split is stored with the fields that every release knows."""
        idle = () if self.trains else (*TRAINING_FIELDS, *(() if self.kind == "transformer" else ("mode",)))
        return {field: value for field, value in serializer(self).items() if field not in (*idle, *self.unsplit_fields)}


def trains(workload: WorkloadFields) -> bool:
    return isinstance(workload, TrainableFields) and workload.trains
