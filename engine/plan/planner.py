"""The planner applies a fusion set to each partition one rule at a time, so that each rule's saving can be shown.

A rule's saving compares the partition's steps before and after it on the same backend, or under `best` the fastest way
on each side. Both sides are tuned and timed alike, so a better candidate never passes for fusion.
Unfused pointwise kernels run in place where they can, which is the stronger baseline.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, product

from engine.backends.backend import Backend
from engine.backends.registry import ALL_BACKENDS, BACKENDS, members, named, provider
from engine.base.capabilities import HOPPER
from engine.graph.fusion_group import FusionGroup, lead_of
from engine.graph.graph import Graph
from engine.ops.aten.call import TorchCall
from engine.ops.attention import Attention, without_splits
from engine.ops.epilogue import epilogue_of
from engine.ops.heads import MergeHeads
from engine.ops.latent_decode import LatentDecode
from engine.passes.copies import with_copies
from engine.passes.fuse import Grouping, Offer, apply_rule
from engine.passes.fusion_rules import ATTENTION_RULES, FUSIONS, NORM_EPILOGUE, OWN_ATTENTION, PDL, RULES, Ops
from engine.passes.partition import Partition, partitions
from engine.plan.steps import Plan, PlannedPartition, Rewrite, Stage, Step
from engine.result.schema import EAGER

USUAL = ("cublaslt", "framework")
"""PyTorch runs this backend and this fusion set."""
TORCH_EAGER = (TorchCall.backend, EAGER)
"""This is PyTorch itself, which only a recorded program can run on."""

_SLOWER_FUSED = "the site is faster without it"

Cost = Callable[[Sequence[Step]], Iterable[float]]
"""This gives each step's cost. It is asked once, about all of a plan's rivals, so that it can work on arrays."""

Veto = Callable[[Step], str | None]
"""A veto asks the real library about a fused step, and gives its reason to refuse."""

Ways = dict[Stage, dict[str, str]]
"""These are the stages that one set of rules can give, each with the reasons why rules were refused."""


def no_veto(step: Step) -> None:
    """This is the `Veto` where there is no library to ask."""


@dataclass(frozen=True)
class Target:
    """The target is the GPU that a plan is for."""

    capability: int
    veto: Veto = no_veto
    has_others_kernels: bool = False
    """A prediction can count on a fused kernel for latent attention where a serving stack has one and we do not."""


ANY_HOPPER = Target(HOPPER)


def make_plan(graph: Graph, backend: str, fusion: str, target: Target = ANY_HOPPER, cost: Cost | None = None) -> Plan:
    """Under `best` a partition can run in several ways. All are among its `stages`, and `cost` picks the cheapest."""
    if fusion == EAGER:
        return _eager_plan(graph, backend)
    graph = with_copies(graph)
    originals = (each for each in partitions(graph) if not each.repeats)
    choices = {each: _Choices(each, backend, FUSIONS[fusion], target) for each in originals}
    rivals = list(dict.fromkeys(step for each in choices.values() for step in each.rivals())) if cost else []
    costs = dict(zip(rivals, cost(rivals), strict=True)) if cost and rivals else {}
    planned = {partition: each.planned(costs) for partition, each in choices.items()}
    in_order = (
        planned[each.repeats].over(each.ops, each.last_uses) if each.repeats else planned[each]
        for each in partitions(graph)
    )
    return Plan(graph, backend, fusion, tuple(in_order), target.capability)


def _eager_plan(graph: Graph, backend: str) -> Plan:
    """Make a step of each call that PyTorch makes."""
    eager = graph.eager
    assert eager, "only a recorded program runs eagerly"
    steps = [(Step((each.ops[0],), each.ops[0].backend and backend), each) for each in partitions(eager)]
    planned = (PlannedPartition(each.ops, (step,), (), each.last_uses, ((step,),)) for step, each in steps)
    return Plan(eager, backend, EAGER, tuple(planned))


def _as_step(group: FusionGroup, backend: Backend | None, uses_pdl: bool) -> Step:
    ops, notes = backend.substituted(group.ops) if backend else (group.ops, ())
    return Step(
        ops,
        backend.name if backend else None,
        notes,
        kept=group.kept,
        preserves_input=group.preserves_input,
        uses_pdl=uses_pdl,
    )


def exact_heads(ops: Ops, backend: str, capability: int = HOPPER) -> Iterator[Step]:
    """Yield the GEMM alone, and then with each further op that the backend fuses without substituting another."""
    for count in range(1, len(ops) + 1):
        head = Step(ops[:count], backend)
        if named(backend).exact.refusal(head, capability):
            return
        if epilogue_of(head.ops).gate_part == "whole":
            yield head


def _backend_for(group: FusionGroup, gemm_backend: Backend) -> Backend | None:
    """Return the backend that runs the group's kind, or None where its anchor's own kernel does."""
    if group.anchor.backend:
        return ALL_BACKENDS[group.anchor.backend]
    if (kind := group.kind) != "gemm":
        return provider(kind)
    return BACKENDS[USUAL[0]].exact if gemm_backend.passes_on(group) else gemm_backend


class _Fuser:
    """A fuser applies rules to one partition on one backend. It keeps what each run of rules gave."""

    def __init__(self, partition: Partition, backend: Backend, target: Target) -> None:
        self._partition, self.backend, self._target = partition, backend, target
        self._groupings: dict[tuple[str, ...], Grouping] = {(): Grouping.unfused(partition)}
        self._steps = dict[tuple[int, bool], Step]()

    def stage(self, rules: tuple[str, ...]) -> tuple[Stage, dict[str, str]]:
        grouping = self._grouping(tuple(rule for rule in rules if rule in RULES))
        uses_pdl = PDL in rules and self._target.capability >= HOPPER
        first, *others = (self._step(group, uses_pdl) for group in grouping.groups(self._partition))
        for rule, reason in grouping.refusals.items():
            if fallback := RULES[rule].fallback:
                first = replace(first, notes=(f"{fallback}, because {reason}.",))
        return (first, *others), grouping.refusals

    def _grouping(self, rules: tuple[str, ...]) -> Grouping:
        if rules not in self._groupings:
            offer = Offer(self._refusal, self.backend.no_epilogues)
            self._groupings[rules] = apply_rule(RULES[rules[-1]], self._partition, self._grouping(rules[:-1]), offer)
        return self._groupings[rules]

    def _step(self, group: FusionGroup, uses_pdl: bool = False) -> Step:
        if (key := (id(group), uses_pdl)) not in self._steps:  # equal groups can have other names
            backend = _backend_for(group, self.backend)
            self._steps[key] = _as_step(group, backend, uses_pdl and self._can_use_pdl(group, backend))
        return self._steps[key]

    def _can_use_pdl(self, group: FusionGroup, backend: Backend | None) -> bool:
        if backend:
            return backend.preloads(group, self._target.capability)
        return all(op.can_use_pdl() for op in group.ops)

    def _refusal(self, group: FusionGroup) -> str | None:
        backend = _backend_for(group, self.backend)
        return (
            backend.refusal(group, self._target.capability) or self._target.veto(self._step(group)) if backend else None
        )


class _Choices:
    """These are the ways to run one partition: unfused, and then after each further rule."""

    def __init__(self, partition: Partition, backend: str, allowed: tuple[str, ...], target: Target) -> None:
        self._partition, self._target, self._capability = partition, target, target.capability
        first = lead_of(without_splits(partition.ops) or partition.ops)
        has_gemm = first.kind == "gemm"
        backends = (
            members(backend, first.dtype, target.capability, first.accumulation) if has_gemm else [named(backend)]
        )
        self._fusers = [_Fuser(partition, each, target) for each in backends]
        if len(backends) > 1 and target.veto is not no_veto:  # one without a kernel for the bare GEMM is no rival
            able = [each for each in self._fusers if not any(s.backend and target.veto(s) for s in each.stage(())[0])]
            self._fusers = able or self._fusers
        wanted = tuple(rule for rule in partition.rules if rule in allowed)
        self._unfused = self._ways(())
        self._after = {rule: self._ways(wanted[:count]) for count, rule in enumerate(wanted, start=1)}
        # A fusion set that lacks what a framework has loses against it.
        self._attention = next((rule for rule in ATTENTION_RULES if rule in partition.rules), None)
        self._framework = self._ways((self._attention,)) if allowed and not wanted and self._attention else {}

    def rivals(self) -> list[Step]:
        return [step for ways in self._all_ways() if len(ways) > 1 for stage in ways for step in stage]

    def planned(self, costs: Mapping[Step, float]) -> PlannedPartition:
        def cheapest(ways: Ways) -> Stage:
            if costs and len(ways) > 1:
                return min(ways, key=lambda stage: sum(costs[step] for step in stage))
            return next(iter(ways))

        chosen, rewrites = cheapest(self._unfused), []
        for rule, ways in self._after.items():
            before, chosen = chosen, cheapest(ways)
            if (refusal := ways[chosen].get(rule)) or chosen != before:
                baselines = ("none",) if rule in FUSIONS["framework"] else ("none", "framework")
                rewrites.append(Rewrite(rule, before, chosen, refusal, baselines))
        if self._attention and self._framework and (fused := cheapest(self._framework)) != chosen:
            rewrites.append(Rewrite(self._attention, fused, chosen, None, ("framework",)))
        others = [stage for stage in dict.fromkeys(chain(*self._all_ways())) if stage != chosen]
        partition = self._partition
        return PlannedPartition(partition.ops, chosen, tuple(rewrites), partition.last_uses, (*others, chosen))

    def _all_ways(self) -> list[Ways]:
        return [self._unfused, *self._after.values(), self._framework]

    def _ways(self, rules: tuple[str, ...]) -> Ways:
        found = [fuser.stage(rules) for fuser in self._fusers]
        if len(found) == 1:
            return dict(found)
        # What the ablest backend can fuse, and another was chosen over, has lost on time.
        ablest = max(zip(self._fusers, found, strict=True), key=lambda pair: len(pair[0].backend.activations))[1][1]
        if "residual_norm" in rules:  # the norm may be a better place for the residual than the GEMM
            found += [fuser.stage(tuple(rule for rule in rules if rule != "residual")) for fuser in self._fusers]
        raced = [rule for rule in rules if rule in RULES and RULES[rule].is_raced]
        for count in range(len(raced)):  # a later one needs those before it
            kept = tuple(rule for rule in rules if rule not in raced[count:])
            stages = (fuser.stage(kept) for fuser in self._fusers)
            found += [(stage, refusals | dict.fromkeys(raced[count:], "")) for stage, refusals in stages]
        if "attention" in self._partition.rules:  # each of its two GEMMs has its own fastest backend
            choices = map(dict.fromkeys, zip(*(stage for stage, _ in found), strict=True))
            found = [(stage, found[0][1]) for stage in product(*choices)]
        if OWN_ATTENTION in rules and self._suits_own_attention():
            found.append(((Step(self._partition.ops, uses_pdl=True),), {}))
        if NORM_EPILOGUE in rules:
            whole = self._partition.group(0, len(self._partition.ops))
            able = (each.backend for each in self._fusers if each.backend.takes_norm(whole, self._capability))
            found += [((_as_step(whole, backend, uses_pdl=False),), {}) for backend in able]
        lost, ways = "the site is faster on a backend that cannot fuse it exactly", Ways()
        for stage, refusals in found:
            ways.setdefault(
                stage, {rule: ablest.get(rule, _SLOWER_FUSED if rule in raced else lost) for rule in refusals}
            )
        return ways

    def _suits_own_attention(self) -> bool:
        ops = self._partition.ops
        is_whole = len(without_splits(ops)) > 2 and not isinstance(ops[-1], MergeHeads)
        if is_whole and LatentDecode.of(Step(ops)):
            return self._capability == HOPPER or (self._target.has_others_kernels and self._capability >= 80)
        return is_whole and Attention.of(ops).suits_own_kernel(self._capability)
