"""Under expert parallelism a rank has only some of the experts, and the rows that are routed to those."""

import math
from dataclasses import dataclass

from engine.graph.ranks import Ranks
from engine.graph.work import ROW_TILE
from engine.ops.routing_tables import PowerLaw


@dataclass(frozen=True)
class BalancedShare:
    """The choices of all the exchanging copies are numbered in order, and go to the ranks in turn."""

    ranks: Ranks
    choices: int
    """Each copy's tokens make this many choices."""
    rank: int = 0
    """No rank gets more rows than the first."""

    @property
    def own_choices(self) -> range:
        """Return those of its own copy's choices that this rank sends on, or computes itself."""
        copy, subset = divmod(self.rank, subsets := self.ranks.expert_subsets)
        return range((subset - copy * self.choices) % subsets, self.choices, subsets)

    @property
    def rows(self) -> int:
        """Return the number of rows that reach the rank's experts."""
        return len(range(self.rank, self.ranks.exchanging * self.choices, self.ranks.expert))


@dataclass(frozen=True)
class UnevenShare:
    """Each rank has a run of the experts. Those of one subset lie together, so their sorted rows do too."""

    ranks: Ranks
    law: PowerLaw
    """One copy's tokens follow this law."""
    rank: int

    @classmethod
    def busiest(cls, ranks: Ranks, law: PowerLaw) -> "UnevenShare":
        """An expert costs its weights' reading however few rows it has, so the rank with the most tiles is taken."""
        shares = [cls(ranks, law, rank) for rank in range(ranks.expert)]
        return max(shares, key=lambda each: (sum(math.ceil(n / ROW_TILE) for n in each.sizes), sum(each.sizes)))

    @property
    def sizes(self) -> tuple[int, ...]:
        """Return the rows that each of the rank's experts gets from all the copies."""
        (copy, subset), law, copies = divmod(self.rank, self.ranks.expert_subsets), self.law, self.ranks.exchanging
        count = law.experts // self.ranks.expert
        first = (subset * copies + copy) * count
        return PowerLaw(copies * law.tokens, law.experts, law.top_k, law.exponent).sizes[first : first + count]

    @property
    def own_rows(self) -> range:
        """Return those of its own copy's sorted rows that this rank sends on, or computes itself."""
        subsets, sizes = self.ranks.expert_subsets, self.law.sizes
        first, count = self.rank % subsets * len(sizes) // subsets, len(sizes) // subsets
        start = min(sum(sizes[:first]), sum(sizes) - 1)  # a tensor has at least one row
        return range(start, max(start + 1, sum(sizes[: first + count])))
