"""Gradients are reduced in buckets, as soon as the backward pass has finished enough of them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from engine.graph.graph import Graph
from engine.graph.op import Op
from engine.graph.ranks import Ranks
from engine.graph.tensor import Tensor
from engine.graph.transfer import CollectiveName, Transfer
from engine.passes.partition import partitions

BUCKET_BYTES = 25 << 20  # as in PyTorch's DistributedDataParallel

_OF_AN_EXPERT = re.compile(r".*\.moe\.(rest\.|idle\.)?(up|down)\..*")


class Replicas(NamedTuple):
    """So many data-parallel ranks, which are numbered so far apart, have the same weight."""

    ranks: int
    stride: int

    @classmethod
    def of(cls, weight: str, ranks: Ranks) -> "Replicas":
        sharing = ranks.exchanging if _OF_AN_EXPERT.fullmatch(weight) else 1
        return cls(ranks.data // sharing, ranks.tensor * sharing)

    def transfer(self, op: CollectiveName, tensors: Iterable[Tensor]) -> Transfer:
        return Transfer(op, sum(tensor.nbytes for tensor in tensors), self.ranks, self.stride)


def by_replicas(weights: Iterable[str], ranks: Ranks) -> dict[Replicas, list[str]]:
    """Group the weights' names. One that no other rank has is left out."""
    groups: defaultdict[Replicas, list[str]] = defaultdict(list)
    for name in weights:
        groups[Replicas.of(name, ranks)].append(name)
    return {replicas: names for replicas, names in groups.items() if replicas.ranks > 1}


def with_buckets(
    passes: Graph, gradients: Mapping[str, Tensor], ranks: Ranks, reduce: Callable[[Replicas, Sequence[str]], Op]
) -> Iterator[Op]:
    """Yield the ops, with the op that `reduce` makes of each bucket's weights where it parts no two that could fuse."""
    runs = [partition.ops for partition in partitions(passes)]
    last_written = {tensor.name: place for place, ops in enumerate(runs) for op in ops for tensor in op.outputs}
    finished: defaultdict[int, list[str]] = defaultdict(list)
    for weight, gradient in gradients.items():
        finished[last_written.get(gradient.name, len(runs) - 1)].append(weight)
    waiting: list[str] = []
    for place, ops in enumerate(runs):
        yield from ops
        is_last = place == len(runs) - 1
        if finished[place] or is_last:
            groups, waiting = by_replicas([*waiting, *finished[place]], ranks), []
            for replicas, weights in groups.items():
                if is_last or sum(gradients[weight].nbytes for weight in weights) >= BUCKET_BYTES:
                    yield reduce(replicas, weights)
                else:
                    waiting += weights
