"""The fusion sets, and the plan that one gives: at each site, its rules one at a time, each on top of those before."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

from engine.graph.graph import Graph
from engine.graph.ops import Gemm, Pointwise
from engine.plan.backends import BACKENDS, Backend, members
from engine.plan.rules import (
    ANY_HOPPER,
    Arrangement,
    Target,
    absorb,
    arrange,
    has_residual_norm,
    own_attention,
    refusal,
    rules_for,
)
from engine.plan.sites import Chain, chains, count_readers, is_attention, last_uses
from engine.plan.steps import Plan, Rewrite, Site, Stage, Step

_FRAMEWORK = ("bias", "attention")
_EPILOGUES = ("bias", "activation", "gate", "residual", "pointwise")

FUSIONS: dict[str, tuple[str, ...]] = {
    "none": (),
    "framework": _FRAMEWORK,
    "epilogues": _EPILOGUES,
    "full": (*_EPILOGUES, "attention", "own_attention", "residual_norm", "rotary_cache", "early_start"),
}

Cost = Callable[[Step], float]


def make_plan(graph: Graph, backend: str, fusion: str, target: Target = ANY_HOPPER, cost: Cost | None = None) -> Plan:
    """Under `best` a site can run in several ways. They are all among its `stages`, and `cost` picks the cheapest."""
    readers = count_readers(graph)
    runs = list(chains(graph, readers))
    sites = []
    for ops, ending in zip(runs, last_uses(runs), strict=True):
        keeps_sum = has_residual_norm(ops) and readers[ops[-2].output.name] > 1
        backends = members(backend, ops[0].output.dtype, target.capability)
        sites.append(_SitePlanner(ops, backends, target, keeps_sum, cost).site(FUSIONS[fusion], ending))
    return Plan(graph, backend, fusion, tuple(sites))


def exact_heads(ops: Chain, backend: str) -> Iterator[Step]:
    """A site's GEMM alone, and then with each further op that the backend fuses without substituting another."""
    head = Step(ops[:1], backend)
    yield head
    for op in ops[1:]:
        assert isinstance(op, Pointwise)
        if refusal(head, op, BACKENDS[backend].exact):
            return
        head = absorb(head, op, BACKENDS[backend])
        if getattr(op, "part", None) != "activate":
            yield head


@dataclass
class _SitePlanner:
    ops: Chain
    backends: Sequence[Backend]
    target: Target
    keeps_sum: bool
    cost: Cost | None
    stages: list[Stage] = field(default_factory=list)

    def site(self, allowed: Collection[str], ending: frozenset[str]) -> Site:
        wanted = [rule for rule in rules_for(self.ops) if rule in allowed]
        steps, rewrites = self._cheapest([]).steps, []
        for count, rule in enumerate(wanted, start=1):
            after = self._cheapest(wanted[:count])
            baselines = ("none",) if rule in _FRAMEWORK else ("none", "framework")
            if after.steps != steps or rule in after.refusals:
                rewrites.append(Rewrite(rule, steps, after.steps, after.refusals.get(rule), baselines))
            steps = after.steps
        if allowed and not wanted and is_attention(self.ops):  # a set without what a framework has loses against it
            fused = self._cheapest(_FRAMEWORK).steps
            rewrites += [Rewrite("attention", fused, steps, None, ("framework",))] * (fused != steps)
        others = [stage for stage in self.stages if stage is not steps]
        return Site(self.ops, steps, tuple(rewrites), ending, (*others, steps))

    def _cheapest(self, rules: Collection[str]) -> Arrangement:
        # Without a GEMM the backends do not differ.
        backends = self.backends if isinstance(self.ops[0], Gemm) else self.backends[:1]
        ways = [arrange(self.ops, backend, rules, self.target, self.keeps_sum) for backend in backends]
        if len(ways) > 1 and "residual_norm" in rules:  # the norm may be a better place for the residual than the GEMM
            others = set(rules) - {"residual"}
            ways += [arrange(self.ops, backend, others, self.target, self.keeps_sum) for backend in self.backends]
        if len(ways) > 1 and is_attention(self.ops):  # each of its two GEMMs has its own fastest backend
            choices = map(dict.fromkeys, zip(*(way.steps for way in ways), strict=True))
            ways = [replace(ways[0], steps=steps) for steps in product(*choices)]
        if len(self.backends) > 1 and "own_attention" in rules:
            ways += own_attention(self.ops, self.target)
        self.stages += [way.steps for way in ways]
        cost = self.cost
        chosen = min(ways, key=lambda way: sum(map(cost, way.steps))) if cost and len(ways) > 1 else ways[0]
        ablest = ways[: len(self.backends)][-1].refusals  # what it can do, and was not chosen to, lost on time
        lost = "the site is faster on a backend that cannot"
        return Arrangement(chosen.steps, {rule: ablest.get(rule, lost) for rule in chosen.refusals})
