"""A model that the GPU cannot hold is measured by its distinct blocks, each as a plan of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import groupby

from engine.graph.graph import Graph
from engine.plan.steps import Plan, Step


@dataclass
class Block:
    plan: Plan
    """The block's inputs are what the blocks before would have computed."""
    count: int


def block_plans(plan: Plan) -> Iterator[Plan]:
    """A block is the partitions that start in one layer, so it may end with the next layer's first norm."""
    for _, group in groupby(plan.partitions, key=lambda partition: partition.ops[0].layer):
        partitions = tuple(group)
        if all(step.collective for partition in partitions for step in partition.steps):
            continue
        graph = Graph(
            tuple(op for partition in partitions for op in partition.ops),
            plan.graph.seed,
            real_values=plan.graph.real_values,
        )
        yield replace(plan, graph=graph, partitions=partitions)


def distinct_blocks(plan: Plan) -> list[Block]:
    found: dict[tuple[Step, ...], Block] = {}
    for block_plan in block_plans(plan):
        found.setdefault(block_plan.steps, Block(block_plan, 0)).count += 1
    return list(found.values())
