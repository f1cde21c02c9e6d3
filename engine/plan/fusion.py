"""The fusion rules, and the order in which they apply.

At each site the pointwise ops join the GEMM one at a time, in the order they are computed, under the rules `bias`,
`activation` and `residual`. The first that the backend cannot take ends that. The rule `pointwise` then merges the
ops left over into one kernel.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace

from engine.graph.graph import Graph
from engine.graph.ops import Activation, Gemm, Op, Pointwise
from engine.plan.backends import BACKENDS, Backend
from engine.plan.steps import Plan, Rewrite, Site, Step

FUSIONS = ("none", "epilogues")

Veto = Callable[[Step], str | None]
"""Asks the real library about a fused step: its reason to refuse, or None."""


def make_plan(graph: Graph, backend: str, fusion: str, veto: Veto | None = None) -> Plan:
    chains = list(_chains(graph))
    sites = []
    for chain, last_uses in zip(chains, _last_uses(chains), strict=True):
        steps = tuple(Step((op,), backend if isinstance(op, Gemm) else None) for op in chain)
        rewrites = () if fusion == "none" else tuple(_fuse(steps, BACKENDS[backend], veto))
        sites.append(Site(chain, rewrites[-1].after if rewrites else steps, rewrites, last_uses))
    return Plan(graph, backend, fusion, tuple(sites))


def exact_heads(ops: tuple[Op, ...], backend: str) -> Iterator[Step]:
    """A site's GEMM alone, and then with each further op that the backend fuses without substituting another."""
    head = Step(ops[:1], backend)
    yield head
    for op in ops[1:]:
        assert isinstance(op, Pointwise)
        fused = _absorb(head, op, BACKENDS[backend])
        if _refusal(head, op, BACKENDS[backend]) or fused.ops[-1] != op:
            return
        yield (head := fused)


def _chains(graph: Graph) -> Iterator[tuple[Op, ...]]:
    """Runs of a GEMM and the pointwise ops that are each the only reader of the result before."""
    readers = Counter(tensor.name for op in graph.ops for tensor in op.inputs)
    chain: tuple[Op, ...] = graph.ops[:1]
    for op in graph.ops[1:]:
        previous = chain[-1].output.name
        follows = isinstance(op, Pointwise) and op.inputs[0].name == previous and readers[previous] == 1
        if follows and isinstance(chain[0], Gemm):
            chain = (*chain, op)
        else:
            yield chain
            chain = (op,)
    yield chain


def _last_uses(chains: list[tuple[Op, ...]]) -> list[frozenset[str]]:
    last = {t.name: index for index, chain in enumerate(chains) for op in chain for t in (*op.inputs, op.output)}
    by_chain = defaultdict(set)
    for name, index in last.items():
        by_chain[index].add(name)
    return [frozenset(by_chain[index]) for index in range(len(chains))]


def _fuse(steps: tuple[Step, ...], backend: Backend, veto: Veto | None) -> Iterator[Rewrite]:
    blocker: Op | None = None
    for op in [op for step in steps for op in step.ops if isinstance(op, Pointwise)]:
        if blocker and backend.epilogue_orders:
            yield Rewrite(op.rule, steps, steps, f"the {blocker.label} before it stays outside the GEMM")
            continue
        fused = _absorb(steps[0], op, backend)
        refusal = _refusal(steps[0], op, backend) or (veto(fused) if veto else None)
        after = steps if refusal else (fused, *steps[2:])
        yield Rewrite(op.rule, steps, after, refusal)
        steps, blocker = after, op if refusal else None
    if len(steps) > 2:
        yield Rewrite("pointwise", steps, (steps[0], Step(tuple(step.ops[0] for step in steps[1:]))))


def _absorb(step: Step, op: Pointwise, backend: Backend) -> Step:
    notes = step.notes
    if isinstance(op, Activation) and backend.activations.get(op.function, op.function) != op.function:
        substitute = backend.activations[op.function]
        note = f"{substitute} stands in for {op.function} (erf), which {backend.title} lacks; the error includes that."
        op, notes = replace(op, function=substitute), (*notes, note)
    return Step((*step.ops, op), step.backend, notes)


def _refusal(step: Step, op: Pointwise, backend: Backend) -> str | None:
    if not backend.epilogue_orders:
        return f"{backend.title} has no epilogues"
    if isinstance(op, Activation) and op.function not in backend.activations:
        return f"{backend.title} has no {op.function} epilogue"
    rules = [earlier.rule for earlier in (*step.ops, op) if isinstance(earlier, Pointwise)]
    if not any([rule for rule in order if rule in rules] == rules for order in backend.epilogue_orders):
        return f"{backend.title} applies the {op.rule} before the {rules[-2]}, and this one comes after"
    return None
