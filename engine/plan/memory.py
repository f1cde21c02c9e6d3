"""Where a plan's activations live, and how much GPU memory a run needs, before anything is allocated."""

from collections import defaultdict
from dataclasses import dataclass

from engine.plan.steps import Plan, Site

ALIGNMENT = 512  # what CuPy's allocator gives, so a step's kernel suits both


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True)
class Arena:
    """One allocation that holds every activation of a forward pass."""

    offsets: dict[str, int]
    nbytes: int


def lay_out(plan: Plan) -> Arena:
    """Reuse the most recently freed buffer of the same size, as a framework's caching allocator does."""
    offsets: dict[str, int] = {}
    live: dict[str, int] = {}
    free: defaultdict[int, list[int]] = defaultdict(list)
    end = 0
    for site in plan.sites:
        for step in site.steps:
            for tensor in step.outputs:
                size = aligned(tensor.nbytes)
                if step.in_place:
                    offsets[tensor.name] = offsets[step.inputs[0].name]
                    del live[step.inputs[0].name]
                elif free[size]:
                    offsets[tensor.name] = free[size].pop()
                else:
                    offsets[tensor.name], end = end, end + size
                live[tensor.name] = size
        for name in sorted(site.last_uses & live.keys()):
            free[live.pop(name)].append(offsets[name])
    return Arena(offsets, end)


def footprint(plan: Plan) -> int:
    """The bytes of inputs, weights and activations: of the whole model, or of a list's largest GEMM."""
    if plan.graph.is_model:
        return sum(tensor.nbytes for tensor in plan.graph.sources.values()) + lay_out(plan).nbytes
    return max(_source_bytes(plan, site) + site.ops[0].output.nbytes for site in plan.sites)


def measuring_footprint(plan: Plan) -> int:
    """While a site is measured, the results between its ops are kept too, beside one being checked or timed."""
    spare = max((len(site.ops) if len(site.ops) > 1 else 0) * site.ops[0].output.nbytes for site in plan.sites)
    return footprint(plan) + spare


def _source_bytes(plan: Plan, site: Site) -> int:
    return sum(tensor.nbytes for op in site.ops for tensor in op.inputs if tensor.name in plan.graph.sources)
