"""Cutting a graph into the runs of ops that fusion rules work within. The cuts are the same under every fusion."""

from collections import Counter
from collections.abc import Iterator, Sequence

from engine.graph.attention_ops import Heads, MergeHeads, Softmax
from engine.graph.gemm_op import Gemm
from engine.graph.graph import Graph
from engine.graph.ops import Op
from engine.graph.row_ops import Activation, Norm, Pointwise, Quantise, Residual

Chain = tuple[Op, ...]

MAX_HEADS_OPS = 3  # a query, a key and a value


def count_readers(graph: Graph) -> Counter[str]:
    """The two parts of a gate count as one."""
    return Counter([tensor.name for op in graph.ops for tensor in op.inputs[: 1 if ends_gate(op) else None]])


def ends_gate(op: Op) -> bool:
    return isinstance(op, Activation) and op.part == "multiply"


def chains(graph: Graph, readers: Counter[str]) -> Iterator[Chain]:
    chain: Chain = graph.ops[:1]
    for op in graph.ops[1:]:
        if _continues(chain, op, readers):
            chain = (*chain, op)
        else:
            yield chain
            chain = (op,)
    yield chain


def is_attention(ops: Chain) -> bool:
    return len(ops) > 1 and isinstance(ops[1], Softmax)


def _continues(chain: Chain, op: Op, readers: Counter[str]) -> bool:
    last = chain[-1]
    if type(op) is Heads and type(last) is Heads:
        computed = {earlier.output.name for earlier in chain}
        return len(chain) < MAX_HEADS_OPS and not any(tensor.name in computed for tensor in op.inputs)
    if op.inputs[0].name != last.output.name:
        return False
    if isinstance(op, Quantise):
        return op.is_whole and isinstance(last, Gemm | Pointwise | Norm) and not is_attention(chain)
    if isinstance(op, Norm):
        return isinstance(last, Residual)
    if readers[last.output.name] > 1:
        return False
    if is_attention(chain):
        return isinstance(op, MergeHeads if len(chain) > 2 else Gemm)
    if isinstance(op, Softmax):
        return isinstance(last, Gemm)
    is_open = isinstance(chain[0], Gemm) and not isinstance(last, Norm)
    return is_open and isinstance(op, Pointwise) and (ends_gate(op) or type(op) not in map(type, chain))


def last_uses(runs: Sequence[Chain]) -> list[frozenset[str]]:
    """For each run, the tensors that no later one reads."""
    last = {t.name: index for index, chain in enumerate(runs) for op in chain for t in (*op.inputs, op.output)}
    by_chain: list[list[str]] = [[] for _ in runs]
    for name, index in last.items():
        by_chain[index].append(name)
    return list(map(frozenset, by_chain))
