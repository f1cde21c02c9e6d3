"""A plan and its parts are what measuring, predicting and the error pass all read."""

from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from engine.base.capabilities import HOPPER
from engine.base.dtypes import FULL_SUMS
from engine.graph.fusion_group import FusionGroup
from engine.graph.graph import Graph
from engine.graph.op import Op
from engine.ops.aten.matmul import Matmul
from engine.ops.collective import Collective
from engine.ops.epilogue import Epilogue, epilogue_of
from engine.ops.gemm import Gemm, gemm_of
from engine.result.schema import EAGER


@dataclass(frozen=True)
class Step(FusionGroup):
    """A step is a fusion group with whoever runs it. Its ops are what the kernel claims to compute."""

    backend: str | None = None
    """This is None where the anchor's own kernel runs, as it does under every backend."""
    notes: tuple[str, ...] = field(default=(), compare=False)

    def __hash__(self) -> int:
        return self._hash ^ hash(self.backend)

    @property
    def layer(self) -> str:
        return self.ops[0].layer

    @property
    def collective(self) -> Collective | None:
        return self.anchor if isinstance(self.anchor, Collective) else None

    @property
    def gemm(self) -> Gemm | None:
        if isinstance(self.anchor, Matmul):
            return self.anchor.gemm
        return gemm_of(self) if self.kind == Gemm.kind else None

    @property
    def epilogue(self) -> Epilogue:
        return epilogue_of(self.ops)


Stage = tuple[Step, ...]
"""A stage is one way to run all of a partition's ops."""


@dataclass(frozen=True)
class Rewrite:
    """A rewrite is one rule tried on one partition, with all of its steps before and after."""

    rule: str
    before: Stage
    after: Stage
    refusal: str | None
    baselines: tuple[str, ...]
    """The rewrite counts as a saving against these fusion sets."""


@dataclass(frozen=True)
class PlannedPartition:
    ops: tuple[Op, ...]
    """These are the graph's ops, which are the same under every fusion set."""
    steps: Stage
    rewrites: tuple[Rewrite, ...]
    last_uses: frozenset[str]
    """Nothing reads these tensors after this partition."""
    stages: tuple[Stage, ...]
    """Every way that the rules compared is here once, and `steps` is the last."""

    def over(self, ops: tuple[Op, ...], last_uses: frozenset[str]) -> "PlannedPartition":
        """Return the same choices for ops that match these one for one, as another layer's or a sample's do."""
        pairs = {own.name: (own, other) for own, other in zip(self.ops, ops, strict=True)}
        moved: dict[int, Step] = {}

        def moved_op(op: Op) -> Op:
            own, other = pairs[op.name]
            if op is own:
                return other
            # A backend's substitute stays one.
            tensors: dict[str, Any] = {name: getattr(other, name) for name in ("inputs", "output", "side_outputs")}
            return replace(op, name=other.name, layer=other.layer, **tensors)

        def moved_stage(stage: Stage) -> Stage:
            for step in stage:
                if id(step) not in moved:
                    moved[id(step)] = Step(
                        tuple(map(moved_op, step.ops)), step.backend, step.notes,
                        kept=step.kept, preserves_input=step.preserves_input, uses_pdl=step.uses_pdl,
                    )  # fmt: skip
            return tuple([moved[id(step)] for step in stage])

        rewrites = tuple(
            Rewrite(each.rule, moved_stage(each.before), moved_stage(each.after), each.refusal, each.baselines)
            for each in self.rewrites
        )
        return PlannedPartition(ops, moved_stage(self.steps), rewrites, last_uses, tuple(map(moved_stage, self.stages)))


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    backend: str
    fusion: str
    partitions: tuple[PlannedPartition, ...]
    capability: int = HOPPER
    """The plan is for a GPU of this compute capability."""

    @property
    def id(self) -> str:
        return variant_id(self.graph, self.backend, self.fusion)

    @property
    def is_eager(self) -> bool:
        return self.fusion == EAGER

    @property
    def listed_steps(self) -> list[Step]:
        """Return every step in order, the collectives too."""
        return [step for partition in self.partitions for step in partition.steps]

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        """Return the steps that a pass launches."""
        return tuple(step for step in self.listed_steps if not step.collective)

    @cached_property
    def calls(self) -> Counter[Step]:
        """Return how often each launched step is called, with equal steps counted together."""
        calls = Counter[Step]()
        for step in self.steps:
            calls[step] += self.graph.counts.get(step.layer, 1)
        return calls

    @cached_property
    def distinct_steps(self) -> tuple[Step, ...]:
        """Return what must be timed: the planned steps and those that they were compared with, equal ones once."""
        steps = dict.fromkeys(step for partition in self.partitions for stage in partition.stages for step in stage)
        return tuple(step for step in steps if not step.collective)

    @cached_property
    def reported_steps(self) -> tuple[Step, ...]:
        """Return the distinct steps that a result has figures of, which leaves out the rivals that lost."""
        rewrites = (rewrite for partition in self.partitions for rewrite in partition.rewrites)
        return tuple(dict.fromkeys((*self.steps, *(step for each in rewrites for step in each.before + each.after))))


def variant_id(graph: Graph, backend: str, fusion: str) -> str:
    name = f"{backend}/{fusion}/{graph.dtype_label}"
    return name if graph.accumulate == FULL_SUMS else f"{name}/{graph.accumulate}_sums"
