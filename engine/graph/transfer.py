"""The simulator sees a collective as a transfer: what is done, by which ranks, to how many bytes."""

from typing import Literal, NamedTuple

CollectiveName = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]


class Transfer(NamedTuple):
    op: CollectiveName
    nbytes: int
    """The size is nccl-tests': the whole tensor that is reduced or gathered, or all that one rank sends."""
    ranks: int
    stride: int = 1
    """The ranks are numbered this far apart. A node holds consecutive ones, so this decides the nodes they span."""
    is_serving: bool = False
    """Serving engines have an all-reduce of their own, which is faster than NCCL's on small messages."""
